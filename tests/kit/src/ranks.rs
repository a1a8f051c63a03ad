//! Starts a test's ranks, serves them, and judges how they ended.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::panic::{self, AssertUnwindSafe};
use std::process::{self, Command};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tempfile::TempDir;

use crate::DEADLINE;
use crate::channel::{self, TEST, order};
use crate::network::Network;
use crate::process::{Finished, POLL, Process};
use crate::rank::Rank;
use crate::scenario::Confinement;

/// Holds a rank's part: which call of `run` in the test, its index, and its socket.
const ROLE: &str = "UCR_TEST_ROLE";
const DIRECTORY: &str = "UCR_TEST_DIRECTORY";

thread_local!(static RUNS: Cell<usize> = const { Cell::new(0) });

/// Describes the processes of a test.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ranks {
    scenarios: Vec<String>,
    variables: Vec<(Option<usize>, String, String)>,
    hosts: Vec<usize>,
    scripts: Vec<(usize, String)>,
    deadline: Duration,
    job: bool,
    socket_dir: bool,
}

impl Ranks {
    /// `size` ranks without capabilities, and otherwise unconfined.
    pub fn new(size: usize) -> Self {
        Self {
            scenarios: vec!["none".into(); size],
            variables: Vec::new(),
            hosts: Vec::new(),
            scripts: Vec::new(),
            deadline: env::var("UCR_TEST_DEADLINE")
                .map_or(DEADLINE, |seconds| Duration::from_secs(seconds.parse().unwrap())),
            job: false,
            socket_dir: false,
        }
    }

    /// Adds a comma list of [`SCENARIOS`](crate::SCENARIOS) to one rank.
    pub fn confine(mut self, rank: usize, scenarios: &str) -> Self {
        self.scenarios[rank] += &format!(",{scenarios}");
        self
    }

    /// Adds scenarios to every rank. Each gets its own namespaces.
    pub fn confine_all(self, scenarios: &str) -> Self {
        (0..self.scenarios.len()).fold(self, |ranks, rank| ranks.confine(rank, scenarios))
    }

