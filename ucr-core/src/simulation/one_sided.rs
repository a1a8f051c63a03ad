//! Windows, puts, gets and atomic operations, and what their results promise.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::{BLANK, Buffer, REUSED, Shape, payload};
use super::world::{At, Kind, Operation, Window, World};
use crate::error::ErrorKind;
use crate::proto::memory::Memory;
use crate::proto::rma::access::{Access, Action, Atomic, Update};
use crate::proto::rma::windows::Exposed;

const WINDOW_BYTES: usize = 32 << 10;
const WORD_BYTES: usize = 8;

impl Window {
    /// What it holds, or held when it was revoked.
    fn bytes(&self, range: Range<usize>) -> Vec<u8> {
        self.revoked
            .as_ref()
            .map_or_else(|| self.buffer.copy(range.clone()), |it| it[range.clone()].to_vec())
    }

    /// Where its word for atomic operations lies, at the first aligned address.
    fn word_offset(&self) -> usize {
        self.buffer.raw(0..0).addr().wrapping_neg() % WORD_BYTES
    }

    fn word(&self) -> u64 {
        let offset = self.word_offset();
        u64::from_ne_bytes(self.bytes(offset..offset + WORD_BYTES).try_into().unwrap())
    }
}

impl Operation {
    /// The window and the slot of a put.
    fn put(&self) -> Option<(usize, &Range<usize>)> {
        match &self.kind {
            Kind::Access { window, action: Action::Put | Action::PostedPut, slot } => {
                Some((*window, slot))
            }
            _ => None,
        }
    }

    fn is_without_effect(&self) -> bool {
        self.is_cancelled && self.outcome == Some(Err(ErrorKind::Cancelled))
    }
}

impl World {
    /// A window of this worker, which is made unless it has one that is not revoked.
    fn window_of(&mut self, worker: usize) -> usize {
        let is_there = |it: &Window| it.worker == worker && it.revoked.is_none();
        let latest = self.windows.iter().rposition(|it| it.worker == worker);
        if let Some(index) = latest.filter(|&it| is_there(&self.windows[it]) || self.rng.bool()) {
            return index;
        }
        let (index, stamp) = (self.windows.len(), Arc::<[_; 2]>::default());
        let buffer = Buffer::new(&[0; WINDOW_BYTES], Shape::Whole);
        let memory = (buffer.raw(0..WINDOW_BYTES), stamp.as_ptr());
        // SAFETY: the world keeps both until its workers are gone, and holds no reference to the bytes.
        let exposed = unsafe { Exposed::new(memory, Access::all(), None, None) };
        if let Some(node) = &self.workers[worker].node {
            node.windows().0.insert(index as u128, exposed);
        }
        let used = 2 * WORD_BYTES;
        self.windows.push(Window { worker, buffer, _stamp: stamp, used, bits: 0, revoked: None });
        index
    }

    pub fn open_window(&mut self, at: At) {
        let window = self.window_of(self.end(at.other()).worker);
        self.start(at, Kind::Open { window }, None, |node, id| {
            node.open_window(id, window as u128)
        });
    }

    pub fn revoke(&mut self, worker: usize) {
        let is_there = |it: &Window| it.worker == worker && it.revoked.is_none();
        let Some(index) = self.windows.iter().position(is_there) else { return };
        self.node(worker).windows().0.revoke(index as u128);
        let window = &mut self.windows[index];
        window.revoked = Some(window.buffer.read());
        window.buffer.reuse();
    }

    /// Starts a put, a get or an atomic operation, or first opens a window.
    pub fn access(&mut self, at: At) {
        let Some((window, grant)) = self.end(at).grants.last().cloned() else {
            let is_opening =
                |it: &Operation| matches!(it.kind, Kind::Open { .. }) && it.id.is_some();
            if !self.before(self.operations.len(), at).any(|(_, it)| is_opening(it)) {
                self.open_window(at);
            }
            return;
        };
        let action =
            self.pick(&[Some(Action::Put), Some(Action::PostedPut), Some(Action::Get), None]);
        let Some(action) = action else {
            // Each addition has two bits to itself, so one that is done twice shows.
            let (bit, offset) = (self.windows[window].bits, self.windows[window].word_offset());
            let Some(operand) = 1_u64.checked_shl(bit) else { return };
            self.windows[window].bits += 2;
            let add = Action::Atomic(Update::new(Atomic::Add(operand), u64::from));
            return self.start(at, Kind::Add { window, bit }, None, |node, id| {
                node.one_sided(id, (&grant, add, &[(offset, WORD_BYTES)]), Memory::EMPTY)
            });
        };
        let Some(slot) = self.draw_slot(at, window) else { return };
        let buffer = match action {
            Action::Get => Buffer::new(&vec![BLANK; slot.len()], Shape::Whole),
            _ => Buffer::new(payload(self.operations.len(), slot.len()), Shape::Whole),
        };
        let block = slot.len().div_ceil(self.pick(&[1, 1, 3, 70]));
        let ranges: Vec<_> =
            slot.clone().step_by(block).map(|start| (start, block.min(slot.end - start))).collect();
        let memory = buffer.lend();
        self.start(at, Kind::Access { window, action, slot }, Some(buffer), |node, id| {
            node.one_sided(id, (&grant, action, &ranges), memory)
        });
    }

