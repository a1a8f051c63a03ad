//! Moves an inference server's KV cache: `cargo run --release --example kv_cache`.
//!
//! Two owner processes expose their caches and go on computing. Reader threads, each with its own
//! worker, fetch 4,000 scattered blocks as one batch and notify the owner. One thread fills a pool from
//! both owners at once, while it reads the pool's other pages. Then one owner is killed in the middle
//! of a batch, and comes back.

use std::hint::black_box;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Instant;
use std::{env, thread};

use ucr::{
    Access, Address, Block, Config, Context, ErrorKind, Key, Match, RemoteWindow, SharedWorker,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const BLOCK_BYTES: usize = 32 << 10;
const BLOCK_WORDS: usize = BLOCK_BYTES / size_of::<u64>();
const CACHE_BLOCKS: usize = 5000;
const BATCH_BLOCKS: usize = 4000;
const POOL_PAGES: usize = 1500;
const READERS: usize = 4;

/// The tags of a reader's notification, and of the owner's answer.
const FETCHED: u64 = 1;
const STEPS: u64 = 2;

fn main() -> Result<()> {
    let context = Context::with_config(Config::from_env()?.set("NET_DEVICES", "lo")?)?;
    if let Some(seed) = env::args().nth(1) {
        return own(&context, seed.parse()?);
    }
    let (doomed_process, doomed) = Owner::start(1)?;
    let (_steady_process, steady) = Owner::start(2)?;

    println!("{READERS} threads fetch a batch each:");
    in_threads(|index| Reader::open(&context, [&doomed, &steady][index % 2])?.fetch_and_notify())?;

    println!("one thread fills a pool from both owners:");
    fill_pool(&context, [&doomed, &steady])?;

    println!("owner 1 is killed while they fetch:");
    let killed = AtomicBool::new(false);
    let (fetching, all_fetching) = mpsc::channel();
    thread::scope(|scope| {
        let killed = &killed;
        scope.spawn(move || {
            all_fetching.iter().take(READERS).for_each(drop);
            drop(doomed_process);
            killed.store(true, Relaxed);
        });
        let (context, owners) = (&context, [&doomed, &steady]);
        in_threads(move |index| {
            let owner = owners[index % 2];
            let mut reader = Reader::open(context, owner)?;
            reader.fetch()?;
            fetching.send(())?;
            if owner.seed == 1 {
                let error = std::iter::repeat_with(|| reader.fetch()).find_map(|batch| batch.err());
                let error = error.ok_or("an endless loop ended")?;
                assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
                println!("  owner 1: {error}");
                return Ok(());
            }
            while !killed.load(Relaxed) {
                reader.fetch()?;
            }
            reader.fetch_and_notify()
        })
    })?;

    println!("it comes back as owner 3:");
    let (_process, reborn) = Owner::start(3)?;
    let endpoint = context.worker()?.connect(&reborn.address)?;
    let error = endpoint.open(&doomed.key).expect_err("the old key opened a window");
    assert_eq!(error.kind(), ErrorKind::Access, "{error}");
    println!("  the old key: {error}");
    Reader::open(&context, &reborn)?.fetch_and_notify()
}

fn in_threads(read: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let read = &read;
        let threads: Vec<_> = (0..READERS).map(|index| scope.spawn(move || read(index))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a reader panicked")?)
    })
}

/// What the cache of the owner with this seed holds at a word's index.
fn word(seed: u64, index: usize) -> u64 {
    seed << 32 | index as u64
}

/// Whether these words are the owner's block at the byte `offset`.
fn is_block(words: &[u64], seed: u64, offset: usize) -> bool {
    let expected = (offset / size_of::<u64>()..).map(|index| word(seed, index));
    words.iter().copied().eq(expected.take(BLOCK_WORDS))
}

/// The offset of a reader's block. A prime stride scatters them over the cache, and takes none twice.
fn offset_of(index: usize) -> usize {
    index * 1733 % CACHE_BLOCKS * BLOCK_BYTES
}

