//! The process that tells a PMI launcher how a rank ended. The test plays the launcher.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, Command};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, fs, thread};

use ucr::{Context, Job};
use ucr_testkit::{Rank, Ranks, Verdict, deny, eventually, fork, reap};

const CHANNEL: i32 = 40;
const CODE: i32 = 3;

fn pair() -> Ranks {
    let ranks = Ranks::new(2).env("PMI_SIZE", "2").env("PMI_FD", &CHANNEL.to_string());
    ranks.env_of(0, "PMI_RANK", "0").env_of(1, "PMI_RANK", "1")
}

/// Opens the rank's channel, and returns the launcher's end.
fn open_channel() -> UnixStream {
    let (client, server) = UnixStream::pair().unwrap();
    // SAFETY: nothing owns this descriptor.
    assert_eq!(unsafe { libc::dup2(client.as_raw_fd(), CHANNEL) }, CHANNEL);
    server
}

/// A launcher whose key-value space is `notes`. It passes on the request that ends the session.
fn serve(server: UnixStream, notes: &Path) -> Receiver<String> {
    let (notes, (ended, last_request)) = (notes.to_owned(), mpsc::channel());
    thread::spawn(move || {
        let (mut cards, count) = (Vec::new(), || notes.read_dir().unwrap().count());
        for request in BufReader::new(&server).lines().map_while(Result::ok) {
            let field = |key| request.split(' ').find_map(|word| word.strip_prefix(key));
            let path = notes.join(field("key=").unwrap_or_default());
            match field("cmd=").unwrap() {
                "put" => symlink(field("value=").unwrap(), path).unwrap(),
                "get" => cards.push(fs::read_link(path).unwrap()),
                "barrier_in" => eventually("both cards are there", || count() == 2),
                "abort" | "finalize" => return ended.send(request).unwrap(),
                _ => {}
            }
            let reply = if request == "cmd=barrier_in" { "barrier_out" } else { "reply" };
            let card = cards.pop().unwrap_or_default();
            writeln!(&server, "cmd={reply} kvsname=job value={}", card.display()).unwrap();
        }
    });
    last_request
}

/// The fields of a process's or a thread's `stat`, from its state on.
fn stat(directory: &Path) -> Option<Vec<String>> {
    let stat = fs::read_to_string(directory.join("stat")).ok()?;
    Some(stat.rsplit_once(')')?.1.split_whitespace().map(str::to_owned).collect())
}

fn only_child(parent: i32) -> i32 {
    let mut processes = fs::read_dir("/proc").unwrap().map(Result::unwrap);
    let child = processes.find(|it| stat(&it.path()).is_some_and(|it| it[1] == parent.to_string()));
    child.unwrap().file_name().to_str().unwrap().parse().unwrap()
}

/// A rank that has joined, on a kernel that forgets its status once it is reaped.
struct Launched {
    pid: i32,
    watcher: i32,
    control: UnixStream,
    last_request: Receiver<String>,
}

impl Launched {
    /// The rank runs `at_last` before it exits.
    fn new(rank: &Rank, at_last: fn()) -> Self {
        let (server, (mut control, mut orders)) = (open_channel(), UnixStream::pair().unwrap());
        let pid = fork(move || {
            deny(&[libc::SYS_pidfd_open], Verdict::Errno(libc::ENOSYS));
            let _job = Job::from_env().unwrap();
            orders.write_all(&[0]).unwrap();
            orders.read_exact(&mut [0]).unwrap();
            at_last();
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(CODE) }
        });
        let last_request = serve(server, rank.directory());
        control.read_exact(&mut [0]).unwrap();
        let watcher = only_child(pid);
        rank.barrier();
        Self { pid, watcher, control, last_request }
    }

    /// Has the rank exit, and reaps it as soon as the kernel allows.
    fn end(&mut self) -> Receiver<i32> {
        let (pid, (reaped, code)) = (self.pid, mpsc::channel());
        thread::spawn(move || reaped.send(libc::WEXITSTATUS(reap(pid))));
        self.control.write_all(&[0]).unwrap();
        code
    }

    /// Sends the signal, and waits until all of the watcher's threads are in the state.
    fn signal_watcher(&self, signal: i32, state: &str) {
        // SAFETY: this takes no pointer.
        assert_eq!(unsafe { libc::kill(self.watcher, signal) }, 0);
        eventually("the watcher follows the signal", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.watcher)).unwrap();
            threads.all(|it| stat(&it.unwrap().path()).is_none_or(|it| it[0] == state))
        });
    }

    /// Keeps the watcher's first thread off the CPUs, as a busy host does, while the rank exits.
    fn end_while_the_watcher_starves(&mut self) {
        let watcher = self.watcher;
        // SAFETY: none of these requests takes a pointer.
        let trace =
            |request| assert_eq!(unsafe { libc::ptrace(request, watcher, 0_usize, 0_usize) }, 0);
        trace(libc::PTRACE_SEIZE);
        trace(libc::PTRACE_INTERRUPT);
        assert!(libc::WIFSTOPPED(reap(watcher)));
        let code = self.end();
        // That the rank stays unreaped is no event, so only time can show it.
        let early = code.recv_timeout(Duration::from_millis(300));
        trace(libc::PTRACE_DETACH);
        assert_eq!(early.or_else(|_| code.recv()), Ok(CODE));
    }

    #[track_caller]
    fn assert_job_ended(self) {
        assert_eq!(self.last_request.recv().unwrap(), format!("cmd=abort exitcode={CODE}"));
    }
}

