//! Ranks that were started together: who they are, how to reach them, and collectives over them.

mod card;
pub(crate) mod collective;
mod deadline;
mod group;
mod launch;
mod roster;
pub(crate) mod split;

use std::fmt;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Instant;

pub use collective::{Elements, GroupScope, Max, Min, Product, Reduce, Sum};
pub use group::Group;
pub use launch::Launcher;

use self::card::{CARD_LEN, Card, CardBytes, Machine, Membership, job_error};
use self::collective::{Communicator, Mailroom, Member, new_id};
use self::launch::Launch;
use self::roster::Roster;
use crate::log::log;
use crate::{Context, Endpoint, PeerId, Result, Worker};

/// A fixed set of processes, numbered from zero, under whichever launcher started them.
///
/// Joining only exchanges addresses: two ranks connect when they first talk, or when an idle one
/// calls as [`Worker::connect_lazily`] describes. Without a launcher the process is a job of one.
///
/// ```
/// # use ucr_core as ucr;
/// let job = ucr::Job::from_env()?;
/// let mut total = [0];
/// job.allreduce(&[job.rank() + 1], &mut total, ucr::Sum)?;
/// assert_eq!(total[0], job.size() * (job.size() + 1) / 2);
/// # Ok::<(), ucr::Error>(())
/// ```
///
/// # Collectives
///
/// A job dereferences to the [`Group`] of all its ranks, whose documentation has the rules of
/// collectives, their errors, their nonblocking forms, and the ways to make smaller groups.
pub struct Job {
    launcher: Launcher,
    all: Group,
    roster: Rc<Roster>,
}

impl Job {
    /// Makes a context and a worker from the environment, and joins with them.
    ///
    /// # Errors
    /// As for [`Context::new`] and [`Job::join`].
    pub fn from_env() -> Result<Self> {
        Self::join(&Context::new()?.worker()?)
    }