    /// Sets a variable for every rank. The last setting wins.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((None, name.into(), value.into()));
        self
    }

    /// Sets a variable for one rank.
    pub fn env_of(mut self, rank: usize, name: &str, value: &str) -> Self {
        self.variables.push((Some(rank), name.into(), value.into()));
        self
    }

    /// Replaces the default: the seconds in `UCR_TEST_DEADLINE`, or else [`DEADLINE`].
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Sets `UCR_RANK`, `UCR_SIZE`, `UCR_ROOT` and `UCR_TOKEN`.
    pub fn job(self) -> Self {
        Self { job: true, ..self }
    }

    /// Sets `UCR_SOCKET_DIR` to [`Rank::directory`].
    pub fn socket_dir(self) -> Self {
        Self { socket_dir: true, ..self }
    }

    /// Puts each rank on host 0 or 1: two network namespaces joined by the veth `eth0`, with the
    /// addresses 192.0.2.1 and .2, and 2001:db8::1 and ::2. Needs root and iproute2.
    pub fn hosts(self, host_by_rank: &[usize]) -> Self {
        assert_eq!(host_by_rank.len(), self.scenarios.len());
        Self { hosts: host_by_rank.into(), ..self }
    }

    /// Runs a shell script as root on a host before the ranks start. `$OTHER_HOST` is the other
    /// namespace, as `ip link ... netns` takes it.
    pub fn prepare(mut self, host: usize, script: &str) -> Self {
        self.scripts.push((host, script.into()));
        self
    }

    /// Starts `command(rank)` as each rank.
    pub fn spawn(&self, mut command: impl FnMut(usize) -> Command) -> Group {
        let directory = TempDir::with_prefix("ucr-test-").unwrap();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o1777)).unwrap();
        let network = (!self.hosts.is_empty()).then(Network::new);
        for (host, script) in &self.scripts {
            network.as_ref().expect("prepare needs hosts").shell(*host, script);
        }
        let port = reserve_port();
        let root = self.job.then(|| match self.hosts.first() {
            Some(host) => format!("192.0.2.{}:7000", host + 1),
            None => port.local_addr().unwrap().to_string(),
        });
        let start = |(rank, scenarios): (usize, &String)| {
            let mut confinement: Confinement = scenarios.parse().unwrap();
            confinement.shared = Some(directory.path().into());
            confinement.network = network.as_ref().map(|n| n.hosts[self.hosts[rank]].clone());
            let mut command = command(rank);
            command.env(DIRECTORY, directory.path());
            if let Some(root) = &root {
                command.env("UCR_ROOT", root).env("UCR_TOKEN", directory.path());
                command.env("UCR_RANK", rank.to_string());
                command.env("UCR_SIZE", self.scenarios.len().to_string());
            }
            if self.socket_dir {
                command.env("UCR_SOCKET_DIR", directory.path());
            }
            let own = self.variables.iter().filter(|(only, ..)| only.is_none_or(|r| r == rank));
            command.envs(own.map(|(_, name, value)| (name, value)));
            Process::start(confinement, command)
        };
        let processes = self.scenarios.iter().enumerate().map(start).collect();
        Group { processes, ranks: self.clone(), network, _port: port, _directory: directory }
    }

    /// Runs `body` in one process per rank, and panics unless each returns or is
    /// [killed](Rank::kill). Call it on the test's own thread.
    #[track_caller]
    pub fn run(&self, body: impl FnOnce(&Rank)) {
        let run = RUNS.replace(RUNS.get() + 1);
        let Ok(role) = env::var(ROLE) else { return self.supervise(run) };
        let role: Vec<usize> = role.split(' ').map(|number| number.parse().unwrap()).collect();
        if role[0] == run {
            // SAFETY: the test process left this descriptor open for this one use.
            let inherited = unsafe { UnixStream::from_raw_fd(role[2] as i32) };
            // Its number depends on the tests that run beside this one, and may be one that a test
            // takes for a launcher's channel. A copy gets the lowest, and is closed on exec.
            let socket = inherited.try_clone().unwrap();
            drop(inherited);
            let (index, size) = (role[1], self.scenarios.len());
            let directory = env::var_os(DIRECTORY).unwrap().into();
            let rank = Rank { index, size, directory, socket, inbox: Default::default() };
            rank.order(order::STARTED, index, &[]);
            let panicked = panic::catch_unwind(AssertUnwindSafe(|| body(&rank))).is_err();
            process::exit(panicked.into());
        }
    }

    #[track_caller]
    fn supervise(&self, run: usize) {
        let test = thread::current().name().expect("not on a test's thread").to_owned();
        let mut seats = Vec::new();
        let group = self.spawn(|rank| {
            let (socket, theirs) = UnixStream::pair().unwrap();
            seats.push(Seat::new(socket));
            let mut command = Command::new(env::current_exe().unwrap());
            command.args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
            command.env(ROLE, format!("{run} {rank} {}", theirs.as_raw_fd()));
            // SAFETY: the closure owns the descriptor, and makes one async-signal-safe call.
            unsafe { command.pre_exec(move || Ok(fcntl_setfd(&theirs, FdFlags::empty())?)) };
            command
        });
        let over = AtomicBool::new(false);
        let excused = |rank: usize| seats[rank].killed.load(SeqCst);
        let passed = thread::scope(|scope| {
            let (seats, group, over) = (&seats, &group, &over);
            let servers: Vec<_> = (0..seats.len())
                .map(|r| scope.spawn(move || serve(r, seats, group, over)))
                .collect();
            let passed = group.watch(excused);
            over.store(true, SeqCst);
            seats.iter().for_each(|seat| _ = seat.socket.shutdown(std::net::Shutdown::Both));
            servers.into_iter().filter_map(|server| server.join().err()).count() == 0 && passed
        });
        group.judge(
            passed
                && seats.iter().all(|seat| seat.started.load(SeqCst) || seat.killed.load(SeqCst)),
        );
    }
}

