//! Closing a connection in order.
//!
//! Each side says goodbye when its operations are done. The connection ends when both have, and
//! each knows what became of its messages, including those that crossed the other's goodbye.

use std::time::Duration;

use super::connection::Connection;
use super::frames::{Bye, Receipt};
use super::id::OpId;
use super::memory::Memory;
use super::ops::Ops;
use super::wire::{Phase, Wire};
use crate::error::{Error, ErrorKind, Result};

/// What an operation waits for in the life of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Milestone {
    Connected,
    /// Its end, which succeeds if that is a close in order.
    Ended,
    /// The same, and every message has been delivered.
    Closed,
}

/// What the peer's goodbye leaves to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goodbye {
    Nothing,
    /// No message will come, so receives that name the peer fail.
    FailReceives,
    /// So do the operations that the peer would keep waiting.
    FailOperations,
}

#[derive(Default)]
pub struct Closing {
    /// Set when the time is first known after the close has begun.
    deadline: Option<Duration>,
    said_goodbye: bool,
    /// Either application closed it, rather than its worker going away.
    on_purpose: bool,
    /// This application has aborted it.
    aborted: bool,
    /// This side has committed to a socket, so the peer may be sending before this side is open.
    committed: bool,
    /// The peer's socket has closed or its process has ended, so it writes no memory of ours any more.
    is_gone: bool,
    /// Why the peer may still be able to write a window.
    keeps_window: Option<Error>,
    waiters: Vec<(OpId, Milestone)>,
}

impl Closing {
    pub fn is_on_purpose(&self) -> bool {
        self.on_purpose
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted
    }

    pub fn is_gone(&self) -> bool {
        self.is_gone
    }

    pub fn has_said_goodbye(&self) -> bool {
        self.said_goodbye
    }

    pub fn set_committed(&mut self, committed: bool) {
        self.committed = committed;
    }

    pub fn note_gone(&mut self) {
        self.is_gone = true;
    }

    pub fn note_kept_window(&mut self, why: Option<Error>) {
        self.keeps_window = why;
    }

    /// Lets no new operation start. The connection ends when the earlier ones have, or at `deadline`.
    pub fn begin(&mut self, wire: &mut Wire, deadline: Duration) {
        if wire.begin_closing(false) {
            (self.deadline, self.on_purpose) = (Some(deadline), true);
        }
    }

    pub fn abort(&mut self, wire: &mut Wire) {
        self.on_purpose = true;
        self.aborted |= wire.phase() != Phase::Ended;
        wire.fail(ErrorKind::Closed, "the endpoint was aborted");
    }

    /// Says goodbye once nothing `is_unfinished`, and ends the connection once nothing is left to hear.
    pub fn pump(&mut self, conn: &mut Connection, is_unfinished: bool, worker_ends: bool) {
        let Connection { wire, delivery, .. } = conn;
        if !self.said_goodbye {
            if is_unfinished || delivery.has_unfinished() {
                return;
            }
            self.said_goodbye = true;
            delivery.confirm_unasked(wire);
            wire.send(Bye { taken: delivery.report(), worker_ends, aborts: false });
        }
        let unconnected = !wire.lane().is_connected() && (worker_ends || !self.committed);
        let settled = wire.has_heard_goodbye() && delivery.is_confirmed();
        if unconnected || settled && !wire.has_unsent_answers() && wire.lane().deliver() {
            end(wire);
        }
    }

    pub fn on_bye(&mut self, conn: &mut Connection, ops: &mut Ops, bye: Bye) -> Goodbye {
        let Connection { wire, delivery, .. } = conn;
        let asks = self.said_goodbye && !bye.aborts;
        delivery.on_receipt(wire, ops, Receipt { taken: bye.taken, asks });
        if bye.aborts {
            self.is_gone = true;
            let cause =
                "the peer has aborted the connection, or has left with operations unfinished";
            wire.fail(ErrorKind::PeerLost, cause);
            return Goodbye::Nothing;
        }
        self.on_purpose |= !bye.worker_ends;
        let (begins, is_first) = (wire.begin_closing(true), wire.hear_goodbye());
        if bye.worker_ends {
            // A worker that is being dropped takes nothing more.
            end(wire);
            return Goodbye::Nothing;
        }
        match (is_first, begins) {
            (false, _) => Goodbye::Nothing,
            (true, false) => Goodbye::FailReceives,
            (true, true) => Goodbye::FailOperations,
        }
    }

