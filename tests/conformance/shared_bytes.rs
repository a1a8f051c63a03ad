//! The same bytes on their way to several peers at once.

use std::sync::Arc;

use ucr::bytes::{Bytes, BytesMut};
use ucr::{Access, Key, Lane, Match, SendBuffer};
use ucr_testkit::{check, fill, pattern};

use crate::lanes::ranks;
use crate::support::{LARGE, Member, Pair, SMALL, finish};
use crate::threads::Side;

between_processes!(many_peers_get_one_buffer_as_a_message_a_put_and_an_active_message);
on_every_lane!(split_halves_of_a_bytes_mut_receive_side_by_side);
on_every_lane!(shared => a_progress_thread_sends_from_shared_bytes);

const TAG: u64 = 1;
const HANDLER: u16 = 2;

/// Rank 0 gives `data` to all others in three ways, and each checks what it gets.
fn spread<B: SendBuffer + Clone>(member: &Member, data: &B) {
    let rank = member.rank;
    if rank.index() > 0 {
        let window = member.worker.expose(vec![0_u8; LARGE], Access::WRITE).unwrap();
        let (arrived, messages) = std::sync::mpsc::channel();
        member.worker.on_active_message(HANDLER, move |message| arrived.send(message).unwrap());
        rank.tell(0, &window.key().to_bytes());
        member.sync();
        member.expect(TAG, LARGE);
        let message =
            std::iter::repeat_with(|| member.progress()).find_map(|()| messages.try_recv().ok());
        let (result, payload) = message.unwrap().irecv(Vec::<u8>::with_capacity(LARGE)).wait();
        assert_eq!(result.unwrap().len, LARGE);
        check(TAG, &payload);
        member.sync();
        return check(TAG, &window.revoke());
    }
    let mut requests = Vec::new();
    for other in 1..rank.size() {
        let (key, peer) = (Key::from_bytes(&member.hear(other)).unwrap(), member.connect(other));
        requests.push(peer.isend(TAG, data.clone()));
        requests.push(peer.isend_active(HANDLER, &[], data.clone()));
        requests.push(peer.open(&key).unwrap().iput(0, data.clone()));
    }
    member.sync();
    for request in requests {
        let (result, returned) = request.wait();
        assert_eq!(
            (result.is_ok(), returned.as_bytes().as_ptr()),
            (true, data.as_bytes().as_ptr())
        );
    }
    member.sync();
}

fn many_peers_get_one_buffer_as_a_message_a_put_and_an_active_message(lane: Lane) {
    ranks(lane, 3).run(|rank| {
        let member = Member::join(rank);
        let (bytes, vector) = (Bytes::from(pattern(TAG, LARGE)), Arc::new(pattern(TAG, LARGE)));
        spread(&member, &bytes);
        spread(&member, &vector);
        assert!(bytes.is_unique() && Arc::strong_count(&vector) == 1);

        // Only a send from the `Buf`'s own address lets a local peer copy straight from the heap.
        let mut buf = member.worker.context().alloc(LARGE).unwrap();
        fill(TAG, &mut buf);
        spread(&member, &Bytes::from_owner(buf));
        if rank.index() > 0 && lane == Lane::Mm {
            let lanes = member.connect(0).lanes();
            assert!(lanes.traffic(Lane::Mm).zero_copy >= 2 * LARGE as u64, "{lanes}");
        }
        member.sync();
    });
}

fn split_halves_of_a_bytes_mut_receive_side_by_side(pair: &Pair, _: Lane) {
    let sends = [pair.offer(1, LARGE), pair.offer(2, SMALL)];
    if pair.receives() {
        let mut first = BytesMut::with_capacity(LARGE + SMALL + 1);
        let second = first.split_off(LARGE);
        let receives =
            [(1, first), (2, second)].map(|(tag, it)| pair.worker.irecv(Match::tag(tag), it));
        let [first, second] = receives.map(|receive| receive.wait().1);
        assert_eq!((&*first, &*second), (&*pattern(1, LARGE), &*pattern(2, SMALL)));
    }
    finish(sends.into_iter().flatten());
}

fn a_progress_thread_sends_from_shared_bytes(side: &Side, _: Lane) {
    let (bytes, numbers) = (Bytes::from(pattern(1, LARGE)), Arc::new(vec![0.5_f64; LARGE / 8]));
    let sends = (side.peer.send(1, bytes.clone()), side.peer.send(2, numbers.clone()));
    assert!(side.worker.recv_vec::<u8>(Match::tag(1)).wait().unwrap().1 == bytes);
    assert!(side.worker.recv_vec::<f64>(Match::tag(2)).wait().unwrap().1 == *numbers);
    let ((first, sent_bytes), (second, sent_numbers)) = (sends.0.wait(), sends.1.wait());
    first.and(second).unwrap();
    assert!(sent_bytes.as_ptr() == bytes.as_ptr() && Arc::ptr_eq(&sent_numbers, &numbers));
}
