//! A cache of values that pin the application's pages, such as registrations with a device.
//!
//! It learns of lost pages from a userfaultfd, and hooks nothing. Only private, anonymous, writable
//! memory is cached, since a file's pages can be replaced without any event.
//!
//! Another thread can map an address again before the event of its unmap is read, and `shmat` with
//! `SHM_REMAP` sends no event. So each hit also asks the kernel whether an event is pending and
//! whether the pages are still watched.
//!
//! The kernel hides three losses:
//!
//! - `MADV_GUARD_INSTALL` discards pages without an event, and leaves their mapping as it was.
//! - The event of `MADV_DONTNEED` comes before the pages go, so an entry must not be made while that
//!   call runs on its pages.
//! - After `SHM_REMAP` and `shmdt`, the place looks watched again if a watched neighbour grows into it
//!   or another userfaultfd takes it.

mod events;
mod kernel;
mod log;
mod maps;
mod recent;
mod support;
mod table;
#[cfg(test)]
mod tests;
mod watcher;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, mem};

use parking_lot::Mutex;
use smallvec::smallvec;

use self::kernel::Standing;
use self::recent::Recent;
use self::table::{Pieces, Table};
use self::watcher::{Cursor, Watcher};
use crate::sys;

/// A sleep that lets another thread finish a few instructions.
const PAUSE: Duration = Duration::from_micros(10);

/// Values by key and range of bytes, each kept only while its pages are the ones that it was made for.
///
/// A value may be dropped by any caller or by the cache's own thread, but never under a lock. In a
/// forked child the cache is empty, takes nothing and drops nothing.
pub struct PageCache<T> {
    shared: Arc<Shared<T>>,
    most_bytes: usize,
    /// Drops the entries of lost pages while nobody calls.
    janitor: Option<JoinHandle<()>>,
}

struct Shared<T> {
    watcher: Arc<Watcher>,
    state: Mutex<State<T>>,
    /// Relaxed everywhere: the announcement that follows publishes it.
    closing: AtomicBool,
}

struct State<T> {
    table: Table<T>,
    recent: Recent,
    cursor: Cursor,
}

impl<T> Shared<T> {
    /// Runs `act` on a state from which all known losses have been removed.
    fn with_state<R>(&self, act: impl FnOnce(&mut State<T>) -> R) -> R {
        let mut state = self.state.lock();
        let State { table, recent, cursor } = &mut *state;
        self.watcher.losses(cursor, |lost| {
            table.remove_overlapping(&lost);
            recent.forget(&lost);
        });
        let result = act(&mut state);
        let removed = mem::take(&mut state.table.removed);
        drop(state);
        drop(removed);
        result
    }
}

