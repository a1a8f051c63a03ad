//! Why a local peer cannot map a `Buf` or a window, which then takes a slower way.

use std::io;

use rustix::io::Errno;

use crate::sys::headroom::Room;
use crate::sys::shortage::Limit;

/// What keeps memory from being mapped. The numbers travel in frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The process has no descriptor to spare.
    Descriptors = 1,
    /// It has no mapping to spare.
    Mappings = 2,
    /// It has no address space left.
    AddressSpace = 3,
    /// It has no memory left.
    Memory = 4,
    /// It may not make so large a file.
    FileSize = 5,
    /// The kernel has refused to pass the file.
    NotPassed = 6,
    /// The kernel has refused to make, seal or map the file.
    Refused = 7,
    /// A file of the heap has been passed, and its receiver has not mapped it.
    NotTaken = 8,
}

impl Obstacle {
    /// The one with this number.
    pub fn from_code(code: u8) -> Option<Self> {
        use Obstacle::*;
        [Descriptors, Mappings, AddressSpace, Memory, FileSize, NotPassed, Refused, NotTaken]
            .into_iter()
            .find(|&it| it as u8 == code)
    }

    /// The one behind a failure to make or to map a file of `len` bytes.
    pub(crate) fn of(error: &io::Error, len: usize) -> Self {
        match Limit::behind(error, Some(len)) {
            Some(Limit::Descriptors(_) | Limit::HostFiles) => Self::Descriptors,
            Some(Limit::Mappings(_)) => Self::Mappings,
            Some(Limit::AddressSpace(_)) => Self::AddressSpace,
            Some(Limit::FileSize(_)) => Self::FileSize,
            _ if Errno::from_io_error(error) == Some(Errno::NOMEM) => Self::Memory,
            _ if error.get_ref().is_some_and(|it| it.is::<Room>()) => Self::Memory,
            _ => Self::Refused,
        }
    }

    /// What is wrong, as the rest of a sentence about a process, and what to do.
    pub fn reason_and_remedy(self) -> (&'static str, &'static str) {
        match self {
            Self::Descriptors => (
                "has no descriptor to spare (RLIMIT_NOFILE)",
                "Raise `ulimit -n` there, of which windows take up to a quarter.",
            ),
            Self::Mappings => (
                "has no mapping to spare (vm.max_map_count)",
                "Raise vm.max_map_count, of which windows take up to a quarter.",
            ),
            Self::AddressSpace => {
                ("has no address space left (RLIMIT_AS)", "Raise `ulimit -v` there.")
            }
            Self::Memory => ("has no memory left", "Give its job or its container more."),
            Self::FileSize => {
                ("may not make so large a file (RLIMIT_FSIZE)", "Raise `ulimit -f` there.")
            }
            Self::NotPassed => (
                "could not pass the file, as too many descriptors are in flight (RLIMIT_NOFILE)",
                "Raise `ulimit -n` there, or have its user's other ranks progress more often.",
            ),
            Self::Refused => (
                "is refused a sealed memfd by the kernel",
                "Allow memfd_create and its seals, which need Linux 5.1.",
            ),
            Self::NotTaken => (
                "had no descriptor, address space or mapping for the file",
                "Raise `ulimit -n`, `ulimit -v` or vm.max_map_count there.",
            ),
        }
    }
}
