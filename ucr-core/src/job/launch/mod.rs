//! Finds the launcher, and gathers every rank's card through it. Nothing here needs a worker.

mod ancestry;
mod detect;
mod hostlist;
mod meeting;
mod nesting;
mod pmi;
mod pmix;
mod scancel;
mod termination;
mod variables;
mod watcher;

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

pub use termination::{abort, can_end_job};

use self::variables::Env;
use super::card::{CardBytes, Membership, job_error};
use super::deadline::Deadline;
use crate::config::Config;
use crate::error::Result;

/// What started a job's ranks, and so how they found each other.
///
/// ```
/// # use ucr_core as ucr;
/// let launcher = ucr::Launcher::detect(&ucr::Config::from_env()?)?;
/// println!("launcher: {launcher}");
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Launcher {
    /// Nothing: the process is a job of one.
    None,
    /// The ranks meet at `UCR_ROOT`.
    Manual,
    /// PMI-1: MPICH's `mpiexec`, or `srun --mpi=pmi2`.
    Pmi,
    /// PMIx: Open MPI's `mpirun`, or `srun --mpi=pmix`.
    Pmix,
    /// Plain `srun`.
    Slurm,
    /// `torchrun`, or anything else that sets its variables.
    Torchrun,
    /// The exchange given to [`Job::with_exchange`](crate::Job::with_exchange).
    Custom,
}

impl Launcher {
    /// The launcher that [`Job::join`](crate::Job::join) would use. This joins nothing.
    ///
    /// # Errors
    /// If a launcher's variables are incomplete or malformed, or if they are those of a launcher
    /// through which ucr cannot join.
    pub fn detect(config: &Config) -> Result<Self> {
        Ok(Launch::from_env(config)?.launcher)
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Manual => "manual",
            Self::Pmi => "pmi",
            Self::Pmix => "pmix",
            Self::Slurm => "slurm",
            Self::Torchrun => "torchrun",
            Self::Custom => "custom",
        })
    }
}

/// What the environment says about this process's job.
#[derive(Debug)]
pub struct Launch {
    pub launcher: Launcher,
    channel: Channel,
    /// The Slurm step, as `job.step`, whose tasks are the ranks.
    step: Option<String>,
}

#[derive(Debug, PartialEq)]
enum Channel {
    Alone,
    Meeting(Membership, meeting::Place),
    Pmi(Membership, RawFd),
    /// Only the server knows the size for certain.
    Pmix {
        rank: usize,
        /// Another launcher whose variables are set too, and which has started several ranks.
        rival: Option<String>,
    },
}

/// The remedy when a launcher's channel is out of reach.
const MEET_INSTEAD: &str = "set UCR_ROOT=host:port (rank 0's host) to meet without it";

impl Launch {
    pub fn from_env(config: &Config) -> Result<Self> {
        detect::detect(config, Env(&|name| std::env::var(name).ok()), &ancestry::ancestors)
    }

    /// Gives the card that `make_card` makes to all ranks, and returns theirs in rank order.
    pub fn gather(
        self,
        config: &Config,
        make_card: impl FnOnce(Membership) -> Result<CardBytes>,
    ) -> Result<(Membership, Vec<u8>)> {
        let deadline = Deadline::after(config.join_timeout);
        match self.channel {
            Channel::Alone => Ok((Membership::ALONE, make_card(Membership::ALONE)?.to_vec())),
            Channel::Meeting(membership, place) => {
                let token = config.token.as_deref();
                let table =
                    meeting::gather(&place, token, membership, &make_card(membership)?, deadline)?;
                self.step.inspect(|step| termination::keep_step(step));
                Ok((membership, table))
            }
            Channel::Pmi(membership, descriptor) => {
                claim_channel()?;
                Ok((
                    membership,
                    pmi::gather(descriptor, membership, &make_card(membership)?, deadline)?,
                ))
            }
            Channel::Pmix { rank, rival } => {
                claim_channel()?;
                let client = pmix::Client::connect(rank)?;
                let membership = client.membership()?;
                if let Some(rival) = rival.filter(|_| membership.size == 1) {
                    return Err(job_error(format!(
                        "PMIx offers a job of one, but {rival} shows too. Unset the outer \
                         launcher's variables; {}",
                        nesting::RUN_ALONE
                    )));
                }
                let table = client.gather(membership, &make_card(membership)?, deadline)?;
                termination::keep_pmix(rank, membership.size, self.step.as_deref());
                Ok((membership, table))
            }
        }
    }
}

/// Fails from the second call on, because a PMI or PMIx server does not serve a client again after
/// it has finalized.
fn claim_channel() -> Result<()> {
    static USED: AtomicBool = AtomicBool::new(false);
    if USED.swap(true, Ordering::Relaxed) {
        return Err(job_error(
            "this process has already joined through its launcher, which serves it once; for \
             another job, give the first job's allgather to Job::with_exchange",
        ));
    }
    Ok(())
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
