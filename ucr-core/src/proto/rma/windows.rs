//! A context's windows, for as long as they are not revoked.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering, fence};

use parking_lot::{MappedRwLockReadGuard, Mutex, MutexGuard, RwLock, RwLockReadGuard};
use ucr_transports::bulk::{Exposure, WindowPages};

use super::access::{self, Access, check_range};
use crate::proto::frames::Failure;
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
    /// The window that this is a part of.
    whole: Option<Arc<Self>>,
    /// The first address that the owner holds as a slice, and the one after the last. Both are zero
    /// if it holds none, and change only under the lock of its engine, which orders them.
    borrowed: [AtomicUsize; 2],
    /// A whole window's is locked before that of a part.
    sharing: Mutex<Sharing>,
}

/// What a peer has of a window. A later variant replaces an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// A way to it that the owner can end by itself: a device's key, or one that only reads.
    Revocable,
    /// A file that it can write.
    Writes,
    /// Nothing while the owner holds a slice. It has to hear when that ends.
    Waits,
}

/// What peers have been given of a window.
#[derive(Default)]
pub struct Sharing {
    /// What the bulk methods have set up for it. It is dropped before the pages.
    pub exposures: Vec<Exposure>,
    /// Its memory, unless that is the application's.
    pub pages: Option<Box<WindowPages>>,
    holders: BTreeMap<PeerId, Hold>,
    /// The parts that have keys of their own. The window keeps its address while it has any.
    parts: BTreeMap<u128, Arc<Exposed>>,
}

impl Sharing {
    /// The peers that have to hear of a move, since they reach the window without frames.
    pub fn holders(&self) -> &BTreeMap<PeerId, Hold> {
        &self.holders
    }

    /// The window's parts, with their keys.
    pub fn parts(&self) -> impl Iterator<Item = (u128, &Exposed)> {
        self.parts.iter().map(|(&key, part)| (key, &**part))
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
        let (len, whole, borrowed) = (bytes.len(), None, Default::default());
        Self { start, stamp, len, access, owner, whole, borrowed, sharing }
    }

    /// A part of this window, which has no pages of its own for a peer to map.
    ///
    /// # Safety
    /// The window has these bytes and rights, and the two words at `stamp` stay valid until the part is
    /// revoked. The caller holds the lock of the owner's engine until it has inserted the part.
    pub unsafe fn part(
        self: &Arc<Self>,
        bytes: Range<usize>,
        stamp: *const AtomicU64,
        access: Access,
    ) -> Self {
        // With a part it can no longer move to a file, which peers that have its own key need.
        self.enter_file(&mut self.sharing());
        let start = self.bytes().cast::<u8>().wrapping_add(bytes.start);
        let memory = (slice_from_raw_parts_mut(start, bytes.len()), stamp);
        // SAFETY: the window keeps its address while it has the part, and revokes that with itself.
        Self { whole: Some(self.clone()), ..unsafe { Self::new(memory, access, self.owner, None) } }
    }

    /// The window that this is a part of, or else itself.
    #[inline]
    pub fn whole(&self) -> &Self {
        self.whole.as_deref().unwrap_or(self)
    }

    /// Notes which bytes of a whole window its owner holds as a slice, if any.
    pub fn set_borrowed(&self, bytes: Option<*mut [u8]>) {
        let bytes = bytes.filter(|it| !it.is_empty());
        let ends = bytes.map_or([0, 0], |it| [it.addr(), it.addr() + it.len()]);
        self.borrowed.iter().zip(ends).for_each(|(word, end)| word.store(end, Ordering::Relaxed));
    }

    /// Whether the owner holds any of these bytes as a slice.
    #[inline]
    pub fn is_borrowed(&self, bytes: *mut [u8]) -> bool {
        let [start, end] = self.whole().borrowed.each_ref().map(|it| it.load(Ordering::Relaxed));
        bytes.addr() < end && start < bytes.addr() + bytes.len()
    }

