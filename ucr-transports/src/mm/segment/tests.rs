//! The two sides of a segment, on one thread.

use std::os::fd::AsFd;

use rustix::param::page_size;

use super::*;

#[test]
fn a_reply_that_follows_no_frame_is_junk() {
    let (mut leader, file) = Segment::create(None).unwrap();
    let mut follower = Segment::attach(file.as_fd(), false).unwrap();
    leader.producer.position = 3;
    assert!(leader.try_send(Header::new(1, 0), &[], &[]).is_some());
    // SAFETY: no frame comes of it.
    assert_eq!(unsafe { follower.peek() }.err(), Some(Corrupt));
}

#[test]
fn answers_up_to_a_slots_length_take_no_slot() {
    let (leader, file) = Segment::create(None).unwrap();
    let mut sides = [leader, Segment::attach(file.as_fd(), false).unwrap()];
    for len in 0..=INLINE_BYTES + 1 {
        let bytes: Vec<u8> = (0..len).map(|at| (at + len) as u8).collect();
        let (prefix, payload) = bytes.split_at(len * 7 % (len + 1));
        assert!(sides[0].try_send(Header::new(1, 0), prefix, payload).is_some());
        // SAFETY: the frame is dropped at once.
        assert_eq!(unsafe { sides[1].peek() }.unwrap().unwrap().take_vec(), bytes);
        sides[1].release(len);
        assert_eq!(sides[0].producer.position, u64::from(len > INLINE_BYTES));
        sides.swap(0, 1);
    }
}

#[test]
fn only_a_payload_that_has_to_be_sent_starves_the_lane() {
    let (file, mapping) = memfd::temporary_memory(SEGMENT_BYTES, None).unwrap();
    let layout = Layout::choose(&mapping).unwrap();
    let mut segment = Segment::new(mapping, layout, [0, 1], false).unwrap();
    // No page can be had beyond the end of the file.
    rustix::fs::ftruncate(&file, Layout::area(0) as u64).unwrap();
    assert!(!segment.stage(&[7; 32 << 10]) && segment.starved.is_none());
    assert!(segment.try_send(Header::new(1, 0), &[], &[7; 32 << 10]).is_none());
    assert!(segment.starved.is_some());
}

struct Pair {
    leader: Segment,
    follower: Segment,
    file: OwnedFd,
}

impl Pair {
    fn new() -> Self {
        let (leader, file) = Segment::create(None).unwrap();
        Self { leader, follower: Segment::attach(file.as_fd(), false).unwrap(), file }
    }

    /// Passes a frame, whose room comes back when the lane would give it back.
    fn pass(&mut self, payload: &[u8]) {
        assert!(self.leader.try_send(Header::new(1, 0), &[], payload).is_some());
        // SAFETY: the frame is dropped at once.
        assert_eq!(unsafe { self.follower.peek() }.unwrap().unwrap().take_vec(), payload);
        if self.follower.release(payload.len()) && self.follower.is_due() {
            self.follower.publish();
        }
    }

    fn bytes(&self) -> usize {
        rustix::fs::fstat(&self.file).unwrap().st_blocks as usize * 512
    }
}

#[test]
fn a_pair_takes_pages_as_its_traffic_needs_them() {
    let mut pair = Pair::new();
    pair.pass(&[7; 1024]);
    assert!(pair.bytes() <= 5 * page_size(), "{} bytes", pair.bytes());
    (0..300).for_each(|_| pair.pass(&[7; 4096]));
    assert!(pair.bytes() >= 128 << 10);
}

#[test]
fn many_pairs_that_are_used_in_turn_stay_small() {
    let mut pairs = Vec::from_iter((0..16).map(|_| Pair::new()));
    (0..300).for_each(|_| pairs.iter_mut().for_each(|pair| pair.pass(&[7; 1024])));
    let most = pairs.iter().map(Pair::bytes).max().unwrap();
    assert!(most <= (32 << 10) + 4 * page_size(), "{most} bytes");
}

#[test]
fn a_stream_of_any_lengths_arrives_whole_and_always_gets_its_room_back() {
    let (mut pair, bytes) = (Pair::new(), Vec::from_iter((0..70_000).map(|at| (at % 251) as u8)));
    for len in [0, 48, 49, 112, 113, 512, 2176, 2177, 4099, 65_535] {
        (0..300).for_each(|start| pair.pass(&bytes[start..][..len]));
    }
}
