//! A context's windows, for as long as they are not revoked.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering, fence};

use parking_lot::{MappedRwLockReadGuard, Mutex, MutexGuard, RwLock, RwLockReadGuard};
use ucr_transports::bulk::{Exposure, WindowPages};

use super::access::{self, Access, check_range};
use crate::proto::id::{PeerId, WorkerId};

/// Memory that a key opens.
pub struct Exposed {
    /// Both addresses change only under the lock of its owner's engine, which orders them.
    start: AtomicPtr<u8>,
    /// Two words, of which the first holds the [stamp](access::stamp) until the window is revoked.
    stamp: AtomicPtr<AtomicU64>,
    len: usize,
    access: Access,
    /// The only worker through which it is opened, and which can move it. `None` for any worker.
    owner: Option<WorkerId>,
    sharing: Mutex<Sharing>,
}

/// What peers have been given of a window.
#[derive(Default)]
pub struct Sharing {
    /// What the bulk methods have set up for it. It is dropped before the pages.
    pub exposures: Vec<Exposure>,
    /// Its memory, unless that is the application's.
    pub pages: Option<Box<WindowPages>>,
    holders: BTreeMap<PeerId, bool>,
}

impl Sharing {
    /// The peers that have to hear of a move, since they reach the window without frames, and
    /// whether each was given a file that it can write.
    pub fn holders(&self) -> &BTreeMap<PeerId, bool> {
        &self.holders
    }
}

impl Exposed {
    /// # Safety
    /// The bytes, and two words at `stamp`, must stay valid until the window is revoked, with no
    /// Rust reference to the bytes. With `pages`, both must be those of the pages.
    pub unsafe fn new(
        (bytes, stamp): (*mut [u8], *const AtomicU64),
        access: Access,
        owner: Option<WorkerId>,
        pages: Option<WindowPages>,
    ) -> Self {
        let sharing = Sharing { pages: pages.map(Box::new), ..Sharing::default() }.into();
        let (start, stamp) = (AtomicPtr::new(bytes.cast()), AtomicPtr::new(stamp.cast_mut()));
        Self { start, stamp, len: bytes.len(), access, owner, sharing }
    }

    #[inline]
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start.load(Ordering::Relaxed), self.len)
    }

    pub fn access(&self) -> Access {
        self.access
    }

    pub(super) fn stamp(&self) -> *mut AtomicU64 {
        self.stamp.load(Ordering::Relaxed)
    }

    /// Gives a small window a file, unless peers have been told its present address.
    pub(super) fn enter_file(&self, sharing: &mut Sharing) {
        if let Some(pages) = sharing.pages.as_mut().filter(|_| sharing.holders.is_empty()) {
            // SAFETY: only a window with an owner moves, and whoever uses it holds that engine's
            // lock, as the caller does, and looks its address up anew.
            unsafe { pages.enter_file() };
            self.follow(pages);
        }
    }

    /// Takes a small window out of its file, and tells whether it has. The caller holds the lock of
    /// the owner's engine, and has ended the accesses of the last holder.
    pub fn leave_file(&self, sharing: &mut Sharing) -> bool {
        let Some(pages) = sharing.pages.as_mut().filter(|it| it.is_roaming()) else { return false };
        sharing.exposures.clear();
        // SAFETY: as in `enter_file`.
        let has_left = unsafe { pages.leave_file() };
        self.follow(pages);
        has_left
    }

    fn follow(&self, pages: &WindowPages) {
        self.start.store(pages.start(), Ordering::Relaxed);
        self.stamp.store((&raw const *pages.stamp()).cast_mut(), Ordering::Relaxed);
    }

    /// Whether its pages can be taken away from a peer.
    pub fn is_movable(&self) -> bool {
        self.owner.is_some()
    }

    pub fn sharing(&self) -> MutexGuard<'_, Sharing> {
        self.sharing.lock()
    }

    /// The address of a range, if the window has it and allows `access`.
    pub(super) fn reach(&self, access: Access, offset: usize, len: usize) -> Option<*mut u8> {
        check_range(offset, len, self.len).ok().filter(|()| self.access.contains(access))?;
        Some(self.bytes().cast::<u8>().wrapping_add(offset))
    }
}

