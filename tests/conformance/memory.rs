//! Owned, shared-heap, scoped and raw memory, also when a request is dropped or forgotten.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use ucr::{ErrorKind, Lane, Match};
use ucr_testkit::{check, fill, pattern};

use crate::lanes::{assert_carried, carried_for};
use crate::support::{LARGE, Pair, SMALL, carried, finish, kind};

on_every_lane!(
    owned_buffers_come_back,
    library_memory_moves_in_any_combination,
    a_dropped_or_forgotten_send_still_arrives,
    a_scope_lends_slices,
    raw_operations_call_back_once,
);

fn owned_buffers_come_back(pair: &Pair, lane: Lane) {
    let (bytes, shared) = (pattern(1, LARGE), Arc::<[u8]>::from(pattern(2, LARGE)));
    let (sent_from, peer) = (bytes.as_ptr(), &pair.peer);
    let start = || (peer.isend(1, bytes), peer.isend(2, shared.clone()), peer.isend(3, "text"));
    let sends = pair.sends().then(start);
    if pair.receives() {
        let boxed = vec![0_u8; LARGE].into_boxed_slice();
        let place = boxed.as_ptr();
        let (received, boxed) = pair.worker.irecv(Match::tag(1), boxed).wait();
        assert_eq!((received.unwrap().len, boxed.as_ptr()), (LARGE, place));
        check(1, &boxed);
        pair.expect(2, LARGE);
        assert_eq!(pair.worker.recv_vec::<u8>(Match::tag(3)).unwrap().1, b"text");
    }
    if let Some((first, second, third)) = sends {
        let (result, bytes) = first.wait();
        assert_eq!((result.is_ok(), bytes.as_ptr()), (true, sent_from));
        finish([second]);
        finish([third]);
        assert_eq!(Arc::strong_count(&shared), 1);
    }
    assert_carried(pair, lane, 2 * LARGE);
}

fn library_memory_moves_in_any_combination(pair: &Pair, lane: Lane) {
    let context = pair.worker.context();
    for (tag, len) in [(1, SMALL), (2, LARGE), (3, LARGE)] {
        let mut source = context.alloc(len).unwrap();
        assert!(source.iter().all(|&byte| byte == 0));
        fill(tag, &mut source);
        let source = Rc::new(source);
        let start = || [(); 2].map(|()| pair.peer.isend(tag, source.clone()));
        let (sends, ordinary) = (pair.sends().then(start), pair.offer(tag, len));
        if pair.receives() {
            pair.expect(tag, len);
            for _ in 0..2 {
                let receive = pair.worker.irecv(Match::tag(tag), context.alloc(len).unwrap());
                let (received, target) = receive.wait();
                assert_eq!(received.unwrap().len, len);
                check(tag, &target);
            }
        }
        finish(sends.into_iter().flatten());
        finish(ordinary);
    }
    let from_heap = pair.peer.lanes().traffic(Lane::Mm).zero_copy as usize;
    match lane {
        Lane::Mm => assert!(from_heap >= 4 * LARGE),
        // The sender helps by cma while the receiver copies out of the heap.
        Lane::Cma => {
            let direct = from_heap + carried(&pair.peer, lane);
            assert!(from_heap > 0 && direct.max(carried_for(pair, lane)) >= 6 * LARGE);
        }
        _ => assert_carried(pair, lane, 6 * LARGE),
    }
}

fn a_dropped_or_forgotten_send_still_arrives(pair: &Pair, lane: Lane) {
    let mut sources = [1, 2].map(|tag| Arc::<[u8]>::from(pattern(tag, LARGE)));
    if pair.sends() {
        drop(pair.peer.isend(1, sources[0].clone()));
        std::mem::forget(pair.peer.isend(2, sources[1].clone()));
    }
    // Bytes that the worker has let go of are free for reuse, so no send may need them.
    sources.iter_mut().filter_map(Arc::get_mut).for_each(|bytes| bytes.fill(0));
    pair.sync();
    if pair.receives() {
        pair.expect(2, LARGE);
        pair.expect(1, LARGE);
        assert_carried(pair, lane, 2 * LARGE);
    }
    // The worker frees a dropped send's buffer in the end.
    pair.worker.progress_until(None, || Arc::strong_count(&sources[0]) == 1).unwrap();
}

fn a_scope_lends_slices(pair: &Pair, lane: Lane) {
    let (source, mut target) = (pattern(1, LARGE + SMALL), vec![0_u8; LARGE + SMALL]);
    pair.worker.scope(|scope| {
        let (small, large) = source.split_at(SMALL);
        let start = || [small, large].map(|part| scope.isend(&pair.peer, 1, part));
        let sends = pair.sends().then(start);
        if pair.receives() {
            let (small, large) = target.split_at_mut(SMALL);
            finish([small, large].map(|part| scope.irecv(Match::tag(1), part)));
        }
        finish(sends.into_iter().flatten());
    });
    assert!(!pair.receives() || target == source);
    assert_carried(pair, lane, LARGE);
}

fn raw_operations_call_back_once(pair: &Pair, lane: Lane) {
    let pending = Rc::new(Cell::new(0));
    let begin = || {
        pending.set(pending.get() + 1);
        let pending = pending.clone();
        move || pending.set(pending.get() - 1)
    };
    for len in [0, SMALL, LARGE] {
        let (source, mut target) = (pattern(1, len), vec![0_u8; len]);
        if pair.sends() {
            let end = begin();
            let done = move |result: ucr::Result<()>| result.map(|()| end()).unwrap();
            // SAFETY: `source` is untouched until the callback has run.
            unsafe { pair.peer.send_raw(1, source.as_ptr(), len, done) };
        }
        if pair.receives() {
            let (end, end_cancelled, place) = (begin(), begin(), target.as_mut_ptr());
            let cancelled = move |result| {
                assert_eq!(kind(result), ErrorKind::Cancelled);
                end_cancelled();
            };
            let done = move |result: ucr::Result<ucr::Received>| {
                assert_eq!(result.unwrap().len, len);
                end();
            };
            // SAFETY: `target` is untouched until both callbacks have run.
            unsafe {
                pair.worker.cancel_raw(pair.worker.recv_raw(Match::tag(2), place, len, cancelled));
                pair.worker.recv_raw(Match::tag(1), place, len, done);
            }
        }
        pair.worker.progress_until(None, || pending.get() == 0).unwrap();
        assert!(!pair.receives() || target == source);
    }
    assert_eq!(Rc::strong_count(&pending), 1);
    assert_carried(pair, lane, LARGE);
}