    /// Whether a peer must go without a mapping or a device's key for now, because that would let it
    /// write the owner's slice, or would need the slice to change its address.
    pub(super) fn is_withheld(&self, sharing: &Sharing) -> bool {
        let would_move =
            sharing.pages.as_ref().is_some_and(|it| it.is_roaming() && it.file().is_none());
        self.is_borrowed(self.bytes()) && (would_move || self.access.contains(Access::WRITE))
    }

    /// Whether a peer, a part or the owner's slice relies on its address.
    fn is_pinned(&self, sharing: &Sharing) -> bool {
        !sharing.holders.is_empty() || !sharing.parts.is_empty() || self.is_borrowed(self.bytes())
    }

    #[inline]
    pub fn bytes(&self) -> *mut [u8] {
        slice_from_raw_parts_mut(self.start.load(Ordering::Relaxed), self.len)
    }

    pub fn access(&self) -> Access {
        self.access
    }

    pub(super) fn stamp(&self) -> *mut AtomicU64 {
        self.stamp.load(Ordering::Relaxed)
    }

    /// Gives a small window a file, unless it is pinned.
    pub(super) fn enter_file(&self, sharing: &mut Sharing) {
        if let (false, Some(pages)) = (self.is_pinned(sharing), &mut sharing.pages) {
            // SAFETY: only a window with an owner moves, and whoever uses it holds that engine's
            // lock, as the caller does, and looks its address up anew.
            unsafe { pages.enter_file() };
            self.follow(pages);
        }
    }

    /// Takes a small window out of its file unless it is pinned, and tells whether it has. The caller
    /// holds the lock of the owner's engine, and has ended the accesses of any former holder.
    pub fn leave_file(&self, sharing: &mut Sharing) -> bool {
        let may_move = !self.is_pinned(sharing);
        let Some(pages) = sharing.pages.as_mut().filter(|it| may_move && it.is_roaming()) else {
            return false;
        };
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

    /// The address of a range, if the window has it and allows `access` to it just now.
    pub(super) fn reach(
        &self,
        access: Access,
        offset: usize,
        len: usize,
    ) -> Result<*mut u8, Failure> {
        let start = self.bytes().cast::<u8>().wrapping_add(offset);
        if !self.access.contains(access) || check_range(offset, len, self.len).is_err() {
            Err(Failure::Denied)
        } else if access != Access::READ && self.is_borrowed(slice_from_raw_parts_mut(start, len)) {
            Err(Failure::Borrowed)
        } else {
            Ok(start)
        }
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
        if let Some(whole) = &window.whole {
            whole.sharing().parts.insert(key, window.clone());
        }
        self.by_key.write().insert(key, window.clone());
        window
    }

    /// Makes the key and those of the window's parts an error, and frees what the library has allocated
    /// for it. Afterwards nothing writes the memory by these keys but a peer that has mapped it.
    pub fn revoke(&self, key: u128) {
        let Some(window) = self.remove(key) else { return };
        // SAFETY: by the constructor's contract, and nothing else has the window any more.
        unsafe { &*window.stamp() }.store(0, Ordering::Relaxed);
        // Orders the store before any reuse of the bytes; pairs with the readers' fences.
        fence(Ordering::SeqCst);
        let mut sharing = std::mem::take(&mut *window.sharing());
        sharing.parts.keys().for_each(|&part| self.revoke(part));
        // A device has to let go of a part before the whole window may move.
        sharing.exposures.clear();
        if let Some(whole) = &window.whole {
            whole.sharing().parts.remove(&key);
        }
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

    /// Notes that a worker's peer holds a window of that worker.
    pub fn hold(&self, sharing: &mut Sharing, entry: (WorkerId, PeerId, u128), hold: Hold) {
        sharing.holders.entry(entry.1).and_modify(|it| *it = hold.max(*it)).or_insert(hold);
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
