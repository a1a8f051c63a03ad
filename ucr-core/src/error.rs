//! The one error type.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use ucr_transports::sys::shortage::Limit;

/// The result of anything that can fail in this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. [`Error`]'s text says why, for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting has a value that it does not accept.
    Config,
    /// An argument, address or key is malformed or past a stated limit.
    InvalidInput,
    /// The message was longer than the buffer, which holds its beginning.
    Truncated {
        /// The message's true length in bytes.
        len: usize,
    },
    /// The operation was cancelled, or panicked on a progress thread, or the sender withdrew the
    /// message that it had matched.
    Cancelled,
    /// The deadline passed.
    TimedOut,
    /// No lane reaches the peer.
    Unreachable,
    /// The peer declined the connection or the active message.
    Rejected,
    /// One side closed the endpoint or dropped its worker.
    Closed,
    /// The peer died, or the link to it was cut.
    PeerLost,
    /// The peer broke the protocol or speaks another version of it.
    Protocol,
    /// The key is stale or forged, or does not allow this access.
    Access,
    /// A put or an atomic operation was interrupted, and may or may not have taken effect. It will
    /// not do so later, and the endpoint goes on working.
    OutcomeUnknown,
    /// Memory, descriptors or another resource of the system ran out or was denied.
    Resource,
    /// The handle was inherited through `fork`.
    Forked,
    /// The ranks could not form a job, or disagree in a collective.
    Job,
    /// An integer [`Sum`](crate::Sum) or [`Product`](crate::Product) does not fit its type.
    Overflow,
}

/// A failure, with its cause and, where there is one, its remedy. Cheap to clone.
///
/// ```
/// # use ucr_core as ucr;
/// let error = "nonsense".parse::<ucr::Lane>().unwrap_err();
/// assert_eq!(error.kind(), ucr::ErrorKind::InvalidInput);
/// ```
#[derive(Clone)]
pub struct Error(Arc<Failure>);

struct Failure {
    kind: ErrorKind,
    text: String,
    /// A call has returned it to the program. Relaxed is enough, since a program that acts on the
    /// error reaches the worker on the same thread or through the progress thread's queue.
    seen: AtomicBool,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new(Failure { kind, text: text.into(), seen: AtomicBool::new(false) }))
    }

    /// A system call failed while trying to `act`.
    #[cold]
    pub(crate) fn system(act: impl fmt::Display, error: io::Error) -> Self {
        Self::new(ErrorKind::Resource, format!("cannot {act}: {}", explain(&error)))
    }

    /// The same for a call that wanted `len` bytes, which tells more surely what they exceeded.
    #[cold]
    pub(crate) fn allocation(act: impl fmt::Display, len: usize, error: io::Error) -> Self {
        Self::new(ErrorKind::Resource, format!("cannot {act}: {}", with_limit(&error, Some(len))))
    }

    #[cold]
    pub(crate) fn forked() -> Self {
        let text = "this handle was inherited through fork; make a new Context in the child";
        Self::new(ErrorKind::Forked, text)
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Records that the program is being given this error, so that no flush reports it again.
    #[cold]
    pub(crate) fn seen(self) -> Self {
        self.0.seen.store(true, Ordering::Relaxed);
        self
    }

    pub(crate) fn is_seen(&self) -> bool {
        self.0.seen.load(Ordering::Relaxed)
    }

    /// Whether a clone exists, which a request may yet give to the program.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// A system error's text, with the limit behind it and the remedy if one has been reached.
pub(crate) fn explain(error: &io::Error) -> String {
    with_limit(error, None)
}

fn with_limit(error: &io::Error, wanted_bytes: Option<usize>) -> String {
    match Limit::behind(error, wanted_bytes) {
        Some(limit) => format!("{error}; {limit}"),
        None => error.to_string(),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Config | ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Truncated { .. } | ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::Rejected => io::ErrorKind::ConnectionRefused,
            ErrorKind::Closed => io::ErrorKind::BrokenPipe,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::Access => io::ErrorKind::PermissionDenied,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
