//! Finds the launcher, and gathers every rank's card through it. Nothing here needs a worker.

mod ancestry;
mod detect;
mod dial;
mod hostlist;
mod interactive;
mod latch;
mod meeting;
mod names;
mod nesting;
mod notice;
mod pals;
mod places;
mod pmi;
mod pmix;
mod scancel;
mod termination;
mod variables;
mod watcher;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, io};

pub use notice::listed;
pub use termination::{abort, can_end_job};

use self::notice::Notice;
use self::variables::Env;
use super::card::{CardBytes, Membership, job_error};
use super::deadline::Deadline;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};

/// The time that a launcher's server has for a request, however little is left of the timeout.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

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
    /// PMI-1: MPICH's `mpiexec`, Flux, or `srun --mpi=pmi2`.
    Pmi,
    /// PMIx: Open MPI's `mpirun`, or `srun --mpi=pmix`.
    Pmix,
    /// Plain `srun`.
    Slurm,
    /// `torchrun`, or anything else that sets its variables.
    Torchrun,
    /// The exchange given to [`Job::with_exchange`](crate::Job::with_exchange).
    Custom,
    /// Cray's PALS, where it offers no PMIx.
    Pals,
    /// Kubeflow's trainer or JAXJob, or anything else that sets their variables. A PyTorchJob sets
    /// those of [`Self::Torchrun`].
    Kubeflow,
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
            Self::Pals => "pals",
            Self::Kubeflow => "kubeflow",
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
    /// What to set where the launcher's channel fails.
    settings: String,
    /// Continues the messages of a rank that waits long.
    hint: &'static str,
    /// The error if the launcher offers a job of one, since another shows that has started several
    /// ranks.
    if_alone: Option<Error>,
}

#[derive(Debug, PartialEq)]
enum Channel {
    Alone,
    Meeting(Membership, meeting::Place),
    Pmi(pmi::Access),
    /// Only the server knows the size for certain.
    Pmix {
        rank: usize,
    },
}

impl Launch {
    fn new(launcher: Launcher, channel: Channel) -> Self {
        Self { launcher, channel, step: None, settings: String::new(), hint: "", if_alone: None }
    }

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
        // Once all ranks have come, only a server that stops answering ends the join.
        let patience = config.join_timeout.max(LEAST_PATIENCE);
        let notice = |rank| Notice::new(rank, self.hint);
        let hinted = |error: Error| match error.kind() {
            ErrorKind::TimedOut => error.reworded(format!("{error}{}", self.hint)),
            _ => error,
        };
        let failed = |error: Error| match error.kind() {
            ErrorKind::TimedOut => hinted(error),
            _ => with_remedy(error, &self.settings),
        };
        let make_card = |membership: Membership| match &self.if_alone {
            Some(error) if membership.size == 1 => Err(error.clone()),
            _ if membership.size == 1 => make_card(membership),
            _ => {
                ucr_transports::logging::name_rank(membership.rank);
                make_card(membership)
            }
        };
        match &self.channel {
            Channel::Alone => Ok((Membership::ALONE, make_card(Membership::ALONE)?.to_vec())),
            &Channel::Meeting(membership, ref place) => {
                let (token, card) = (config.token.as_deref(), &make_card(membership)?);
                let notice = notice(membership.rank);
                let me = meeting::Participant { place, token, membership, card, deadline, notice };
                let table = meeting::gather(&me).map_err(hinted)?;
                self.step.inspect(|step| termination::keep_step(step));
                Ok((membership, table))
            }
            Channel::Pmi(access) => {
                claim_channel()?;
                let notice = notice(access.rank());
                let session = pmi::Session::open(access, deadline, &notice).map_err(failed)?;
                let membership = session.membership;
                Ok((membership, session.gather(&make_card(membership)?, patience).map_err(failed)?))
            }
            &Channel::Pmix { rank } => {
                claim_channel()?;
                let notice = notice(rank);
                let client = pmix::Client::connect(rank, deadline, &notice).map_err(failed)?;
                let membership = client.membership(deadline, &notice).map_err(failed)?;
                let card = make_card(membership)?;
                let table = client
                    .gather(membership, &card, deadline, patience, &notice)
                    .map_err(failed)?;
                termination::keep_pmix(rank, membership.size, self.step.as_deref());
                Ok((membership, table))
            }
        }
    }
}

/// Adds to a launcher's failure the `settings` with which the ranks do without the launcher.
fn with_remedy(error: Error, settings: &str) -> Error {
    job_error(format!("{error}. To meet without the launcher, set {settings}")).caused_by(error)
}

/// Fails from the second call on, because a PMI or PMIx server does not serve a client again after
/// it has finalized.
fn claim_channel() -> Result<()> {
    static USED: AtomicBool = AtomicBool::new(false);
    if USED.swap(true, Ordering::Relaxed) {
        return Err(job_error(
            "this process has already tried to join through its launcher, which serves it once. If \
             that made a job, give its allgather to Job::with_exchange for another",
        ));
    }
    Ok(())
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
