//! Has the kernel report the loss of pages, for all caches of the process.
//!
//! Mappings are watched whole, until they are unmapped or the last cache is dropped. Watching a part
//! would split the mapping, which counts against `vm.max_map_count` and makes the application's
//! `mremap` of it fail. Ending a watch walks every page under the lock of the address space.

use std::ops::Range;
use std::sync::{self, Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::events::Events;
use super::kernel::Standing;
use super::log::Log;
use super::maps::{Maps, Vma};
use super::support::{self, failure};
use crate::sys::fork::ForkGuard;
use crate::sys::{self, shortage};

/// How long a look-up waits for another thread's unmap. That is about what a miss would cost.
const PATIENCE: Duration = Duration::from_micros(200);
/// How long the watcher waits for what takes only a moment, unless something is broken.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// The process's mappings are counted once in this many new watches.
const WATCHES_PER_COUNT: u32 = 256;

/// A mapping can have only one userfaultfd, so the caches share it. The lock is the standard
/// library's, which has no state outside itself that a fork could leave locked.
static CURRENT: sync::Mutex<Weak<Watcher>> = sync::Mutex::new(Weak::new());

/// How much of the losses a cache has seen.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    events: u64,
    gaps: u64,
}

/// The userfaultfd and its reading thread.
#[derive(Debug)]
pub struct Watcher {
    pub events: Arc<Events>,
    pub fork: ForkGuard,
    /// The mappings whose watch has begun. An entry there is from before a loss that had no event.
    gaps: Log,
    /// Its holder is the writer of `gaps`.
    mappings: Mutex<Mappings>,
    reader: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Mappings {
    maps: Maps,
    watches: u32,
    /// The process has half of the mappings that it may have.
    crowded: bool,
    /// A mapping changed as its watch began, so memory of any kind may be watched.
    strays: bool,
}

impl Watcher {
    /// The watcher of this process, which is started if there is none.
    pub fn shared() -> Result<Arc<Self>, String> {
        let began = Instant::now();
        // A forked child may have inherited the lock from a thread that it does not have.
        while began.elapsed() < LONGEST_WAIT {
            let Ok(mut current) = CURRENT.try_lock() else {
                thread::sleep(super::PAUSE);
                continue;
            };
            let running = current.upgrade().filter(|watcher| watcher.is_working());
            let watcher = running.map_or_else(Self::start, Ok)?;
            *current = Arc::downgrade(&watcher);
            return Ok(watcher);
        }
        Self::start()
    }

    fn start() -> Result<Arc<Self>, String> {
        let events = Events::new(support::open()?);
        let events = Arc::new(events.map_err(|error| failure("cannot make an eventfd", &error))?);
        let maps = Maps::open().map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => "there is no /proc/self/maps; mount /proc".into(),
            _ => failure("cannot open /proc/self/maps", &error),
        })?;
        let fork = ForkGuard::new().map_err(|error| failure("cannot map a page", &error))?;
        let shared = Arc::clone(&events);
        let reader = sys::thread::spawn("ucr-unmaps", move || shared.read_all())
            .map_err(|error| format!("cannot start the thread that reads unmaps: {error}"))?;
        // A thread allocates as it starts, so nothing may be watched before that is over.
        events.wait_for_reader();
        let mappings = Mutex::new(Mappings { maps, watches: 0, crowded: false, strays: false });
        Ok(Arc::new(Self { events, fork, gaps: Log::new(), mappings, reader: Some(reader) }))
    }

    /// Whether losses are reported to this process.
    pub fn is_working(&self) -> bool {
        !self.fork.forked() && self.events.is_running()
    }

    /// The present.
    pub fn cursor(&self) -> Cursor {
        Cursor { events: self.events.log.end(), gaps: self.gaps.end() }
    }

    /// Reports what has been lost since `cursor`, and moves that on.
    pub fn losses(&self, cursor: &mut Cursor, mut lost: impl FnMut(Range<usize>)) {
        cursor.events = self.events.log.since(cursor.events, &mut lost);
        cursor.gaps = self.gaps.since(cursor.gaps, lost);
    }

    /// After [`Standing::Watched`], every loss before this call is among the [`Self::losses`].
    pub fn standing(&self, pages: &Range<usize>) -> Standing {
        let mut waiting_since = None;
        loop {
            match self.events.kernel.standing(pages) {
                Standing::Changing
                    if waiting_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
                {
                    thread::yield_now();
                }
                standing => {
                    self.events.settle();
                    return standing;
                }
            }
        }
    }

    /// Watches the mappings in which `pages` lie, and gives their ranges. The error is a range that
    /// cannot be watched.
    pub fn watch(&self, pages: &Range<usize>) -> Result<Vec<Range<usize>>, Range<usize>> {
        let mut mappings = self.mappings.lock();
        let vmas = mappings.maps.covering(pages).ok_or(0..0)?;
        if let Some(unfit) = vmas.iter().find(|vma| !(vma.anonymous && vma.writable)) {
            return Err(unfit.pages.clone());
        }
        let watch = |Vma { pages, .. }| {
            if self.standing(&pages) != Standing::Watched {
                mappings.has_room().then_some(()).ok_or(pages.clone())?;
                self.gaps.push(pages.clone());
            }
            let registered = self.events.kernel.register(&pages);
            if registered.is_ok() && self.standing(&pages) != Standing::Watched {
                mappings.strays = true;
            }
            match registered {
                Ok(true) => Ok(pages),
                Err(rustix::io::Errno::BUSY) => Err(pages),
                // The mapping has changed since it was looked up, so the next try may succeed.
                _ => {
                    mappings.strays = true;
                    Err(0..0)
                }
            }
        };
        vmas.into_iter().map(watch).collect()
    }

    /// Ends every watch that it finds, and says whether there may be more. The process's mappings
    /// are searched, since a watched one may have grown or moved.
    fn sweep(&self) -> bool {
        let (kernel, before) = (&self.events.kernel, self.events.log.end());
        let mut mappings = self.mappings.lock();
        let (strays, mut found) = (mappings.strays, false);
        for Vma { pages, anonymous, .. } in mappings.maps.all().collect::<Vec<_>>() {
            let suspect =
                if anonymous { kernel.standing(&pages) != Standing::Unwatched } else { strays };
            // Registering fails if the watch is another descriptor's.
            if suspect && kernel.register(&pages).is_ok() {
                found |= kernel.unregister(&pages).is_err() || anonymous;
            }
        }
        found || self.standing(&(0..0)) == Standing::Changing || self.events.log.end() != before
    }
}

impl Mappings {
    /// A watched mapping does not merge with a new neighbour, so a growing heap may gain mappings.
    fn has_room(&mut self) -> bool {
        self.watches = self.watches.wrapping_add(1);
        if self.watches.is_multiple_of(WATCHES_PER_COUNT) {
            self.crowded = self.maps.all().count() as u64 > shortage::most_mappings() / 2;
        }
        !self.crowded
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let reader = self.reader.take();
        if self.fork.forked() {
            return std::mem::forget(reader);
        }
        // Closing the descriptor ends no watch while a forked child has a copy, and an unmap would
        // then wait for that child to end.
        let began = Instant::now();
        while self.events.is_running() && self.sweep() {
            if began.elapsed() > LONGEST_WAIT {
                // The reader stays for good, which is better than an unmap that never returns.
                return;
            }
        }
        self.events.stop();
        _ = reader.map(JoinHandle::join);
    }
}
