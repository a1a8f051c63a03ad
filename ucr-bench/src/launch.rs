//! Start-up: settings, warnings, and the local launcher for when no other started this process.

use std::ffi::CString;
use std::fmt::Display;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::OnceLock;

use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{self, CpuSet};
use socket2::{Domain, Socket, Type};
use tracing::level_filters::LevelFilter;
use ucr::{Config, Context, Job, Launcher};

use crate::exit::{Code, Failure, Result};

/// Ranks that the local launcher starts when not told a number.
pub const DEFAULT_RANKS: usize = 2;

/// Parses `-n`. The limit keeps a slip of the finger from exhausting the process table.
pub fn rank_count() -> clap::builder::RangedU64ValueParser<usize> {
    (1..=1024).into()
}

/// `UCR_LOG_LEVEL`, which holds for this program's own warnings as it does for the library's.
static LOG_LEVEL: OnceLock<LevelFilter> = OnceLock::new();

/// Reads the settings.
pub fn configure() -> Result<Config> {
    let config = Config::from_env()?;
    LOG_LEVEL.get_or_init(|| config.log_level());
    Ok(config)
}

/// Writes a warning of this program to standard error, in one piece.
pub fn warn(message: impl Display) {
    if LOG_LEVEL.get().is_none_or(|level| *level >= LevelFilter::WARN) {
        // Nobody is left to tell of its failure.
        let _ = io::stderr().write_all(format!("warning: {message}\n").as_bytes());
    }
}

/// How many ranks this process has to start itself: `None` if it is a rank already.
pub fn local_ranks(config: &Config, asked: Option<usize>) -> Result<Option<usize>> {
    match (Launcher::detect(config), asked) {
        (Ok(Launcher::None), _) => Ok(asked.or(Some(DEFAULT_RANKS))),
        (launcher, None) => Ok(launcher.map(|_| None)?),
        (_, Some(ranks)) => {
            warn(format!("-n starts {ranks} local ranks, apart from the launcher's job"));
            Ok(asked)
        }
    }
}

/// Runs `work` as a rank: of the launcher's job, or in each of `local` new processes.
///
/// The process must have one thread.
pub fn run(
    config: Config,
    local: Option<usize>,
    work: impl FnOnce(&Job) -> Result<()>,
) -> Result<()> {
    run_until(Ending::AllRanks, config, local, work)
}

/// When the local launcher ends a job in which no rank has reported a failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// When all ranks have ended, or one is killed.
    AllRanks,
    /// When rank 0 has ended, which goes on without the ranks that are killed or stopped.
    RankZero,
}

/// [`run`], with a choice of the end.
pub fn run_until(
    ending: Ending,
    config: Config,
    local: Option<usize>,
    work: impl FnOnce(&Job) -> Result<()>,
) -> Result<()> {
    let config = match local.map(|ranks| start(&config, ranks)).transpose()? {
        None => config,
        Some(Role::Rank(config)) => *config,
        Some(Role::Supervisor(ranks, _port)) => return ranks.supervise(ending),
    };
    let job = Job::join(&Context::with_config(config)?.worker()?)?;
    work(&job).map_err(|failure| failure.within(format_args!("rank {}", job.rank())))
}

enum Role {
    Rank(Box<Config>),
    Supervisor(Ranks, Socket),
}

