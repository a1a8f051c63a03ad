//! A context's windows, for as long as they are not revoked.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use parking_lot::{MappedRwLockReadGuard, Mutex, MutexGuard, RwLock, RwLockReadGuard};
use ucr_transports::bulk::Exposure;

use super::access::{self, Access, check_range};
use crate::proto::id::{PeerId, WorkerId};

/// Memory that a key opens.
pub struct Exposed {
    bytes: *mut [u8],
    access: Access,
    /// Two words, of which the first holds the [stamp](access::stamp) until the window is revoked.
    stamp: *const AtomicU64,
    /// The only worker through which it is opened, and which can move it. `None` for any worker.
    owner: Option<WorkerId>,
    sharing: Mutex<Sharing>,
}

// SAFETY: the memory stays valid until the revocation, and is only ever copied to and from.
unsafe impl Send for Exposed {}
// SAFETY: as above.
unsafe impl Sync for Exposed {}

/// What peers have been given of a window.
#[derive(Default)]
pub struct Sharing {
    /// Lets local peers map it.
    pub file: Option<OwnedFd>,
    /// What the bulk methods have set up for it.
    pub exposures: Vec<Exposure>,
    /// Its owner's peers that have opened it, and whether each was given a file that it can write.
    pub holders: BTreeMap<PeerId, bool>,
}

impl Exposed {
    /// # Safety
    /// The bytes, and two words at `stamp`, must stay valid until the window is revoked, with no
    /// Rust reference to the bytes. A `file` must be what is mapped there.
    pub unsafe fn new(
        (bytes, stamp): (*mut [u8], *const AtomicU64),
        access: Access,
        owner: Option<WorkerId>,
        file: Option<OwnedFd>,
    ) -> Self {
        Self { bytes, access, stamp, owner, sharing: Sharing { file, ..Sharing::default() }.into() }
    }

    pub fn bytes(&self) -> *mut [u8] {
        self.bytes
    }

    pub fn access(&self) -> Access {
        self.access
    }

    pub fn stamp(&self) -> &AtomicU64 {
        // SAFETY: by the constructor's contract.
        unsafe { &*self.stamp }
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
        check_range(offset, len, self.bytes.len())
            .ok()
            .filter(|()| self.access.contains(access))?;
        Some(self.bytes.cast::<u8>().wrapping_add(offset))
    }
}

/// Windows by their key. Whoever touches one holds the lock, so a revocation waits for that.
#[derive(Default)]
pub struct Windows(RwLock<HashMap<u128, Exposed>>);

impl Windows {
    pub fn insert(&self, key: u128, window: Exposed) {
        // Relaxed: peers learn of the window only later, by way of the lock.
        window.stamp().store(access::stamp(key), Ordering::Relaxed);
        self.0.write().insert(key, window);
    }

    /// Makes the key an error. Afterwards nothing writes the memory but a peer that has mapped it.
    pub fn revoke(&self, key: u128) {
        let Some(window) = self.0.write().remove(&key) else { return };
        window.stamp().store(0, Ordering::Relaxed);
        // Orders the store before any reuse of the bytes; pairs with the readers' fences.
        fence(Ordering::SeqCst);
    }

    /// The window that this key opens through this worker.
    pub(super) fn get(
        &self,
        key: u128,
        worker: WorkerId,
    ) -> Option<MappedRwLockReadGuard<'_, Exposed>> {
        let opens = |window: &&Exposed| window.owner.is_none_or(|owner| owner == worker);
        RwLockReadGuard::try_map(self.0.read(), |windows| windows.get(&key).filter(opens)).ok()
    }

    /// Calls `act` with the key of each of this worker's own windows.
    pub fn for_each_of(&self, worker: WorkerId, mut act: impl FnMut(u128, &Exposed)) {
        let windows = self.0.read();
        windows
            .iter()
            .filter(|(_, it)| it.owner == Some(worker))
            .for_each(|(&key, it)| act(key, it));
    }
}
