//! Payloads that are too long for a slot, and so lie in a cell or in the byte ring.

use super::{MAX_PAYLOAD, PUBLISH_BYTES, Segment, writer};
use crate::copy::{prefetch_for_read, prefetch_for_write};
use crate::frame::Header;
use crate::mm::cells::{AREA_BYTES, Cells};
use crate::mm::doorbell;
use crate::mm::ring::{Consumer, Corrupt, INLINE_BYTES};
use crate::mm::spill::SHORT_BYTES;

/// A pair that exchanges only a few payloads, or whose byte ring is short, is spared the memory of the cells.
const PAYLOADS_BEFORE_CELLS: u32 = 32;

impl Segment {
    /// Puts the next slot's payload in its cell or in the byte ring, and returns its offset there.
    pub(super) fn write_outside(&mut self, prefix: &[u8], payload: &[u8]) -> Option<usize> {
        let len = prefix.len() + payload.len();
        let cells = Cells::fitting(len);
        let offset = match cells {
            Some(cells) if self.has_cells[cells.class] || self.reserve_cells(cells) => {
                cells.offset(self.producer.position)
            }
            _ => {
                self.find_room(len)?;
                self.spill.commit(self.producer.position)?.0
            }
        };
        // SAFETY: there is room for `len` bytes at `offset`.
        unsafe {
            let target = self.areas[0].add(offset);
            if cells.is_some() {
                writer(prefix, payload)(target);
            } else {
                writer(prefix, &[])(target);
                self.stores.write(payload, target.add(prefix.len()));
            }
        }
        Some(offset)
    }

    /// Fills the free slot with the offset of a payload.
    #[inline(always)]
    pub(super) fn push_outside(&mut self, header: Header, offset: usize, len: usize) {
        // SAFETY: a slot's body is aligned and longer than a word.
        let write = |body: *mut u8| unsafe { body.cast::<u64>().write(offset as u64) };
        self.producer.push(&self.directions().0.ring, header, len, write);
    }

    /// Copies a long payload to the byte ring ahead of its slot, and tells whether it has.
    pub(in crate::mm) fn stage(&mut self, payload: &[u8]) -> bool {
        if Cells::fitting(payload.len()).is_some() || self.starved.is_some() {
            return false;
        }
        let offset = self.find_room(payload.len());
        // The message may never need the ring, so a lack of memory must not end the lane.
        self.starved = None;
        let Some(offset) = offset else { return false };
        // SAFETY: there is room for the payload at `offset`.
        unsafe { self.stores.write(payload, self.areas[0].add(offset)) };
        true
    }

    /// [`Self::try_send`] for the payload that was staged, unless another has taken its room.
    pub(in crate::mm) fn send_staged(&mut self, header: Header) -> Option<bool> {
        let (outward, _) = self.directions();
        (self.producer.has_room(&outward.ring) || self.grow_ring()).then_some(())?;
        let (offset, len) = self.spill.commit(self.producer.position)?;
        self.push_outside(header, offset, len);
        Some(self.ringer.must_wake(&outward.doorbell, doorbell::FRAME))
    }

    pub(super) fn prefetch_outside(&self, len: usize) {
        self.producer.prefetch(&self.directions().0.ring, 1, 0);
        if let Some(cells) = Cells::fitting(len).filter(|cells| self.has_cells[cells.class]) {
            let later = self.areas[0].wrapping_add(cells.offset(self.producer.position + 3));
            (0..len).step_by(64).for_each(|at| prefetch_for_write(later.wrapping_add(at)));
        }
    }

    #[cold]
    fn reserve_cells(&mut self, cells: Cells) -> bool {
        self.without_cells = self.without_cells.saturating_add(1);
        self.has_cells[cells.class] = self.without_cells > PAYLOADS_BEFORE_CELLS
            && self.spill.limit > SHORT_BYTES
            && self
                .mapping
                .reserve(self.offset_of(self.areas[0]) + cells.start, cells.size())
                .is_ok();
        self.has_cells[cells.class]
    }

    /// Stages `len` bytes in the byte ring, and returns their offset.
    #[inline]
    fn find_room(&mut self, len: usize) -> Option<usize> {
        if len > MAX_PAYLOAD {
            return None;
        }
        self.spill.reclaim(self.producer.consumed);
        if self.spill.is_outgrown(len, self.trimmable) {
            self.grow_spill(len);
        }
        self.spill.stage(len).or_else(|| {
            self.refresh();
            self.spill.stage(len).or_else(|| {
                self.grow_spill(len);
                self.spill.stage(len)
            })
        })
    }

    #[cold]
    fn grow_spill(&mut self, len: usize) {
        let Some(limit) = self.spill.next_limit(len) else { return };
        match self.mapping.reserve(self.offset_of(self.areas[0]), limit) {
            Ok(()) => self.spill.limit = limit,
            Err(error) if self.spill.limit < len => self.starved = Some(error),
            Err(_) => self.spill.stay(),
        }
    }

    /// Where the payload of a slot is that has more than [`INLINE_BYTES`].
    #[inline(always)]
    fn locate(&self, body: *const u8, len: usize) -> Result<*const u8, Corrupt> {
        // SAFETY: a slot's body is aligned and longer than a word.
        let offset = unsafe { body.cast::<u64>().read_volatile() };
        if len > MAX_PAYLOAD || offset > (AREA_BYTES - len) as u64 {
            return Err(Corrupt);
        }
        Ok(self.areas[1].wrapping_add(offset as usize))
    }

    /// Like [`Self::locate`], and starts to fetch the following frame's payload if both are short. A
    /// longer copy has enough cache misses of its own under way at once.
    #[inline(never)]
    pub(super) fn look_outside(
        &mut self,
        body: *const u8,
        len: usize,
    ) -> Result<*const u8, Corrupt> {
        let following = Consumer { position: self.consumer.position + 1 };
        if Cells::fitting(len).is_some()
            && self.is_streaming()
            && let Ok(Some((_, len, body))) = following.peek(&self.directions().1.ring)
            && len > INLINE_BYTES
            && Cells::fitting(len).is_some()
            && let Ok(ahead) = self.locate(body, len)
        {
            self.consumer.prefetch(&self.directions().1.ring, 3, 0);
            (0..len).step_by(64).for_each(|at| prefetch_for_read(ahead.wrapping_add(at)));
        }
        let payload = self.locate(body, len)?;
        if payload.addr() - self.areas[1].addr() < SHORT_BYTES / 2 {
            // A short byte ring would fill up, and so grow, unless its room came back at once.
            self.unpublished = PUBLISH_BYTES;
        }
        Ok(payload)
    }

    /// Gives back the pages of the byte ring and the cells if all has been read. True if it has none now.
    pub(in crate::mm) fn trim(&mut self) -> bool {
        self.ringer.calm_down(&self.directions().0.doorbell);
        self.refresh();
        let holds_pages =
            self.trimmable && (self.spill.limit > 0 || self.has_cells.contains(&true));
        if holds_pages && self.producer.consumed != self.producer.position {
            return false;
        } else if holds_pages {
            let released = self.mapping.release(self.offset_of(self.areas[0]), AREA_BYTES);
            released.unwrap_or_else(crate::sys::mapping::warn_of_kept_pages);
            (self.spill, self.has_cells, self.without_cells) = Default::default();
        }
        true
    }
}