    /// The socket has closed or the process has ended, and all that it sent has been read.
    pub fn on_hangup(&mut self, conn: &mut Connection, cause: &str) {
        self.is_gone = true;
        if conn.wire.has_heard_goodbye() || self.said_goodbye && conn.delivery.is_confirmed() {
            end(&mut conn.wire);
        } else {
            conn.wire.fail(ErrorKind::PeerLost, cause);
        }
    }

    /// Ends a close that has taken too long. Only what may not have arrived makes that an error.
    pub fn on_time(&mut self, conn: &mut Connection, now: Duration, timeout: Duration) {
        let Connection { wire, delivery, .. } = conn;
        if now < *self.deadline.get_or_insert(now.saturating_add(timeout)) {
            return;
        }
        let is_confirmed = delivery.confirm_unasked(wire);
        if wire.is_closed_by_peer() || self.said_goodbye && is_confirmed {
            return end(wire);
        }
        let cause = "closed with messages that the peer did not take within UCR_CLOSE_TIMEOUT";
        wire.fail(ErrorKind::TimedOut, cause);
    }

    /// Tells the peer how much has arrived, and that this side is giving up rather than dying. Nothing
    /// waits for the lane to have room: a peer that hears neither assumes the worst.
    pub fn say_last_words(&mut self, Connection { wire, delivery, .. }: &mut Connection) {
        if self.is_gone || wire.is_retired() {
        } else if self.said_goodbye {
            delivery.answer(wire);
        } else {
            let aborts = !wire.is_closed_by_peer();
            wire.send(Bye { taken: delivery.report(), worker_ends: false, aborts });
        }
    }

    /// Makes an operation that waits for a milestone.
    pub fn wait_for(&mut self, wire: &Wire, ops: &mut Ops, milestone: Milestone) -> OpId {
        if self.waiters.len() == self.waiters.capacity() {
            self.waiters.retain(|&(id, _)| ops.pending(id).is_some());
            self.waiters.reserve(self.waiters.len());
        }
        let id = ops.create(wire.id(), 0, Memory::EMPTY);
        self.waiters.push((id, milestone));
        id
    }

    /// What an operation waits for, if that is a milestone.
    pub fn milestone_of(&self, id: OpId) -> Option<Milestone> {
        self.waiters.iter().find(|waiter| waiter.0 == id).map(|waiter| waiter.1)
    }

    pub fn on_connected(&mut self, ops: &mut Ops) {
        for (id, _) in self.waiters.extract_if(.., |waiter| waiter.1 == Milestone::Connected) {
            ops.complete_if_pending(id, || None);
        }
    }

    /// Ends the waiters of a peer that has been retired, and these flushes. True if any has failed.
    pub fn on_retired(&mut self, conn: &mut Connection, ops: &mut Ops, flushes: Vec<OpId>) -> bool {
        // A flush reports only the failures before it, and leaves the later ones to the next.
        let covered = |id| Some((id, Milestone::Closed, ops.pending(id)?.info().tag));
        let mut waiters: Vec<_> = flushes.into_iter().filter_map(covered).collect();
        waiters.extend(self.waiters.drain(..).map(|(id, milestone)| (id, milestone, u64::MAX)));
        let mut any_failed = false;
        for (id, milestone, serial) in waiters {
            ops.complete_if_pending(id, || {
                self.verdict(conn, milestone, serial).err().inspect(|_| any_failed = true)
            });
        }
        any_failed
    }

    /// What waiting for a milestone comes to, once the peer has been retired. It reports the unseen
    /// failures of the operations up to `serial`.
    pub fn verdict(&self, conn: &mut Connection, milestone: Milestone, serial: u64) -> Result<()> {
        let fault = conn.wire.refusal();
        if milestone == Milestone::Connected || fault.kind() != ErrorKind::Closed || self.aborted {
            return Err(fault);
        } else if milestone == Milestone::Ended {
            return Ok(());
        } else if !conn.delivery.is_complete() {
            let text = "the connection was closed before the peer had taken every message";
            return Err(conn.wire.error(ErrorKind::Closed, text));
        }
        self.has_let_go(&conn.wire)?;
        conn.delivery.report_unseen(serial).map_or(Ok(()), Err)
    }

    /// Whether a peer that has been retired can no longer write any memory of this process.
    pub fn has_let_go(&self, wire: &Wire) -> Result<()> {
        if wire.phase() == Phase::Draining {
            let text = "the peer is still copying into a receive's buffer";
            return Err(wire.error(ErrorKind::TimedOut, text));
        }
        self.keeps_window.clone().map_or(Ok(()), Err)
    }
}

fn end(wire: &mut Wire) {
    wire.fail_with(wire.refusal());
}
