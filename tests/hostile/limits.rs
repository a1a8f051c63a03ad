//! Memory, descriptors and allocations stay bounded; sizes do not.

use std::time::Duration;

use ucr::{Context, Data, Endpoint, ErrorKind, Match, Posted, SendMode, Worker};
use ucr_testkit::{Rank, Ranks, check, fill, pattern, usage};

use crate::common::{LOCAL_LANES, using};
use crate::support::{LARGE, Member, Pair, SMALL, carried, finish, kind, verify};

#[global_allocator]
static ALLOCATOR: usage::Counting = usage::Counting;

/// Pools grow to the deepest queue that timing produces, so this repeats `stretch` until neither rank
/// allocates in it.
#[track_caller]
fn assert_settles(rank: &Rank, mut stretch: impl FnMut()) {
    let is_quiet = |_| {
        let is_quiet = usage::allocations(&mut stretch) == 0;
        rank.allgather(&[is_quiet.into()]) == [[1], [1]]
    };
    assert!((0..100).any(is_quiet), "every stretch has allocated");
}

#[test]
fn steady_small_messages_allocate_nothing() {
    const WINDOW: usize = 64;
    for (tls, len) in [("mm", 8), ("mm", 256), ("tcp", 8), ("tcp", 256)] {
        using(tls, 2).run(|rank| {
            let pair = Pair::join(rank);
            let (mut buffers, mut bytes) = (vec![vec![0_u8; len]; WINDOW], vec![0_u8; len]);
            let (mut sends, mut receives) =
                (Vec::with_capacity(WINDOW), Vec::with_capacity(WINDOW));
            let mut round = |unexpected: bool| {
                if pair.sends() {
                    pair.worker.recv(Match::tag(0), &mut bytes).unwrap();
                    sends.extend(buffers.drain(..).map(|buffer| pair.peer.isend(1, buffer)));
                    buffers.extend(sends.drain(..).map(|send| send.wait().1));
                    pair.peer.send(2, &bytes).unwrap();
                } else {
                    let mut post = || {
                        receives
                            .extend(buffers.drain(..).map(|b| pair.worker.irecv(Match::tag(1), b)))
                    };
                    (!unexpected).then(&mut post);
                    pair.peer.send(0, &bytes).unwrap();
                    pair.worker.recv(Match::tag(2), &mut bytes).unwrap();
                    post();
                    buffers.extend(receives.drain(..).map(|receive| receive.wait().1));
                }
            };
            assert_settles(rank, || (0..100).for_each(|index| round(index % 2 == 1)));
            assert!(carried(&pair.peer, tls.parse().unwrap()) >= 100 * WINDOW * len);
            pair.sync();
        });
    }
}

#[test]
fn steady_posting_allocates_nothing() {
    for tls in ["mm", "tcp"] {
        using(tls, 2).run(|rank| {
            let pair = Pair::join(rank);
            let (worker, sent, mut room) = (&pair.worker, pattern(1, SMALL), [0_u8; SMALL]);
            let mut exchange = || {
                let data = Data::contiguous(sent.as_ptr(), SMALL);
                let room = Data::contiguous(room.as_mut_ptr(), SMALL);
                // SAFETY: both buffers are left alone until the completions have been taken.
                let posted = unsafe {
                    [
                        worker.post_recv(Match::tag(1), room, 0),
                        pair.peer.post_send(1, data, SendMode::Standard, 1),
                    ]
                };
                for _ in posted.iter().filter(|it| !matches!(it, Ok(Posted::Done(_)))) {
                    let has_ended = || worker.next_completion().is_some_and(|it| it.result.is_ok());
                    worker.progress_until(None, has_ended).unwrap();
                }
            };
            assert_settles(rank, || (0..2000).for_each(|_| exchange()));
            ucr_testkit::check(1, &room);
            pair.sync();
        });
    }
}

#[test]
fn a_flood_is_held_to_the_limit_and_a_later_message_gets_through() {
    const COUNT: u64 = 8000;
    for (tls, _) in LOCAL_LANES {
        using(tls, 2).env("UCR_EAGER_LIMIT", "1M").run(|rank| {
            let (pair, before) = (Pair::join(rank), usage::resident());
            let sends: Vec<_> = (0..=COUNT).filter_map(|tag| pair.offer(tag, 8000)).collect();
            if pair.receives() {
                pair.expect(COUNT, 8000);
                let grown = usage::resident().saturating_sub(before);
                assert!(grown < 6 << 20, "{grown} bytes held of a 64 MB flood");
                (0..COUNT).for_each(|tag| verify(pair.worker.irecv_vec(Match::any()), tag, 8000));
            }
            finish(sends);
            pair.sync();
        });
    }
}

#[test]
fn past_the_limit_on_announcements_sends_queue_at_the_sender() {
    const COUNT: u64 = 30_000;
    for tls in ["mm", "tcp"] {
        let ranks =
            using(tls, 2).env("UCR_EAGER_LIMIT", "256k").env("UCR_UNEXPECTED_LIMIT", "1000");
        ranks.run(|rank| {
            let (pair, before) = (Pair::join(rank), usage::resident());
            let sends: Vec<_> = (0..COUNT).filter_map(|tag| pair.offer(tag, 8)).collect();
            pair.sync();
            pair.linger(Duration::from_millis(100));
            assert!(!sends.last().is_some_and(|send| send.is_done()));
            assert!(pair.receives() || !pair.peer.try_send(0, b"more").unwrap());
            pair.sync();
            if pair.receives() {
                let grown = usage::resident().saturating_sub(before);
                assert!(grown < 2 << 20, "{grown} bytes held");
                (0..COUNT).for_each(|tag| verify(pair.worker.irecv_vec(Match::any()), tag, 8));
            }
            finish(sends);
            pair.sync();
        });
    }
}

