//! The memory that the library has allocated, so that what a device knows of it can last as long.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

/// Shorter transfers are copied, so shorter allocations need no record.
const LEAST_BYTES: usize = 32 << 10;

/// Something that has to be dropped before the memory that it is attached to is freed.
pub type Attachment = Arc<dyn Any + Send + Sync>;

/// Allocations by their first address, each with its end and its attachments.
#[derive(Debug, Default)]
pub struct Owned(Mutex<BTreeMap<usize, (usize, Vec<Attachment>)>>);

/// The record of one allocation. Drop it before the memory is freed.
#[derive(Debug)]
pub struct Record {
    owned: Arc<Owned>,
    start: usize,
}

impl Owned {
    /// Records an allocation whose pages stay in place, if it is long enough to matter.
    pub fn record(self: &Arc<Self>, start: *mut u8, len: usize) -> Option<Record> {
        (len > LEAST_BYTES).then(|| {
            let start = start.expose_provenance();
            self.0.lock().insert(start, (start + len, Vec::new()));
            Record { owned: self.clone(), start }
        })
    }

    /// The allocation that holds `bytes`, and the first of its attachments that is `wanted`.
    pub fn find<T: Any + Send + Sync>(
        &self,
        bytes: &Range<usize>,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<(Range<usize>, Option<Arc<T>>)> {
        let all = self.0.lock();
        let (&start, (end, attachments)) = all.range(..=bytes.start).next_back()?;
        let found = attachments.iter().find(|it| it.downcast_ref().is_some_and(&wanted));
        (bytes.end <= *end).then(|| (start..*end, found.and_then(|it| it.clone().downcast().ok())))
    }

    /// Attaches something to the allocation that begins at `start`.
    pub fn attach(&self, start: usize, attachment: Attachment) {
        if let Some((_, attachments)) = self.0.lock().get_mut(&start) {
            attachments.push(attachment);
        }
    }

    /// Drops the attachments that are `unwanted`, and tells whether there were any. With an address,
    /// it looks only at the allocation that holds it.
    pub fn detach<T: Any>(&self, address: Option<usize>, unwanted: impl Fn(&T) -> bool) -> bool {
        // They end under the lock, so that no allocation is freed before its attachments are gone.
        let mut all = self.0.lock();
        let (last, count) = address.map_or((usize::MAX, usize::MAX), |address| (address, 1));
        let is_unwanted = |it: &mut Attachment| it.downcast_ref().is_some_and(&unwanted);
        let allocations = all.range_mut(..=last).rev().take(count);
        allocations.map(|(_, (_, it))| it.extract_if(.., is_unwanted).count()).sum::<usize>() > 0
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        // A device can be slow to forget memory, so that happens after the lock is released.
        let _entry = self.owned.0.lock().remove(&self.start);
    }
}