/// Forks instead of running the executable again, whose path a container may hide.
fn start(config: &Config, size: usize) -> Result<Role> {
    let (port, root) =
        reserve_port().map_err(cannot("use loopback, where the local ranks meet"))?;
    let mut token = [0; 16];
    getrandom(&mut token, GetRandomFlags::empty()).map_err(cannot("draw a token"))?;
    let config = (config.clone().set("SIZE", &size.to_string())?)
        .set("ROOT", &root.to_string())?
        .set("TOKEN", &format!("{:x}", u128::from_ne_bytes(token)))?;
    let allowed = thread::sched_getaffinity(None).map_err(cannot("read the allowed CPUs"))?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let supervisor = process::getpid();
    // SAFETY: no handler is installed. An inherited SIG_IGN would discard the ranks' statuses.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };

    let mut ranks = Ranks(Vec::new());
    for (rank, cpu) in (0..size).zip(cpus.cycle()) {
        // SAFETY: the process has one thread, so the child inherits no lock that is held.
        match unsafe { libc::fork() } {
            -1 => return Err(cannot(format!("start rank {rank}"))(io::Error::last_os_error())),
            0 => {
                ranks.0.clear();
                settle(supervisor, rank, cpu)?;
                return Ok(Role::Rank(Box::new(config.set("RANK", &rank.to_string())?)));
            }
            child => ranks.0.push(Pid::from_raw(child)),
        }
    }
    Ok(Role::Supervisor(ranks, port))
}

/// A socket that is bound but not listening keeps other programs from being given its port, and
/// lets rank 0 listen there.
fn reserve_port() -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    // Binding succeeds even while loopback is down. This asks for the route, and sends nothing.
    UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?.connect(address)?;
    Ok((socket, address))
}

/// Ties a new rank's life to the supervisor's, pins it, and shows its rank in `ps`.
fn settle(supervisor: Pid, rank: usize, cpu: usize) -> Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(cannot("tie a rank to its launcher"))?;
    if process::getppid() != Some(supervisor) {
        return Err(Failure::silent(Code::Failed as u8));
    }
    let mut only = CpuSet::new();
    only.set(cpu);
    if let Err(error) = thread::sched_setaffinity(None, &only) {
        warn(format!("rank {rank} is not pinned to CPU {cpu}: {error}"));
    }
    let program = thread::name().unwrap_or_default();
    if let Ok(name) = CString::new(format!("{}:{rank}", program.to_string_lossy())) {
        // The name is only a courtesy.
        let _ = thread::set_name(&name);
    }
    Ok(())
}

fn cannot<E: Display>(action: impl Display) -> impl FnOnce(E) -> Failure {
    move |error| Failure::new(Code::Failed, format!("cannot {action}: {error}"))
}

/// The processes that have not been reaped, by rank. Dropping kills and reaps them.
struct Ranks(Vec<Option<Pid>>);

impl Ranks {
    /// Waits for the `ending`, or until a rank has failed.
    fn supervise(mut self, ending: Ending) -> Result<()> {
        let mut outcome = Ok(());
        let mut options = WaitOptions::empty();
        while let Some((rank, status)) = self.reap(options)? {
            let essential = ending == Ending::AllRanks || rank == 0;
            if let Some(signal) = status.terminating_signal().filter(|_| essential) {
                let message = format!("lost rank {rank}: it was killed by signal {signal}");
                return Err(Failure::new(Code::Failed, message));
            }
            if let (Some(code @ 1..), Ok(())) = (status.exit_status(), &outcome) {
                // This rank has said why it failed. The cause may be another that was killed.
                outcome = Err(Failure::silent(code as u8));
                options = WaitOptions::NOHANG;
            } else if ending == Ending::RankZero && rank == 0 {
                break;
            }
        }
        outcome
    }

    fn reap(&mut self, options: WaitOptions) -> Result<Option<(usize, WaitStatus)>> {
        while self.0.iter().any(Option::is_some) {
            let ended =
                retry_on_intr(|| process::wait(options)).map_err(cannot("wait for a rank"))?;
            let Some((pid, status)) = ended else { break };
            if let Some(rank) = self.0.iter().position(|&known| known == Some(pid)) {
                self.0[rank] = None;
                return Ok(Some((rank, status)));
            }
        }
        Ok(None)
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // All stop before any dies, or each would report the loss of those killed before it.
        // Neither call can fail for a child that has not been reaped.
        for signal in [Signal::STOP, Signal::KILL] {
            for &pid in self.0.iter().flatten() {
                let _ = process::kill_process(pid, signal);
            }
        }
        for &pid in self.0.iter().flatten() {
            let _ = retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}
