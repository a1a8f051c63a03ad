//! Opening windows for a peer, and telling it of their moves.
//!
//! Both wait while the peer reads nothing, as a few bytes each and within a bound.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::BorrowedFd;

use ucr_transports::bulk::{Descriptions, MappedWindow, Obstacle, Passed, WindowMemory};
use ucr_transports::lane::Violation;

use super::access::{self, Access};
use super::windows::{Exposed, Hold, Reachable, Sharing};
use crate::log::log;
use crate::proto::connection::Connection;
use crate::proto::frames::{Encoded, Failure, Handled, Open, Opened, Relocated};
use crate::proto::wire::Wire;
use crate::select::Unmapped;

/// The most keys that an origin presents before it has an answer. Their files fit a socket.
pub(super) const MOST_OPENING: usize = 128;

/// One peer's way into this worker's windows.
#[derive(Default)]
pub struct Admission {
    /// The keys that wait for room for their answer.
    opens: VecDeque<Open>,
    /// The windows whose moves the peer has yet to be told of, and the steps after the last of them.
    moved: (BTreeSet<u128>, u64),
    has_opened: bool,
    maps_fixed_window: bool,
}

fn send_aside(wire: &mut Wire, frame: &Encoded, file: Option<BorrowedFd>) -> bool {
    wire.note_work();
    wire.lane().send_aside(frame.header, &frame.fields, file)
}

/// Whether a further answer would have to be buffered.
fn is_congested(wire: &mut Wire) -> bool {
    wire.has_unsent_answers() || MappedWindow::is_possible(wire.lane()) && !wire.lane().flush()
}

