//! Flushing and closing.

use ucr::{ErrorKind, Lane, Match};

use crate::lanes::{assert_carried, scaled};
use crate::support::{LARGE, MOMENT, Pair, SMALL, finish, kind, verify};

on_every_lane!(a_flush_ends_after_all_earlier_sends, closing_delivers_what_was_sent);

fn a_flush_ends_after_all_earlier_sends(pair: &Pair, lane: Lane) {
    pair.peer.flush().unwrap();
    let sends: Vec<_> = [(1, LARGE), (2, SMALL)]
        .into_iter()
        .filter_map(|(tag, len)| pair.offer(tag, len))
        .collect();
    let flush = pair.sends().then(|| pair.peer.iflush());
    pair.linger(MOMENT);
    assert!(!flush.as_ref().is_some_and(|flush| flush.is_done()));
    pair.sync();
    if pair.receives() {
        pair.expect(2, SMALL);
        pair.expect(1, LARGE);
    }
    finish(flush);
    assert!(sends.iter().all(|send| send.is_done()));
    finish(sends);
    assert_carried(pair, lane, LARGE);
}

fn closing_delivers_what_was_sent(pair: &Pair, lane: Lane) {
    let count = scaled(lane, 5000) as u64;
    let large = pair.post(Match::tag(count), LARGE);
    let never = pair.post(Match::tag(u64::MAX).from(&pair.peer), 8);
    pair.sync();
    (0..count).for_each(|tag| drop(pair.offer(tag, SMALL)));
    drop(pair.offer(count, LARGE));
    pair.sends().then(|| pair.peer.close().unwrap());
    finish([pair.peer.closed()]);
    assert_eq!(kind(pair.peer.status()), ErrorKind::Closed);
    assert_eq!(kind(pair.peer.send(1, b"late")), ErrorKind::Closed);
    if let (Some(large), Some(never)) = (large, never) {
        verify(large, count, LARGE);
        assert_eq!(kind(never.wait().0), ErrorKind::Closed);
        let next = || pair.worker.irecv_vec(Match::any().from(&pair.peer));
        (0..count).for_each(|tag| verify(next(), tag, SMALL));
        assert_eq!(kind(next().wait().0), ErrorKind::Closed);
    }
}
