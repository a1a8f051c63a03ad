//! The bulk methods that are one `memcpy`: from the peer's shared heap, and from this very worker.

use std::sync::{Arc, Weak};

use super::lane::{MmLane, SHARE, UNSHARE};
use crate::bulk::{Bulk, Costs, Description, Descriptions, Direction, Exposure, Moved, Transfer};
use crate::copy::copy;
use crate::frame::Header;
use crate::heap::{Arena, Heap};
use crate::lane::{AnyLane, Event, Fetched, Lane};
use crate::obstacle::Obstacle;

/// How many reads of the socket may pass before the file that a description names.
const READS_FOR_A_FILE: usize = 8;

/// Reads messages out of the peer's heap. A description is the count of withdrawals, a file's id and
/// an offset.
pub struct HeapCopy {
    /// `None` if the peer may not see this side's heap.
    heap: Option<Arc<Heap>>,
    /// The files that the peer has been given.
    exported: Vec<(u64, Weak<Arena>)>,
}

impl HeapCopy {
    const ID: u8 = 1;

    /// A file holds many `Buf`s, so pass the heap only for a peer that may read them all.
    pub fn new(heap: Option<Arc<Heap>>) -> Self {
        Self { heap, exported: Vec::new() }
    }

    /// Gives the peer an arena's file.
    #[cold]
    fn export(&mut self, lane: &mut AnyLane, arena: &Arc<Arena>) -> Result<(), Obstacle> {
        // The peer may need the address space of the files that have been freed.
        self.sweep(lane);
        let size = (arena.mapping.size() as u64).to_le_bytes();
        if !lane.send_aside(Header::new(SHARE, arena.id), &size, Some(arena.file()?)) {
            return Err(Obstacle::NotPassed);
        }
        self.exported.push((arena.id, Arc::downgrade(arena)));
        Ok(())
    }

    /// Where the first `len` described bytes are mapped here.
    fn locate(lane: &MmLane, remote: Description, len: usize) -> Option<*const u8> {
        let [arena, offset] = remote.words(1)?;
        let (_, mapping) = lane.arenas.as_ref()?.iter().find(|(id, _)| *id == arena)?;
        ((offset as usize).checked_add(len)? <= mapping.size())
            .then(|| mapping.start().wrapping_add(offset as usize).cast_const())
    }
}

#[cold]
fn note_unshared(lane: &mut AnyLane, obstacle: Obstacle) {
    lane.downcast::<MmLane>()
        .into_iter()
        .for_each(|it| it.events.push_back(Event::Unshared(obstacle)));
}

/// Whether the peer's count of withdrawals is still the description's first word.
pub(crate) fn is_intact(lane: &mut AnyLane, remote: Description) -> bool {
    let withdrawals = lane.downcast::<MmLane>().map(|it| [it.segment.peer_status().withdrawals()]);
    withdrawals.is_some() && withdrawals == remote.words(0)
}

pub(crate) fn withdraw(lane: &mut AnyLane) {
    lane.downcast::<MmLane>().into_iter().for_each(|lane| lane.segment.own_status().withdraw());
}

/// Copies each piece from where `locate` says that the bytes up to its end start.
///
/// # Safety
/// Those bytes must be readable, and the pieces writable.
unsafe fn read(transfer: &Transfer, locate: impl Fn(usize) -> Option<*const u8>) -> Moved {
    let mut moved = 0;
    for piece in transfer.pieces {
        let Some(start) = locate(piece.remote as usize + piece.len) else { return Moved::Refused };
        // SAFETY: passed on to the caller.
        unsafe { copy(start.add(piece.remote as usize), piece.local, piece.len) };
        moved += piece.len;
    }
    Moved::Done(moved)
}

impl Bulk for HeapCopy {
    fn costs(&self) -> Costs {
        Costs {
            id: Self::ID,
            // The reader needs no system call, and copies three times as fast as a sender that helps.
            shared_from_bytes: 512 << 10,
            chunks: 4,
            outruns_sender: true,
            is_zero_copy: true,
            ..Costs::default()
        }
    }

