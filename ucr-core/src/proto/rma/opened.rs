//! A peer's window at the origin: reaching it by loads and stores, and following it when it moves.

use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use ucr_transports::bulk::{Descriptions, MappedWindow, Obstacle, Reached};
use ucr_transports::copy::copy;

use super::access::{Access, Action};
use crate::error::{Error, ErrorKind, Result};
use crate::proto::connection::Connection;
use crate::proto::id::OpId;
use crate::proto::ops::Ops;
use crate::proto::wire::Wire;

/// A window that a key has opened.
pub struct Grant {
    key: u128,
    len: usize,
    access: Access,
    /// Set when the owner has first sent a file that could be mapped.
    mapped: OnceLock<MappedWindow>,
    /// Its key has been presented, the owner has answered, and the application has been given the
    /// mapping's address. Relaxed: none orders other memory.
    is_presented: AtomicBool,
    is_answered: AtomicBool,
    is_lent: AtomicBool,
    /// Only the origin's worker takes this lock.
    described: Mutex<Described>,
}

/// How the bulk methods reach a window.
#[derive(Default)]
struct Described {
    descriptions: Descriptions,
    /// The methods' epoch when the owner was last asked. `None` if the answer is known to be stale.
    epoch: Option<u32>,
    /// The request for its file, at first or after a move. Operations wait for that, to need the
    /// owner only once.
    remapping: Option<OpId>,
}

pub(in crate::proto) const BORROWED: &str =
    "the window's owner holds these bytes as a slice, and no peer can write them meanwhile";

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
    /// One whose key has not been presented, so that the length and the rights are only a claim.
    pub fn new(key: u128, len: usize, access: Access) -> Self {
        let (mapped, is_presented, is_answered, is_lent, described) = Default::default();
        Self { key, len, access, mapped, is_presented, is_answered, is_lent, described }
    }

    /// Has `present` start the first request for the window, unless that has been done.
    pub(super) fn present_once(&self, present: impl FnOnce() -> OpId) {
        if !self.is_presented.load(Ordering::Relaxed) {
            self.is_presented.store(true, Ordering::Relaxed);
            self.described.lock().remapping = Some(present());
        }
    }

    pub(super) fn is_answered(&self) -> bool {
        self.is_answered.load(Ordering::Relaxed)
    }

    /// Takes the mapping that has come of an answer of the owner's.
    pub(super) fn settle(&self, mapped: Option<MappedWindow>) {
        self.is_presented.store(true, Ordering::Relaxed);
        self.is_answered.store(true, Ordering::Relaxed);
        if let Some(mapped) = mapped {
            self.mapped.get_or_init(|| mapped);
        }
    }

    #[inline(always)]
    fn mapped(&self) -> Option<&MappedWindow> {
        self.mapped.get()
    }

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
    pub fn lend_address(&self) -> Option<*mut u8> {
        self.is_lent.store(true, Ordering::Relaxed);
        self.mapped().filter(|it| !it.is_gone()).map(MappedWindow::start)
    }

    /// Whether it has been mapped, as against being left to the bulk methods.
    pub(super) fn is_mapped(&self) -> bool {
        self.mapped().is_some()
    }

    /// Lets go of the window's pages if it has been revoked, and tells whether it has.
    #[inline]
    pub(super) fn let_go_if_revoked(&self, wire: &mut Wire) -> bool {
        self.mapped().is_some_and(|mapped| mapped.let_go_if_revoked(wire.lane()))
    }

    /// Lets go of them since the connection ends, unless the application may still use them by address.
    pub(super) fn let_go(&self) {
        let is_used = |it: &&MappedWindow| self.is_lent.load(Ordering::Relaxed) && it.is_stamped();
        self.mapped().into_iter().filter(|it| !is_used(it)).for_each(MappedWindow::let_go);
    }

    /// Maps the window's new pages, if it was mapped. True if that mapping has gone out of use by this.
    pub(super) fn follow(&self, file: Option<BorrowedFd>) -> (bool, Result<(), Obstacle>) {
        let Some(mapped) = self.mapped() else { return (false, Ok(())) };
        let (was_current, followed) = (mapped.is_current(), mapped.follow(file));
        (was_current && !mapped.is_current(), followed)
    }

    /// Takes the owner's latest answer.
    pub(super) fn describe(&self, descriptions: Descriptions, epoch: u32) {
        *self.described.lock() = Described { descriptions, epoch: Some(epoch), remapping: None };
    }

    /// Forgets what the bulk methods had set up, which held the old pages, and perhaps notes a
    /// request for the new ones.
    pub(super) fn note_move(&self, remapping: Option<OpId>) {
        let described = &mut *self.described.lock();
        // A file that has come unasked spares operations the wait for an answer.
        let has_pages = self.mapped().is_some_and(MappedWindow::is_current);
        let remapping = remapping.or(described.remapping).filter(|_| !has_pages);
        *described = Described { descriptions: Descriptions::default(), epoch: None, remapping };
    }

    /// Notes that the owner is asked in this epoch of the methods. False if it has been.
    pub(super) fn enter_epoch(&self, epoch: u32) -> bool {
        self.described.lock().epoch.replace(epoch) != Some(epoch)
    }

    pub(super) fn descriptions(&self) -> Descriptions {
        self.described.lock().descriptions.clone()
    }

    /// Stops using the bulk methods until the owner has been asked again.
    pub(super) fn forget_descriptions(&self) {
        self.described.lock().descriptions = Descriptions::default();
    }

    /// Whether operations have to wait for the owner's word that a move is over, or for its file.
    pub(super) fn awaits_owner(&self, wire: &mut Wire, ops: &mut Ops) -> bool {
        self.is_mapped() && MappedWindow::awaits_move(wire.lane())
            || (self.is_mapped() || !self.is_answered())
                && self.described.lock().remapping.is_some_and(|id| ops.pending(id).is_some())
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
        let reached = self.mapped()?.access(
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
                            Action::Atomic(update) => {
                                old = update.apply(start.add(offset));
                                moved += update.width as u64;
                            }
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
