//! Why a verbs lane cannot be used.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use rustix::process::{Resource, getrlimit};

/// The kind of a [`Fault`]. The order is part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A setting turns the lane or the port off.
    Disabled,
    /// libibverbs does not load.
    NoLibrary,
    /// libibverbs has no provider for the device.
    NoProvider,
    /// The kernel offers no RDMA to user space.
    NoKernelSupport,
    /// There is no device, or it went away.
    NoDevice,
    /// The device's node in `/dev/infiniband` is missing.
    NoDeviceNode,
    /// The node may not be opened.
    PermissionDenied,
    /// The port is not active.
    PortDown,
    /// Too little memory may be locked.
    MemlockLimit,
    /// The device lacks the transport.
    Unsupported,
    /// The worker has as many rc peers as it may.
    TooManyPeers,
    /// Registering the application's memory would break `fork`.
    ForkUnsafe,
    /// The two sides share no link layer, kind of GID or partition.
    NoPath,
    /// A real attempt failed.
    Failed,
    /// The kernel does not report unmapped pages, so no registration of them can be kept.
    NoCache,
    /// A trial is put off, because others have blocked the worker.
    Postponed,
}

impl Cause {
    pub(super) const ALL: [Self; 16] = [
        Self::Disabled,
        Self::NoLibrary,
        Self::NoProvider,
        Self::NoKernelSupport,
        Self::NoDevice,
        Self::NoDeviceNode,
        Self::PermissionDenied,
        Self::PortDown,
        Self::MemlockLimit,
        Self::Unsupported,
        Self::TooManyPeers,
        Self::ForkUnsafe,
        Self::NoPath,
        Self::Failed,
        Self::NoCache,
        Self::Postponed,
    ];
}

/// A cause, with its particulars in words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// For programs.
    pub cause: Cause,
    /// For people.
    pub reason: String,
}

impl Fault {
    #[cold]
    pub(super) fn new(cause: Cause, reason: impl Into<String>) -> Self {
        Self { cause, reason: reason.into() }
    }

    /// The failure of `call`.
    #[cold]
    pub(super) fn of(call: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        // Pinning past the limit gives ENOMEM, and EPERM if the limit is zero.
        let pins = call.starts_with("ibv_reg") || call.starts_with("ibv_create");
        let memlock = getrlimit(Resource::Memlock).current.filter(|_| pins);
        let cause = match (error.raw_os_error().unwrap_or(0), memlock) {
            (libc::ENOMEM, Some(limit)) | (libc::EPERM, Some(limit @ 0)) => {
                let limit = limit >> 10;
                let reason = format!("{call} hit the limit of {limit} KiB on locked memory");
                return Self::new(Cause::MemlockLimit, reason);
            }
            (libc::EPERM | libc::EACCES, _) => Cause::PermissionDenied,
            (libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT, _) => Cause::Unsupported,
            (libc::EIO | libc::ENODEV | libc::ENXIO, _) => Cause::NoDevice,
            _ => Cause::Failed,
        };
        Self::new(cause, format!("{call} failed: {error}"))
    }

    /// Says where it happened.
    pub(super) fn at(&self, place: impl std::fmt::Display) -> Self {
        Self::new(self.cause, format!("{place}: {}", self.reason))
    }
}

/// A number from the kernel's generator, or its failure.
pub fn unguessable() -> Result<u64, Fault> {
    getrandom::u64()
        .map_err(|error| Fault::new(Cause::Failed, format!("getrandom failed: {error}")))
}

/// The object that `call` has just returned, or its failure.
pub fn created<T>(call: &str, object: *mut T) -> Result<NonNull<T>, Fault> {
    NonNull::new(object).ok_or_else(|| Fault::of(call, io::Error::last_os_error()))
}

/// Checks the result of `call`. Providers differ: some return the error number, others -1.
#[inline]
pub fn check(call: &str, result: c_int) -> Result<(), Fault> {
    match result {
        0 => Ok(()),
        -1 => Err(Fault::of(call, io::Error::last_os_error())),
        _ => Err(Fault::of(call, io::Error::from_raw_os_error(result.saturating_abs()))),
    }
}