    /// Joins through the launcher that [`Launcher::detect`] finds, and waits for all ranks.
    ///
    /// PMI and PMIx serve a process once. For a second job, or next to MPI, use
    /// [`Job::with_exchange`].
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut), naming the missing ranks, after
    /// `UCR_JOIN_TIMEOUT`. [`Job`](crate::ErrorKind::Job) for a duplicate rank, sizes that
    /// disagree, a wrong token, ranks that share neither a token nor a user's secret, or a
    /// launcher's variables without its channel.
    pub fn join(worker: &Worker) -> Result<Self> {
        Self::launch(worker, |card| card.encode()).map(|(job, _)| job)
    }

    /// Also returns all ranks' cards, as `encode` has written them.
    fn launch(
        worker: &Worker,
        encode: impl Fn(&Card<'_>) -> Result<CardBytes>,
    ) -> Result<(Self, Vec<u8>)> {
        let config = worker.context().config();
        let launch = Launch::from_env(config)?;
        let (launcher, me) = (launch.launcher, LocalInfo::new(worker)?);
        let _shown = worker.show_collective("join", Instant::now(), true);
        let (membership, table) =
            launch.gather(config, |membership| encode(&me.card(membership)))?;
        Ok((Self::assemble(worker, launcher, &me.card(membership), &table)?, table))
    }

    /// Joins through an allgather that the caller supplies, such as MPI's or another job's.
    ///
    /// `allgather` gets this rank's bytes, of the same length on every rank, and fills its second
    /// argument with all ranks' in rank order. The bytes hold the worker's secret.
    ///
    /// ```
    /// # use ucr_core as ucr;
    /// let first = ucr::Job::from_env()?;
    /// let worker = first.worker().context().worker()?;
    /// let second = ucr::Job::with_exchange(&worker, first.rank(), first.size(), |mine, all| {
    ///     first.allgather(mine, all)
    /// })?;
    /// second.barrier()?;
    /// # Ok::<(), ucr::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Job`](crate::ErrorKind::Job) if `allgather` fails, or the ranks do not form a job. Of
    /// `allgather`'s own error it keeps only the text.
    pub fn with_exchange<E: fmt::Display>(
        worker: &Worker,
        rank: usize,
        size: usize,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> Result<(), E>,
    ) -> Result<Self> {
        let me = LocalInfo::new(worker)?;
        let card = me.card(Membership::new(rank, size, "Job::with_exchange")?);
        let mut table = vec![0; size * CARD_LEN];
        allgather(&card.encode()?, &mut table)
            .map_err(|cause| job_error(format!("the caller's exchange failed: {cause}")))?;
        Self::assemble(worker, Launcher::Custom, &card, &table)
    }

    fn assemble(worker: &Worker, launcher: Launcher, me: &Card<'_>, table: &[u8]) -> Result<Self> {
        let cards = card::read_table(table, me)?;
        let roster = Rc::new(Roster::new(worker, me.membership, &cards)?);
        let ids = || cards.iter().map(|card| card.serial);
        let mailbox = Mailroom::new(roster.clone(), ids().collect()).open(me.serial);
        let members = ids().enumerate().map(|(job_rank, id)| Member { job_rank, id }).collect();
        let communicator = Communicator::new(mailbox, me.membership.rank, members);
        let all = Group { communicator, orphans: Rc::default() };
        log!(
            info,
            "joined as rank {} of {} (launcher: {launcher})",
            me.membership.rank,
            cards.len()
        );
        Ok(Self { launcher, all, roster })
    }

    /// This process's number, below [`size`](Self::size).
    pub fn rank(&self) -> usize {
        self.roster.membership.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.roster.membership.size
    }

    /// How the ranks found each other.
    pub fn launcher(&self) -> Launcher {
        self.launcher
    }

    /// The worker that joined, on which to receive.
    pub fn worker(&self) -> &Worker {
        &self.roster.worker
    }

    /// The endpoint to `rank`, which may be this one. The first call starts to connect it.
    ///
    /// # Errors
    /// If the job has no such rank, or as for [`Worker::connect`].
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        self.roster.endpoint(rank)
    }

    /// The rank of a message's source, or `None` for a peer outside the job.
    pub fn rank_of(&self, peer: PeerId) -> Option<usize> {
        self.roster.rank_of(peer)
    }

    /// Each rank's node. Nodes are numbered from zero, in the order of their lowest ranks.
    pub fn nodes(&self) -> &[usize] {
        &self.roster.nodes
    }

    /// Ends the whole job, and exits with `code`. A code of 0 becomes 1, because launchers would
    /// take it for success. As with [`std::process::exit`], no destructor runs.
    ///
    /// `mpiexec`, `mpirun` and `srun` then end the other ranks. Without one of them, this rank
    /// first takes up to `UCR_CLOSE_TIMEOUT` to tell the others, whose collectives and receives
    /// from any peer then fail.
    ///
    /// ```no_run
    /// # use ucr_core as ucr;
    /// let job = ucr::Job::from_env()?;
    /// if job.size() % 2 != 0 {
    ///     eprintln!("this program needs pairs of ranks");
    ///     job.abort(2);
    /// }
    /// # Ok::<(), ucr::Error>(())
    /// ```
    pub fn abort(&self, code: u8) -> ! {
        let code = code.max(1);
        if !launch::can_end_job() {
            self.roster.announce_abort(code);
        }
        launch::abort(code)
    }
}

impl Deref for Job {
    type Target = Group;

    #[inline]
    fn deref(&self) -> &Group {
        &self.all
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("launcher", &self.launcher)
            .finish_non_exhaustive()
    }
}

/// The fields of this process's card that are known before the launcher has given its rank.
struct LocalInfo {
    serial: u32,
    machine: Machine,
    address: Vec<u8>,
}

impl LocalInfo {
    fn new(worker: &Worker) -> Result<Self> {
        let facts = worker.context().basic_facts();
        Ok(Self {
            serial: new_id()?,
            machine: Machine::new(facts.boot_id, facts.host_name.as_deref()),
            address: worker.address().to_bytes(),
        })
    }

    fn card(&self, membership: Membership) -> Card<'_> {
        Card { membership, serial: self.serial, machine: self.machine, address: &self.address }
    }
}
