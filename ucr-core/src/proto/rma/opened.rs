//! A peer's windows at the origin: opening them, reaching them by loads and stores, and following
//! them when they move.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ucr_transports::bulk::{Descriptions, MappedWindow, Reached};
use ucr_transports::copy::copy;
use ucr_transports::frame::Frame;
use ucr_transports::lane::Violation;

use super::access::{self, Access, Action};
use crate::error::{Error, ErrorKind, Result};
use crate::proto::connection::Connection;
use crate::proto::frames::{Handled, Open, Opened, Relocated};
use crate::proto::id::OpId;
use crate::proto::memory::Memory;
use crate::proto::ops::{Ops, Stage, Watcher};
use crate::proto::wire::Wire;

/// A window that a key has opened.
pub struct Grant {
    key: u128,
    len: usize,
    access: Access,
    mapped: Option<MappedWindow>,
    /// Only the origin's worker takes this lock.
    described: Mutex<Described>,
}

/// How the bulk methods reach a window.
struct Described {
    descriptions: Descriptions,
    /// The methods' epoch when the owner was last asked. `None` if the answer is known to be stale.
    epoch: Option<u32>,
    /// The request for its file after a move. Operations wait for that, to need the owner only once.
    remapping: Option<OpId>,
}

#[cold]
pub(in crate::proto) fn denied(wire: &mut Wire) -> Error {
    let text = match wire.lane().has_stopped_there() {
        true => "the window's owner has ended the connection",
        false => "the key opens no window there: it is revoked, forged, or from an earlier process",
    };
    wire.error(ErrorKind::Access, text)
}

#[cold]
fn overtaken(wire: &Wire) -> Error {
    let text = "outcome unknown: in the middle of the operation, the window's owner ended the \
                connection, or moved the window and could not wait for this process";
    wire.error(ErrorKind::OutcomeUnknown, text)
}

impl Grant {
    pub(super) fn key(&self) -> u128 {
        self.key
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn access(&self) -> Access {
        self.access
    }

    /// Where the window is mapped in this process, if it is.
    pub fn address(&self) -> Option<*mut u8> {
        self.mapped.as_ref().map(MappedWindow::start)
    }

    pub(super) fn descriptions(&self) -> Descriptions {
        self.described.lock().descriptions.clone()
    }

    /// Stops using the bulk methods until the owner has been asked again.
    pub(super) fn forget_descriptions(&self) {
        self.described.lock().descriptions = Descriptions::default();
    }

    /// Whether operations have to wait for the owner's word that a move is over, or for its file.
    pub(super) fn is_moving(&self, wire: &mut Wire, ops: &mut Ops) -> bool {
        self.mapped.is_some()
            && (MappedWindow::awaits_move(wire.lane())
                || self.described.lock().remapping.is_some_and(|id| ops.pending(id).is_some()))
    }

    /// Does an operation by loads and stores, and returns an atomic's old value. `None` if it cannot.
    ///
    /// `wipe` clears the memory of a get that has read what it must not keep.
    ///
    /// # Safety
    /// Each piece is an offset and a length within the window, and the operation's memory for them.
    #[inline(always)]
    pub(super) unsafe fn access_mapped(
        &self,
        conn: &mut Connection,
        action: Action,
        pieces: impl Iterator<Item = (usize, *mut u8, usize)>,
        wipe: impl FnOnce(),
    ) -> Option<Result<u64>> {
        let (gets, mut old, mut moved) = (matches!(action, Action::Get), Some(0), 0);
        let reached = self.mapped.as_ref()?.access(
            conn.wire.lane(),
            !gets,
            #[inline(always)]
            |start| {
                for (offset, local, len) in pieces {
                    // SAFETY: by this function's contract. A revoked window's pages are used for nothing else.
                    unsafe {
                        match action {
                            Action::Put | Action::PostedPut => copy(local, start.add(offset), len),
                            Action::Get => copy(start.add(offset), local, len),
                            Action::Atomic(update) => old = update.apply(start.add(offset)),
                        }
                    }
                    moved += len as u64;
                }
            },
        );
        if let (Reached::Done, Some(old)) = (reached, old) {
            let traffic = conn.meter.frames();
            traffic.zero_copy += moved;
            *if gets { &mut traffic.received } else { &mut traffic.sent } += moved;
            return Some(Ok(old));
        } else if gets && reached != Reached::Not {
            // Other peers can still write the pages of a window that is revoked, or has moved.
            wipe();
        }
        match reached {
            Reached::Not | Reached::Stale => None,
            Reached::Overtaken => Some(Err(overtaken(&conn.wire))),
            Reached::Done | Reached::Revoked => Some(Err(denied(&mut conn.wire))),
        }
    }
}

/// The keys that one peer has been shown, and the windows that they have opened.
#[derive(Default)]
pub(in crate::proto) struct Grants {
    /// Each request for a window, with the grant that it renews if it is not the first.
    opening: HashMap<u64, (u128, Option<Arc<Grant>>)>,
    opened: Vec<Weak<Grant>>,
}

impl Grants {
    pub fn open(&mut self, wire: &mut Wire, ops: &mut Ops, key: u128) -> OpId {
        let op = ops.create_in(0, wire.id(), 0, Memory::EMPTY);
        op.set_stage(Stage::Opening);
        self.opening.insert(op.id().0, (key, None));
        wire.send(Open { op: op.id(), key });
        op.id()
    }

