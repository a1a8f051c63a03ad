//! One-sided operations through a mapping of the window, and following the window when it moves.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Weak;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use ucr_transports::copy::copy;
use ucr_transports::frame::Frame;
use ucr_transports::sys::mapping::Mapping;

use super::{Handled, fields, origin};
use crate::error::{Error, ErrorKind, Result};
use crate::state::ops::Ops;
use crate::state::peer::Peer;
use crate::state::region::{self, Access, Action, Grant, Reach};

/// Maps the file of a window of `len` bytes.
pub fn map(file: OwnedFd, len: usize, access: Access) -> Option<Reach> {
    let (seal_offset, writable) = (region::seal_offset(len)?, access.contains(Access::WRITE));
    let size = seal_offset + region::SEAL_BYTES;
    let mapping = Mapping::import(file.as_fd(), size, writable, false).ok()?;
    Some(Reach::Mapped { mapping, seal_offset, allows: access.into() })
}

/// Does an operation by loads and stores, and returns an atomic's old value. `None` if it cannot.
///
/// `wipe` clears the memory of a get that has read what it must not keep.
///
/// # Safety
/// Each piece is an offset and a length within the grant, and the operation's memory for them.
#[inline(always)]
pub unsafe fn access(
    peer: &mut Peer,
    grant: &Grant,
    action: Action,
    pieces: impl Iterator<Item = (usize, *mut u8, usize)>,
    wipe: impl FnOnce(),
) -> Option<Result<u64>> {
    let Reach::Mapped { mapping, seal_offset, allows } = &grant.reach else { return None };
    let (gets, heard) = (matches!(action, Action::Get), peer.one_sided.moves_heard);
    let link = peer.wire.link()?;
    let (status, owner, owner_pays) = (link.own_status(), link.peer_status(), link.sleeper_pays);
    if !allows.get().contains(if gets { Access::READ } else { Access::WRITE })
        || !gets && !status.begin_access(owner, heard, owner_pays)
    {
        return None;
    }
    let (mut old, mut moved) = (Some(0), 0);
    // Orders this after earlier operations for whoever sees it; pairs with the fence below, and
    // with the one in `Window::read`.
    fence(Release);
    for (offset, local, len) in pieces {
        // SAFETY: by this function's contract. A revoked window's pages are used for nothing else.
        unsafe {
            let remote = mapping.start().add(offset);
            match action {
                Action::Put => copy(local, remote, len),
                Action::Get => copy(remote, local, len),
                Action::Atomic(update) => old = update.apply(remote),
            }
        }
        moved += len as u64;
    }
    fence(Acquire);
    // SAFETY: the mapping holds an aligned word there, and a relaxed load does not write.
    let seal = unsafe { &*mapping.start().add(*seal_offset).cast::<AtomicU64>() }.load(Relaxed);
    // Pairs with the fence in `step_move`: a seal that a move has cleared shows with its steps.
    fence(Acquire);
    let (is_sealed, has_moved) =
        (seal == region::seal(grant.token), gets && owner.moves() != heard);
    if has_moved || gets && !is_sealed {
        // Other peers can still write the pages of a window that is revoked, or has moved.
        wipe();
        return (!has_moved).then(|| Err(origin::denied(peer)));
    } else if !gets && !status.end_access(owner, heard, owner_pays) {
        return Some(Err(overtaken(peer)));
    }
    let traffic = peer.traffic();
    traffic.zero_copy += moved;
    *if gets { &mut traffic.received } else { &mut traffic.sent } += moved;
    Some(old.filter(|_| is_sealed).ok_or_else(|| origin::denied(peer)))
}

#[cold]
fn overtaken(peer: &Peer) -> Error {
    let text = "outcome unknown: in the middle of the operation, the window's owner ended the \
                connection, or moved the window and could not wait for this process";
    peer.error(ErrorKind::OutcomeUnknown, text)
}

/// Whether operations on this window have to wait for the owner's word that a move is over.
pub fn awaits_move(peer: &mut Peer, grant: &Grant) -> bool {
    let heard = peer.one_sided.moves_heard;
    matches!(grant.reach, Reach::Mapped { .. })
        && peer.wire.link().is_some_and(|link| link.peer_status().moves() != heard)
}

/// Puts a window's new pages in the place of the mapping, if it has one. False if that fails.
pub fn follow(grant: &Grant, file: Option<&OwnedFd>) -> bool {
    let Reach::Mapped { mapping, allows, .. } = &grant.reach else { return true };
    let writable = grant.access.contains(Access::WRITE);
    let pages =
        file.and_then(|it| Mapping::import(it.as_fd(), mapping.size(), writable, false).ok());
    // SAFETY: the sizes are equal, and only this thread uses the mapping, by raw pointers.
    let has_followed = pages.is_some_and(|pages| unsafe { pages.replace(mapping.start()) }.is_ok());
    allows.set(if has_followed { grant.access } else { Access::empty() });
    has_followed
}

pub fn on_moved(
    peer: &mut Peer,
    ops: &mut Ops,
    frame: &mut Frame,
    file: Option<OwnedFd>,
) -> Handled {
    let (key, moves) = (fields(frame)?, frame.header.word);
    let grants = peer.one_sided.grants.iter().filter_map(Weak::upgrade);
    for grant in grants.filter(|grant| origin::halves(grant.token) == key).collect::<Vec<_>>() {
        // The old key for RDMA is void, and the next operation asks for a new one.
        grant.rdma.set((None, 0));
        let was_mapped =
            matches!(&grant.reach, Reach::Mapped { allows, .. } if !allows.get().is_empty());
        if !follow(&grant, file.as_ref()) && was_mapped {
            peer.traffic().fallbacks += 1;
            grant.remapping.set(Some(origin::reopen(peer, ops, grant.clone())));
        }
    }
    if let Some(link) = peer.wire.link() {
        link.own_status().set_heard(moves);
    }
    (peer.one_sided.moves_heard, peer.busy) = (moves, true);
    Ok(())
}
