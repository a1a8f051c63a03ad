//! The keys that one peer has been shown, and the windows that they have opened.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use ucr_transports::bulk::{Descriptions, MappedWindow, Obstacle};
use ucr_transports::frame::Frame;
use ucr_transports::lane::Violation;

use super::access::{self, Access};
use super::admission::MOST_OPENING;
use super::opened::Grant;
use crate::error::Error;
use crate::proto::connection::Connection;
use crate::proto::frames::{Handled, Open, Opened, Relocated};
use crate::proto::id::OpId;
use crate::proto::memory::Memory;
use crate::proto::ops::{self, Ops, Stage, Watcher};
use crate::proto::wire::Wire;
use crate::select::Unmapped;

/// A sweep looks at this many entries of a table, so that it stays short.
const ENTRIES_PER_SWEEP: usize = 512;
/// A new entry looks at this many, so that dropped ones go faster than new ones come.
const ENTRIES_PER_INSERT: usize = 2;

/// A key, with its grant if that exists already.
type Request = (u128, Option<Arc<Grant>>);

/// Grants that the application may still have, by their key and a serial number.
#[derive(Default)]
struct Table {
    entries: BTreeMap<(u128, u64), Weak<Grant>>,
    serial: u64,
    /// Where the next visit starts.
    cursor: (u128, u64),
}

impl Table {
    fn insert(&mut self, grant: &Arc<Grant>) {
        self.visit(ENTRIES_PER_INSERT, |_| true);
        self.serial += 1;
        self.entries.insert((grant.key(), self.serial), Arc::downgrade(grant));
    }

    fn of(&self, key: u128) -> impl Iterator<Item = Arc<Grant>> {
        self.entries.range((key, 0)..=(key, u64::MAX)).filter_map(|(_, grant)| grant.upgrade())
    }

    /// Goes on through `count` entries, and forgets those that are dropped or that it need not `keep`.
    fn visit(&mut self, count: usize, mut keep: impl FnMut(&Grant) -> bool) {
        for _ in 0..count.min(self.entries.len()) {
            let next = self.entries.range(self.cursor..).next();
            let Some((&at, grant)) = next.or(self.entries.first_key_value()) else { return };
            self.cursor = (at.0, at.1 + 1);
            if !grant.upgrade().is_some_and(|grant| keep(&grant)) {
                self.entries.remove(&at);
            }
        }
    }
}

#[derive(Default)]
pub(in crate::proto) struct Grants {
    /// Requests by their operation: those that wait here, and those that the owner has yet to answer.
    unsent: BTreeMap<u64, Request>,
    unanswered: BTreeMap<u64, Request>,
    /// Apart, so that a sweep finds the few that hold memory among any number of others.
    mapped: Table,
    unmapped: Table,
}

impl Grants {
    pub fn open(&mut self, wire: &mut Wire, ops: &mut Ops, key: u128) -> OpId {
        self.request(wire, ops, (key, None))
    }

    fn request(&mut self, wire: &mut Wire, ops: &mut Ops, request: Request) -> OpId {
        let op = ops.create_in(0, wire.id(), 0, Memory::EMPTY);
        op.set_stage(Stage::Opening);
        self.unsent.insert(op.id().0, request);
        self.send_next(wire);
        op.id()
    }

    fn send_next(&mut self, wire: &mut Wire) {
        if self.unanswered.len() < MOST_OPENING
            && let Some((id, request)) = self.unsent.pop_first()
        {
            wire.send(Open { op: OpId(id), key: request.0 });
            self.unanswered.insert(id, request);
        }
    }

    fn take_answered(&mut self, wire: &mut Wire, id: OpId) -> Option<Request> {
        self.unanswered.remove(&id.0).inspect(|_| self.send_next(wire))
    }

    /// Presents a grant's key, to learn how its window is reached now.
    #[cold]
    pub(super) fn reopen(&mut self, wire: &mut Wire, ops: &mut Ops, grant: &Arc<Grant>) -> OpId {
        let id = self.request(wire, ops, (grant.key(), Some(grant.clone())));
        ops.watch(id, Watcher::Nobody);
        id
    }

    /// Asks again how to reach a window that no bulk method reaches, if the answer may have changed.
    pub(super) fn renew(&mut self, conn: &mut Connection, ops: &mut Ops, grant: &Arc<Grant>) {
        if grant.enter_epoch(conn.methods.epoch(conn.wire.lane())) {
            self.reopen(&mut conn.wire, ops, grant);
        }
    }

