//! Starting the library's threads, and saying why a thread or a process cannot start.

use std::io;
use std::thread::{Builder, JoinHandle};

use super::shortage::Limit;
use super::signals;

/// The size that Rust gives a thread's stack by default.
const STACK_BYTES: usize = 2 << 20;

/// Starts a thread that takes none of the application's signals. An error names the limit.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    signals::blocked(|| Builder::new().name(name.into()).spawn(work))
        .map_err(|error| io::Error::new(error.kind(), why_not_started(&error)))
}

/// The text of an error of `clone`, with the limit that is behind it.
pub fn why_not_started(error: &io::Error) -> String {
    match Limit::behind(error, Some(STACK_BYTES)) {
        Some(limit) => format!("{error}; {limit}"),
        // The tasks that filled the limit may have ended since.
        None if error.kind() == io::ErrorKind::WouldBlock => {
            format!("{error}; see `ulimit -u` (RLIMIT_NPROC) and the cgroup's pids.max")
        }
        None => error.to_string(),
    }
}
