//! A job and its groups on a progress thread.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::executor::Executor;
use super::proxy::Proxy;
use super::transfer::Lent;
use super::{SharedEndpoint, SharedRequest, SharedTransfer, SharedWorker};
use crate::job::collective::{each_collective, start_owned};
use crate::job::split::{Choice, own_group};
use crate::{Context, Elements, Group, Job, Launcher, PeerId, RecvBuffer, Reduce, Result, Worker};

/// A [`Job`] on a progress thread, which any thread or task may use.
///
/// Its collectives advance while the application computes. It dereferences to the [`SharedGroup`] of all
/// its ranks. Ranks with a plain `Job` and ranks with this one form a job together.
///
/// ```
/// # use ucr_core as ucr;
/// let job = ucr::SharedJob::from_env()?;
/// let reduction = job.allreduce_in_place(vec![1.5_f32; 1000], ucr::Sum);
/// // Compute here, or give the request to another thread or task.
/// let (result, sums) = reduction.wait();
/// result?;
/// assert_eq!(sums[0], 1.5 * job.size() as f32);
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedJob {
    all: SharedGroup,
    job: Arc<Proxy<Job>>,
    launcher: Launcher,
    nodes: Arc<[usize]>,
    /// Last, because a `SharedWorker` is to be dropped after the handles that come from it.
    worker: SharedWorker,
}

impl SharedJob {
    /// Starts a progress thread with settings from the environment, and joins with it.
    pub fn from_env() -> Result<Self> {
        Self::join(&SharedWorker::spawn(&Context::new()?)?)
    }

    /// Like [`Job::join`]. It blocks, and holds up the worker's other operations, until all ranks have come.
    pub fn join(worker: &SharedWorker) -> Result<Self> {
        Self::adopt(worker, Job::join)
    }

    /// Like [`Job::with_exchange`]. `allgather` runs on the progress thread.
    pub fn with_exchange<E: fmt::Display>(
        worker: &SharedWorker,
        rank: usize,
        size: usize,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> Result<(), E> + Send + 'static,
    ) -> Result<Self> {
        Self::adopt(worker, move |worker| Job::with_exchange(worker, rank, size, allgather))
    }

    fn adopt(
        worker: &SharedWorker,
        join: impl FnOnce(&Worker) -> Result<Job> + Send + 'static,
    ) -> Result<Self> {
        let joined = worker.call(|executor, worker| {
            let job = join(worker)?;
            let (all, nodes) = (SharedGroup::new(executor, (*job).clone())?, job.nodes().into());
            Ok((all, job.launcher(), nodes, Arc::new(Proxy::new(executor, job)?)))
        });
        let (all, launcher, nodes, job) = joined.wait()?;
        Ok(Self { all, job, launcher, nodes, worker: worker.clone() })
    }

    /// The worker that joined, on which to receive.
    pub fn worker(&self) -> &SharedWorker {
        &self.worker
    }

    /// Like [`Job::launcher`].
    pub fn launcher(&self) -> Launcher {
        self.launcher
    }

    /// Like [`Job::nodes`].
    pub fn nodes(&self) -> &[usize] {
        &self.nodes
    }

    /// Like [`Job::abort`].
    pub fn abort(&self, code: u8) -> ! {
        // It returns only in a forked child, which has no progress thread.
        _ = self.job.call::<()>(move |_, job| job.abort(code)).wait();
        std::process::exit(code.max(1).into())
    }
}

impl Deref for SharedJob {
    type Target = SharedGroup;

    fn deref(&self) -> &SharedGroup {
        &self.all
    }
}

impl fmt::Debug for SharedJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedJob").field(&self.all).field(&self.launcher).finish()
    }
}

/// A [`Group`] of a [`SharedJob`].
///
/// Its collectives are the nonblocking ones of a `Group`, and start in the order of the calls. That order
/// must be the same on all ranks, so give each thread or task that acts on its own a group of its own.
/// A reduction's operation runs on the progress thread.
#[derive(Clone)]
pub struct SharedGroup {
    group: Arc<Proxy<Group>>,
    rank: usize,
    job_ranks: Arc<[usize]>,
}

