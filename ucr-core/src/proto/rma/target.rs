//! One-sided operations at a window's owner. Every frame shows the key, and is checked against it.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::{Ordering, fence};

use ucr_transports::copy::copy_unsynchronized;
use ucr_transports::frame::Frame;
use ucr_transports::lane::Violation;

use super::access::{self, Access, MAX_BLOCKS};
use super::admission::Admission;
use super::windows::{Exposed, Reachable};
use crate::proto::connection::Connection;
use crate::proto::frames::{
    CountPuts, Data, Failure, Get, GetRange, Handled, Put, PutsCounted, Reply, Update,
};
use crate::proto::id::OpId;
use crate::proto::tag::send::next_frame_len;
use crate::proto::trim::Trim;
use crate::proto::wire::Wire;

/// Other peers get their turn after this many frames.
const FRAMES_PER_TURN: usize = 16;

/// A range of a window that a get has asked for.
struct Stream {
    key: u128,
    get: OpId,
    range: Range<usize>,
}

/// What one peer has asked of this worker's windows.
#[derive(Default)]
pub struct Target {
    streams: VecDeque<Stream>,
    /// Puts without a reply that have taken effect since the peer last asked.
    counted_puts: u64,
    last_denied: Option<OpId>,
    /// The put of which a frame has been refused, and further ones are to come.
    broken_put: Option<OpId>,
    admission: Admission,
}

/// The address of a range in the window that a key has opened, if it has opened one.
fn reach(
    window: Option<&Exposed>,
    access: Access,
    offset: usize,
    len: usize,
) -> Result<*mut u8, Failure> {
    window.ok_or(Failure::Denied)?.reach(access, offset, len)
}

impl Target {
    pub fn is_idle(&self) -> bool {
        self.streams.is_empty() && self.admission.is_idle()
    }

    /// The windows that the peer opens, and their moves.
    pub fn admission(&mut self) -> &mut Admission {
        &mut self.admission
    }

    pub fn on_put(
        &mut self,
        conn: &mut Connection,
        windows: Reachable,
        put: Put,
        mut frame: Frame,
    ) {
        let (window, len) = (windows.get(put.key), frame.remaining());
        // The owner's slice refuses only some frames, and the last must not make a success of the put.
        let window = window.filter(|_| self.broken_put != Some(put.op));
        let target = match reach(window.as_deref(), Access::WRITE, put.offset, len) {
            Ok(target) => target,
            Err(why) => {
                self.broken_put = (!put.is_last).then_some(put.op);
                if put.wants_reply {
                    self.deny(&mut conn.wire, put.op, why);
                }
                return;
            }
        };
        // Orders this put after earlier ones for peers that map the window and fence after reading.
        fence(Ordering::Release);
        // SAFETY: the range lies in a window that is not revoked, to which no reference exists.
        unsafe { frame.take_into(target, len) };
        conn.meter.frames().received += len as u64;
        match (put.is_last, put.wants_reply) {
            (true, true) => conn.wire.send(Reply { op: put.op, value: 0 }),
            (true, false) => self.counted_puts += 1,
            (false, _) => {}
        }
    }

    /// Fails an operation once, however many frames it has. The origin then counts none of its ranges
    /// any more, so neither may this side.
    fn deny(&mut self, wire: &mut Wire, op: OpId, why: Failure) {
        while self.streams.pop_front_if(|stream| stream.get == op).is_some() {}
        while self.streams.pop_back_if(|stream| stream.get == op).is_some() {}
        if self.last_denied.replace(op) != Some(op) {
            wire.refuse(op, why);
        }
    }

    pub fn on_count_puts(&mut self, wire: &mut Wire, CountPuts { sent }: CountPuts) {
        wire.send(PutsCounted {
            denied: sent.saturating_sub(std::mem::take(&mut self.counted_puts)),
        });
    }

    pub fn on_get(
        &mut self,
        wire: &mut Wire,
        windows: Reachable,
        Get { op, key }: Get,
        mut frame: Frame,
    ) -> Handled {
        let window = windows.get(key);
        while frame.remaining() > 0 {
            let range = GetRange::parse(&mut frame)?;
            let (offset, len) = (range.offset.get() as usize, range.len.get() as usize);
            if self.streams.len() >= MAX_BLOCKS {
                return Err(Violation("it asked for too many ranges at once"));
            } else if let Err(why) = reach(window.as_deref(), Access::READ, offset, len) {
                self.deny(wire, op, why);
                break;
            }
            self.streams.push_back(Stream { key, get: op, range: offset..offset + len });
        }
        Ok(())
    }

    pub fn on_update(&mut self, conn: &mut Connection, windows: Reachable, frame: Update) {
        let Update { op, key, offset, operand, expected, operation: code, width } = frame;
        let (update, window) =
            (access::Update { code, width: width.into(), operand, expected }, windows.get(key));
        let word = reach(window.as_deref(), Access::ATOMIC, offset, update.width);
        // SAFETY: the word lies in a window that is not revoked, to which no reference exists.
        match word.and_then(|word| unsafe { update.apply(word) }.ok_or(Failure::Denied)) {
            Ok(value) => {
                conn.meter.frames().received += u64::from(width);
                conn.wire.send(Reply { op, value });
            }
            Err(why) => conn.wire.refuse(op, why),
        }
    }

    /// Sends the next frames of the ranges that gets have asked for, and tells whether it sent any.
    pub fn pump(&mut self, conn: &mut Connection, windows: Reachable) -> bool {
        self.admission.pump(conn, windows)
            | ((0..FRAMES_PER_TURN).take_while(|_| self.stream(conn, windows).is_some()).count()
                > 0)
    }

    fn stream(&mut self, conn: &mut Connection, windows: Reachable) -> Option<()> {
        let Stream { key, get, range } = self.streams.front_mut()?;
        let (window, len) = (windows.get(*key), next_frame_len(&conn.wire, range.len()));
        match reach(window.as_deref(), Access::READ, range.start, len) {
            Ok(start) => {
                let bytes = slice_from_raw_parts_mut(start, len);
                let copied;
                let bytes = if window.as_ref().is_some_and(|it| it.is_borrowed(bytes)) {
                    // SAFETY: the range lies in a window that is not revoked.
                    copied = unsafe { copy_unsynchronized(start, len) };
                    &copied[..]
                } else {
                    // SAFETY: the same, and the owner has no reference to it, and it is only copied from.
                    unsafe { &*bytes }
                };
                conn.wire.offer(Data::OfGet(*get).header(), &[], bytes)?;
                conn.meter.frames().sent += len as u64;
                range.start += len;
            }
            Err(why) => {
                let get = *get;
                self.deny(&mut conn.wire, get, why);
            }
        }
        self.streams.pop_front_if(|stream| stream.range.is_empty());
        Some(())
    }

    pub fn retire(&mut self) {
        self.streams = VecDeque::new();
        self.admission.retire();
    }
}

impl Trim for Target {
    fn trim(&mut self, kept: usize) {
        self.streams.trim(kept);
    }
}
