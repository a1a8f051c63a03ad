//! Held messages whose payload waits at the sender, and what that sender says of them later.

use ucr_transports::bulk::Descriptions;
use ucr_transports::frame::Frame;
use ucr_transports::lane::Violation;

use super::{Inbox, Source, fill};
use crate::proto::connection::{Connection, Whereabouts};
use crate::proto::credit::Cost;
use crate::proto::frames::{Announce, Awaited, Failure, Fetch, Handled, Withdraw};
use crate::proto::id::{OpId, PeerId, Space};
use crate::proto::ops::{Ops, Received};
use crate::proto::tag::arrival::{self, Arrival, Payload};

impl Inbox {
    #[inline]
    pub fn on_announce(
        &mut self,
        from: Source,
        ops: &mut Ops,
        announce: Announce,
        mut frame: Frame,
    ) -> Handled {
        let Announce { tag, send, len, space, helps, is_carried } = announce;
        let (header_len, room) = (arrival::header_len(space, tag), frame.remaining());
        if len > isize::MAX as usize
            || room > header_len + Descriptions::MOST_BYTES
            || is_carried && room != header_len + len
        {
            return Err(Violation("a message has a wrong length"));
        }
        let info = Received { tag, len, source: from.conn.wire.id() };
        if is_carried && let Some(id) = self.take_receive(space, info) {
            self.fill_carried(from.conn, ops, (send, id), (info, frame));
            return Ok(());
        }
        let mut arrival = self.admit(from.conn, space, info, Cost::announcement(room), room)?;
        frame.take_onto(&mut arrival.bytes, room);
        arrival.payload = Payload::Announced { send, helps, wasted: 0, is_carried };
        self.accept(from, ops, arrival);
        Ok(())
    }

    /// Gives a payload that has come with its announcement to a receive that was waiting.
    #[inline(always)]
    fn fill_carried(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        (send, receive): (OpId, OpId),
        (info, frame): (Received, Frame),
    ) {
        match fill(ops, receive, info, frame) {
            true => conn.wire.request(Fetch::nothing(send, receive)),
            false => conn.wire.refuse(send, Failure::Refused),
        }
        conn.meter.frames().received += info.len as u64;
        conn.credit.repay(&mut conn.wire, &mut self.budget, Cost::announcement(info.len));
    }

    /// Takes a message, unless a receive, a claim or a handler has been given it.
    fn take_at(&mut self, source: PeerId, at: Whereabouts) -> Option<Arrival> {
        let held = match at.space {
            Space::Active => self.active.all(),
            space => &mut self.held[space.index()],
        };
        held.take_aged(at.age, at.tag, source)
    }

    pub fn on_withdraw(&mut self, conn: &mut Connection, ops: &mut Ops, frame: Withdraw) {
        let at = conn.announced.get(&frame.send.0);
        if let Some(arrival) = at.and_then(|&at| self.take_at(conn.wire.id(), at)) {
            self.discard(conn, ops, arrival, Failure::Withdrawn);
        }
    }

    /// Notes a message whose sender waits for it at the end of a scope.
    pub fn on_awaited(&mut self, conn: &Connection, Awaited { send }: Awaited) {
        // A stranger may not make this worker allocate whatever it announces.
        let may_be_taken_in =
            |at: &&Whereabouts| at.space == Space::User && !conn.identity.is_stranger;
        let Some(&at) = conn.announced.get(&send.0).filter(may_be_taken_in) else { return };
        if self.awaited.len() == self.awaited.capacity() {
            let held = &self.held[Space::User.index()];
            self.awaited.sort_unstable_by_key(|(_, at)| at.age);
            self.awaited.dedup_by_key(|(_, at)| at.age);
            self.awaited.retain(|&(source, at)| held.has_aged(at.age, at.tag, source));
            self.awaited.reserve(self.awaited.len());
        }
        self.awaited.push((conn.wire.id(), at));
    }

    /// Takes the next such message out of matching.
    pub fn take_awaited(&mut self) -> Option<Arrival> {
        loop {
            let (source, at) = self.awaited.pop()?;
            if let Some(arrival) = self.take_at(source, at) {
                return Some(arrival);
            }
        }
    }

    /// Drops the announcements of a peer that has left with their payloads, if the budget is full.
    /// Otherwise each further peer would leave its minimum of credit behind.
    pub fn drop_lost(&mut self, conn: &mut Connection, ops: &mut Ops) {
        let mut lost: Vec<_> = std::mem::take(&mut conn.announced).into_values().collect();
        if self.budget.is_crowded() {
            // An announcement has to keep a later message from passing for its own.
            lost.retain(|at| at.age > conn.newest_whole);
            lost.sort_unstable_by_key(|at| at.age);
            for at in lost {
                let arrival = self.take_at(conn.wire.id(), at);
                arrival.into_iter().for_each(|it| self.discard(conn, ops, it, Failure::Refused));
            }
        }
    }
}
