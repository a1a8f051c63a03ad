//! The registrations of messages' memory, which are kept between messages wherever that is safe.
//!
//! Memory that ucr has allocated stays registered until it is freed. The application's stays so only
//! in a [`PageCache`], which learns when it loses its pages. One kept registration serves both for
//! sending and for receiving.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::Settings;
use super::abi::*;
use super::device::Device;
use super::fault::{Cause, Fault};
use super::library::ForkStatus;
use super::memory::Registration;
use crate::heap::Owned;
use crate::lane::Effort;
use crate::page_cache::PageCache;

/// Writable, because a page that is pinned only for reading can be replaced by a copy on write.
const KEPT: u32 = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;
/// A longer allocation is registered in parts of this size, so that no one message pays for it all.
const PART_BYTES: usize = 256 << 20;

type Cache = PageCache<Arc<Registration>>;

/// How many bytes the cache may keep registered in a process that can lock `lockable` bytes.
pub fn most_cached(lockable: usize) -> usize {
    if lockable == usize::MAX { lockable } else { lockable / 4 }
}

/// One context's kept registrations. Its atomics order nothing, and are all relaxed.
pub struct Registry {
    pub relaxed_ordering: bool,
    fork_init: bool,
    is_fork_safe: OnceLock<bool>,
    owned: Arc<Owned>,
    /// How many bytes of `owned` may stay registered, and how many do.
    owned_room: usize,
    owned_bytes: Arc<AtomicUsize>,
    cache: OnceLock<Result<Cache, String>>,
    cache_bytes: usize,
    has_told_of_cache: AtomicBool,
}

impl Registry {
    /// A process that can lock only `lockable` bytes keeps a quarter of them for its queues.
    pub fn new(settings: &Settings, owned: Arc<Owned>, lockable: usize) -> Self {
        Self {
            relaxed_ordering: settings.relaxed_ordering,
            fork_init: settings.fork_init,
            is_fork_safe: OnceLock::new(),
            owned,
            owned_room: lockable / 2,
            owned_bytes: Arc::default(),
            cache: OnceLock::new(),
            cache_bytes: settings.cache_bytes.min(most_cached(lockable)),
            has_told_of_cache: AtomicBool::new(false),
        }
    }

    /// Whether memory other than the library's own queues may be registered at all.
    pub fn check_fork(&self, device: &Device) -> Result<(), Fault> {
        // After `ibv_fork_init`, whoever called it, a child lacks every page that is registered.
        let status = || match device.library.fork_status() {
            Some(ForkStatus::Unneeded) => true,
            Some(ForkStatus::Disabled) => false,
            Some(ForkStatus::Enabled) | None => self.fork_init,
        };
        let reason = "registering the application's memory could break fork on this system";
        self.is_fork_safe
            .get_or_init(status)
            .then_some(())
            .ok_or_else(|| Fault::new(Cause::ForkUnsafe, reason))
    }

    /// A registration that covers `bytes`, and allows `access` or more. If they `have_gaps`, which may be
    /// other allocations, it is not cached: a later send would give its key to a peer.
    ///
    /// # Safety
    /// The provenance of `bytes` is exposed, and they stay valid for `access` while the caller keeps
    /// the result.
    pub unsafe fn obtain(
        &self,
        device: &Arc<Device>,
        (bytes, have_gaps): (Range<usize>, bool),
        access: u32,
        effort: &mut Effort,
    ) -> Result<Arc<Registration>, Fault> {
        self.check_fork(device)?;
        let before = effort.registrations;
        let mut register = |bytes, access| {
            // SAFETY: no peer may write the bytes, and only callers who vouch for them get this
            // registration for their requests.
            let made = unsafe { Registration::new(device, bytes, access) };
            made.inspect(|_| effort.registrations += 1)
        };
        let covers = |it: &Registration| {
            it.is_on(device) && it.bytes().start <= bytes.start && bytes.end <= it.bytes().end
        };
        let kept = match self.owned.find(&bytes, covers) {
            Some((_, Some(kept))) => Some(kept),
            Some((allocation, None)) => self.keep(allocation, &bytes, |it| register(it, KEPT)),
            None => self.cache().filter(|_| !have_gaps).and_then(|cache| {
                let (cache, key) = (cache.as_ref().ok()?, device.serial.into());
                let insert = || {
                    cache
                        .insert_with(key, bytes.clone(), |it| register(it, KEPT).map(Arc::new))?
                        .ok()
                };
                cache.get(key, bytes.clone(), |_| true).or_else(insert)
            }),
        };
        let found = kept.map_or_else(
            || register(bytes, access | IBV_ACCESS_RELAXED_ORDERING).map(Arc::new),
            Ok,
        )?;
        effort.hits += u64::from(effort.registrations == before);
        Ok(found)
    }

