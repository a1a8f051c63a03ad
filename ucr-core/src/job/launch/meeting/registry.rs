//! The server's record of which ranks have joined, and the answer that it gives them.

use std::time::Duration;

use super::{CARDS, FAILED, Participant, SETTLE_TIME, TIMED_OUT};
use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, Card, duplicate, sizes_disagree};
use crate::job::deadline::Deadline;
use crate::job::launch::notice::{listed, missing};

/// How long the server stays when some clients lack the cards, but none is collecting them.
const RETURN_TIME: Duration = Duration::from_secs(30);
/// How long after a failure latecomers are still told of it.
const LINGER_TIME: Duration = Duration::from_secs(2);
const UNDELIVERED: &str =
    " stay for the addresses, or lost the connection, or the network drops large packets";

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Absent,
    Registered,
    Answered,
}

pub struct Registry<'a> {
    me: &'a Participant<'a>,
    table: Vec<u8>,
    ranks: Vec<Status>,
    deadline: Deadline,
    /// When [`SETTLE_TIME`] has passed since the last rank came.
    settled: Deadline,
    /// The same bytes for every client, once the meeting has succeeded or failed.
    answer: Option<Vec<u8>>,
    failure: Option<Error>,
    /// What was last seen that may be why a rank is missing, as the end of a sentence.
    obstacle: String,
}

impl<'a> Registry<'a> {
    pub fn new(me: &'a Participant<'a>) -> Self {
        let mut registry = Self {
            me,
            table: vec![0; me.membership.size * CARD_LEN],
            ranks: vec![Status::Absent; me.membership.size],
            deadline: me.deadline,
            settled: Deadline::after(SETTLE_TIME),
            answer: None,
            failure: None,
            obstacle: String::new(),
        };
        registry.slot(me.membership.rank).copy_from_slice(me.card);
        registry.ranks[me.membership.rank] = Status::Answered;
        registry
    }

    pub fn answer(&self) -> Option<&[u8]> {
        self.answer.as_deref()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Which ranks the server is waiting for, and why.
    pub fn awaited(&self) -> String {
        match listed(&self.ranks_that_are(Status::Absent)) {
            Some(ranks) => format!("{ranks} did not come yet{}", self.obstacle),
            None => "all ranks have come, but not all have taken the addresses".to_owned(),
        }
    }

    pub fn into_table(self) -> Vec<u8> {
        self.table
    }

    fn slot(&mut self, rank: usize) -> &mut [u8] {
        &mut self.table[rank * CARD_LEN..][..CARD_LEN]
    }

    /// Registers the sender of a decrypted hello. Returns its rank, or `None` if it has to connect
    /// again.
    pub fn register(&mut self, hello: &[u8]) -> Option<usize> {
        let (timeout, card) = hello.split_first_chunk()?;
        let membership = Card::decode(card)?.membership;
        let known =
            membership.size == self.me.membership.size && self.slot(membership.rank) == card;
        if self.answer.is_some() {
            // After a success, a new card belongs to the next job at this place.
            return (known || self.failure.is_some()).then_some(membership.rank);
        }
        if membership.size != self.me.membership.size {
            self.fail(sizes_disagree(self.me.membership, membership));
        } else if !known && self.ranks[membership.rank] != Status::Absent {
            self.fail(duplicate(membership.rank));
        } else {
            if !known {
                self.settled = Deadline::after(SETTLE_TIME);
            }
            self.slot(membership.rank).copy_from_slice(card);
            self.ranks[membership.rank] = Status::Registered;
            // The job fails with the first rank to give up, which should learn who is missing.
            let timeout = Duration::from_millis(u64::from_le_bytes(*timeout));
            self.deadline = self.deadline.min(Deadline::after(timeout));
        }
        Some(membership.rank)
    }

    pub fn note_obstacle(&mut self, reason: &str) {
        self.obstacle = format!(", and {reason}");
    }

    /// A client has gone before the answer, so its rank may be started again.
    pub fn note_departure(&mut self, rank: usize) {
        self.ranks[rank] = Status::Absent;
    }

    /// A client has collected some of the answer, and now has the `whole` of it or not.
    pub fn note_delivery(&mut self, rank: usize, whole: bool) {
        if self.failure.is_none() {
            self.deadline = Deadline::after(RETURN_TIME);
            if whole {
                self.ranks[rank] = Status::Answered;
            }
        }
    }

    fn fail(&mut self, error: Error) {
        let kind = if error.kind() == ErrorKind::TimedOut { TIMED_OUT } else { FAILED };
        let rank = error.rank().and_then(|rank| i32::try_from(rank).ok()).unwrap_or(-1);
        self.decide(
            [&[kind], &rank.to_le_bytes()[..], error.to_string().as_bytes()].concat(),
            LINGER_TIME,
        );
        self.failure = Some(error);
    }

    fn decide(&mut self, answer: Vec<u8>, stay: Duration) {
        self.answer = Some(answer);
        self.deadline = Deadline::after(stay);
    }

    fn ranks_that_are(&self, wanted: Status) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| self.ranks[rank] == wanted).collect()
    }

    /// Decides when it is time to, and returns the outcome when the meeting is over.
    pub fn conclude(&mut self) -> Option<Result<()>> {
        let (late, size) = (self.deadline.has_passed(), self.ranks.len());
        if let Some(failure) = &self.failure {
            return late.then(|| Err(failure.clone()));
        }
        if self.answer.is_some() {
            if !self.ranks.contains(&Status::Registered) {
                return Some(Ok(()));
            }
            return late.then(|| {
                Err(missing(&self.ranks_that_are(Status::Registered), size, UNDELIVERED))
            });
        }
        if !self.ranks.contains(&Status::Absent) {
            if self.me.place.is_unique || late || self.settled.has_passed() {
                self.decide([&[CARDS][..], &self.table].concat(), RETURN_TIME);
            }
        } else if late {
            self.fail(missing(&self.ranks_that_are(Status::Absent), size, &self.obstacle));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::card::Membership;
    use crate::job::launch::meeting::Place;
    use crate::job::launch::notice::Notice;

    #[test]
    fn the_server_stays_while_clients_are_collecting() {
        let (place, membership) = (Place::derived("", None, true), Membership { rank: 0, size: 3 });
        let (card, deadline) = (&[0; CARD_LEN], Deadline::after(Duration::ZERO));
        let notice = Notice::new(0, "");
        let me = Participant { place: &place, token: None, membership, card, deadline, notice };
        let mut registry = Registry::new(&me);
        registry.ranks[1..].fill(Status::Registered);
        registry.decide(vec![CARDS], Duration::ZERO);
        assert!(matches!(registry.conclude(), Some(Err(_))));
        registry.note_delivery(1, true);
        assert!(registry.conclude().is_none());
    }
}