/// Of every three pages of a pool, two are fetched from the owners, and the third stays in use.
fn fill_pool(context: &Context, owners: [&Owner; 2]) -> Result<()> {
    let worker = context.worker()?;
    let open = |owner: &Owner| worker.connect(&owner.address)?.open(&owner.key);
    let windows = [open(owners[0])?, open(owners[1])?];
    let offsets: Vec<usize> = (0..POOL_PAGES / 3).map(offset_of).collect();

    let mut pool = vec![1_u64; POOL_PAGES * BLOCK_WORDS];
    let mut lists = [Vec::new(), Vec::new(), Vec::new()];
    pool.chunks_mut(BLOCK_WORDS).enumerate().for_each(|(index, page)| lists[index % 3].push(page));
    let [first, second, in_use] = lists;
    worker.scope(|scope| {
        let fetches = [
            scope.iget_pages(&windows[0], &offsets, first),
            scope.iget_pages(&windows[1], &offsets, second),
        ];
        let sum: u64 = in_use.iter().flat_map(|page| page.iter()).sum();
        println!("  its {} pages in use add up to {sum}", in_use.len());
        for (fetch, owner) in fetches.into_iter().zip(owners) {
            let (result, pages) = fetch.wait();
            result?;
            let mut fetched = pages.iter().zip(&offsets);
            assert!(fetched.all(|(page, &at)| is_block(page, owner.seed, at)), "a page is wrong");
            println!("  owner {}: {} pages right", owner.seed, pages.len());
        }
        Ok(())
    })
}

/// The owner's process. Nothing here polls: the progress thread serves the readers.
fn own(context: &Context, seed: u64) -> Result<()> {
    static COMPUTED: AtomicU64 = AtomicU64::new(0);

    let worker = SharedWorker::spawn(context)?;
    let cache: Vec<u64> = (0..CACHE_BLOCKS * BLOCK_WORDS).map(|index| word(seed, index)).collect();
    let window = worker.expose(cache, Access::READ).wait()?;
    println!("{} {}", worker.address(), window.key());

    thread::spawn(|| {
        loop {
            black_box((0..100_000u64).fold(0, |sum, term| sum ^ black_box(term)));
            COMPUTED.fetch_add(1, Relaxed);
        }
    });
    thread::spawn(move || -> ucr::Result<()> {
        loop {
            // A real server would now reuse the blocks that the notification names.
            let (notification, _blocks) = worker.recv_vec::<u64>(Match::tag(FETCHED)).wait()?;
            let reader = worker.endpoint(notification.source).wait()?;
            reader.send(STEPS, vec![COMPUTED.load(Relaxed)]).wait().0?;
        }
    });
    // Standard input ends when the parent does.
    io::read_to_string(io::stdin())?;
    Ok(())
}

/// All that a reader needs to know of an owner.
struct Owner {
    seed: u64,
    address: Address,
    key: Key,
}

/// Kills its process when dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

impl Owner {
    fn start(seed: u64) -> Result<(Process, Self)> {
        let mut command = Command::new(env::current_exe()?);
        command.arg(seed.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process(command.spawn()?);
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().ok_or("no pipe")?).read_line(&mut line)?;
        let (address, key) = line.trim().split_once(' ').ok_or("the owner did not start")?;
        Ok((process, Self { seed, address: address.parse()?, key: key.parse()? }))
    }
}

struct Reader {
    seed: u64,
    window: RemoteWindow,
    blocks: Vec<Block>,
    words: Vec<u64>,
}

impl Reader {
    fn open(context: &Context, owner: &Owner) -> Result<Self> {
        let window = context.worker()?.connect(&owner.address)?.open(&owner.key)?;
        let block = |index| Block {
            local: index * BLOCK_BYTES,
            remote: offset_of(index),
            len: BLOCK_BYTES,
        };
        let blocks = (0..BATCH_BLOCKS).map(block).collect();
        Ok(Self { seed: owner.seed, window, blocks, words: vec![0; BATCH_BLOCKS * BLOCK_WORDS] })
    }

    /// One batch, with one completion. The buffer comes back even if it fails.
    fn fetch(&mut self) -> ucr::Result<()> {
        let result;
        (result, self.words) =
            self.window.iget_batch(&self.blocks, std::mem::take(&mut self.words)).wait();
        result
    }

    fn fetch_and_notify(&mut self) -> Result<()> {
        self.words.fill(0);
        let start = Instant::now();
        self.fetch()?;
        let took = start.elapsed();
        for (block, words) in self.blocks.iter().zip(self.words.chunks(BLOCK_WORDS)) {
            assert!(is_block(words, self.seed, block.remote), "a block is wrong");
        }

        let offsets: Vec<u64> = self.blocks.iter().map(|block| block.remote as u64).collect();
        self.window.notify(FETCHED, offsets).wait().0?;
        let (owner, mut steps) = (self.window.endpoint(), [0u64]);
        owner.worker().recv(Match::tag(STEPS).from(owner), &mut steps)?;
        assert!(steps[0] > 0, "the owner did not compute");
        println!(
            "  owner {}: {BATCH_BLOCKS} blocks right after {took:.0?}; notified at its step {}",
            self.seed, steps[0]
        );
        Ok(())
    }
}
