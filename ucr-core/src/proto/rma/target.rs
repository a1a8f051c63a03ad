//! One-sided operations at a window's owner. Every frame shows the key, and is checked against it.

use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{Ordering, fence};

use ucr_transports::bulk::WindowMemory;
use ucr_transports::frame::Frame;
use ucr_transports::lane::Violation;

use super::access::{self, Access, MAX_BLOCKS};
use super::windows::{Exposed, Windows};
use crate::proto::connection::Connection;
use crate::proto::frames::{
    CountPuts, Data, Encoded, Failure, Get, GetRange, Handled, Open, Opened, Put, PutsCounted,
    Relocated, Reply, Update,
};
use crate::proto::id::{OpId, WorkerId};
use crate::proto::tag::send::next_frame_len;
use crate::proto::trim::Trim;
use crate::proto::wire::Wire;

/// Other peers get their turn after this many frames.
const FRAMES_PER_TURN: usize = 16;

/// The windows that can be opened through one worker.
#[derive(Clone, Copy)]
pub struct Reachable<'a>(pub &'a Windows, pub WorkerId);

impl<'a> Reachable<'a> {
    fn get(self, key: u128) -> Option<impl Deref<Target = Exposed> + 'a> {
        self.0.get(key, self.1)
    }
}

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
    has_opened: bool,
    maps_fixed_window: bool,
}

fn send_aside(wire: &mut Wire, frame: &Encoded, file: Option<BorrowedFd>) -> bool {
    wire.note_work();
    wire.lane().send_aside(frame.header, &frame.fields, file)
}

/// Tells a peer that a window has new pages, with their file if it can. True if it has.
pub fn tell_relocated(wire: &mut Wire, key: u128, steps: u64, file: Option<BorrowedFd>) -> bool {
    let frame = Relocated { steps, key }.into();
    let has_file = file.is_some() && send_aside(wire, &frame, file);
    if !has_file && !send_aside(wire, &frame, None) {
        wire.send(frame);
    }
    has_file
}

impl Target {
    pub fn is_idle(&self) -> bool {
        self.streams.is_empty()
    }

    /// Whether the peer has ever opened a window.
    pub fn has_opened(&self) -> bool {
        self.has_opened
    }

    /// Whether it was given a writable mapping of a window that cannot move.
    pub fn maps_fixed_window(&self) -> bool {
        self.maps_fixed_window
    }

    pub fn on_open(&mut self, conn: &mut Connection, windows: Reachable, Open { op, key }: Open) {
        let Some(window) = windows.get(key) else { return conn.wire.refuse(op, Failure::Denied) };
        let (access, sharing) = (window.access(), &mut *window.sharing());
        let (readable, writable) = (access.contains(Access::READ), access.contains(Access::WRITE));
        let memory = WindowMemory {
            bytes: window.bytes(),
            stamp_address: window.stamp().as_ptr().expose_provenance() as u64,
            stamp: access::stamp(key),
            readable,
            writable,
            exposures: &mut sharing.exposures,
        };
        // SAFETY: the exposures are dropped at the revocation, until which the memory is valid.
        let descriptions = unsafe { conn.methods.describe_window(conn.wire.lane(), memory) };
        let frame = Encoded::from(Opened { op, len: window.bytes().len(), access: access.bits() });
        let frame = frame.followed_by(descriptions.as_bytes());
        // A mapping cannot be written without being read, nor taken away unless the window moves.
        let may_map = readable && (window.is_movable() || conn.identity.is_trusted());
        let file = sharing.file.as_ref().filter(|_| may_map);
        let is_mapped = file.is_some_and(|it| send_aside(&mut conn.wire, &frame, Some(it.as_fd())));
        if !is_mapped {
            conn.wire.send(frame);
        }
        self.has_opened = true;
        match window.is_movable() {
            true => *sharing.holders.entry(conn.wire.id()).or_default() |= is_mapped && writable,
            false => self.maps_fixed_window |= is_mapped && writable,
        }
    }

    pub fn on_put(
        &mut self,
        conn: &mut Connection,
        windows: Reachable,
        put: Put,
        mut frame: Frame,
    ) {
        let (window, len) = (windows.get(put.key), frame.remaining());
        let Some(target) = window.as_ref().and_then(|it| it.reach(Access::WRITE, put.offset, len))
        else {
            if put.wants_reply {
                self.deny(&mut conn.wire, put.op);
            }
            return;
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
    fn deny(&mut self, wire: &mut Wire, op: OpId) {
        while self.streams.pop_front_if(|stream| stream.get == op).is_some() {}
        while self.streams.pop_back_if(|stream| stream.get == op).is_some() {}
        if self.last_denied.replace(op) != Some(op) {
            wire.refuse(op, Failure::Denied);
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
            } else if window.as_ref().and_then(|it| it.reach(Access::READ, offset, len)).is_none() {
                self.deny(wire, op);
                break;
            }
            self.streams.push_back(Stream { key, get: op, range: offset..offset + len });
        }
        Ok(())
    }

    pub fn on_update(&mut self, wire: &mut Wire, windows: Reachable, frame: Update) {
        let Update { op, key, offset, operand, expected, operation: code, width } = frame;
        let (update, window) =
            (access::Update { code, width: width.into(), operand, expected }, windows.get(key));
        let word = window.as_ref().and_then(|it| it.reach(Access::ATOMIC, offset, update.width));
        // SAFETY: the word lies in a window that is not revoked, to which no reference exists.
        match word.and_then(|word| unsafe { update.apply(word) }) {
            Some(value) => wire.send(Reply { op, value }),
            None => wire.refuse(op, Failure::Denied),
        }
    }

    /// Sends the next frames of the ranges that gets have asked for, and tells whether it sent any.
    pub fn pump(&mut self, conn: &mut Connection, windows: Reachable) -> bool {
        (0..FRAMES_PER_TURN).take_while(|_| self.stream(conn, windows).is_some()).count() > 0
    }

    fn stream(&mut self, conn: &mut Connection, windows: Reachable) -> Option<()> {
        let Stream { key, get, range } = self.streams.front_mut()?;
        let (window, len) = (windows.get(*key), next_frame_len(&conn.wire, range.len()));
        match window.as_ref().and_then(|window| window.reach(Access::READ, range.start, len)) {
            Some(start) => {
                // SAFETY: the range lies in a window that is not revoked, and is only copied from.
                let bytes = unsafe { std::slice::from_raw_parts(start, len) };
                conn.wire.offer(Data::OfGet(*get).header(), &[], bytes)?;
                conn.meter.frames().sent += len as u64;
                range.start += len;
            }
            None => {
                let get = *get;
                self.deny(&mut conn.wire, get);
            }
        }
        self.streams.pop_front_if(|stream| stream.range.is_empty());
        Some(())
    }

    pub fn retire(&mut self) {
        self.streams = VecDeque::new();
    }
}

impl Trim for Target {
    fn trim(&mut self, kept: usize) {
        self.streams.trim(kept);
    }
}
