//! One confined process, with its output captured.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

use crate::DEADLINE;
use crate::scenario::Confinement;

/// How often conditions outside this process are looked at.
pub(crate) const POLL: Duration = Duration::from_millis(2);

/// Waits until `condition` holds. Panics, naming `what`, after [`DEADLINE`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting until {what}");
        thread::sleep(POLL);
    }
}

/// A running command in its own process group, which is killed when this is dropped.
#[derive(Debug)]
pub struct Process {
    child: Child,
    pid: Pid,
    stdout: File,
    stderr: File,
}

/// How a [`Process`] ended. Displays all of it.
#[derive(Debug)]
pub struct Finished {
    /// The exit status.
    pub status: ExitStatus,
    /// What it wrote to standard output.
    pub stdout: String,
    /// What it wrote to standard error.
    pub stderr: String,
}

impl Process {
    /// Starts `command` under a comma list of [`SCENARIOS`](crate::SCENARIOS), such as `none`.
    pub fn spawn(scenarios: &str, command: Command) -> Self {
        Self::start(scenarios.parse().unwrap(), command)
    }

    pub(crate) fn start(mut confinement: Confinement, mut command: Command) -> Self {
        if !command.get_envs().any(|(name, _)| name == "UCR_NET_DEVICES") {
            command
                .env("UCR_NET_DEVICES", if confinement.network.is_some() { "all" } else { "lo" });
        }
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let (mut reported, report) = io::pipe().unwrap();
        confinement.tied = true;
        confinement.apply_reporting(command.stdin(Stdio::null()).process_group(0), Some(report));
        let child = command.spawn().unwrap();
        rustix::io::ioctl_fionbio(&reported, true).unwrap();
        let mut inner = [0; 4];
        let pid = reported.read_exact(&mut inner).map(|()| i32::from_ne_bytes(inner));
        let pid = pid.ok().and_then(Pid::from_raw).unwrap_or(Pid::from_child(&child));
        Self { child, pid, stdout, stderr }
    }

    /// The command's pid in the caller's namespace.
    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    /// Sends a signal, such as `libc::SIGINT`. After `SIGKILL` and `SIGSTOP`, waits for the effect.
    pub fn signal(&self, signal: i32) {
        if self.has_ended() {
            return;
        }
        // In a pid namespace the command may be gone while its relay is not.
        _ = process::kill_process(self.pid, Signal::from_named_raw(signal).unwrap());
        match signal {
            libc::SIGKILL => eventually("the process is dead", || self.has_ended()),
            libc::SIGSTOP => eventually("the process stops", || self.has_ended() || self.stopped()),
            _ => {}
        }
    }

    fn stopped(&self) -> bool {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten();
        let mut states = tasks.flatten().flat_map(|t| fs::read_to_string(t.path().join("status")));
        states.all(|text| text.contains("State:\tT"))
    }

    /// Whether the command has ended.
    pub fn has_ended(&self) -> bool {
        self.ending().is_some()
    }

    /// Whether the command succeeded, once it has ended. The zombie stays, and reserves its pid.
    pub(crate) fn ending(&self) -> Option<bool> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = process::waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap();
        status.map(|status| status.exit_status() == Some(0))
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    /// Waits for the end, and kills the command if that takes longer than `limit`.
    pub fn wait(mut self, limit: Duration) -> Finished {
        let start = Instant::now();
        while !self.has_ended() && start.elapsed() < limit {
            thread::sleep(POLL);
        }
        let note = if self.has_ended() { "" } else { "[still running, so the test killed it]\n" };
        let status = self.end();
        Finished { status, stdout: self.stdout(), stderr: text_of(&self.stderr) + note }
    }

    fn end(&mut self) -> ExitStatus {
        // Once the leader is reaped, its pid may be somebody else's.
        let leader = Pid::from_child(&self.child);
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if process::waitid(WaitId::Pid(leader), options).is_ok() {
            _ = process::kill_process_group(leader, Signal::KILL);
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}

fn text_of(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}{}", self.status, self.stdout, self.stderr)
    }
}