impl<T: Clone + Send + 'static> PageCache<T> {
    /// An empty cache whose entries may span `most_bytes` together, counted in whole pages.
    ///
    /// # Errors
    /// Why the system cannot report the loss of pages, and the remedy.
    pub fn start(most_bytes: usize) -> Result<Self, String> {
        let watcher = Watcher::shared()?;
        let (table, recent) = (Table::new(most_bytes), Recent::default());
        let state = Mutex::new(State { table, recent, cursor: watcher.cursor() });
        let shared = Arc::new(Shared { watcher, state, closing: AtomicBool::new(false) });
        let own = Arc::clone(&shared);
        let tidy = move || {
            own.watcher.events.until(|| {
                own.with_state(|_| ());
                own.closing.load(Ordering::Relaxed)
            });
        };
        let janitor = sys::thread::spawn("ucr-page-cache", tidy)
            .map_err(|error| format!("cannot start the cache's thread: {error}"))?;
        Ok(Self { shared, most_bytes, janitor: Some(janitor) })
    }

    /// The value of an entry with this key that covers `bytes` and still has its pages. One that is
    /// not `usable` is dropped. It may miss an entry while another thread unmaps watched memory.
    pub fn get(&self, key: u64, bytes: Range<usize>, usable: impl Fn(&T) -> bool) -> Option<T> {
        let watcher = self.working()?;
        let (place, id, pieces, value) = self.shared.with_state(|state| {
            let (place, entry) = state.table.find(key, &bytes)?;
            Some((place, entry.id, entry.pieces.clone(), entry.value.clone()))
        })?;
        let sound = match standing_of(watcher, &pieces) {
            Standing::Watched => usable(&value),
            Standing::Unwatched => false,
            Standing::Changing => return None,
        };
        let kept = self.shared.with_state(|state| {
            if !sound && state.table.has(place, id) {
                state.table.remove(place);
            }
            state.table.has(place, id)
        });
        kept.then_some(value)
    }

    /// Watches the pages of `bytes`, then calls `make` with `bytes`, and keeps a clone of its value.
    /// `make` has to pin the pages for writing. It is not called if this memory cannot be cached.
    pub fn insert_with<E>(
        &self,
        key: u64,
        bytes: Range<usize>,
        make: impl FnOnce(Range<usize>) -> Result<T, E>,
    ) -> Option<Result<T, E>> {
        let (watcher, page) = (self.working()?, rustix::param::page_size());
        let pages = bytes.start / page * page..bytes.end.checked_next_multiple_of(page)?;
        if bytes.is_empty() || pages.len() > self.most_bytes {
            return None;
        }
        let (pieces, mut cursor) = self.watch(&pages)?;
        // Room is made first, so that the pinned pages stay within the bound throughout.
        self.shared.with_state(|state| state.table.make_room(pages.len()));
        let made = make(bytes.clone());
        if let Ok(value) = &made {
            self.shared.with_state(|state| {
                let mut intact = true;
                watcher.losses(&mut cursor, |lost| intact &= !overlap(&lost, &pages));
                if intact {
                    state.table.insert(key, bytes, pieces, value.clone());
                }
            });
        }
        Some(made)
    }

    /// Makes sure that every loss of `pages` from now on comes after the cursor that it gives.
    fn watch(&self, pages: &Range<usize>) -> Option<(Pieces, Cursor)> {
        let watcher = &*self.shared.watcher;
        let confirmed = |pieces: Pieces| {
            // The cursor comes second, so that an earlier unmap does not count against the new entry.
            (standing_of(watcher, &pieces) == Standing::Watched).then(|| (pieces, watcher.cursor()))
        };
        let known = self.shared.with_state(|State { recent, .. }| {
            (!recent.refuses(pages)).then(|| recent.is_watched(pages))
        })?;
        // The pieces are one mapping if they are confirmed, so one page tells the rights of all.
        if known
            && let Some(watched) = confirmed(smallvec![pages.clone()])
            && kernel::is_writable(pages.start)
        {
            return Some(watched);
        }
        let mappings = watcher.watch(pages);
        self.shared.with_state(|State { recent, .. }| match &mappings {
            Ok(mappings) => mappings.iter().for_each(|it| recent.note_watched(it.clone())),
            Err(unfit) if !unfit.is_empty() => recent.note_refused(unfit.clone()),
            Err(_) => {}
        });
        let clip =
            |mapping: Range<usize>| mapping.start.max(pages.start)..mapping.end.min(pages.end);
        confirmed(mappings.ok()?.into_iter().map(clip).collect())
    }

    /// Drops the entries that `keep` rejects by key and value, and says whether there were any. It
    /// must not call the cache.
    pub fn retain(&self, keep: impl Fn(u64, &T) -> bool) -> bool {
        !self.shared.watcher.fork.forked()
            && self.shared.with_state(|state| state.table.retain(keep))
    }

    fn working(&self) -> Option<&Watcher> {
        Some(&*self.shared.watcher).filter(|watcher| watcher.is_working())
    }
}

impl<T> Drop for PageCache<T> {
    fn drop(&mut self) {
        let janitor = self.janitor.take();
        if self.shared.watcher.fork.forked() {
            return mem::forget((janitor, Arc::clone(&self.shared)));
        }
        self.shared.closing.store(true, Ordering::Relaxed);
        self.shared.watcher.events.announce();
        // A value may have been the last owner of its cache, and the janitor cannot wait for itself.
        _ = janitor.filter(|it| it.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}

impl<T> fmt::Debug for PageCache<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PageCache").field("most_bytes", &self.most_bytes).finish_non_exhaustive()
    }
}

fn standing_of(watcher: &Watcher, pieces: &Pieces) -> Standing {
    let mut standings = pieces.iter().map(|piece| watcher.standing(piece));
    standings.find(|&it| it != Standing::Watched).unwrap_or(Standing::Watched)
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}
