//! The sender's share in copying a large message: it writes chunks into the receiver's memory.

use smallvec::SmallVec;
use ucr_transports::bulk::{Chunk, MOST_WRITTEN};
use ucr_transports::lane::Violation;

use super::{Sender, Step};
use crate::proto::connection::Connection;
use crate::proto::frames::{Copied, Failure, Handled, Invite, Written};
use crate::proto::ops::Ops;
use crate::proto::tag::split::Chunks;
use crate::proto::wire::Wire;

/// Chunks of one message that the sender copies between two reports to the receiver.
const CHUNKS_PER_TURN: usize = 2;
/// Chunks of several messages are written in one call, whose fixed cost they then share. This takes two
/// halves of 1 MiB, even if they are cut unevenly.
const BATCH_BYTES: usize = 1280 << 10;

/// An invitation that is being acted on, within one call.
struct Help {
    invite: Invite,
    /// The memory of its send, which is pending.
    payload: *mut [u8],
    /// All from this offset on is written.
    from: usize,
    /// No chunk is left for this side.
    is_last: bool,
    accepts_copied: bool,
}

impl Help {
    fn report(&mut self, conn: &mut Connection, failure: u32) {
        let (receive, from, is_last) = (self.invite.receive, self.from, self.is_last);
        let report = |accepts_copied| Written { receive, from, failure, is_last, accepts_copied };
        let completes = is_last && failure == 0 && from < self.invite.len;
        // A send must outlast a report that waits for room: its process could exit with that.
        self.accepts_copied = completes && conn.wire.send_at_once(report(true));
        match self.accepts_copied {
            // The send may now end before the receive, so a flush has to ask after this frame.
            true => conn.delivery.count_sent(1),
            false => conn.wire.send(report(false)),
        }
    }
}

impl Sender {
    pub fn on_invite(&mut self, wire: &mut Wire, ops: &mut Ops, invite: Invite) -> Handled {
        let Some((send, op)) = self.find(wire, ops, invite.send) else {
            wire.refuse(invite.receive, Failure::Withdrawn);
            return Ok(());
        };
        let is_offered = op.memory().whole().is_some_and(|bytes| invite.len <= bytes.len());
        if send.step != Step::Announced || !is_offered || invite.first.min(invite.later) == 0 {
            return Err(Violation("it asked for help that was not offered"));
        }
        send.step = Step::Helping(invite.receive);
        self.invitations.push_back(invite);
        Ok(())
    }

    /// Every chunk that this side took has been reported by now. Unless the last report said that this
    /// frame would do, a `Fetch` follows.
    pub fn on_copied(&mut self, conn: &mut Connection, ops: &mut Ops, frame: Copied) {
        if let Some((send, op)) = self.find(&conn.wire, ops, frame.send)
            && send.accepts_copied
            && send.step == Step::Announced
        {
            send.count_copies(conn, frame.method, frame.read.min(op.info().len));
            self.expects_frames = false;
            self.finish(conn, ops, frame.send, None);
        }
    }

    /// Copies the next chunks of the oldest invitations, and reports them before the application gets
    /// its thread back, so that the receiver never waits for a sender that computes.
    pub fn help(&mut self, conn: &mut Connection, ops: &mut Ops) {
        let (mut batch, mut bytes) = (SmallVec::<[Help; MOST_WRITTEN]>::new(), 0_usize);
        while let Some(invite) = self.invitations.pop_front_if(|it| {
            bytes = bytes.saturating_add(it.first.max(it.later) as usize);
            batch.is_empty() || batch.len() < MOST_WRITTEN && bytes <= BATCH_BYTES
        }) {
            if let Some((_, op)) = self.find(&conn.wire, ops, invite.send)
                && let Some(payload) = op.memory().whole()
            {
                batch.push(Help {
                    invite,
                    payload,
                    from: invite.len,
                    is_last: false,
                    accepts_copied: false,
                });
            }
        }
        let (batch, mut failure) = (&mut batch[..], 0);
        for _ in 0..CHUNKS_PER_TURN {
            failure = write_chunks(conn, batch).err().unwrap_or(0);
            if batch.iter().all(|help| help.is_last) {
                break;
            }
        }
        batch.iter_mut().for_each(|help| help.report(conn, failure));
        for &Help { ref invite, from, is_last, accepts_copied, .. } in batch.iter().rev() {
            let Some((send, _)) = self.find(&conn.wire, ops, invite.send) else { continue };
            (send.written, send.accepts_copied) =
                (send.written + invite.len - from, accepts_copied);
            if !is_last {
                self.invitations.push_front(Invite { len: from, ..*invite });
            } else if matches!(send.step, Step::Helping(_)) {
                send.step = Step::Announced;
            }
        }
    }
}

/// Takes a chunk of each message that has one left, and writes them together. A failure ends all.
#[inline(always)]
fn write_chunks(conn: &mut Connection, batch: &mut [Help]) -> Result<(), u32> {
    let (mut copier, lane) = (conn.methods.shared_copy(), conn.wire.lane());
    let (mut chunks, mut places) = (SmallVec::<[_; MOST_WRITTEN]>::new(), [0; MOST_WRITTEN]);
    for (place, help) in batch.iter_mut().enumerate().filter(|(_, help)| !help.is_last) {
        let Invite { invitation, first, later, .. } = help.invite;
        let copier = copier.as_mut().filter(|_| help.from > 0);
        let left = copier.and_then(|copier| copier.take_back(lane, invitation));
        help.is_last = left.is_none_or(|left| left == 0);
        if left.is_some() {
            let offset =
                Chunks { first: first as usize, later: later as usize }.start_at(help.from - 1);
            // SAFETY: the memory of a pending send is readable.
            let payload = unsafe { &*help.payload };
            places[chunks.len()] = place;
            chunks.push(Chunk { invitation, offset, data: &payload[offset..help.from] });
        }
    }
    if let (Some(copier), [_, ..]) = (copier, &chunks[..]) {
        // SAFETY: a receiver in this process keeps its memory until the chunks that were taken are
        // reported, or this side has been shut out.
        unsafe { copier.write(lane, &chunks) }
            .inspect_err(|_| batch.iter_mut().for_each(|help| help.is_last = true))?;
    }
    chunks.iter().zip(places).for_each(|(chunk, place)| batch[place].from = chunk.offset);
    Ok(())
}