/// Bound but not listening: the kernel hands the port to nobody else, yet rank 0 can listen on it.
fn reserve_port() -> TcpListener {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
    socket.into()
}

/// The test process's side of one rank.
struct Seat {
    socket: UnixStream,
    writing: Mutex<()>,
    started: AtomicBool,
    killed: AtomicBool,
}

impl Seat {
    fn new(socket: UnixStream) -> Self {
        Self { socket, writing: Mutex::new(()), started: false.into(), killed: false.into() }
    }

    fn deliver(&self, from: usize, note: &[u8]) {
        let _turn = self.writing.lock();
        // Notes to a dead rank are lost.
        _ = channel::write(&self.socket, from, note);
    }
}

fn serve(rank: usize, seats: &[Seat], group: &Group, over: &AtomicBool) {
    while let Ok((to, note)) = channel::read(&seats[rank].socket) {
        if to != TEST {
            seats[to].deliver(rank, &note);
            continue;
        }
        let (index, details) = (u16::from_ne_bytes([note[1], note[2]]) as usize, &note[3..]);
        match note[0] {
            order::STARTED => seats[index].started.store(true, SeqCst),
            order::SIGNAL => {
                seats[index].killed.fetch_or(details == [libc::SIGKILL as u8], SeqCst);
                group.processes[index].signal(details[0].into());
            }
            order::SHELL => group.shell(index, &String::from_utf8_lossy(details)),
            _ => {
                while !group.processes[index].has_ended() && !over.load(SeqCst) {
                    thread::sleep(POLL);
                }
            }
        }
        seats[rank].deliver(TEST, &[]);
    }
}

/// The running ranks of [`Ranks::spawn`].
#[derive(Debug)]
pub struct Group {
    /// By rank.
    pub processes: Vec<Process>,
    ranks: Ranks,
    network: Option<Network>,
    _port: TcpListener,
    _directory: TempDir,
}

impl Group {
    /// Runs a shell script as root on one of the [`hosts`](Ranks::hosts).
    pub fn shell(&self, host: usize, script: &str) {
        self.network.as_ref().expect("shell needs hosts").shell(host, script);
    }

    /// Waits for all ranks, and panics with their output unless all succeed before the deadline.
    #[track_caller]
    pub fn finish(self) -> Vec<Finished> {
        let passed = self.watch(|_| false);
        self.judge(passed)
    }

    /// Whether all ranks end well and in time. Returns at the first failure.
    fn watch(&self, excused: impl Fn(usize) -> bool) -> bool {
        let start = Instant::now();
        while start.elapsed() < self.ranks.deadline {
            let ending =
                |(rank, process): (usize, &Process)| Some(process.ending()? || excused(rank));
            let endings: Vec<_> = self.processes.iter().enumerate().map(ending).collect();
            if endings.contains(&Some(false)) || !endings.contains(&None) {
                return !endings.contains(&Some(false));
            }
            thread::sleep(POLL);
        }
        println!("the deadline of {:?} passed", self.ranks.deadline);
        false
    }

    #[track_caller]
    fn judge(self, passed: bool) -> Vec<Finished> {
        // After a failure the other ranks get a moment to tell their side.
        let grace = Duration::from_millis(500) / self.processes.len() as u32;
        let all: Vec<_> = self.processes.into_iter().map(|process| process.wait(grace)).collect();
        for (rank, finished) in all.iter().enumerate() {
            println!("--- rank {rank} ({}): {finished}", self.ranks.scenarios[rank]);
        }
        assert!(passed, "a rank failed; variables: {:?}", self.ranks.variables);
        all
    }
}
