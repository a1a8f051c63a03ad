//! The entries of a cache, by address and by last use.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

/// A device has a limited number of registrations, which all its users share.
pub const MOST_ENTRIES: usize = 4096;

/// An entry's key, and the address of its first byte.
pub type Place = (u64, usize);

/// The pages of an entry, cut where one mapping ends and the next begins.
pub type Pieces = SmallVec<[Range<usize>; 2]>;

#[derive(Debug)]
pub struct Entry<T> {
    pub value: T,
    pub pieces: Pieces,
    /// Tells it from a later entry in the same place.
    pub id: u64,
    end: usize,
    used: u64,
}

impl<T> Entry<T> {
    fn pinned_bytes(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }
}

/// No entry lies within another of its key. So their starts and their ends have one order, and the
/// last one that starts at or before an address reaches farthest.
#[derive(Debug)]
pub struct Table<T> {
    entries: BTreeMap<Place, Entry<T>>,
    by_use: BTreeMap<u64, Place>,
    clock: u64,
    pinned_bytes: usize,
    most_bytes: usize,
    /// The values of removed entries, which the caller drops once it holds no lock.
    pub removed: Vec<T>,
}

impl<T> Table<T> {
    pub fn new(most_bytes: usize) -> Self {
        let (entries, by_use, removed) = Default::default();
        Self { entries, by_use, clock: 0, pinned_bytes: 0, most_bytes, removed }
    }

    /// The entry that covers `bytes`, which counts as used.
    pub fn find(&mut self, key: u64, bytes: &Range<usize>) -> Option<(Place, &Entry<T>)> {
        let nearest = self.entries.range_mut((key, 0)..=(key, bytes.start)).next_back();
        let (&place, entry) = nearest.filter(|(_, entry)| entry.end >= bytes.end)?;
        if entry.used != self.clock {
            self.clock += 1;
            self.by_use.remove(&std::mem::replace(&mut entry.used, self.clock));
            self.by_use.insert(self.clock, place);
        }
        Some((place, entry))
    }

    pub fn has(&self, place: Place, id: u64) -> bool {
        self.entries.get(&place).is_some_and(|entry| entry.id == id)
    }

    /// Adds an entry in place of those that it covers, unless one covers it.
    pub fn insert(&mut self, key: u64, bytes: Range<usize>, pieces: Pieces, value: T) {
        if self.find(key, &bytes).is_some() {
            return self.removed.push(value);
        }
        let place = (key, bytes.start);
        while let Some((&inner, entry)) = self.entries.range(place..(key, bytes.end)).next()
            && entry.end <= bytes.end
        {
            self.remove(inner);
        }
        self.clock += 1;
        let entry = Entry { value, pieces, id: self.clock, end: bytes.end, used: self.clock };
        self.make_room(entry.pinned_bytes());
        self.pinned_bytes += entry.pinned_bytes();
        self.by_use.insert(entry.used, place);
        self.entries.insert(place, entry);
    }

    /// Removes the least recently used until one more entry of this size fits.
    pub fn make_room(&mut self, bytes: usize) {
        while (self.entries.len() >= MOST_ENTRIES || self.pinned_bytes + bytes > self.most_bytes)
            && let Some((_, &oldest)) = self.by_use.first_key_value()
        {
            self.remove(oldest);
        }
    }

    pub fn remove(&mut self, place: Place) {
        if let Some(entry) = self.entries.remove(&place) {
            self.by_use.remove(&entry.used);
            self.pinned_bytes -= entry.pinned_bytes();
            self.removed.push(entry.value);
        }
    }

    /// Removes the entries of every key that have a byte in `lost`.
    pub fn remove_overlapping(&mut self, lost: &Range<usize>) {
        let mut from = Some(0);
        while let Some((&(key, _), _)) = from.and_then(|key| self.entries.range((key, 0)..).next())
        {
            while let Some((&last, entry)) =
                self.entries.range((key, 0)..(key, lost.end)).next_back()
                && entry.end > lost.start
            {
                self.remove(last);
            }
            from = key.checked_add(1);
        }
    }

    pub fn retain(&mut self, keep: impl Fn(u64, &T) -> bool) -> bool {
        let before = self.entries.len();
        let unwanted = self.entries.iter().filter(|(place, entry)| !keep(place.0, &entry.value));
        for place in unwanted.map(|(&place, _)| place).collect::<Vec<_>>() {
            self.remove(place);
        }
        self.entries.len() < before
    }
}