    unsafe fn describe(
        &mut self,
        lane: &mut AnyLane,
        runs: &[*mut [u8]],
        descriptions: &mut Descriptions,
    ) -> Option<Exposure> {
        let [run] = *runs else { return None };
        let (arena, offset) = self.heap.as_ref()?.find(run.cast(), run.len())?;
        if !self.exported.iter().any(|(id, _)| *id == arena.id) {
            self.export(lane, &arena).map_err(|obstacle| note_unshared(lane, obstacle)).ok()?;
        }
        let withdrawals = lane.downcast::<MmLane>()?.segment.own_status().withdrawals();
        descriptions.push(Self::ID, &[withdrawals, arena.id, offset as u64]);
        None
    }

    fn reaches(&mut self, lane: &mut AnyLane, at: Description, way: Direction, len: usize) -> bool {
        let (Some(lane), Direction::Read) = (lane.downcast::<MmLane>(), way) else { return false };
        // The file of a new arena was sent ahead of the message, but on the socket.
        for _ in 0..READS_FOR_A_FILE {
            // SAFETY: there is no landing, and no frame exists while a method is being called.
            let fetch = |it: &mut MmLane| unsafe { it.fetch(None) };
            if Self::locate(lane, at, 0).is_some() || !matches!(fetch(lane), Fetched::Bytes { .. })
            {
                break;
            }
        }
        let is_mapped = Self::locate(lane, at, len).is_some();
        // The file of a message that has been withdrawn may be gone.
        if !is_mapped && at.words(0) == Some([lane.segment.peer_status().withdrawals()]) {
            lane.events.push_back(Event::Unshared(Obstacle::NotTaken));
        }
        is_mapped
    }

    unsafe fn transfer(&mut self, lane: &mut AnyLane, transfer: &Transfer) -> Moved {
        let Some(lane) = lane.downcast::<MmLane>() else { return Moved::Refused };
        // SAFETY: `locate` checks the range against a mapping, and the caller vouches for the pieces.
        unsafe { read(transfer, |len| Self::locate(lane, transfer.remote, len)) }
    }

    fn withdraw(&mut self, lane: &mut AnyLane) {
        withdraw(lane);
    }

    fn is_intact(&self, lane: &mut AnyLane, remote: Description) -> bool {
        is_intact(lane, remote)
    }

    /// Tells the peer of files that have been freed, whose mappings take its address space.
    fn sweep(&mut self, lane: &mut AnyLane) {
        for (id, _) in self.exported.extract_if(.., |(_, arena)| arena.strong_count() == 0) {
            lane.send_aside(Header::new(UNSHARE, id), &[], None);
        }
    }
}

/// Reads the messages that a worker sends to itself. A description is the count of withdrawals and an
/// address, which is believed, so this method is for the looped lane alone.
pub struct SelfCopy;

impl Bulk for SelfCopy {
    fn costs(&self) -> Costs {
        Costs { id: 2, is_zero_copy: true, ..Costs::default() }
    }

    unsafe fn describe(
        &mut self,
        lane: &mut AnyLane,
        runs: &[*mut [u8]],
        descriptions: &mut Descriptions,
    ) -> Option<Exposure> {
        let ([run], Some(lane)) = (runs, lane.downcast::<MmLane>()) else { return None };
        let words = [lane.segment.own_status().withdrawals(), run.expose_provenance() as u64];
        descriptions.push(self.costs().id, &words);
        None
    }

    fn reaches(&mut self, lane: &mut AnyLane, _: Description, way: Direction, _: usize) -> bool {
        way == Direction::Read && lane.downcast::<MmLane>().is_some_and(|lane| lane.is_looped())
    }

    unsafe fn transfer(&mut self, lane: &mut AnyLane, transfer: &Transfer) -> Moved {
        let address = transfer.remote.words(1).filter(|_| is_intact(lane, transfer.remote));
        let start = address.map(|[address]| std::ptr::with_exposed_provenance(address as usize));
        // SAFETY: a send of this worker that has not been withdrawn still has its memory.
        unsafe { read(transfer, |_| start) }
    }

    fn withdraw(&mut self, lane: &mut AnyLane) {
        withdraw(lane);
    }

    fn is_intact(&self, lane: &mut AnyLane, remote: Description) -> bool {
        is_intact(lane, remote)
    }
}
