//! Asking how much more memory this process can take.

use ucr_transports::sys::headroom::{self, Room};
use ucr_transports::sys::shortage::Limit;

use crate::error::{Error, ErrorKind, Result};

/// How many more bytes this process can take without being refused or killed.
///
/// That is bounded by the host's available memory and swap, by the limits of the process's cgroup
/// and its ancestors, and by `RLIMIT_AS` and `RLIMIT_DATA`. Caches that the kernel can drop count as
/// free. It is a measurement and no reservation, so others may take the memory first.
///
/// ```
/// # use ucr_core as ucr;
/// let headroom = ucr::Headroom::measure();
/// let buffer = ucr::Context::new()?.alloc((headroom.bytes() / 2).min(1 << 20))?;
/// assert!(headroom.check(usize::MAX, 0).is_err());
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Headroom {
    memory: Room,
    address_space: Option<Room>,
}

impl Headroom {
    /// Measures it now, which reads several files of `/proc` and `/sys`. A limit that cannot be
    /// read is left out.
    pub fn measure() -> Self {
        Self { memory: headroom::memory(), address_space: headroom::address_space() }
    }

    /// What the tightest limit leaves.
    pub fn bytes(&self) -> usize {
        let left = self.address_space.iter().fold(self.memory.left, |left, it| left.min(it.left));
        left.try_into().unwrap_or(usize::MAX)
    }

    /// Names the cgroup or the host whose memory is tightest. Processes of one host that have the
    /// same number draw on the same memory.
    pub fn pool(&self) -> u64 {
        if let Limit::CgroupMemory(group) = &self.memory.limit { group.id } else { 0 }
    }

    /// Tells whether this process can take `own` bytes while the `others` of its
    /// [pool](Self::pool) take that many together.
    ///
    /// # Errors
    /// [`Resource`](ErrorKind::Resource), which names the limit and the remedy.
    pub fn check(&self, own: usize, others: usize) -> Result<()> {
        let needs = self.address_space.iter().map(|room| (own, room));
        let mut needs = needs.chain([(own.saturating_add(others), &self.memory)]);
        needs.find(|(len, room)| *len as u64 > room.left).map_or(Ok(()), |(len, room)| {
            Err(Error::new(ErrorKind::Resource, format!("{len} bytes do not fit: {room}"))
                .with_errno(Some(libc::ENOMEM)))
        })
    }
}
