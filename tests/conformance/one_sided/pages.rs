//! Fetching scattered pages of one pool, from several servers at once.

use tokio::task::JoinSet;
use ucr::{Access, Block, Buf, Context, ErrorKind, Key, Lane, Page, RemoteWindow, SharedWorker};
use ucr_testkit::{Rank, check, pattern};

use super::{Memory, OWNED, hear_key, on_each_memory, share};
use crate::lanes::ranks;
use crate::support::{Member, Pair, finish, kind};

on_every_lane!(
    pages_and_scoped_batches_move_both_ways,
    a_bad_list_of_pages_moves_nothing_and_comes_back
);
between_processes!(
    a_scope_fetches_from_two_servers_while_the_pool_is_read,
    tasks_fetch_from_two_servers_while_the_pool_is_read
);

const PAGE: usize = 20_000;
/// The pool's pages belong in turn to the client, to server 1 and to server 2.
const PAGES: usize = 3 * 16;

/// What a server holds at the offset from which the pool's page `index` is fetched.
fn expected(index: usize) -> Vec<u8> {
    pattern(index as u64 % 3, PAGES * PAGE)[offset(index)..][..PAGE].to_vec()
}

fn offset(index: usize) -> usize {
    index * 7 % PAGES * PAGE
}

/// Serves a window on ranks 1 and 2 until rank 0 is done.
fn serve(rank: &Rank) {
    let worker = Context::new().unwrap().worker().unwrap();
    let window = worker.expose(pattern(rank.index() as u64, PAGES * PAGE), Access::READ).unwrap();
    rank.tell(0, &worker.address().to_bytes());
    rank.tell(0, &window.key().to_bytes());
    rank.barrier_while(|| _ = worker.progress());
}

fn server(rank: &Rank, index: usize) -> (ucr::Address, Key) {
    let address = ucr::Address::from_bytes(&rank.hear(index)).unwrap();
    (address, Key::from_bytes(&rank.hear(index)).unwrap())
}

fn a_scope_fetches_from_two_servers_while_the_pool_is_read(lane: Lane) {
    ranks(lane, 3).run(|rank| {
        let member = Member::join(rank);
        if rank.index() > 0 {
            let cache = pattern(rank.index() as u64, PAGES * PAGE);
            let window = member.worker.expose(cache, Access::READ).unwrap();
            rank.tell(0, &window.key().to_bytes());
            return member.sync();
        }
        let servers = [1, 2].map(|it| member.connect(it).open(&hear_key(&member, it)).unwrap());
        let mut pool: Vec<u8> = (0..PAGES)
            .step_by(3)
            .flat_map(|it| [expected(it), vec![0; 2 * PAGE]].concat())
            .collect();
        let mut lists = [(); 3].map(|()| Vec::new());
        pool.chunks_mut(PAGE).enumerate().for_each(|(index, page)| lists[index % 3].push(page));
        let [own, first, second] = lists;
        let offsets = |server| Vec::from_iter((server..PAGES).step_by(3).map(offset));
        member.worker.scope(|scope| {
            let awaited = scope.iget_pages(&servers[0], &offsets(1), first);
            // The scope's end finishes this one.
            drop(scope.iget_pages(&servers[1], &offsets(2), second));
            own.iter()
                .zip((0..).step_by(3))
                .for_each(|(page, index)| assert!(**page == expected(index)));
            let (result, pages) = awaited.wait();
            assert!(result.is_ok() && *pages[0] == expected(1));
        });
        assert!(pool == (0..PAGES).flat_map(expected).collect::<Vec<_>>());
        member.sync();
    });
}

fn tasks_fetch_from_two_servers_while_the_pool_is_read(lane: Lane) {
    ranks(lane, 3).run(|rank| {
        if rank.index() > 0 {
            return serve(rank);
        }
        let context = Context::new().unwrap();
        let worker = SharedWorker::spawn(&context).unwrap();
        let mut lists = [(); 3].map(|()| Vec::new());
        for page in Page::<u8>::split(context.alloc(PAGES * PAGE).unwrap(), PAGE).unwrap() {
            lists[page.index() % 3].push(page);
        }
        let [mut own, first, second] = lists;
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        let pages = runtime.block_on(async {
            let mut tasks = JoinSet::new();
            for (index, pages) in [(1, first), (2, second)] {
                let (worker, (address, key)) = (worker.clone(), server(rank, index));
                tasks.spawn(async move {
                    let window = worker.connect(&address).await?.open(&key).await?;
                    let offsets = Vec::from_iter(pages.iter().map(|page| offset(page.index())));
                    let (result, pages) = window.get_pages(&offsets, pages).await;
                    result.map(|()| pages)
                });
            }
            own.iter_mut().for_each(|page| {
                let bytes = expected(page.index());
                page.copy_from_slice(&bytes)
            });
            tasks.join_all().await.into_iter().flat_map(Result::unwrap).chain(own).collect()
        });
        let pool: Buf = Page::join(pages).unwrap();
        assert!(*pool == (0..PAGES).flat_map(expected).collect::<Vec<_>>());
        rank.barrier();
    });
}

