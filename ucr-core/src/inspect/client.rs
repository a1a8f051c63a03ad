//! Asking a process, and saying why that cannot be done.

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fmt, fs};

use ucr_transports::sys::socket;

use super::NAME_PREFIX;
use super::codec::{Coded, GREETING, REFUSAL};
use super::report::Process;
use crate::error::{Error, ErrorKind, Result};

/// How long a process gets to answer. It gives its workers two seconds.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often a process that is silent is checked for having been stopped.
const STEP: Duration = Duration::from_millis(100);
/// More than the longest report that the limits on its lists allow.
const MOST_BYTES: u64 = 128 << 20;

/// Asks a process of this user what its workers are doing, whether they are blocked or computing.
///
/// # Errors
/// [`Unreachable`](ErrorKind::Unreachable), with the cause, if there is no such process or if it is
/// stopped, has no [`Context`](crate::Context), belongs to another user or is in another network
/// namespace. [`TimedOut`](ErrorKind::TimedOut) after ten seconds without an answer.
/// [`Protocol`](ErrorKind::Protocol) if the answer is not one of this version.
pub fn process(pid: u32) -> Result<Process> {
    let target = Target { pid, directory: format!("/proc/{pid}").into() };
    target.check_running()?;
    let mut names = target.inspectors().into_iter();
    let first = names.next().ok_or_else(|| {
        target.unreachable(
            "has no ucr context that answers. It does not use ucr or not yet, or is a launcher or \
             a forked child, or has UCR_INSPECT=n, or lacked a thread or a descriptor for this",
        )
    })?;
    names.try_fold(target.ask(&first)?, |mut all, name| {
        let more = target.ask(&name)?.workers;
        all.workers.total = all.workers.total.saturating_add(more.total);
        all.workers.items.extend(more.items);
        Ok(all)
    })
}

struct Target {
    pid: u32,
    directory: PathBuf,
}

impl Target {
    fn error(&self, kind: ErrorKind, what: impl fmt::Display) -> Error {
        Error::new(kind, format!("process {} {what}", self.pid))
    }

    fn unreachable(&self, what: impl fmt::Display) -> Error {
        self.error(ErrorKind::Unreachable, what)
    }

    /// A field of the process's `status`.
    fn status(&self, name: &str) -> Option<String> {
        let text = fs::read(self.directory.join("status")).ok()?;
        let text = String::from_utf8_lossy(&text);
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
    }

    fn check_running(&self) -> Result<()> {
        let why: String = match self.status("State:").and_then(|state| state.chars().next()) {
            None if fs::exists("/proc/self").is_ok_and(|exists| exists) => "does not exist".into(),
            None => "cannot be found without /proc".into(),
            Some('T') => format!("is stopped; `kill -CONT {}` continues it", self.pid),
            Some('t') => "is stopped by a debugger".into(),
            // Its first thread may have ended alone.
            Some('Z' | 'X') if self.inspectors().is_empty() => "has exited".into(),
            Some(_) => return Ok(()),
        };
        Err(self.unreachable(why))
    }

    /// The names of the threads that answer, which are those of their sockets.
    fn inspectors(&self) -> Vec<String> {
        let threads = fs::read_dir(self.directory.join("task")).into_iter().flatten().flatten();
        let names = threads.filter_map(|it| fs::read_to_string(it.path().join("comm")).ok());
        let is_inspector = |name: &String| {
            let digits = name.strip_prefix(NAME_PREFIX).unwrap_or_default();
            digits.len() == 6 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
        };
        names.map(|name| name.trim_end().to_owned()).filter(is_inspector).collect()
    }

    fn refused(&self, error: &io::Error) -> Error {
        let namespace = |of: &PathBuf| fs::read_link(of.join("ns/net")).ok();
        let (ours, theirs) = (namespace(&"/proc/thread-self".into()), namespace(&self.directory));
        self.unreachable(match theirs.is_some() && ours != theirs {
            true => format!(
                "is in another network namespace; run ucr-info inside its container, or under \
                 `nsenter --net --target {}`",
                self.pid
            ),
            false => format!("cannot be asked: {error}"),
        })
    }

    fn ask(&self, name: &str) -> Result<Process> {
        let socket = dial(name).map_err(|error| self.refused(&error))?;
        // Any process may bind any name, and the given id may be that of one of the threads.
        let owner = self.status("Tgid:").and_then(|pid| pid.parse().ok());
        if owner.is_none() || socket::peer_pid(&socket) != owner {
            return Err(self.unreachable("cannot be asked: another process has its socket"));
        }
        (socket.set_nonblocking(false).and_then(|()| socket.set_read_timeout(Some(STEP))))
            .map_err(|error| Error::system("set up a socket", error))?;
        let (mut answer, deadline) = (Vec::new(), Instant::now() + PATIENCE);
        let (mut source, mut piece) = (socket.take(MOST_BYTES), vec![0; 1 << 16]);
        loop {
            match source.read(&mut piece) {
                Ok(0) => return self.decode(&answer),
                Ok(len) => answer.extend(&piece[..len]),
                Err(error) if is_pause(&error) => self.check_running()?,
                Err(error) => return Err(self.refused(&error)),
            }
            if Instant::now() >= deadline {
                let what = "does not answer; it may be frozen, or have run out of descriptors";
                return Err(self.error(ErrorKind::TimedOut, what));
            }
        }
    }

    fn decode(&self, answer: &[u8]) -> Result<Process> {
        match answer.strip_prefix(GREETING) {
            _ if answer == REFUSAL => {
                Err(self.unreachable("answers only its own user; run ucr-info as that user"))
            }
            _ if answer.is_empty() => Err(self.unreachable("hung up without an answer")),
            None => Err(self.error(
                ErrorKind::Protocol,
                "has another version of ucr; use the ucr-info that came with that",
            )),
            Some(mut rest) => {
                Process::take(&mut rest).filter(|_| rest.is_empty()).ok_or_else(|| {
                    self.error(ErrorKind::Protocol, "gave an answer that is cut short or garbled")
                })
            }
        }
    }
}

/// Waits for room in the socket's queue, which other callers may have filled.
fn dial(name: &str) -> io::Result<socket::Socket> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match socket::dial_unix(None, name) {
            Err(error) if is_pause(&error) && Instant::now() < deadline => std::thread::yield_now(),
            outcome => return outcome,
        }
    }
}

fn is_pause(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