    pub fn on_opened(
        &mut self,
        conn: &mut Connection,
        ops: &mut Ops,
        opened: Opened,
        mut frame: Frame,
    ) -> Handled {
        if frame.remaining() > Descriptions::MOST_BYTES {
            return Err(Violation("a frame is too long"));
        }
        let descriptions = Descriptions::from_bytes(&frame.take_vec());
        let (file, id) = (conn.wire.lane().take_file(), opened.op);
        let request = self.take_answered(&mut conn.wire, id);
        let (Some((key, renewed)), Some(op)) = (request, ops.pending(id)) else { return Ok(()) };
        let (file, epoch) =
            (file.as_ref().map(OwnedFd::as_fd), conn.methods.epoch(conn.wire.lane()));
        let (len, access) = (opened.len, Access::from_bits_truncate(opened.access));
        let grant = renewed.unwrap_or_else(|| {
            let grant = Arc::new(Grant::new(key, len, access));
            *op.product() = Some(Box::new(grant.clone()));
            grant
        });
        let is_wanted = !grant.is_answered() || grant.is_mapped();
        let failure = if grant.len() > len || !access.contains(grant.access()) {
            // The application has claimed too much, and only frames are checked by the owner.
            grant.settle(None);
            None
        } else if grant.is_mapped() {
            grant.describe(descriptions, epoch);
            grant.follow(file).1.err()
        } else {
            let writable = access.contains(Access::WRITE);
            let mapped =
                file.map(|it| MappedWindow::new(it, len, access::stamp(key), writable)).transpose();
            let failure = mapped.as_ref().err().copied();
            grant.describe(descriptions, epoch);
            let is_first = !grant.is_answered();
            grant.settle(mapped.unwrap_or(None));
            if grant.is_mapped() {
                self.mapped.insert(&grant);
            } else if is_first {
                self.unmapped.insert(&grant);
            }
            failure
        };
        let failure =
            failure.or((opened.has_file && file.is_none()).then_some(Obstacle::Descriptors));
        if let Some(obstacle) = opened.obstacle.or(failure).filter(|_| is_wanted) {
            conn.count_unmapped(Unmapped::PeersWindow, obstacle, opened.obstacle.is_some());
        }
        ops.complete(id, None);
        // Operations may be waiting for this answer.
        conn.wire.note_work();
        Ok(())
    }

    pub fn on_relocated(
        &mut self,
        wire: &mut Wire,
        ops: &mut Ops,
        Relocated { steps, key }: Relocated,
    ) {
        let file = wire.lane().take_file();
        let unmapped = self.unmapped.of(key).filter(|grant| !grant.is_mapped());
        for grant in self.mapped.of(key).chain(unmapped).collect::<Vec<_>>() {
            // A failure is counted if the request for the file meets it again.
            let (has_lost_pages, _) = grant.follow(file.as_ref().map(OwnedFd::as_fd));
            grant.note_move(has_lost_pages.then(|| self.reopen(wire, ops, &grant)));
        }
        MappedWindow::hear_of_moves(wire.lane(), steps);
        wire.note_work();
    }

    /// Fails a request that the owner has refused, if `id` is one.
    pub fn on_refused(&mut self, wire: &mut Wire, ops: &mut Ops, id: OpId, error: Error) {
        if self.take_answered(wire, id).is_some() {
            ops.complete_if_pending(id, || Some(error));
            wire.note_work();
        }
    }

    /// Cancels a request. One that has left counts as unanswered until it is answered.
    pub fn cancel(&mut self, ops: &mut Ops, id: OpId) {
        self.unsent.remove(&id.0);
        ops.complete_if_pending(id, || Some(ops::cancelled()));
    }

    /// Fails all requests, and tells whether there were any.
    pub fn fail_all(&mut self, ops: &mut Ops, error: &Error) -> bool {
        let mut any = false;
        for requests in [&mut self.unanswered, &mut self.unsent] {
            for id in std::mem::take(requests).into_keys().map(OpId) {
                any |= ops.pending(id).is_some();
                ops.complete_if_pending(id, || Some(error.clone()));
            }
        }
        any
    }

    /// Lets go of windows that are revoked, and forgets those that the application has dropped.
    pub fn sweep(&mut self, wire: &mut Wire) {
        self.unmapped.visit(ENTRIES_PER_SWEEP, |grant| !grant.is_mapped());
        self.mapped.visit(ENTRIES_PER_SWEEP, |grant| !grant.let_go_if_revoked(wire));
    }

    /// Lets go of the windows, since the connection has ended.
    pub fn retire(&mut self) {
        self.mapped.entries.values().filter_map(Weak::upgrade).for_each(|grant| grant.let_go());
    }
}