    /// Presents a window's key again, to learn how it is reached now.
    #[cold]
    fn reopen(&mut self, wire: &mut Wire, ops: &mut Ops, grant: &Arc<Grant>) -> OpId {
        let id = self.open(wire, ops, grant.key);
        self.opening.insert(id.0, (grant.key, Some(grant.clone())));
        ops.watch(id, Watcher::Nobody);
        id
    }

    /// Asks again how to reach a window that no bulk method reaches, if the answer may have changed.
    pub(super) fn renew(&mut self, conn: &mut Connection, ops: &mut Ops, grant: &Arc<Grant>) {
        let epoch = conn.methods.epoch(conn.wire.lane());
        if grant.described.lock().epoch.replace(epoch) != Some(epoch) {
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
        let (Some((key, renewed)), Some(op)) = (self.opening.remove(&id.0), ops.pending(id)) else {
            return Ok(());
        };
        let epoch = Some(conn.methods.epoch(conn.wire.lane()));
        let described = Described { descriptions, epoch, remapping: None };
        if let Some(grant) = renewed {
            *grant.described.lock() = described;
            grant.mapped.iter().for_each(|mapped| mapped.follow(file.as_ref()));
        } else {
            let (len, access) = (opened.len, Access::from_bits_truncate(opened.access));
            let map = |file: OwnedFd| {
                MappedWindow::new(file, len, access::stamp(key), access.contains(Access::WRITE))
            };
            let (mapped, described) = (file.and_then(map), described.into());
            let grant = Arc::new(Grant { key, len, access, mapped, described });
            if self.opened.len() == self.opened.capacity() {
                self.opened.retain(|grant| grant.strong_count() > 0);
                self.opened.reserve(self.opened.len());
            }
            self.opened.push(Arc::downgrade(&grant));
            *op.product() = Some(Box::new(grant));
        }
        ops.complete(id, None);
        Ok(())
    }

    pub fn on_relocated(
        &mut self,
        wire: &mut Wire,
        ops: &mut Ops,
        Relocated { steps, key }: Relocated,
    ) {
        let (file, grants) =
            (wire.lane().take_file(), self.opened.iter().filter_map(Weak::upgrade));
        for grant in grants.filter(|grant| grant.key == key).collect::<Vec<_>>() {
            // What the bulk methods had set up held the old pages.
            let mut described =
                Described { descriptions: Descriptions::default(), epoch: None, remapping: None };
            if let Some(mapped) = &grant.mapped {
                let was_current = mapped.is_current();
                mapped.follow(file.as_ref());
                described.remapping = match was_current && !mapped.is_current() {
                    true => Some(self.reopen(wire, ops, &grant)),
                    false => grant.described.lock().remapping,
                };
            }
            *grant.described.lock() = described;
        }
        MappedWindow::hear_of_moves(wire.lane(), steps);
    }

    /// Fails a request for a window, if `id` is one.
    pub fn fail(&mut self, ops: &mut Ops, id: OpId, error: Error) {
        if self.opening.remove(&id.0).is_some() {
            ops.complete_if_pending(id, || Some(error));
        }
    }

    /// Fails them all, and tells whether there were any.
    pub fn fail_all(&mut self, ops: &mut Ops, error: &Error) -> bool {
        let mut ids: Vec<_> = self.opening.keys().copied().collect();
        ids.sort_unstable();
        ids.iter().for_each(|&id| self.fail(ops, OpId(id), error.clone()));
        !ids.is_empty()
    }
}
