//! One receive's part in the copying of its message.

use std::ops::Range;

use ucr_transports::bulk::{Direction, Invitation, Moved};

use super::Offered;
use crate::allocation::Promise;
use crate::proto::connection::Connection;
use crate::proto::frames::{Copied, Invite};
use crate::proto::id::OpId;
use crate::proto::methods::{MethodId, Order};
use crate::proto::ops::Op;
use crate::proto::tag::split::Chunks;
use crate::proto::tag::tuner::Route;

/// A receive whose payload is on its way.
pub(super) struct Inbound {
    pub op: OpId,
    /// `None` if the payload comes in frames without being asked for.
    pub offered: Option<Offered>,
    /// `None` while it waits for its turn.
    pub route: Option<Route>,
    /// The tuner chose the route, and wants to know how long it takes.
    pub is_timed: bool,
    /// The method by which this side reads, and whether it still can.
    pub reader: Option<MethodId>,
    pub is_reading: bool,
    /// The bytes that a device is moving just now.
    pub moving: Option<usize>,
    /// Bytes that nobody has copied yet, as far as the receiver knows.
    pub missing: Range<usize>,
    pub chunks: Chunks,
    /// The invitation to the sender while it is open.
    pub invitation: Option<Invitation>,
    /// The first chunk was left out of it, and has not been read yet.
    pub holds_chunk: bool,
    /// Once that is closed: the sender took the bytes from here on.
    pub taken: usize,
    /// `missing` is coming in frames.
    pub is_streaming: bool,
    /// The bytes that this side has read, and that the sender has written.
    pub read: usize,
    pub written: usize,
    /// What `read` was when the sender was told that this side had copied its part.
    pub reported: Option<usize>,
    /// The end of what this side has copied out of the sender's memory, or has tried to.
    pub touched: usize,
    /// The receive has been given back, and its message is for this keeper.
    pub keeper: Option<OpId>,
    /// What is still to be touched of memory that the library has allocated for it.
    pub promise: Promise,
}

impl Inbound {
    pub fn new(op: OpId, len: usize, offered: Option<Offered>) -> Self {
        let is_streaming = offered.is_none();
        Self {
            op,
            offered,
            route: None,
            is_timed: false,
            reader: None,
            is_reading: false,
            moving: None,
            missing: 0..len,
            chunks: Chunks::LONGEST,
            invitation: None,
            holds_chunk: false,
            taken: len,
            is_streaming,
            read: 0,
            written: 0,
            reported: None,
            touched: 0,
            keeper: None,
            promise: Promise::default(),
        }
    }

    pub fn is_tentative(&self) -> bool {
        self.offered.as_ref().is_some_and(|offered| offered.is_tentative)
    }

    /// Whether the sender holds a chunk that it has not reported written.
    pub fn is_exposed(&self) -> bool {
        self.taken < self.missing.end
    }

    /// The end of what is this side's to read.
    pub fn own_end(&self) -> usize {
        self.taken.min(self.missing.end)
    }

    /// Stops the sender from taking more chunks, and notes which it has taken.
    pub fn close_invitation(&mut self, conn: &mut Connection) {
        if let Some(invitation) = self.invitation.take()
            && let Some(copier) = conn.methods.shared_copy()
        {
            let first = usize::from(copier.close(conn.wire.lane(), invitation));
            self.taken = self.chunks.start_of(first).clamp(self.missing.start, self.missing.end);
        }
    }

    /// Whether the sender had left its memory alone while this side read it.
    pub fn is_intact(&self, conn: &mut Connection) -> bool {
        let read_from = self.reader.zip(self.offered.as_ref());
        read_from.is_none_or(|(reader, offered)| {
            conn.methods.is_intact(conn.wire.lane(), reader, &offered.descriptions)
        })
    }

    /// Tells the sender if all that it has not taken is here, after which it may reuse its memory.
    pub fn report_own_part(&mut self, conn: &mut Connection) {
        if let (Some(offered), Some(reader), None) = (&self.offered, self.reader, self.reported)
            && self.missing.start == self.taken
            && self.is_intact(conn)
        {
            conn.wire.send(Copied { send: offered.send, read: self.read, method: reader.costs.id });
            self.reported = Some(self.read);
        }
    }

    /// With `keeps_first`, the first chunk is this side's without being taken.
    pub fn invite(
        &mut self,
        conn: &mut Connection,
        target: *mut [u8],
        chunks: Chunks,
        keeps_first: bool,
    ) -> Option<()> {
        let (len, send) = (self.missing.end, self.offered.as_ref()?.send);
        let (first, later) = (chunks.first.try_into().ok()?, chunks.later.try_into().ok()?);
        let offered = u16::from(keeps_first)..chunks.count(len) as u16;
        // SAFETY: the receive does not end while it is exposed, unless the sender has been shut out.
        let invitation = unsafe {
            conn.methods.shared_copy()?.invite(conn.wire.lane(), target.cast(), offered)
        }?;
        (self.invitation, self.chunks, self.holds_chunk) = (Some(invitation), chunks, keeps_first);
        conn.wire.send(Invite { send, receive: self.op, len, first, later, invitation });
        Some(())
    }

    /// Reads the next bytes, up to `most`, or starts to.
    pub fn read_next(&mut self, conn: &mut Connection, op: &mut Op, most: usize) {
        let (Some(reader), Some(offered)) = (self.reader, &self.offered) else { return };
        if self.read > 0 && !self.is_intact(conn) {
            // The rest would be read in vain, and could bring back pages that the sender has freed.
            self.is_reading = false;
            return;
        }
        let (start, len) = (self.missing.start, most.min(self.own_end() - self.missing.start));
        let order = Order {
            op: self.op,
            direction: Direction::Read,
            remote: &offered.descriptions,
            pieces: &op.memory().pieces(start, len),
            is_one_allocation: false,
        };
        self.touched = self.touched.max(start + len);
        // SAFETY: the pieces are the receive's, which does not end while they are moving.
        match unsafe { conn.methods.transfer(conn.wire.lane(), reader, order) } {
            Moved::Done(len) => (self.read, self.missing.start) = (self.read + len, start + len),
            Moved::Started(len) => self.moving = Some(len),
            Moved::Refused => self.is_reading = false,
        }
    }
}