fn pages_and_scoped_batches_move_both_ways(pair: &Pair, _: Lane) {
    let reach = |remote: &RemoteWindow, _| {
        let (before, data) = (pattern(OWNED, 6 * PAGE), pattern(1, 6 * PAGE));
        let page = |index: usize| &data[index * PAGE..][..PAGE];
        let (result, pages) =
            remote.iget_pages(&[5, 0, 1], vec![vec![0_u8; PAGE], vec![], vec![0; 2]]).wait();
        assert!(result.is_ok() && pages == [&before[5..][..PAGE], &[], &before[1..3]]);

        let blocks = [4, 0].map(|it| Block { local: it * PAGE, remote: it * PAGE, len: PAGE });
        let mut fetched = vec![0_u8; 5 * PAGE];
        pair.worker.scope(|scope| {
            finish(
                [remote.iput_pages(&[5 * PAGE, PAGE], vec![page(5).to_vec(), page(1).to_vec()])],
            );
            finish([scope.iput_pages(remote, &[3 * PAGE, 2 * PAGE], vec![page(3), page(2)])]);
            finish([scope.iput_batch(remote, &blocks, &data)]);
            std::mem::forget(scope.iget_batch(remote, &blocks, &mut fetched));
        });
        assert!(fetched == [page(0), &[0; 3 * PAGE], page(4)].concat());
    };
    on_each_memory(pair, 6 * PAGE, Access::all(), reach, |bytes| check(1, bytes));
}

fn a_bad_list_of_pages_moves_nothing_and_comes_back(pair: &Pair, _: Lane) {
    let (_window, remote) = share(pair, Memory::Library, PAGE, Access::all());
    if let Some(remote) = remote {
        let cases: [(&[usize], _); 3] = [
            (&[0], ErrorKind::InvalidInput),
            (&[0, PAGE - 7], ErrorKind::Access),
            (&[0, usize::MAX], ErrorKind::Access),
        ];
        for (offsets, expected) in cases {
            let (result, pages) = remote.iget_pages(offsets, vec![vec![9_u8; 8]; 2]).wait();
            assert_eq!((kind(result), pages), (expected, vec![vec![9; 8]; 2]));
        }
    }
    pair.sync();
}

#[test]
fn a_pool_splits_into_disjoint_pages_and_joins_only_when_all_are_there() {
    let mut pages = Page::<u32>::split(vec![0_u32; 5].into_boxed_slice(), 2).unwrap();
    assert_eq!(Vec::from_iter(pages.iter().map(|page| page.len())), [2, 2, 1]);
    pages.iter_mut().zip(1..).for_each(|(page, value)| page.fill(value));
    let last = pages.pop().unwrap();
    let mut pages = Page::join::<Box<[u32]>>(pages).unwrap_err();
    pages.extend(Page::split(vec![0_u32].into_boxed_slice(), 1).unwrap());
    let mut pages = Page::join::<Box<[u32]>>(pages).unwrap_err();
    pages[2] = last;
    let pages = Page::join::<Vec<u32>>(pages).unwrap_err();
    assert_eq!(*Page::join::<Box<[u32]>>(pages).unwrap(), [1, 1, 2, 2, 3]);

    assert_eq!(kind(Page::<u8>::split(vec![0_u8; 4], 0)), ErrorKind::InvalidInput);
    assert_eq!(kind(Page::<u32>::split(vec![0_u16; 3], 1)), ErrorKind::InvalidInput);
    let odd = Page::<u8>::split(vec![0_u32; 3], 5).unwrap().remove(1);
    let odd = Page::<u8>::split(odd, 4).unwrap().remove(0);
    assert_eq!(kind(Page::<u32>::split(odd, 1)), ErrorKind::InvalidInput);
}
