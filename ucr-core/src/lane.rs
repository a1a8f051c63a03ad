//! The names of the lanes, and the reasons for not using one.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, ErrorKind};

/// A way to move bytes to a peer. Lanes sort best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Lane {
    /// `self`: from a worker to itself.
    Loopback,
    /// `mm`: shared memory.
    Mm,
    /// `cma`: one copy between address spaces, for large messages only.
    Cma,
    /// `rc`: a reliable-connection queue pair, with RDMA.
    Rc,
    /// `ud`: one unreliable-datagram queue pair for all peers.
    Ud,
    /// `tcp`: one connection per peer.
    Tcp,
}

impl Lane {
    pub(crate) const ALL: [Self; 6] =
        [Self::Loopback, Self::Mm, Self::Cma, Self::Rc, Self::Ud, Self::Tcp];

    /// Its bit in addresses and handshakes, which stays the same wherever a new lane comes to rank.
    /// An address has room for the first eight.
    const fn bit(self) -> u32 {
        match self {
            Self::Loopback => 1,
            Self::Mm => 2,
            Self::Cma => 4,
            Self::Rc => 8,
            Self::Ud => 16,
            Self::Tcp => 32,
        }
    }

    /// The name used in `UCR_TLS` and in reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Loopback => "self",
            Self::Mm => "mm",
            Self::Cma => "cma",
            Self::Rc => "rc",
            Self::Ud => "ud",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Lane {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = |lane: &Self| lane.name().eq_ignore_ascii_case(text.trim());
        Self::ALL.into_iter().find(named).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::new(
                ErrorKind::InvalidInput,
                format!("{text:?} is not a lane; the lanes are {names}"),
            )
        })
    }
}

/// A set of lanes, by their [bits](Lane::bit).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneSet(pub u32);

impl LaneSet {
    #[cfg(test)]
    pub(crate) const ALL: Self = Self(0b11_1111);

    pub(crate) fn contains(self, lane: Lane) -> bool {
        self.0 & lane.bit() != 0
    }
}

impl FromIterator<Lane> for LaneSet {
    fn from_iter<I: IntoIterator<Item = Lane>>(lanes: I) -> Self {
        Self(lanes.into_iter().fold(0, |bits, lane| bits | lane.bit()))
    }
}

/// Why a lane is not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// A setting on one side turns it off.
    Disabled,
    /// The peer is on another host.
    OtherHost,
    /// The peer is in another network namespace, and no socket directory is shared.
    NetworkNamespace,
    /// The peer is in another user namespace.
    UserNamespace,
    /// The peer's process is not visible in this pid namespace.
    PidNamespace,
    /// The peer runs as another user.
    OtherUser,
    /// Yama's `ptrace_scope` forbids it.
    PtraceScope,
    /// The peer's process is not dumpable.
    NotDumpable,
    /// A seccomp filter refuses the system call, or kills its caller.
    Seccomp,
    /// Shared memory could not be created or mapped.
    NoSharedMemory,
    /// libibverbs is not installed or does not load.
    NoLibrary,
    /// libibverbs has no provider for the device.
    NoProvider,
    /// The kernel lacks the feature.
    NoKernelSupport,
    /// There is no device.
    NoDevice,
    /// The device is listed in sysfs, but its node in `/dev` is missing.
    NoDeviceNode,
    /// The system denied permission.
    PermissionDenied,
    /// The port is not active.
    PortDown,
    /// The limit on locked memory is too low.
    MemlockLimit,
    /// The device does not offer this transport.
    Unsupported,
    /// A real attempt failed for another reason.
    TrialFailed,
}

/// A lane that is not used, with the cause and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Refusal {
    /// The lane.
    pub lane: Lane,
    /// The cause, for programs.
    pub cause: Cause,
    /// The cause, for people.
    pub reason: String,
    /// How to get the lane.
    pub remedy: String,
}

impl Refusal {
    pub(crate) fn new(
        lane: Lane,
        cause: Cause,
        reason: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { lane, cause, reason: reason.into(), remedy: remedy.into() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}. {}", self.lane, self.reason, self.remedy)
    }
}
