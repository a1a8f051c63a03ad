//! Finding the memory for a message that has to be held.

use ucr_transports::lane::Violation;

use super::Inbox;
use crate::allocation;
use crate::log::log;
use crate::proto::connection::Connection;
use crate::proto::credit::Cost;
use crate::proto::id::Space;
use crate::proto::ops::Received;
use crate::proto::tag::arrival::{self, Arrival, Contents, MAX_ACTIVE_HEADER, Pool};

/// Buffers are rounded up for reuse while fewer messages are held. A long queue wastes nothing.
const MOST_ROUNDED: usize = 256;
const BALLAST_BYTES: usize = 32 << 10;

impl Inbox {
    /// Charges a message to its sender, and makes room for `room` bytes that start with its header.
    #[inline(always)]
    pub(in crate::proto::tag) fn admit(
        &mut self,
        conn: &mut Connection,
        space: Space,
        info: Received,
        cost: Cost,
        room: usize,
    ) -> Result<Arrival, Violation> {
        if arrival::header_len(space, info.tag) > room.min(MAX_ACTIVE_HEADER) {
            return Err(Violation("a message has a wrong length"));
        }
        conn.credit.hold(&mut self.budget, cost)?;
        match self.pool.take(space, info, cost, room) {
            Some(arrival) => Ok(arrival),
            None => self.allocate(conn, Contents::new(space, info.copied(), cost), room),
        }
    }

    /// The budget has made sure of this memory, but the application may have taken it since.
    #[inline(never)]
    fn allocate(
        &mut self,
        conn: &mut Connection,
        contents: Contents,
        room: usize,
    ) -> Result<Arrival, Violation> {
        let (is_short_queue, cost) = (self.budget.messages() < MOST_ROUNDED, contents.cost);
        let has_place = self.ballast.try_reserve_exact(BALLAST_BYTES).is_ok()
            && (is_short_queue || self.reserve(contents.space));
        let size = if is_short_queue { Pool::size_for(room) } else { room.max(Pool::size_for(0)) };
        if let Some(arrival) = contents.allocate(size).filter(|_| has_place) {
            return Ok(arrival);
        }
        (self.ballast, self.pool) = Default::default();
        conn.credit.let_go(&mut conn.wire, &mut self.budget, cost);
        let error = conn.wire.attribute(&allocation::refusal(room));
        log!(warn, "{error}");
        // The first fault is the one that counts.
        conn.wire.fail_with(error);
        Err(Violation("its message found no memory"))
    }

    /// Makes sure that a long queue can grow, also by messages that come from the pool.
    fn reserve(&mut self, space: Space) -> bool {
        match space {
            Space::Active => self.active.reserve(MOST_ROUNDED),
            _ => self.held[space.index()].reserve(MOST_ROUNDED),
        }
    }
}
