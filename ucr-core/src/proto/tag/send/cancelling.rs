//! Ending sends before their time: on a cancellation, a panic, or the end of the connection.

use super::{Sender, Step, interrupted};
use crate::error::Error;
use crate::proto::connection::Connection;
use crate::proto::frames::{Awaited, Cut, Failure, Rewind, Withdraw};
use crate::proto::id::OpId;
use crate::proto::memory::Memory;
use crate::proto::ops::{self, Ops};
use crate::proto::trim::IN_USE;
use crate::proto::wire::Wire;

impl Sender {
    /// Whether it is up to a receive to go on with this send.
    pub fn is_announced(&mut self, wire: &Wire, ops: &mut Ops, id: OpId) -> bool {
        self.find(wire, ops, id).is_some_and(|(send, _)| send.step == Step::Announced)
    }

    /// Cancels a send if the peer has not acted on it. It ends as cancelled only if that is sure.
    ///
    /// With `now` it ends at once in any case, and may still arrive, but only whole.
    pub fn cancel(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId, now: bool) {
        let Some((send, _)) = self.find(&conn.wire, ops, id) else { return };
        // Asking once is enough, and more would fill the lane to a peer that computes.
        let is_first = !std::mem::replace(&mut send.is_cancelled, true);
        if is_first && send.step == Step::Announced {
            conn.wire.request(Withdraw { send: id });
        }
        if now || send.step == Step::Queued {
            self.take_back(conn, ops, id, ops::cancelled());
        }
        // Behind a send that cannot leave, those that were cancelled would pile up for ever.
        if self.queue.len() > 2 * self.table.len() + IN_USE {
            let first = self.queue.front().copied();
            self.queue.retain(|&id| Some(id) == first || ops.pending(id).is_some());
        }
    }

    /// The receiver holds the announcement again, and has forgotten what was said of it.
    pub fn on_rewind(&mut self, wire: &mut Wire, ops: &mut Ops, Rewind { send: id }: Rewind) {
        let Some((send, _)) = self.find(wire, ops, id) else { return };
        if let Step::Announced | Step::Streaming(_) = send.step {
            send.step = Step::Announced;
            if send.is_cancelled {
                wire.send(Withdraw { send: id });
            } else if send.is_awaited {
                wire.send(Awaited { send: id });
            }
            self.streams.retain(|stream| stream.send != id);
        }
    }

    /// Frees the memory of a send whose caller is unwinding. Later messages may still go, so its
    /// receiver gets an error in its place. True if the send goes on without its memory.
    pub fn interrupt(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) -> bool {
        match self.find(&conn.wire, ops, id) {
            Some((send, _)) if send.is_cancelled => self.cancel(conn, ops, id, true),
            Some((send, op)) if send.step == Step::Queued => {
                (send.step, send.described, *op.memory()) = (Step::Lost, None, Memory::EMPTY);
                ops.lend(id, 0);
                return true;
            }
            _ => self.take_back(conn, ops, id, interrupted()),
        }
        false
    }

    /// Fails a send at once. Its announcement stays with the peer, whose receive for it fails.
    pub(super) fn take_back(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        id: OpId,
        error: Error,
    ) {
        let Some((send, _)) = self.find(&conn.wire, ops, id) else { return };
        match send.step {
            Step::Helping(receive) | Step::Streaming(receive) => {
                conn.wire.refuse(receive, Failure::Withdrawn)
            }
            Step::Spanning(sent) => conn.wire.send(Cut { sent, cancelled: send.is_cancelled }),
            _ => {}
        }
        if matches!(send.step, Step::Announced | Step::Helping(_) | Step::Streaming(_)) {
            let exposures = send.described.as_mut().map_or(&mut [][..], |it| &mut it.1);
            conn.methods.withdraw(conn.wire.lane(), exposures);
        }
        self.finish(conn, ops, id, Some(error));
    }

    /// Tells the receiver that a scope's end waits for this send. False if it is not announced yet.
    pub fn tell_awaited(&mut self, wire: &mut Wire, ops: &mut Ops, id: OpId) -> bool {
        let Some((send, _)) = self.find(wire, ops, id) else { return true };
        if send.step == Step::Announced {
            wire.request(Awaited { send: id });
        }
        send.is_awaited = send.step != Step::Queued;
        send.is_awaited
    }

    /// Fails the sends because the connection ends, and tells whether there were any. Those that the
    /// lane has buffered are left to it unless `all`.
    pub fn fail_all(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        error: &Error,
        all: bool,
    ) -> bool {
        let failing = self.table.iter().filter(|(_, send)| all || send.step != Step::Buffered);
        let mut failing: Vec<_> =
            failing.map(|(_, it)| (it.serial, it.op.0, it.is_cancelled)).collect();
        failing.sort_unstable();
        for &(_, id, is_cancelled) in &failing {
            if !is_cancelled {
                conn.delivery.note_cut_short();
            }
            match all {
                true => self.finish(conn, ops, OpId(id), Some(error.clone())),
                false => self.take_back(conn, ops, OpId(id), error.clone()),
            }
        }
        !failing.is_empty()
    }
}
