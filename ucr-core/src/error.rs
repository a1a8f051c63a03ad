//! The one error type.

use std::error::Error as StdError;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use ucr_transports::sys::shortage::Limit;

use crate::proto::id::PeerId;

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
/// Its text tells the whole story, its source's included. Programs read the [`kind`](Self::kind),
/// the [errno](Self::raw_os_error), the [`source`](StdError::source), and the [`peer`](Self::peer)
/// and [`rank`](Self::rank) that it concerns. An [`io::Error`] that is made from it holds it, and
/// gives it back by [`downcast`](io::Error::downcast).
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
    details: Details,
    /// A call has returned it to the program. Relaxed is enough, since a program that acts on the
    /// error reaches the worker on the same thread or through the progress thread's queue.
    seen: AtomicBool,
}

#[derive(Clone, Default)]
struct Details {
    errno: Option<i32>,
    source: Option<Arc<dyn StdError + Send + Sync>>,
    peer: Option<PeerId>,
    rank: Option<usize>,
}

// A source is only ever read, so a panic cannot leave it half changed.
impl UnwindSafe for Details {}
impl RefUnwindSafe for Details {}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self::assemble(kind, text.into(), Details::default())
    }

    fn assemble(kind: ErrorKind, text: String, details: Details) -> Self {
        Self(Arc::new(Failure { kind, text, details, seen: AtomicBool::new(false) }))
    }

    /// A system call failed while trying to `act`.
    #[cold]
    pub(crate) fn system(act: impl fmt::Display, error: io::Error) -> Self {
        let text = format!("cannot {act}: {}", explain(&error));
        Self::new(ErrorKind::Resource, text).caused_by(error)
    }

    /// The same for a call that wanted `len` bytes, which tells more surely what they exceeded.
    #[cold]
    pub(crate) fn allocation(act: impl fmt::Display, len: usize, error: io::Error) -> Self {
        let text = format!("cannot {act}: {}", with_limit(&error, Some(len)));
        // A limit that was measured beforehand stands for the call that it has spared.
        let errno = (error.kind() == io::ErrorKind::OutOfMemory).then_some(libc::ENOMEM);
        Self::new(ErrorKind::Resource, text).with_errno(errno).caused_by(error)
    }

    /// The same failure in other words, as an error that the program has not seen yet.
    #[cold]
    pub(crate) fn reworded(&self, text: impl Into<String>) -> Self {
        Self::assemble(self.kind(), text.into(), self.0.details.clone())
    }

    fn amended(self, amend: impl FnOnce(&mut Details)) -> Self {
        let mut details = self.0.details.clone();
        amend(&mut details);
        Self::assemble(self.kind(), self.0.text.clone(), details)
    }

    /// Names the rank that the failure concerns, in the place of any that was named before.
    #[cold]
    pub(crate) fn with_rank(self, rank: usize) -> Self {
        self.amended(|details| details.rank = Some(rank))
    }

    /// Names the peer that the failure concerns.
    #[cold]
    pub(crate) fn with_peer(self, peer: PeerId) -> Self {
        self.amended(|details| details.peer = Some(peer))
    }

    /// Keeps the system's error with this number as the source, if there is a number.
    #[cold]
    pub(crate) fn with_errno(self, errno: Option<i32>) -> Self {
        errno.map(io::Error::from_raw_os_error).into_iter().fold(self, Self::caused_by)
    }

    /// Keeps `source`, and takes from it the errno, the peer and the rank that this error lacks.
    #[cold]
    pub(crate) fn caused_by(self, source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let source: Arc<dyn StdError + Send + Sync> = match source.into().downcast::<Self>() {
            // A clone would make the inner error look as if a request still had it.
            Ok(inner) => Arc::new(inner.reworded(inner.to_string())),
            Err(other) => other.into(),
        };
        self.amended(|details| {
            details.inherit(&*source);
            details.source = Some(source);
        })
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

    /// The errno of the system call in this process that is behind the failure, if one is.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.details.errno
    }

    /// The [`id`](crate::Endpoint::id) of the endpoint whose peer or connection has caused the failure.
    pub fn peer(&self) -> Option<PeerId> {
        self.0.details.peer
    }

    /// The rank in the [`Job`](crate::Job) that the failure concerns: the peer of the operation, or
    /// the rank that has made a collective or the job's start fail. Of several ranks that are
    /// missing, it is the lowest.
    pub fn rank(&self) -> Option<usize> {
        self.0.details.rank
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

impl Details {
    /// Fills in what is missing from `source` and the errors behind it.
    fn inherit(&mut self, source: &(dyn StdError + 'static)) {
        if let Some(Error(inner)) = source.downcast_ref() {
            self.errno = self.errno.or(inner.details.errno);
            self.peer = self.peer.or(inner.details.peer);
            self.rank = self.rank.or(inner.details.rank);
        } else if let Some(error) = source.downcast_ref::<io::Error>() {
            self.errno = self.errno.or(error.raw_os_error());
            // Its `source` would skip the error that it wraps.
            error.get_ref().inspect(|&inner| self.inherit(inner));
        } else if let Some(next) = source.source() {
            self.inherit(next);
        }
    }
}

/// Puts a system error in other words, and keeps it as the source.
pub(crate) fn restated(error: io::Error, text: String) -> io::Error {
    io::Error::other(Error::new(ErrorKind::Resource, text).caused_by(error))
}

/// The system's error behind a lack of random numbers.
pub(crate) fn no_randomness(error: getrandom::Error) -> io::Error {
    let errno = error.raw_os_error();
    errno.map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)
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

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.details.source.as_deref().map(|source| source as _)
    }
}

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
            _ => match error.raw_os_error().map(|it| Self::from_raw_os_error(it).kind()) {
                // These two would tell the caller to try again, although the operation has ended.
                None | Some(io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    io::ErrorKind::Other
                }
                Some(kind) => kind,
            },
        };
        Self::new(kind, error)
    }
}
