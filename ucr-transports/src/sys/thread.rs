//! Starting the library's threads, and saying why a thread or a process cannot start.

use std::io;
use std::thread::{Builder, JoinHandle};

use rustix::process::{Resource, getrlimit};

use super::mapping::Mapping;
use super::signals;

/// The size that Rust gives a thread's stack by default.
const STACK_BYTES: usize = 2 << 20;

/// Starts a thread that takes none of the application's signals. An error names the limit.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    signals::blocked(|| Builder::new().name(name.into()).spawn(work)).map_err(|error| {
        // The C library reports a stack that cannot be mapped as EAGAIN too.
        let text = match Mapping::private(0, STACK_BYTES) {
            Ok(_) => why_not_started(&error),
            Err(error) => format!(
                "its stack cannot be mapped: {error}; raise `ulimit -v` or vm.max_map_count"
            ),
        };
        io::Error::new(error.kind(), text)
    })
}

/// The text of an error of `clone`, with the limits that may be behind it.
pub fn why_not_started(error: &io::Error) -> String {
    if error.raw_os_error() != Some(libc::EAGAIN) {
        return error.to_string();
    }
    let limit = getrlimit(Resource::Nproc).current.map_or("unlimited".into(), |it| it.to_string());
    format!(
        "the limit on processes and threads is reached (EAGAIN); raise `ulimit -u` (RLIMIT_NPROC \
         is {limit}) or the cgroup's pids.max"
    )
}