    /// Fresh bytes of a window, or after a fence those of an earlier put.
    fn draw_slot(&mut self, at: At, window: usize) -> Option<Range<usize>> {
        let puts = self.before(self.operations.len(), at).filter_map(|(_, it)| it.put());
        let slots: Vec<_> = puts.filter(|put| put.0 == window).map(|put| put.1.clone()).collect();
        if let Some(slot) = self.rng.choice(slots).filter(|_| self.rng.bool()) {
            let (node, id) = self.endpoint(at);
            node.fence(id);
            return Some(slot);
        }
        let (most, start) = (self.pick(&[16, 300, 5000]), self.windows[window].used);
        let end = Some(start + self.rng.usize(4..most)).filter(|&end| end <= WINDOW_BYTES)?;
        self.windows[window].used = end;
        Some(start..end)
    }

    pub fn flush_one_sided(&mut self, at: At) {
        self.start(at, Kind::FlushOneSided, None, |node, id| node.flush_one_sided(id));
    }

    pub fn flush_all(&mut self, worker: usize) {
        let started = self.node(worker).flush_all_one_sided();
        self.record((worker, None), Kind::FlushOneSided, None, Ok(started));
    }

    /// The puts to a slot, oldest first.
    fn puts_to(&self, window: usize, slot: &Range<usize>) -> Vec<usize> {
        let is_one = |&index: &usize| self.operations[index].put() == Some((window, slot));
        (0..self.operations.len()).filter(is_one).collect()
    }

    /// False if the operation is a put that is `Ok`, and its slot shows neither it nor a later one.
    pub fn has_landed(&self, index: usize) -> bool {
        let it = &self.operations[index];
        let Some((window, slot)) = it.put().filter(|_| it.is_ok()) else { return true };
        let mut puts = self.puts_to(window, slot);
        puts.retain(|&put| put >= index && !self.operations[put].is_without_effect());
        let payloads: Vec<_> = puts.into_iter().map(|put| payload(put, slot.len())).collect();
        // A later put may be half done.
        let bytes = self.windows[window].bytes(slot.clone());
        bytes == payloads[0]
            || bytes.iter().enumerate().all(|(at, &byte)| payloads.iter().any(|it| it[at] == byte))
    }

    /// Checks a one-sided operation that has just ended, with this value.
    pub fn check_access(&self, index: usize, value: u64) {
        let it = &self.operations[index];
        match it.kind {
            Kind::Add { window, bit } if it.is_ok() => {
                let word = self.windows[window].word();
                assert!(word >> bit & 1 == 1, "#{index} is Ok, but has no effect");
                assert!(value >> bit & 1 == 0 && value & !word == 0, "#{index} has a wrong value");
            }
            Kind::Access { action: Action::Put, .. } => {
                assert!(self.has_landed(index), "#{index} is Ok, but has no effect");
            }
            Kind::Access { action: Action::Get, window, ref slot } => {
                let bytes = it.buffer.as_ref().unwrap().read();
                assert!(!bytes.contains(&REUSED), "#{index} has read a revoked window");
                let mut puts = self.puts_to(window, slot);
                puts.retain(|&put| put < index && !self.operations[put].is_without_effect());
                let expected = match puts.last() {
                    _ if !it.is_ok() => return,
                    None => &vec![0; slot.len()],
                    Some(&put) if self.operations[put].has_failed() => return,
                    Some(&put) => payload(put, slot.len()),
                };
                assert!(bytes == expected, "#{index} has wrong bytes");
            }
            _ => {}
        }
    }

    /// Checks every window, once nothing moves any more.
    pub fn check_windows(&self) {
        for (index, window) in self.windows.iter().enumerate() {
            let is_untouched = window.revoked.is_none() || window.buffer.is_all(REUSED);
            assert!(is_untouched, "window {index} was written after its revocation");
            assert!(window.word() & 0xaaaa_aaaa_aaaa_aaaa == 0, "an addition was done twice");
        }
        for (index, it) in self.operations.iter().enumerate() {
            let has_effect = match (&it.kind, it.put()) {
                (&Kind::Add { window, bit }, _) => self.windows[window].word() >> bit & 1 == 1,
                (_, Some((window, slot))) => {
                    self.windows[window].bytes(slot.clone())[..4] == *payload(index, 4)
                }
                _ => continue,
            };
            assert!(!(has_effect && it.is_without_effect()), "#{index} was cancelled in vain");
            let must_land = matches!(it.kind, Kind::Access { action: Action::Put, .. })
                || !self.may_be_denied(index)
                    && !self.explains_end(it.at.unwrap(), ErrorKind::Closed);
            assert!(!must_land || self.has_landed(index), "#{index} is lost, or overwritten");
        }
    }

    /// Whether the window of an operation has been revoked.
    pub fn may_be_denied(&self, index: usize) -> bool {
        match self.operations[index].kind {
            Kind::Open { window } | Kind::Access { window, .. } | Kind::Add { window, .. } => {
                self.windows[window].revoked.is_some()
            }
            _ => false,
        }
    }
}
