//! Put and get, batches, and their ordering.

use std::sync::Arc;

use ucr::{Access, Block, Lane, Match, RemoteWindow};
use ucr_testkit::{check, pattern};

use super::{MEMORIES, Memory, OWNED, on_each_memory, pass_key, scattered, share};
use crate::lanes::{message_lane, scaled};
use crate::support::{LARGE, Pair, SMALL, finish};

on_every_lane!(
    puts_and_gets_of_any_size_touch_only_their_range,
    a_batch_moves_scattered_blocks_with_one_completion,
    a_notification_arrives_after_the_data,
    a_fence_orders_operations_that_overlap,
    a_flush_ends_after_dropped_and_forgotten_puts,
    a_flush_ends_after_gets_and_a_dropped_one_writes_no_freed_memory,
    a_scope_lends_slices_to_puts_and_gets,
    exposed_memory_comes_back_with_what_was_put,
);

fn puts_and_gets_of_any_size_touch_only_their_range(pair: &Pair, lane: Lane) {
    const OFFSET: usize = 3;
    let len = OFFSET + LARGE + 5;
    let reach = |remote: &RemoteWindow, memory| {
        assert_eq!((remote.len(), remote.access()), (len, Access::all()));
        // Only gets from the application's memory go by cma.
        let reads = if memory == Memory::Library { message_lane(lane) } else { lane };
        let moved = || {
            (
                pair.peer.lanes().traffic(message_lane(lane)).sent,
                pair.peer.lanes().traffic(reads).received,
            )
        };
        let before = moved();
        let mut model = pattern(OWNED, len);
        for size in [0, 1, 8, SMALL, 4096, 70_000, LARGE] {
            let data = pattern(size as u64, size);
            remote.put(OFFSET, &data).unwrap();
            model[OFFSET..][..size].copy_from_slice(&data);
            let mut around = vec![0_u8; OFFSET + size + 5];
            remote.get(0, &mut around).unwrap();
            assert!(model.starts_with(&around), "after a put of {size} bytes");
        }
        assert!(
            (moved().0 - before.0).min(moved().1 - before.1) >= LARGE as u64,
            "{}",
            pair.peer.lanes()
        );
        if memory == Memory::Library && matches!(reads, Lane::Mm | Lane::Rc) {
            assert!(pair.peer.lanes().traffic(reads).zero_copy >= 2 * LARGE as u64);
        }
    };
    on_each_memory(pair, len, Access::all(), reach, |bytes| {
        check(LARGE as u64, &bytes[OFFSET..][..LARGE])
    });
}

fn a_batch_moves_scattered_blocks_with_one_completion(pair: &Pair, lane: Lane) {
    for (count, size) in [(scaled(lane, 4000), 333), (7, 100_003)] {
        let (blocks, len) = (scattered(count, size), 2 * count * size);
        let (before, data) = (pattern(OWNED, len), pattern(1, count * size));
        let reach = |remote: &RemoteWindow, _| {
            let (result, got) = remote.iget_batch(&blocks, vec![0_u8; data.len()]).wait();
            result.unwrap();
            assert!(blocks.iter().all(|b| got[b.local..][..size] == before[b.remote..][..size]));
            finish([remote.iput_batch(&blocks, data.clone())]);
            finish(
                [&[][..], &[Block { local: 0, remote: len, len: 0 }]]
                    .map(|none| remote.iput_batch(none, "")),
            );
        };
        let mut after = before.clone();
        blocks
            .iter()
            .for_each(|b| after[b.remote..][..size].copy_from_slice(&data[b.local..][..size]));
        on_each_memory(pair, len, Access::all(), reach, |bytes| assert!(bytes == after));
    }
}

fn a_notification_arrives_after_the_data(pair: &Pair, _: Lane) {
    for memory in MEMORIES {
        let (owned, remote) = share(pair, memory, LARGE, Access::WRITE);
        for round in 0..3 {
            let sent = remote.as_ref().map(|remote| {
                (remote.iput(0, pattern(round, LARGE)), remote.notify(round, "done"))
            });
            if let Some(window) = &owned {
                assert_eq!(pair.worker.recv_vec::<u8>(Match::tag(round)).unwrap().1, b"done");
                check(round, &window.bytes());
            }
            if let Some((put, notification)) = sent {
                finish([notification]);
                assert!(put.is_done());
                finish([put]);
            }
            pair.sync();
        }
    }
}