impl Admission {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.opens.is_empty() && self.moved.0.is_empty()
    }

    /// Whether something waits although the lane has room by now, which nothing would report.
    #[inline]
    pub fn can_go_on(&self, wire: &mut Wire) -> bool {
        !self.is_idle() && !is_congested(wire)
    }

    /// Whether the peer has ever opened a window, and whether it was given a writable mapping of
    /// one that cannot move.
    pub fn holds_windows(&self) -> (bool, bool) {
        (self.has_opened, self.maps_fixed_window)
    }

    pub fn on_open(&mut self, conn: &mut Connection, windows: Reachable, open: Open) -> Handled {
        // Twice the origin's limit, since it forgets the keys in flight when a close fails them.
        if self.opens.len() >= 2 * MOST_OPENING {
            return Err(Violation("it keeps opening windows and never reads the answers"));
        }
        self.opens.push_back(open);
        self.pump(conn, windows);
        Ok(())
    }

    /// Tells the peer that a window has new pages, with their file if it can. True if it has.
    pub fn tell_relocated(
        &mut self,
        wire: &mut Wire,
        relocated: Relocated,
        file: Option<BorrowedFd>,
    ) -> bool {
        let has_file =
            self.moved.0.is_empty() && file.is_some() && send_aside(wire, &relocated.into(), file);
        if !has_file {
            self.moved.0.insert(relocated.key);
            self.moved.1 = relocated.steps;
            self.tell_moves(wire);
        }
        has_file
    }

    fn tell_moves(&mut self, wire: &mut Wire) {
        while !self.moved.0.is_empty() && !is_congested(wire) {
            let key = self.moved.0.pop_first().unwrap_or_default();
            // The peer resumes its accesses at the right count, so only the last frame has it.
            let steps = if self.moved.0.is_empty() { self.moved.1 } else { 0 };
            let frame = Relocated { steps, key }.into();
            if !send_aside(wire, &frame, None) {
                wire.send(frame);
            }
        }
    }

    /// Sends what has waited, as far as there is room, and tells whether it sent anything.
    pub fn pump(&mut self, conn: &mut Connection, windows: Reachable) -> bool {
        let waiting = self.opens.len() + self.moved.0.len();
        self.tell_moves(&mut conn.wire);
        while let Some(&open) = self.opens.front()
            && self.moved.0.is_empty()
            && !is_congested(&mut conn.wire)
            && self.answer(conn, windows, open).is_some()
        {
            self.opens.pop_front();
        }
        self.opens.len() + self.moved.0.len() < waiting
    }

    /// `None` if the answer has to wait.
    fn answer(&mut self, conn: &mut Connection, windows: Reachable, open: Open) -> Option<()> {
        let Some(window) = windows.get(open.key) else {
            conn.wire.refuse(open.op, Failure::Denied);
            return Some(());
        };
        let (access, sharing) = (window.access(), &mut *window.sharing());
        // A mapping cannot be written without being read, nor taken away unless the window moves.
        let may_map = access.contains(Access::READ)
            && (window.is_movable() || conn.identity.is_trusted())
            && MappedWindow::is_possible(conn.wire.lane());
        let (op, len, has_device) = (open.op, window.bytes().len(), conn.methods.has_device());
        let opened = Opened { op, len, access: access.bits(), has_file: false, obstacle: None };
        let entry = (windows.1, conn.wire.id(), open.key);
        if may_map && sharing.pages.is_some() || has_device {
            if window.is_withheld(sharing) {
                // The answer keeps its order with the `Relocated` that ends the wait.
                let frame = opened.into();
                if !send_aside(&mut conn.wire, &frame, None) {
                    conn.wire.send(frame);
                }
                self.has_opened = true;
                windows.0.hold(sharing, entry, Hold::Waits);
                return Some(());
            }
            // Once a device has the address, the window could no longer move for a local peer.
            window.enter_file(sharing);
        }
        let descriptions = describe(conn, &window, sharing, open.key);
        let frame = |has_file, obstacle| {
            Encoded::from(Opened { has_file, obstacle, ..opened })
                .followed_by(descriptions.as_bytes())
        };
        let pages = sharing.pages.as_ref().filter(|_| may_map);
        let passed = pages.and_then(|it| it.file()).map(|file| {
            let Encoded { header, fields } = frame(true, None);
            MappedWindow::pass(conn.wire.lane(), header, &fields, file)
        });
        let obstacle = match passed {
            Some(Passed::Later) => return None,
            Some(Passed::Yes) => None,
            Some(Passed::No) => Some(Obstacle::NotPassed),
            None => pages.and_then(|it| it.obstacle()),
        };
        let is_mapped = passed == Some(Passed::Yes);
        if !is_mapped {
            conn.wire.send(frame(false, obstacle));
        }
        let noted =
            obstacle.and_then(|it| conn.meter.report().explain(Unmapped::OwnWindow, it, false));
        if let Some(refusal) = noted.filter(|_| windows.0.may_warn()) {
            log!(warn, "{}: {refusal}", conn.wire.name());
        }
        let may_write = is_mapped && access.contains(Access::WRITE);
        self.has_opened = true;
        if !window.is_movable() {
            self.maps_fixed_window |= may_write;
        } else if is_mapped
            || (sharing.pages.is_some() || has_device) && !descriptions.as_bytes().is_empty()
        {
            windows.0.hold(sharing, entry, if may_write { Hold::Writes } else { Hold::Revocable });
        } else {
            window.leave_file(sharing);
        }
        Some(())
    }

    pub fn retire(&mut self) {
        (self.opens, self.moved) = Default::default();
    }
}

fn describe(
    conn: &mut Connection,
    window: &Exposed,
    sharing: &mut Sharing,
    key: u128,
) -> Descriptions {
    let memory = WindowMemory {
        bytes: window.bytes(),
        stamp_address: window.stamp().expose_provenance() as u64,
        stamp: access::stamp(key),
        readable: window.access().contains(Access::READ),
        writable: window.access().contains(Access::WRITE),
        exposures: &mut sharing.exposures,
    };
    // SAFETY: the exposures are dropped before the memory moves or is revoked.
    unsafe { conn.methods.describe_window(conn.wire.lane(), memory) }
}
