//! A schedule's receives, and the check of what they get.

use std::ptr::slice_from_raw_parts_mut;

use ucr_transports::copy::copy;

use super::middling::{MIDDLING_BYTES, PIECE_BYTES};
use super::{Expected, Flight, Peer, Purpose};
use crate::job::collective::call::Call;
use crate::job::collective::communicator::Communicator;
use crate::job::collective::run::Run;
use crate::job::collective::schedule::{Span, Step, Transfer};
use crate::job::collective::wire::{OVERFLOWED, Topic};
use crate::{Received, Result};

impl Communicator {
    /// False if the step has to be taken again, once the rank is connected.
    #[inline(always)]
    pub(in crate::job::collective) fn receive(
        &self,
        run: &mut Run,
        transfer: Transfer,
    ) -> Result<bool> {
        let Transfer { rank, data, whole } = transfer;
        let Some(peer) = self.peers[rank].get() else { return self.connect(run, rank) };
        let (number, room) = (self.number(), run.bytes(data));
        if peer.received_in.replace(number) != number {
            run.has_received = true;
            if !peer.shares_memory {
                run.on_network.push(rank);
            }
            if room.len() <= peer.joined_bytes {
                return self.receive_joined(run, (rank, peer), whole, data).map(|()| true);
            }
            let room = slice_from_raw_parts_mut(peer.call.as_ptr().cast(), Call::BYTES);
            self.receive_bare(run, (rank, peer), room, Expected::Opening { whole, joined: None })?;
        }
        self.receive_bare(run, (rank, peer), room, Expected::Data(room)).map(|()| true)
    }

    /// There is room for one such message, so the next step waits for it.
    #[inline(always)]
    fn receive_joined(
        &self,
        run: &mut Run,
        from: (usize, &Peer),
        whole: usize,
        data: Span,
    ) -> Result<()> {
        let (expected, len) =
            (Expected::Opening { whole, joined: Some(data) }, run.bytes(data).len());
        let incoming = &mut run.staging.incoming;
        if incoming.len() < Call::BYTES + len {
            incoming.resize(Call::BYTES + len, 0);
        }
        let room = slice_from_raw_parts_mut(incoming.as_mut_ptr(), incoming.len());
        let filter = self.mailbox.tags.any_data().from(&from.1.endpoint);
        // SAFETY: it is the vector's memory.
        match unsafe { self.worker.receive_at_once(filter, room, run.blocks) } {
            Some(received) => self.accept(run, from.0, expected, received),
            None => self.post(from, room, expected).map(|flight| run.gate = Some(flight)),
        }
    }

    #[inline(never)]
    fn receive_bare(
        &self,
        run: &mut Run,
        from: (usize, &Peer),
        room: *mut [u8],
        expected: Expected,
    ) -> Result<()> {
        // Messages are judged in their order, so that an error is about the first that differs.
        let is_next = run.flights.back().is_none_or(|it| it.topic() != Some(Topic::Receiving));
        let is_last = !matches!(run.steps_left().get(1), Some(Step::Receive(_)));
        let filter = self.mailbox.tags.any_data().from(&from.1.endpoint);
        // SAFETY: it is the peer's room for a call, or a span that the schedule has set aside.
        let at_once =
            || unsafe { self.worker.receive_at_once(filter, room, run.blocks && is_last) };
        match is_next.then(at_once).flatten() {
            Some(received) => self.accept(run, from.0, expected, received),
            None => self.post(from, room, expected).map(|flight| run.flights.push_back(flight)),
        }
    }

    #[inline(never)]
    fn post(
        &self,
        (rank, peer): (usize, &Peer),
        room: *mut [u8],
        expected: Expected,
    ) -> Result<Flight> {
        let filter = self.mailbox.tags.any_data().from(&peer.endpoint);
        let may_time_out = self.timeout.is_some();
        // SAFETY: the room is left alone, and stays where it is, until the flight has ended.
        let id = unsafe { self.worker.start_receive(filter, room, may_time_out) }?;
        if room.len() > peer.joined_bytes && self.call().collective().is_mutual() {
            self.worker.copy_alone(id);
        }
        Ok(Flight { id, rank, purpose: Purpose::Receive { expected, may_time_out } })
    }

    /// Makes sure that a message is the one that was due, and takes over its mark of overflow.
    #[inline(always)]
    pub(super) fn accept(
        &self,
        run: &mut Run,
        rank: usize,
        expected: Expected,
        received: Received,
    ) -> Result<()> {
        let is_due = received.tag & !OVERFLOWED == self.mailbox.tags.data(self.number());
        if received.tag & OVERFLOWED != 0 {
            (run.is_spoilt, run.spoils_others) = (true, true);
        }
        let (whole, joined) = match expected {
            Expected::Data(room) if is_due && received.len == room.len() => return Ok(()),
            Expected::Data(room) if is_due && received.len == PIECE_BYTES => {
                return self.receive_rest(run, rank, room);
            }
            Expected::Opening { whole, joined } if received.len >= Call::BYTES => (whole, joined),
            _ => return Err(self.malformed(rank)),
        };
        let staged = &run.staging.incoming;
        let call = Call::from_bytes(match (joined, self.peers[rank].get()) {
            (None, Some(peer)) => peer.call.get(),
            _ => staged.first_chunk().copied().unwrap_or_default(),
        });
        let room = run.bytes(joined.unwrap_or(Span::EMPTY));
        if !is_due || call != self.opening(whole) {
            return Err(self.unexpected(rank, received.tag, call, whole));
        } else if received.len != Call::BYTES + room.len() {
            return Err(self.malformed(rank));
        } else if joined.is_some() {
            let data = &staged[Call::BYTES..received.len];
            // SAFETY: the schedule has set the span aside, and it has the length of `data`.
            unsafe { copy(data.as_ptr(), room.cast(), data.len()) };
        }
        Ok(())
    }

    /// Goes on behind a piece that has filled the start of `room`.
    #[inline(never)]
    fn receive_rest(&self, run: &mut Run, rank: usize, room: *mut [u8]) -> Result<()> {
        let may_be_cut =
            self.at.is_flat() && (PIECE_BYTES..=*MIDDLING_BYTES.end()).contains(&room.len());
        let peer =
            self.peers[rank].get().filter(|_| may_be_cut).ok_or_else(|| self.malformed(rank))?;
        let rest = slice_from_raw_parts_mut(
            room.cast::<u8>().wrapping_add(PIECE_BYTES),
            room.len() - PIECE_BYTES,
        );
        self.receive_bare(run, (rank, peer), rest, Expected::Data(rest))
    }
}