fn a_fence_orders_operations_that_overlap(pair: &Pair, _: Lane) {
    // Small operations are the ones that could overtake a large one.
    let reach = |remote: &RemoteWindow, _| {
        let read_first = remote.iget(0, vec![0_u8; LARGE]);
        remote.fence();
        let large = remote.iput(0, pattern(1, LARGE));
        remote.fence();
        let small = remote.iput(LARGE - SMALL, pattern(2, SMALL));
        remote.fence();
        let read_last = remote.iget(LARGE - SMALL, vec![0_u8; SMALL]);
        for (seed, read) in [(2, read_last), (OWNED, read_first)] {
            let (result, bytes) = read.wait();
            result.unwrap();
            check(seed, &bytes);
        }
        finish([large, small]);
    };
    on_each_memory(pair, LARGE, Access::all(), reach, |bytes| {
        check(1, &bytes[..LARGE - SMALL]);
        check(2, &bytes[LARGE - SMALL..]);
    });
}

fn a_flush_ends_after_dropped_and_forgotten_puts(pair: &Pair, _: Lane) {
    for memory in MEMORIES {
        let (owned, remote) = share(pair, memory, 2 * LARGE, Access::all());
        if let Some(remote) = &remote {
            let mut sources = [1, 2].map(|seed| Arc::<[u8]>::from(pattern(seed, LARGE)));
            // The fence keeps the puts from leaving at once, which they would on a lane with room.
            drop(remote.iget(0, vec![0_u8]));
            remote.fence();
            drop(remote.iput(0, sources[0].clone()));
            std::mem::forget(remote.iput(LARGE, sources[1].clone()));
            // Bytes that the worker has let go of are free for reuse, so no put may need them.
            sources.iter_mut().filter_map(Arc::get_mut).for_each(|bytes| bytes.fill(0));
            remote.flush().unwrap();
            pair.rank.tell(pair.rank.size() - 1, &[]);
        }
        if let Some(window) = &owned {
            pair.hear(0);
            check(1, &window.bytes()[..LARGE]);
            check(2, &window.bytes()[LARGE..]);
        }
        // The origin makes no call until the owner has looked, or that could finish the puts.
        pair.rank.barrier();
    }
}

fn a_flush_ends_after_gets_and_a_dropped_one_writes_no_freed_memory(pair: &Pair, _: Lane) {
    let reach = |remote: &RemoteWindow, _| {
        drop(remote.iget(0, vec![0_u8; LARGE]));
        // Had the buffer been freed, this would reuse it.
        let scribble = pattern(9, LARGE);
        let kept = remote.iget(0, vec![0_u8; LARGE]);
        remote.flush().unwrap();
        assert!(kept.is_done());
        check(9, &scribble);
    };
    on_each_memory(pair, LARGE, Access::all(), reach, |bytes| check(OWNED, bytes));
}

fn a_scope_lends_slices_to_puts_and_gets(pair: &Pair, _: Lane) {
    let reach = |remote: &RemoteWindow, _| {
        let (source, mut target, mut abandoned) =
            (pattern(1, LARGE), vec![0_u8; LARGE], vec![0_u8; LARGE]);
        pair.worker.scope(|scope| {
            let put = scope.iput(remote, LARGE, &source);
            finish([scope.iget(remote, 0, &mut target)]);
            finish([put]);
            std::mem::forget(scope.iget(remote, 0, &mut abandoned));
        });
        check(OWNED, &target);
        // Nothing may write the slice after its scope.
        abandoned.fill(7);
        remote.flush().unwrap();
        assert!(abandoned.iter().all(|&byte| byte == 7));
    };
    on_each_memory(pair, 2 * LARGE, Access::all(), reach, |bytes| check(1, &bytes[LARGE..]));
}

fn exposed_memory_comes_back_with_what_was_put(pair: &Pair, _: Lane) {
    let mut numbers = Vec::with_capacity(100);
    numbers.extend([1.0, 2.0, 3.0]);
    let place = numbers.as_ptr();
    let window = pair.receives().then(|| pair.worker.expose(numbers, Access::WRITE).unwrap());
    if let Some(key) = pass_key(pair, window.as_ref().map(|window| window.key())) {
        let remote = pair.peer.open(&key).unwrap();
        assert_eq!(remote.len(), 3 * size_of::<f64>());
        remote.put(8, &[-2.5_f64]).unwrap();
    }
    pair.sync();
    if let Some(numbers) = window.map(|window| window.revoke()) {
        assert_eq!((&numbers[..], numbers.as_ptr()), (&[1.0, -2.5, 3.0][..], place));
    }
}
