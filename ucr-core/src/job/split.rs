//! Making groups. Every way is one allgather, from which each rank picks its own group's members.

use std::collections::HashSet;
use std::hash::{Hash, Hasher};

use siphasher::sip::SipHasher13;

use super::card::job_error;
use super::collective::{Collective, Communicator, Mailbox, Member, new_id, task};
use super::group::Group;
use crate::{Request, Result};

/// The key of a rank that is not in its own list.
const OUTSIDE: u64 = u64::MAX;

/// How a rank wants a group to be divided.
pub(crate) enum Choice {
    Colour { colour: usize, key: usize },
    Host,
    List(Vec<usize>),
}

/// Each rank's colour, key, and id for its new group.
type Table = Vec<[u64; 3]>;

/// A split that is under way. Its request does not hold this, since the worker keeps the buffer of one
/// that is dropped, and would so keep itself alive.
pub(crate) struct Splitting {
    parent: Group,
    choice: Choice,
    /// `None` if the split was refused.
    mailbox: Option<Mailbox>,
}

impl Group {
    /// Divides the group: ranks that pass the same `colour` get a group together, in which they are
    /// numbered by rising `key`, and then in their present order.
    ///
    /// This is a collective of the whole group, as are the other ways to make one. A group costs no
    /// connection of its own, and needs no call to end it.
    pub fn split(&self, colour: usize, key: usize) -> Result<Self> {
        self.split_now(Choice::Colour { colour, key }).and_then(own_group)
    }

    /// Gives each rank the group of those on its own [node](crate::Job::nodes), in their present order.
    pub fn split_by_host(&self) -> Result<Self> {
        self.split_now(Choice::Host).and_then(own_group)
    }

    /// Makes a group of these ranks, in this order. A rank that is not among them gets `None`.
    ///
    /// Every rank calls it. Those in a list must pass that same list, so several groups that have no
    /// rank in common can be made at once.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a rank is outside the group or is named twice.
    /// [`Job`](crate::ErrorKind::Job) if one in the list has passed another; the collectives then go on.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Option<Self>> {
        self.split_now(Choice::List(ranks.to_vec()))
    }

    /// Starts a [`split`](Self::split).
    pub fn isplit(&self, colour: usize, key: usize) -> impl Future<Output = Result<Self>> + use<> {
        let split = self.split_later(Choice::Colour { colour, key });
        async { own_group(split.await?) }
    }

    /// Starts a [`split_by_host`](Self::split_by_host).
    pub fn isplit_by_host(&self) -> impl Future<Output = Result<Self>> + use<> {
        let split = self.split_later(Choice::Host);
        async { own_group(split.await?) }
    }

    /// Starts a [`subgroup`](Self::subgroup).
    pub fn isubgroup(&self, ranks: &[usize]) -> impl Future<Output = Result<Option<Self>>> + use<> {
        self.split_later(Choice::List(ranks.to_vec()))
    }

    fn split_now(&self, choice: Choice) -> Result<Option<Self>> {
        let (request, splitting) = self.start_split(choice);
        let (result, table) = request.wait();
        result.and_then(|()| splitting.finish(&table))
    }

    fn split_later(&self, choice: Choice) -> impl Future<Output = Result<Option<Self>>> + use<> {
        let (request, splitting) = self.start_split(choice);
        async {
            let (result, table) = request.await;
            result.and_then(|()| splitting.finish(&table))
        }
    }

    pub(crate) fn start_split(&self, choice: Choice) -> (Request<(), Table>, Splitting) {
        let own = self.colour_and_key(&choice).and_then(|(colour, key)| {
            Ok((colour, key, new_id().map_err(|error| error.to_string())?))
        });
        let mailbox = own.as_ref().ok().map(|own| self.communicator.mailroom.open(own.2));
        let request = match own {
            Ok((colour, key, id)) => {
                let table = vec![[colour, key, id.into()]; self.size()];
                let describe = |it: &mut Table, (): &()| Ok(task!(Split()()(&mut it[..])()()));
                // SAFETY: the table's elements stay where they are when it is moved.
                unsafe { self.start((Collective::Split, 0), table, (), describe) }
            }
            Err(reason) => {
                Request::failed(self.communicator.refuse(Collective::Split, 0, reason), Vec::new())
            }
        };
        (request, Splitting { parent: self.clone(), choice, mailbox })
    }

    fn colour_and_key(&self, choice: &Choice) -> Result<(u64, u64), String> {
        let roster = &self.communicator.roster;
        let ranks = match choice {
            &Choice::Colour { colour, key } => return Ok((colour as u64, key as u64)),
            Choice::Host => return Ok((roster.nodes[roster.membership.rank] as u64, 0)),
            Choice::List(ranks) => ranks,
        };
        let (mut seen, size) = (HashSet::new(), self.size());
        for &rank in ranks {
            if rank >= size {
                return Err(format!("the list names rank {rank}, but there are only {size} ranks"));
            } else if !seen.insert(rank) {
                return Err(format!("the list names rank {rank} twice"));
            }
        }
        let mut hasher = SipHasher13::new();
        ranks.iter().for_each(|&rank| (rank as u64).hash(&mut hasher));
        let place = ranks.iter().position(|&rank| rank == self.rank());
        Ok((hasher.finish(), place.map_or(OUTSIDE, |place| place as u64)))
    }
}

/// For a split that leaves no rank out.
pub(crate) fn own_group(group: Option<Group>) -> Result<Group> {
    group.ok_or_else(|| job_error("split: this rank is missing from its own group"))
}

impl Splitting {
    pub(crate) fn finish(self, table: &[[u64; 3]]) -> Result<Option<Group>> {
        let Self { parent, choice, mailbox } = self;
        let (communicator, colour) = (&parent.communicator, table[parent.rank()][0]);
        let job_rank = |rank: usize| communicator.members[rank].job_rank;
        let ranks = if let Choice::List(ranks) = choice {
            if let Some(&other) = ranks.iter().find(|&&rank| table[rank][0] != colour) {
                let (me, other) = (job_rank(parent.rank()), job_rank(other));
                let text = format!(
                    "subgroup: rank {me} lists rank {other}, which has passed another list"
                );
                return Err(job_error(text).with_rank(other));
            }
            ranks
        } else {
            let mut ranks =
                Vec::from_iter((0..table.len()).filter(|&rank| table[rank][0] == colour));
            ranks.sort_by_key(|&rank| table[rank][1]);
            ranks
        };
        let own = ranks.iter().position(|&rank| rank == parent.rank());
        Ok(own.zip(mailbox).map(|(rank, mailbox)| {
            let member =
                |&rank: &usize| Member { job_rank: job_rank(rank), id: table[rank][2] as u32 };
            let communicator = Communicator::new(mailbox, rank, ranks.iter().map(member).collect());
            Group { communicator, orphans: parent.orphans.clone() }
        }))
    }
}