macro_rules! methods {
    ($(
        $(#[$_doc:meta])* $name:ident $_start:ident $kind:ident
        ($($root:ident)?) ($($input:ident $input_type:ident)?) ($($sent:ident)?)
        $output:ident ($($counts:ident)?) ($($operation:ident)?);
    )*) => {$(
        #[doc = concat!("Starts [`Group::", stringify!($name), "`].")]
        #[allow(unused_parens)]
        pub fn $name<$($input_type: Elements<Item = O::Item> + Send,)? O: Elements + RecvBuffer + Send>(
            &self,
            $($root: usize,)?
            $($input: $input_type,)?
            $($sent: &[usize],)?
            $output: O,
            $($counts: &[usize],)?
            $($operation: impl Reduce<O::Item> + Send + 'static,)?
        ) -> SharedTransfer<(), ($($input_type,)? O)> {
            $(let $sent = $sent.to_vec();)?
            $(let $counts = $counts.to_vec();)?
            self.group.transfer(($($input,)? $output), move |group, lent| {
                start_owned!(
                    group, lent, Lent::buffer;
                    $kind ($($root)?) ($($input)?) $output ($(&$sent,)? $(&$counts,)?) ($($operation)?)
                )
            })
        }
    )*};
}

impl SharedGroup {
    fn new(executor: &Executor, group: Group) -> Result<Self> {
        let (rank, job_ranks) = (group.rank(), group.job_ranks().collect());
        Ok(Self { group: Arc::new(Proxy::new(executor, group)?), rank, job_ranks })
    }

    /// Like [`Group::rank`].
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Like [`Group::size`].
    pub fn size(&self) -> usize {
        self.job_ranks.len()
    }

    /// Like [`Group::job_ranks`].
    pub fn job_ranks(&self) -> impl ExactSizeIterator<Item = usize> {
        self.job_ranks.iter().copied()
    }

    /// Like [`Group::endpoint`].
    pub fn endpoint(&self, rank: usize) -> SharedRequest<SharedEndpoint> {
        self.group.call(move |executor, group| SharedEndpoint::new(executor, group.endpoint(rank)?))
    }

    /// Like [`Group::rank_of`].
    pub fn rank_of(&self, peer: PeerId) -> SharedRequest<Option<usize>> {
        self.group.call(move |_, group| Ok(group.rank_of(peer)))
    }

    /// Starts [`Group::split`].
    pub fn split(&self, colour: usize, key: usize) -> SharedRequest<Self> {
        self.divide(Choice::Colour { colour, key })
    }

    /// Starts [`Group::split_by_host`].
    pub fn split_by_host(&self) -> SharedRequest<Self> {
        self.divide(Choice::Host)
    }

    fn divide(&self, choice: Choice) -> SharedRequest<Self> {
        self.group.request_with(
            |group| group.start_split(choice),
            |executor, table, splitting| Self::new(executor, own_group(splitting.finish(&table)?)?),
        )
    }

    /// Starts [`Group::subgroup`].
    pub fn subgroup(&self, ranks: &[usize]) -> SharedRequest<Option<Self>> {
        let choice = Choice::List(ranks.to_vec());
        self.group.request_with(
            |group| group.start_split(choice),
            |executor, table, splitting| {
                splitting.finish(&table)?.map(|group| Self::new(executor, group)).transpose()
            },
        )
    }

    /// Runs `call` on the progress thread, like [`SharedWorker::with`].
    pub fn with<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Group) -> Result<R> + Send + 'static,
    ) -> SharedRequest<R> {
        self.group.with(call)
    }

    /// Starts [`Group::barrier`].
    pub fn barrier(&self) -> SharedRequest<()> {
        self.group.forward(Group::ibarrier)
    }

    each_collective!(methods);
}

impl fmt::Debug for SharedGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedGroup").field("rank", &self.rank).field("size", &self.size()).finish()
    }
}
