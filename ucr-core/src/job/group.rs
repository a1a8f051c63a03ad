//! Some of a job's ranks, numbered among themselves.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use super::collective::Communicator;
use super::deadline::Deadline;
use crate::{Endpoint, Error, ErrorKind, PeerId, Result, Worker};

/// Some of a job's ranks, numbered from zero, and the collectives among them.
///
/// A [`Job`](crate::Job) dereferences to the group of all its ranks, and [`split`](Self::split) makes
/// others. Clones are handles to the same group.
///
/// ```
/// # use ucr_core as ucr;
/// let job = ucr::Job::from_env()?;
/// let row = job.split(job.rank() / 4, job.rank())?;
/// let mut widths = [1];
/// row.allreduce_in_place(&mut widths, ucr::Sum)?;
/// assert_eq!(widths, [row.size()]);
///
/// let (result, flags) = row.iallreduce_in_place(vec![1_u8 << row.rank()], |a, b| a | b).wait();
/// result?;
/// assert_eq!(flags[0].count_ones() as usize, row.size());
/// # Ok::<(), ucr::Error>(())
/// ```
///
/// Every rank of a group calls the same collectives in the same order, with the same root, element
/// type, length and operation. Each rank may choose the form: blocking or not, and in place or not.
/// A group's calls run one after another, and those of different groups at the same time. Their
/// messages never match the application's receives. A rank whose call has ended well may exit at once.
///
/// A blocking call progresses the worker while it waits. A nonblocking one advances whenever the worker
/// progresses, and so does not while this thread only computes. It cannot be cancelled, and goes on if
/// its request is dropped. If it then overflows, a later call of the group returns that error.
///
/// # Errors
///
/// Ranks whose calls differ get a [`Job`](ErrorKind::Job) error that says how.
///
/// A bad argument is an [`InvalidInput`](ErrorKind::InvalidInput) error and counts as a call, so the
/// collectives go on only if every rank's call was refused. They also go on after an
/// [`Overflow`](ErrorKind::Overflow). Any other error ends the group's collectives: every rank that
/// waits in one gets an error that names the rank at fault, and so does each later call. Other groups,
/// and endpoints to living ranks, go on working. A panic inside a collective ends them in the same way.
/// The output of a failed collective may hold partial results. Errors name a rank by its number in the
/// job, and a root as it was given.
///
/// A slow rank is waited for until `UCR_COLLECTIVE_TIMEOUT`, which by default is without limit. But when
/// two ranks on different nodes first talk, each waits for the other for at most `UCR_CONNECT_TIMEOUT`,
/// or for `UCR_CALLBACK_TIMEOUT` if it cannot call the other.
#[derive(Clone)]
pub struct Group {
    pub(super) communicator: Rc<Communicator>,
    pub(super) orphans: Rc<Orphans>,
}

impl Group {
    /// This process's number in the group, below [`size`](Self::size).
    #[inline]
    pub fn rank(&self) -> usize {
        self.communicator.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.communicator.members.len()
    }

    /// Each rank's number in the job, in the order of the group.
    pub fn job_ranks(&self) -> impl ExactSizeIterator<Item = usize> {
        self.communicator.members.iter().map(|member| member.job_rank)
    }

    /// The worker that joined the job, on which to receive.
    #[inline]
    pub fn worker(&self) -> &Worker {
        &self.communicator.roster.worker
    }

    /// The endpoint to the group's `rank`. All groups share it, and so its tags.
    ///
    /// # Errors
    /// If the group has no such rank, or as for [`Worker::connect`].
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        let member = self.communicator.members.get(rank).ok_or_else(|| {
            let text = format!("there is no rank {rank} in a group of size {}", self.size());
            Error::new(ErrorKind::InvalidInput, text)
        })?;
        self.communicator.roster.endpoint(member.job_rank)
    }

    /// The group's rank for a message's source, or `None` for a peer outside the group.
    pub fn rank_of(&self, peer: PeerId) -> Option<usize> {
        self.communicator.rank_of(self.communicator.roster.rank_of(peer)?)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Dropping one runs code of the application's, so the list is not borrowed meanwhile.
        let mut orphans = self.orphans.0.take();
        orphans.retain(|orphan| orphan.is_busy());
        let is_kept = || orphans.iter().any(|orphan| Rc::ptr_eq(orphan, &self.communicator));
        if self.communicator.is_busy() && !is_kept() {
            orphans.push(self.communicator.clone());
        }
        self.orphans.0.borrow_mut().append(&mut orphans);
    }
}

/// Keeps the groups of one job whose handles were dropped while a call was running.
#[derive(Default)]
pub(super) struct Orphans(RefCell<Vec<Rc<Communicator>>>);

/// The job's last handle lets those calls run for as long as closing an endpoint may take.
impl Drop for Orphans {
    fn drop(&mut self) {
        let orphans = self.0.get_mut();
        let Some(worker) = orphans.first().map(|orphan| &orphan.roster.worker) else { return };
        if !std::thread::panicking() && !worker.is_entered() {
            let deadline = Deadline::after(worker.context().config().close_timeout);
            deadline.progress_quietly(worker, || {
                orphans.iter().for_each(|orphan| orphan.pump());
                !orphans.iter().any(|orphan| orphan.is_busy())
            });
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
