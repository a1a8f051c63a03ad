//! What the owner's answers and a device's completions do to the operations in flight.

use ucr_transports::bulk::{Direction, Ending};
use ucr_transports::frame::Frame;
use ucr_transports::lane::Violation;

use super::direct::direction;
use super::{Operation, Origin, Step};
use crate::error::ErrorKind;
use crate::proto::connection::Connection;
use crate::proto::frames::{Handled, PutsCounted, Reply};
use crate::proto::id::OpId;
use crate::proto::ops::{Op, Ops};
use crate::proto::rma::access::Action;
use crate::proto::rma::opened::{BORROWED, denied};
use crate::proto::wire::Wire;

impl Origin {
    pub fn on_puts_counted(
        &mut self,
        conn: &mut Connection,
        PutsCounted { denied: count }: PutsCounted,
    ) {
        let Some(batch) = self.counted_batches.pop_front() else { return };
        self.in_flight -= 1;
        let error = (count > 0).then(|| {
            // A count does not tell why.
            let error = denied(&mut conn.wire);
            error.reworded(format!("{error}; or {BORROWED}"))
        });
        self.end(conn, batch.serial, error);
    }

    pub fn on_transferred(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        id: OpId,
        ending: Ending,
    ) {
        let Some((it, op)) = self.find(&conn.wire, ops, id) else { return };
        let Some(method) = it.device.take() else { return };
        let is_put = direction(it.action) == Some(Direction::Write);
        if ending == Ending::Done && std::mem::take(&mut it.moved) == op.memory().len() {
            method.count(&mut conn.meter, is_put, op.memory().len());
            return self.finish(conn, ops, id, None);
        }
        method.count_fallback(&mut conn.meter);
        // The window may be revoked, and each further attempt would break the link again.
        it.grant.forget_descriptions();
        (it.moved, it.is_in_doubt) = (0, is_put && ending != Ending::Untouched);
        // The owner judges a put by its consecutive frames, so this one must not cut into another.
        let front = self.steps.front().and_then(|step| match *step {
            Step::Operation(front) => Some(front),
            _ => None,
        });
        let is_begun =
            front.and_then(|id| self.find(&conn.wire, ops, id)).is_some_and(|it| it.0.moved > 0);
        self.steps.insert(is_begun.into(), Step::Operation(id));
    }

    /// A get that has asked for frames.
    fn find_get<'a>(
        &mut self,
        wire: &Wire,
        ops: &'a mut Ops,
        id: OpId,
    ) -> Option<(&mut Operation, &'a mut Op)> {
        let asks = |it: &Operation| {
            it.is_issued && it.device.is_none() && matches!(it.action, Action::Get)
        };
        self.find(wire, ops, id).filter(|(it, _)| asks(it))
    }

    /// Where a lane may put the next bytes for a get without a copy.
    pub fn landing(&mut self, wire: &Wire, ops: &mut Ops, id: OpId) -> Option<*mut [u8]> {
        self.find_get(wire, ops, id).map(|(get, op)| op.memory().run(get.moved, usize::MAX))
    }

    /// Counts `len` bytes that have been stored where [`Self::landing`] said.
    pub fn on_landed(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId, len: usize) {
        let Some((get, op)) = self.find_get(&conn.wire, ops, id) else { return };
        conn.meter.frames().received += len as u64;
        get.moved += len;
        if get.moved == op.memory().len() {
            self.finish(conn, ops, id, None);
        }
    }

    pub fn on_data(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        id: OpId,
        frame: Frame,
    ) -> Handled {
        // The news of a get's failure can overtake its frames.
        let Some((get, op)) = self.find_get(&conn.wire, ops, id) else { return Ok(()) };
        let len = frame.remaining();
        if len > op.memory().len() - get.moved {
            return Err(Violation("it sent more bytes than were asked for"));
        }
        op.memory().store(get.moved, frame);
        self.on_landed(conn, ops, id, len);
        Ok(())
    }

    pub fn on_reply(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        Reply { op: id, value }: Reply,
    ) {
        let Some((it, op)) = self.find(&conn.wire, ops, id) else { return };
        let text = "outcome unknown: the link failed during a put, which may have landed in whole or \
                    in part. It is not repeated, since that could overwrite a newer write";
        let error = it.is_in_doubt.then(|| conn.wire.error(ErrorKind::OutcomeUnknown, text));
        op.set_value(value);
        self.finish(conn, ops, id, error);
    }
}