/// Windows by their key. Whoever touches one holds the lock, so a revocation waits for that.
#[derive(Default)]
pub struct Windows {
    by_key: RwLock<HashMap<u128, Arc<Exposed>>>,
    /// Every holder of every window, with its worker and the key. This lock is taken last.
    by_holder: Mutex<BTreeSet<(WorkerId, PeerId, u128)>>,
    /// The log has told of a window that a peer could not be given. Relaxed: it orders nothing.
    has_warned: AtomicBool,
}

impl Windows {
    pub fn insert(&self, key: u128, window: Exposed) -> Arc<Exposed> {
        // SAFETY: by the constructor's contract. Peers learn of the window only by way of the lock.
        unsafe { &*window.stamp() }.store(access::stamp(key), Ordering::Relaxed);
        let window = Arc::new(window);
        self.by_key.write().insert(key, window.clone());
        window
    }

    /// Makes the key an error, and frees what the library has allocated for the window. Afterwards
    /// nothing writes the memory but a peer that has mapped it.
    pub fn revoke(&self, key: u128) {
        let Some(window) = self.remove(key) else { return };
        // SAFETY: by the constructor's contract, and nothing else has the window any more.
        unsafe { &*window.stamp() }.store(0, Ordering::Relaxed);
        // Orders the store before any reuse of the bytes; pairs with the readers' fences.
        fence(Ordering::SeqCst);
        let sharing = std::mem::take(&mut *window.sharing());
        for (worker, &peer) in window.owner.into_iter().cycle().zip(sharing.holders.keys()) {
            self.by_holder.lock().remove(&(worker, peer, key));
        }
    }

    fn remove(&self, key: u128) -> Option<Arc<Exposed>> {
        let windows = &mut *self.by_key.write();
        if windows.len() < windows.capacity() / 8 {
            windows.shrink_to(2 * windows.len());
        }
        windows.remove(&key)
    }

    /// The window that this key opens through this worker.
    pub fn get(&self, key: u128, worker: WorkerId) -> Option<MappedRwLockReadGuard<'_, Exposed>> {
        let opens = |window: &&Exposed| window.owner.is_none_or(|owner| owner == worker);
        let windows = self.by_key.read();
        RwLockReadGuard::try_map(windows, |all| all.get(&key).map(Arc::as_ref).filter(opens)).ok()
    }

    /// Notes that a worker's peer holds a window of that worker, and perhaps that it may write it.
    pub fn hold(&self, sharing: &mut Sharing, entry: (WorkerId, PeerId, u128), may_write: bool) {
        *sharing.holders.entry(entry.1).or_default() |= may_write;
        self.by_holder.lock().insert(entry);
    }

    /// Notes that it no longer does.
    pub fn release(&self, sharing: &mut Sharing, entry: (WorkerId, PeerId, u128)) {
        sharing.holders.remove(&entry.1);
        self.by_holder.lock().remove(&entry);
    }

    /// The keys of the windows that a worker's peer holds.
    pub fn held_by(&self, worker: WorkerId, peer: PeerId) -> Vec<u128> {
        let range = (worker, peer, 0)..=(worker, peer, u128::MAX);
        self.by_holder.lock().range(range).map(|&(.., key)| key).collect()
    }

    /// True the first time, so that any number of peers cost one warning.
    pub(super) fn may_warn(&self) -> bool {
        !self.has_warned.swap(true, Ordering::Relaxed)
    }
}

/// The windows that can be opened through one worker.
#[derive(Clone, Copy)]
pub struct Reachable<'a>(pub &'a Windows, pub WorkerId);

impl<'a> Reachable<'a> {
    pub(super) fn get(self, key: u128) -> Option<MappedRwLockReadGuard<'a, Exposed>> {
        self.0.get(key, self.1)
    }
}
