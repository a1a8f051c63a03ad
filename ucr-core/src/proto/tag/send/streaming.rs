//! Sending the bytes of an announced message in frames, when its receive asks for them.

use std::ops::Range;

use ucr_transports::frame::Sent;
use ucr_transports::lane::Violation;

use super::{Sender, Step, Stream, next_frame_len};
use crate::proto::connection::Connection;
use crate::proto::frames::{Data, Failure, Fetch, Handled};
use crate::proto::ops::{Op, Ops};
use crate::proto::wire::Wire;

impl Sender {
    /// With `is_one_way`, no large message is coming from the peer meanwhile.
    pub fn on_fetch(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        fetch: Fetch,
        is_one_way: bool,
    ) -> Handled {
        let (Fetch { receive, is_tentative, .. }, range) = (fetch, fetch.start..fetch.end);
        let Some((send, op)) = self.find(&conn.wire, ops, fetch.send) else {
            if !range.is_empty() {
                conn.wire.refuse(receive, Failure::Withdrawn);
            }
            return Ok(());
        };
        let len = op.info().len;
        if !matches!(send.step, Step::Announced | Step::Helping(_)) || range.end > len {
            return Err(Violation("it asked for bytes that were not offered"));
        }
        send.count_copies(conn, fetch.method, fetch.read.min(len));
        send.step = Step::Streaming(receive);
        if len >= self.eager_below {
            // In an exchange, staging would hold up the answer to the peer's own announcement.
            self.expects_frames = range == (0..len) && is_one_way;
        }
        if range.is_empty() {
            self.finish(conn, ops, fetch.send, None);
        } else {
            self.streams.push_back(Stream { send: fetch.send, receive, range, is_tentative });
            conn.wire.note_work();
        }
        Ok(())
    }

    /// Copies the first frame of an announced send while its receiver decides.
    pub(super) fn stage(&mut self, wire: &mut Wire, op: &mut Op) {
        let id = op.id();
        if let Some(payload) = op.memory().as_slice() {
            let len = next_frame_len(wire, payload.len());
            self.staged = wire.lane().stage(&payload[..len]).then_some((id, len));
        }
    }

    /// Sends the next frame of the oldest range that a receive has asked for.
    pub(super) fn stream(&mut self, conn: &mut Connection, ops: &mut Ops) -> Option<()> {
        let Stream { send: id, receive, range: Range { start, end }, is_tentative } =
            *self.streams.front()?;
        let len = next_frame_len(&conn.wire, end - start);
        let is_staged = start == 0 && self.staged.take() == Some((id, len));
        let Some(op) = ops.pending(id) else { return self.streams.pop_front().map(drop) };
        let bytes = match op.memory().read(start, len, false) {
            Ok(bytes) => bytes,
            Err(why) => return self.do_without(conn, ops, id, why).map(drop),
        };
        let header = Data::OfMessage(receive).header();
        let sent = match is_staged && conn.wire.offer_staged(header) {
            true => Sent::Gone,
            false => conn.wire.offer(header, &[], bytes)?,
        };
        conn.meter.frames().sent += bytes.len() as u64;
        conn.delivery.count_sent(bytes.len());
        if start + bytes.len() < end {
            self.streams.front_mut()?.range.start += bytes.len();
            return Some(());
        }
        self.streams.pop_front();
        match is_tentative {
            true => self.find(&conn.wire, ops, id)?.0.step = Step::Announced,
            false => self.on_left(conn, ops, id, sent),
        }
        Some(())
    }
}
