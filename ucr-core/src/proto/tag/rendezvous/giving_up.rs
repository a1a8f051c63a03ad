//! What becomes of a transfer whose receive is dropped, or reaches its deadline.

use super::{Offered, Receiver};
use crate::proto::connection::Connection;
use crate::proto::frames::Rewind;
use crate::proto::id::OpId;
use crate::proto::ops::{Ops, Stage};
use crate::proto::tag::salvage::{self, Kept};
use crate::proto::wire::Wire;

/// What a turn copies of a message that has arrived for a receive that was given up.
const STEP_BYTES: usize = if cfg!(test) { 4 << 10 } else { 1 << 20 };

/// Such a message on its way to its keeper, which it takes in steps so that every turn stays short.
pub(super) struct Handover {
    keeper: OpId,
    step: Step,
}

enum Step {
    /// Out of the memory of this receive, which ends after that.
    Leaving(OpId, Vec<u8>),
    /// On to the next receive, if one is waiting already.
    Passing(Kept),
}

impl Receiver {
    /// Starts to pass on the message of a receive that has it whole, and was given up.
    pub(super) fn hand_over(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        id: OpId,
        keeper: OpId,
    ) {
        let op = ops.at(id);
        let len = op.info().len.min(op.memory().len());
        let step = match op.product() {
            Some(_) => salvage::keep(op, None).map(Step::Passing),
            None => salvage::room_for(len).map(|bytes| Step::Leaving(id, bytes)),
        };
        match step {
            Ok(Step::Leaving(..)) => op.set_stage(Stage::Keeping { heir: None }),
            _ => ops.complete_receive(id),
        }
        match step {
            Ok(step) => self.handovers.push_back(Handover { keeper, step }),
            Err(error) => salvage::settle(ops, keeper, Err(error)),
        }
        conn.wire.note_work();
    }

    /// Takes the next step of the oldest handover.
    #[cold]
    pub(super) fn continue_handovers(&mut self, conn: &mut Connection, ops: &mut Ops) {
        let Some(Handover { keeper, step }) = self.handovers.pop_front() else { return };
        conn.wire.note_work();
        let step = match step {
            Step::Leaving(id, mut bytes) => {
                let op = ops.at(id);
                let left = op.info().len.min(op.memory().len()) - bytes.len();
                op.memory().gather(bytes.len(), left.min(STEP_BYTES), &mut bytes);
                if left > STEP_BYTES {
                    Step::Leaving(id, bytes)
                } else {
                    ops.complete_receive(id);
                    Step::Passing(bytes.into())
                }
            }
            Step::Passing(mut kept) => {
                if !kept.pass_ahead(ops, keeper, STEP_BYTES) {
                    return salvage::settle(ops, keeper, Ok(kept));
                }
                Step::Passing(kept)
            }
        };
        self.handovers.push_front(Handover { keeper, step });
    }

    /// Has the rest of a receive's transfer go to a keeper, which is returned.
    pub fn salvage(&mut self, wire: &Wire, ops: &mut Ops, id: OpId) -> Option<OpId> {
        self.find(wire, ops, id)?;
        let keeper = salvage::create_keeper(ops);
        self.find(wire, ops, id)?.0.keeper = Some(keeper);
        Some(keeper)
    }

    /// Moves the transfer of a receive that nothing else writes into memory of its own, so that the
    /// caller's is free at once. It fails only for want of memory.
    pub fn detach(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) -> Option<()> {
        let Some((inbound, op)) = self.find(&conn.wire, ops, id) else { return Some(()) };
        let len = op.memory().len().min(op.info().len);
        let kept =
            Kept::with_room(len, |bytes| op.memory().gather(0, inbound.missing.start, bytes))?;
        if !inbound.is_intact(conn) {
            op.memory().wipe(inbound.touched);
        }
        kept.become_memory_of(op);
        Some(())
    }

    /// Drops the transfer of a receive if that is tentative, and returns what the sender has offered.
    /// The receive is then the caller's to end.
    pub fn rewind(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) -> Option<Offered> {
        let (inbound, op) = self.find(&conn.wire, ops, id).filter(|(it, _)| it.is_tentative())?;
        if !inbound.is_intact(conn) {
            op.memory().wipe(inbound.touched);
        }
        let inbound = self.remove(conn, op)?;
        let sixteenths = inbound.missing.start / inbound.missing.end.div_ceil(16).max(1);
        let offered = inbound.offered?;
        // A withdrawal that has come meanwhile has been ignored, so the sender is always told.
        conn.wire.request(Rewind { send: offered.send });
        Some(Offered { wasted: offered.wasted.saturating_add(sixteenths.max(1) as u8), ..offered })
    }
}
