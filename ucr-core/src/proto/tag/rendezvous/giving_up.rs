//! What becomes of a transfer whose receive is dropped, or reaches its deadline.

use super::{Offered, Receiver};
use crate::proto::connection::Connection;
use crate::proto::frames::Rewind;
use crate::proto::id::OpId;
use crate::proto::ops::Ops;
use crate::proto::tag::salvage::{self, Kept};
use crate::proto::wire::Wire;

impl Receiver {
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
