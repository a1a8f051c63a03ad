//! The library's log, which goes to the application's `tracing` subscriber, to standard error, or both.
//!
//! Standard error gets the warnings that no subscriber would. Once a level has been chosen, it gets
//! the events of that level whether or not there is a subscriber. No subscriber is ever installed,
//! so the application can install its own at any time.
//!
//! The atomics here order no other memory, and are all relaxed.

use std::fmt::{self, Display, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;

use crate::sys::stderr;

const LEVELS: [LevelFilter; 6] = [
    LevelFilter::OFF,
    LevelFilter::ERROR,
    LevelFilter::WARN,
    LevelFilter::INFO,
    LevelFilter::DEBUG,
    LevelFilter::TRACE,
];
const UNSET: usize = usize::MAX;
/// In place of the rank of a process that has joined jobs as different ranks.
const SEVERAL: usize = usize::MAX - 1;

/// An index into `LEVELS`.
static CHOSEN_LEVEL: AtomicUsize = AtomicUsize::new(UNSET);
static RANK: AtomicUsize = AtomicUsize::new(UNSET);

/// Logs at a level such as `warn`. The arguments are evaluated for each place that takes the event.
///
/// A subscriber is the application's code. Its panic must not unwind through the engine, which may
/// be in the middle of making sure that nothing writes to a buffer any more.
#[macro_export]
macro_rules! log {
    (error, $($message:tt)*) => { $crate::log!(@ERROR, $($message)*) };
    (warn, $($message:tt)*) => { $crate::log!(@WARN, $($message)*) };
    (info, $($message:tt)*) => { $crate::log!(@INFO, $($message)*) };
    (debug, $($message:tt)*) => { $crate::log!(@DEBUG, $($message)*) };
    (trace, $($message:tt)*) => { $crate::log!(@TRACE, $($message)*) };
    (@$level:ident, $($message:tt)*) => {
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            if $crate::logging::goes_to_stderr(tracing::Level::$level) {
                $crate::logging::write_to_stderr(tracing::Level::$level, format_args!($($message)*));
            }
            tracing::event!(tracing::Level::$level, $($message)*);
        })))
    };
}

/// Has standard error take the events of the whole process up to `level`.
pub fn choose_level(level: LevelFilter) {
    CHOSEN_LEVEL.store(LEVELS.iter().position(|it| *it == level).unwrap_or(UNSET), Relaxed);
}

/// Has later lines name the rank as which this process joins a job.
pub fn name_rank(rank: usize) {
    if RANK.compare_exchange(UNSET, rank, Relaxed, Relaxed).is_err_and(|other| other != rank) {
        RANK.store(SEVERAL, Relaxed);
    }
}

/// Whether standard error takes an event of the calling thread at `level`.
#[cold]
pub fn goes_to_stderr(level: Level) -> bool {
    let lacks_subscriber = || tracing::dispatcher::get_default(|it| it.is::<NoSubscriber>());
    match LEVELS.get(CHOSEN_LEVEL.load(Relaxed)) {
        Some(chosen) => level <= *chosen,
        None => level <= Level::WARN && lacks_subscriber(),
    }
}

/// Writes an event in one piece, with a heading on each of its lines.
#[cold]
pub fn write_to_stderr(level: Level, message: fmt::Arguments<'_>) {
    let (system, pid, rank) = (rustix::system::uname(), std::process::id(), RANK.load(Relaxed));
    let host = system.nodename().to_string_lossy();
    let heading = fmt::from_fn(|f| match rank {
        UNSET | SEVERAL => write!(f, "ucr {level} [{host}:{pid}] "),
        rank => write!(f, "ucr {level} [{host}:{pid} rank {rank}] "),
    });
    let mut lines = Lines { heading: &heading, bytes: [0; stderr::MOST_BYTES], len: 0 };
    // It fails only by being cut short.
    _ = write!(lines, "{heading}{message}");
    lines.bytes[lines.len] = b'\n';
    stderr::write(&lines.bytes[..=lines.len]);
}

/// The text of one event, with the heading after each line break. It is on the stack, because
/// some events report that memory has run out.
struct Lines<'a> {
    heading: &'a dyn Display,
    bytes: [u8; stderr::MOST_BYTES],
    /// Always leaves room for the last line break.
    len: usize,
}

impl Write for Lines<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let heading = self.heading;
        for part in text.split_inclusive('\n') {
            let fitting = part.floor_char_boundary(self.bytes.len() - 1 - self.len);
            self.bytes[self.len..][..fitting].copy_from_slice(&part.as_bytes()[..fitting]);
            self.len += fitting;
            if fitting < part.len() {
                return Err(fmt::Error);
            } else if part.ends_with('\n') {
                write!(self, "{heading}")?;
            }
        }
        Ok(())
    }
}