    /// Registers the part of an allocation that holds `bytes`, for as long as the allocation lives,
    /// if there is room for it.
    fn keep(
        &self,
        allocation: Range<usize>,
        bytes: &Range<usize>,
        register: impl FnOnce(Range<usize>) -> Result<Registration, Fault>,
    ) -> Option<Arc<Registration>> {
        let first = allocation.start;
        let start = first + (bytes.start - first) / PART_BYTES * PART_BYTES;
        let part =
            start..allocation.end.min(first + (bytes.end - first).next_multiple_of(PART_BYTES));
        // What is kept already stays, since two that evicted each other would be worse than none.
        let room = self.owned_room.saturating_sub(self.owned_bytes.load(Ordering::Relaxed));
        let made = register(Some(part).filter(|part| part.len() <= room)?).ok()?;
        let kept = Arc::new(made.counted_in(&self.owned_bytes));
        self.owned.attach(first, kept.clone());
        Some(kept)
    }

    /// The cache, which starts at the first call. `None` if the settings turn it off.
    fn cache(&self) -> Option<&Result<Cache, String>> {
        (self.cache_bytes > 0).then(|| self.cache.get_or_init(|| Cache::start(self.cache_bytes)))
    }

    fn running_cache(&self) -> Option<&Cache> {
        self.cache.get()?.as_ref().ok()
    }

    /// The state of the cache, for people.
    pub fn describe_cache(&self) -> String {
        match self.cache() {
            None => "off; UCR_REGISTRATION_CACHE turns it on".into(),
            Some(Ok(_)) => format!("up to {} bytes", self.cache_bytes),
            Some(Err(reason)) => format!("off: {reason}"),
        }
    }

    /// Why the cache could not start when it was needed, and whether this is the first to ask since.
    pub fn cache_fault(&self) -> Option<(Fault, bool)> {
        let reason =
            format!("the registration cache is off: {}", self.cache.get()?.as_ref().err()?);
        let is_first = !self.has_told_of_cache.swap(true, Ordering::Relaxed);
        Some((Fault::new(Cause::NoCache, reason), is_first))
    }

    /// Stops keeping the registrations that are `unwanted`, and tells whether there were any. Each
    /// ends with the last transfer that uses it.
    pub fn release(&self, unwanted: impl Fn(&Registration) -> bool) -> bool {
        self.owned.detach(None, &unwanted) | self.release_cached(unwanted)
    }

    fn release_cached(&self, unwanted: impl Fn(&Registration) -> bool) -> bool {
        self.running_cache().is_some_and(|cache| cache.retain(|_, kept| !unwanted(kept)))
    }

    /// Ends registrations at once, so that their keys reach nothing. False if another transfer
    /// still uses one of them, which then lives on.
    pub fn revoke(&self, mut registrations: Vec<Arc<Registration>>) -> bool {
        registrations.sort_by_key(Arc::as_ptr);
        registrations.dedup_by_key(|it| Arc::as_ptr(it));
        let end = |registration: Arc<Registration>| {
            let is_it = |kept: &Registration| std::ptr::eq(kept, &*registration);
            self.owned.detach(Some(registration.bytes().start), is_it);
            self.release_cached(is_it);
            Arc::into_inner(registration).is_some()
        };
        registrations.into_iter().map(end).fold(true, |all, has_ended| all & has_ended)
    }
}