/// Progresses two workers of this thread until `done`.
fn drive(workers: [&Worker; 2], mut done: impl FnMut() -> bool) {
    while !done() {
        workers.iter().for_each(|worker| _ = worker.progress().unwrap());
    }
}

/// Connects `client` to `server` in this thread, and sends a message each way.
fn greet(client: &Worker, server: &Worker, len: usize) -> Endpoint {
    let peer = client.connect(server.address()).unwrap();
    let (_send, arrival) = (peer.isend(1, pattern(1, len)), server.irecv_vec::<u8>(Match::any()));
    drive([client, server], || arrival.is_done());
    let (received, bytes) = arrival.wait();
    let _reply = server.endpoint(received.unwrap().source).unwrap().isend(1, bytes);
    let echo = client.irecv_vec(Match::any());
    drive([client, server], || echo.is_done());
    verify(echo, 1, len);
    peer
}

fn assert_cycles_leak_nothing(tls: &str, cycles: usize) {
    // In its own network namespace, closed connections use up nobody else's ports.
    using(tls, 1).confine(0, "netns").deadline(Duration::from_secs(600)).run(|_| {
        let context = Context::new().unwrap();
        let (server, mut client) = (context.worker().unwrap(), context.worker().unwrap());
        let mut run = |cycles| {
            for cycle in 0..cycles {
                // Some cycles reconnect the same pair of workers, and some bring a new one.
                if cycle % 4 == 0 {
                    client = context.worker().unwrap();
                }
                let close = greet(&client, &server, SMALL).iclose();
                drive([&client, &server], || close.is_done());
                finish([close]);
            }
            (usage::resident(), usage::descriptors())
        };
        let (before, after) = (run(200), run(cycles));
        assert!(
            after.0 < before.0 + (256 << 10) && after.1 <= before.1 + 2,
            "{before:?} grew to {after:?}"
        );
    });
}

#[test]
fn connecting_and_closing_leaks_nothing() {
    ["sm", "tcp"].into_iter().for_each(|tls| assert_cycles_leak_nothing(tls, 2000));
}

#[test]
#[ignore = "takes a minute"]
fn a_hundred_thousand_connections_leak_nothing_on_shared_memory() {
    assert_cycles_leak_nothing("sm", 100_000);
}

#[test]
#[ignore = "takes a minute"]
fn a_hundred_thousand_connections_leak_nothing_on_tcp() {
    assert_cycles_leak_nothing("tcp", 100_000);
}

#[test]
fn an_idle_local_peer_costs_at_most_64_kib() {
    const PEERS: usize = 100;
    // Peers that were once busy count too.
    using("mm", 2).run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 1 {
            let workers: Vec<_> =
                (0..PEERS).map(|_| member.worker.context().worker().unwrap()).collect();
            for worker in &workers {
                let peer = worker.connect(&member.addresses[0]).unwrap();
                peer.send(1, &pattern(1, LARGE)).unwrap();
                verify(worker.irecv_vec(Match::any()), 1, LARGE);
            }
            rank.hear_while(0, || {
                workers.iter().for_each(|worker| _ = worker.progress().unwrap());
                std::thread::sleep(Duration::from_millis(1));
            });
            // Dropping these workers would wait for rank 0.
            std::process::exit(0);
        }
        let mut bytes = pattern(0, LARGE);
        let before = usage::resident();
        for _ in 0..PEERS {
            let source = member.worker.recv(Match::any(), &mut bytes).unwrap().source;
            member.worker.endpoint(source).unwrap().send(1, &bytes).unwrap();
        }
        let each = || usage::resident().saturating_sub(before) / PEERS;
        let settled = (0..300).any(|_| {
            member.linger(Duration::from_millis(100));
            each() <= 64 << 10
        });
        assert!(settled, "{} bytes each", each());
        println!("{} bytes for each idle peer", each());
        rank.tell(1, &[]);
    });
}

#[test]
fn an_allocation_that_cannot_fit_is_an_error() {
    Ranks::new(1).run(|_| {
        for len in [1 << 50, usize::MAX] {
            let refused = kind(Context::new().unwrap().alloc(len).map(drop));
            assert!(matches!(refused, ErrorKind::Resource | ErrorKind::InvalidInput));
        }
    });
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn a_message_above_4_gib_arrives_whole() {
    const LEN: usize = (4 << 30) + 4099;
    // One rank pair serves all lanes, since touching fresh memory is the slow part.
    Ranks::new(2).deadline(Duration::from_secs(600)).run(|rank| {
        let mut bytes = vec![0_u8; LEN];
        for ((tls, lane), tag) in LOCAL_LANES.into_iter().zip(0..) {
            let settings = [("TLS", tls), ("ADAPTIVE", "n"), ("CMA_PTRACER", "y")];
            let config = ucr::Config::from_env().unwrap();
            let config = settings
                .iter()
                .fold(config, |config, (name, value)| config.set(name, value).unwrap());
            let member = Member::with(rank, Context::with_config(config).unwrap());
            let peer = member.connect(1 - rank.index());
            if rank.index() == 0 {
                fill(tag, &mut bytes);
                peer.send(tag, &bytes).unwrap();
            } else {
                assert_eq!(member.worker.recv(Match::tag(tag), &mut bytes).unwrap().len, LEN);
                check(tag, &bytes);
            }
            assert_eq!(carried(&peer, lane), LEN);
            member.sync();
        }
    });
}
