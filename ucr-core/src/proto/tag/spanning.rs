//! Receiving an eager message that spans frames.
//!
//! Its sender begins no other message meanwhile. So if no receive is waiting at its first frame, it
//! can be put together aside, and enter matching when it is whole.

use ucr_transports::frame::Frame;
use ucr_transports::lane::Violation;

use super::arrival::{self, Arrival};
use super::inbox::{Inbox, Source};
use crate::error::{Error, ErrorKind};
use crate::proto::connection::Connection;
use crate::proto::credit::Cost;
use crate::proto::frames::{Begin, Cut, Handled};
use crate::proto::id::{OpId, Space};
use crate::proto::ops::{Ops, Received};
use crate::proto::wire::Wire;

enum Place {
    Receive(OpId),
    Aside(Arrival),
}

/// The message that one peer has begun, and how many of its bytes are still to come.
#[derive(Default)]
pub struct Spanning(Option<(Place, usize)>);

#[cold]
pub fn withdrawn(wire: &Wire) -> Error {
    wire.error(
        ErrorKind::Cancelled,
        "the sender took the message back: it cancelled it, or panicked",
    )
}

impl Spanning {
    pub fn on_begin(
        &mut self,
        from: Source,
        inbox: &mut Inbox,
        ops: &mut Ops,
        (begin, mut frame): (Begin, Frame),
    ) -> Handled {
        let (Begin { tag, len, space }, header_len) = (begin, frame.remaining());
        if self.0.is_some()
            || header_len != arrival::header_len(space, tag)
            || !(1..=isize::MAX as usize).contains(&len)
        {
            return Err(Violation("a message has a wrong length"));
        }
        let Source { conn, receiver } = from;
        let (info, cost) =
            (Received { tag, len, source: conn.wire.id() }, Cost::eager(header_len + len));
        let place = if let Some(id) = inbox.take_receive(space, info) {
            let age = ops.next_age();
            if ops.match_with(id, info, age) {
                receiver.accept(&mut conn.wire, ops.at(id), None);
            }
            conn.credit.repay(&mut conn.wire, inbox.budget(), cost);
            Place::Receive(id)
        } else {
            let mut arrival = inbox.admit(conn, space, info, cost, header_len + len)?;
            frame.take_onto(&mut arrival.bytes, header_len);
            Place::Aside(arrival)
        };
        self.0 = Some((place, len));
        Ok(())
    }

    /// Where a lane may put the next bytes without a copy.
    pub fn landing(&self, from: Source, ops: &mut Ops) -> Option<*mut [u8]> {
        let Some((Place::Receive(id), _)) = self.0 else { return None };
        from.receiver.landing(&from.conn.wire, ops, id)
    }

    /// Counts `len` bytes that have been stored where [`Self::landing`] said.
    pub fn on_landed(&mut self, from: Source, inbox: &mut Inbox, ops: &mut Ops, len: usize) {
        if let Some((Place::Receive(id), _)) = self.0 {
            from.receiver.on_landed(from.conn, ops, id, len);
            self.advance(from, inbox, ops, len);
        }
    }

    pub fn on_data(
        &mut self,
        from: Source,
        inbox: &mut Inbox,
        ops: &mut Ops,
        mut frame: Frame,
    ) -> Handled {
        let len = frame.remaining();
        match &mut self.0 {
            Some((Place::Receive(id), left)) if len <= *left => {
                from.receiver.on_data(from.conn, ops, *id, frame)?
            }
            Some((Place::Aside(arrival), left)) if len <= *left => {
                frame.take_onto(&mut arrival.bytes, len)
            }
            _ => return Err(Violation("it sent more bytes than its message has")),
        }
        self.advance(from, inbox, ops, len);
        Ok(())
    }

    fn advance(&mut self, from: Source, inbox: &mut Inbox, ops: &mut Ops, len: usize) {
        let is_whole = |(_, left): &mut (Place, usize)| {
            *left -= len;
            *left == 0
        };
        match self.0.take_if(is_whole) {
            Some((Place::Receive(id), _)) => {
                from.conn.delivery.count_taken(1);
                from.receiver.finish(from.conn, ops, id, None);
            }
            Some((Place::Aside(arrival), _)) => {
                inbox.count_whole(from.conn, arrival.info.len);
                inbox.accept(from, ops, arrival);
            }
            None => {}
        }
    }

    pub fn on_cut(&mut self, from: Source, inbox: &mut Inbox, ops: &mut Ops, cut: Cut) {
        let error = withdrawn(&from.conn.wire);
        match self.0.take() {
            Some((Place::Receive(id), _)) => from.receiver.fail(from.conn, ops, id, error),
            Some((Place::Aside(arrival), _)) if cut.cancelled || arrival.space == Space::Active => {
                inbox.let_go(from.conn, arrival)
            }
            // Otherwise the next message would pass for this one.
            Some((Place::Aside(arrival), _)) => inbox.accept_failure(from, ops, arrival, error),
            None => {}
        }
    }

    /// Drops what has come of a message whose sender has ended.
    pub fn give_up(&mut self, conn: &mut Connection, inbox: &mut Inbox) {
        if let Some((Place::Aside(arrival), _)) = self.0.take() {
            inbox.let_go(conn, arrival);
        }
    }
}
