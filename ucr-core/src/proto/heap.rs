//! Showing a local peer the files of the shared heap that messages come from.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ucr_transports::frame::Header;
use ucr_transports::heap::Heap;
use ucr_transports::sys::mapping::Mapping;

use crate::state::kind;
use crate::state::peer::Peer;
use crate::state::transfer::{Announcement, Transfers};
use crate::state::wire::Wire;

/// Files of one peer's heap that are mapped at once. Messages from further ones go another way.
const MOST_ARENAS: usize = 256;

/// If the bytes lie in the heap, makes sure that the peer has their file, and says where they are.
pub fn export(peer: &mut Peer, heap: &Heap, start: *const u8, len: usize) -> Option<(u64, u64)> {
    // A file holds other `Buf`s too, and whatever is written to this one later.
    let may_read_all = peer.same_user && !peer.stranger;
    let (true, Wire::Mm { channel, .. }) = (may_read_all, &mut peer.wire) else { return None };
    let (arena, offset) = heap.find(start, len)?;
    let exported = &mut peer.transfers.exported;
    if !exported.iter().any(|(id, _)| *id == arena.id) {
        let size = (arena.mapping.size() as u64).to_le_bytes();
        channel.send_file(Header::new(kind::SHARE, arena.id), &size, arena.file()?).then_some(())?;
        exported.push((arena.id, Arc::downgrade(&arena)));
        retract_freed(peer);
    }
    Some((arena.id, offset as u64))
}

/// Tells the peer of files that have been freed, which its mapping would otherwise keep alive.
pub fn retract_freed(peer: &mut Peer) {
    let Some(channel) = peer.wire.channel() else { return };
    for (id, _) in peer.transfers.exported.extract_if(.., |(_, arena)| arena.strong_count() == 0) {
        channel.send(Header::new(kind::UNSHARE, id), &[], &[]);
    }
}

/// Maps a file of the peer's heap. If that fails, its messages go another way.
pub fn import(transfers: &mut Transfers, id: u64, size: u64, file: Option<OwnedFd>) {
    let file = file.filter(|_| transfers.imported.len() < MOST_ARENAS);
    if let Some(Ok(mapping)) =
        file.map(|file| Mapping::import(file.as_fd(), size as usize, false, false))
    {
        transfers.imported.push((id, mapping));
    }
}

/// Where an announced payload of `len` bytes is mapped here.
pub fn locate(transfers: &Transfers, from: &Announcement, len: usize) -> Option<*const u8> {
    let (_, mapping) = transfers.imported.iter().find(|(id, _)| *id == from.arena)?;
    let offset = from.offset as usize;
    (offset.checked_add(len)? <= mapping.size())
        .then(|| mapping.start().wrapping_add(offset).cast_const())
}