#[test]
fn a_failure_is_reported_however_late_the_watcher_runs() {
    pair().run(|rank| {
        let mut launched = Launched::new(rank, || ());
        launched.end_while_the_watcher_starves();
        launched.assert_job_ended();
    });
}

#[test]
fn a_late_watcher_reports_a_failure_after_the_job_was_suspended() {
    pair().run(|rank| {
        let mut launched = Launched::new(rank, || ());
        for _ in 0..3 {
            launched.signal_watcher(libc::SIGSTOP, "T");
            launched.signal_watcher(libc::SIGCONT, "S");
        }
        launched.end_while_the_watcher_starves();
        launched.assert_job_ended();
    });
}

#[test]
fn a_watcher_that_is_stopped_or_killed_holds_no_rank() {
    pair().run(|rank| {
        let mut launched = Launched::new(rank, || ());
        let (signal, state) = [(libc::SIGSTOP, "T"), (libc::SIGKILL, "Z")][rank.index()];
        launched.signal_watcher(signal, state);
        assert_eq!(launched.end().recv(), Ok(CODE));
        if signal == libc::SIGSTOP {
            // SAFETY: this takes no pointer, and a stopped process keeps its id.
            unsafe { libc::kill(launched.watcher, libc::SIGKILL) };
        }
    });
}

#[test]
fn a_rank_may_close_every_descriptor() {
    pair().run(|rank| {
        // SAFETY: the rank exits next, and uses none of them.
        let close_all = || (3..1024).for_each(|number| _ = unsafe { libc::close(number) });
        assert_eq!(Launched::new(rank, close_all).end().recv(), Ok(CODE));
    });
}

#[test]
fn a_rank_that_looks_into_the_watchers_pipe_is_not_held_for_good() {
    pair().run(|rank| {
        let survey = || {
            // SAFETY: the request only writes the integer, and fails where nothing is open.
            let unread = |number| unsafe { libc::ioctl(number, libc::FIONREAD, &mut 0_i32) };
            assert!((3..1024).filter(|&number| unread(number) == 0).count() > 1);
        };
        assert_eq!(Launched::new(rank, survey).end().recv(), Ok(CODE));
    });
}

#[test]
#[ignore = "needs valgrind"]
fn a_rank_under_valgrind_has_a_watcher_too() {
    const NOTES: &str = "UCR_TEST_NOTES";
    if let Some(notes) = env::var_os(NOTES) {
        let _last_request = serve(open_channel(), notes.as_ref());
        let job = Job::from_env().unwrap();
        let name = fs::read_to_string(format!("/proc/{}/comm", only_child(process::id() as i32)));
        assert_eq!(name.unwrap(), "ucr-watcher\n");
        return job.barrier().unwrap();
    }
    let (notes, test) = (tempfile::tempdir().unwrap(), thread::current());
    let under_valgrind = |_| {
        let mut command = Command::new("valgrind");
        command.args(["--quiet", "--fair-sched=yes"]).arg(env::current_exe().unwrap());
        command.args([test.name().unwrap(), "--exact", "--ignored", "--nocapture"]);
        command
    };
    let ranks = pair().env(NOTES, notes.path().to_str().unwrap());
    for rank in ranks.spawn(under_valgrind).finish() {
        assert!(rank.stdout.contains("1 passed") && rank.stderr.is_empty(), "{rank}");
    }
}

#[test]
fn the_watcher_leaves_the_standard_numbers_free() {
    pair().run(|rank| {
        let worker = Context::new().unwrap().worker().unwrap();
        let server = open_channel();
        // SAFETY: nothing reads standard input.
        unsafe { libc::close(0) };
        let _last_request = serve(server, rank.directory());
        let _job = Job::join(&worker).unwrap();
        let _watcher = only_child(process::id() as i32);
        let taken = fs::read_link("/proc/self/fd/0");
        assert!(taken.is_err(), "{taken:?}");
        rank.barrier();
    });
}
