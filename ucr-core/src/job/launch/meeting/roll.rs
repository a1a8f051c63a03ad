//! The host's record of who has come, and its decision on what they are told.

use std::time::{Duration, Instant};

use super::{CARDS, FAILED, Member, SETTLE_TIME, TIMED_OUT};
use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, Card, duplicate, missing, sizes_disagree};

/// How long the host stays when some guests lack the cards, but none is collecting them.
const RETURN_TIME: Duration = Duration::from_secs(30);
/// How long after a failure latecomers are still told of it.
const LINGER_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Attendance {
    Absent,
    Noted,
    Answered,
}

pub struct Roll<'a> {
    me: &'a Member<'a>,
    table: Vec<u8>,
    ranks: Vec<Attendance>,
    deadline: Instant,
    last_arrival: Instant,
    /// The same bytes for every guest, once the meeting has succeeded or failed.
    answer: Option<Vec<u8>>,
    failure: Option<Error>,
    /// Why a caller was last turned away, which may be why a rank is missing.
    refusal: String,
}

impl<'a> Roll<'a> {
    pub fn new(me: &'a Member<'a>) -> Self {
        let mut roll = Self {
            me,
            table: vec![0; me.seat.size * CARD_LEN],
            ranks: vec![Attendance::Absent; me.seat.size],
            deadline: me.deadline,
            last_arrival: Instant::now(),
            answer: None,
            failure: None,
            refusal: String::new(),
        };
        roll.slot(me.seat.rank).copy_from_slice(me.card);
        roll.ranks[me.seat.rank] = Attendance::Answered;
        roll
    }

    pub fn answer(&self) -> Option<&[u8]> {
        self.answer.as_deref()
    }

    pub fn into_table(self) -> Vec<u8> {
        self.table
    }

    fn slot(&mut self, rank: usize) -> &mut [u8] {
        &mut self.table[rank * CARD_LEN..][..CARD_LEN]
    }

    /// Notes a decrypted hello. Returns its rank, or `None` if the guest is to call again.
    pub fn note(&mut self, hello: &[u8]) -> Option<usize> {
        let (patience, card) = hello.split_first_chunk()?;
        let seat = Card::decode(card)?.seat;
        let known = seat.size == self.me.seat.size && self.slot(seat.rank) == card;
        if self.answer.is_some() {
            // After a success, a new card belongs to the next job at this place.
            return (known || self.failure.is_some()).then_some(seat.rank);
        }
        if seat.size != self.me.seat.size {
            self.fail(sizes_disagree(self.me.seat, seat));
        } else if !known && self.ranks[seat.rank] != Attendance::Absent {
            self.fail(duplicate(seat.rank));
        } else {
            if !known {
                self.last_arrival = Instant::now();
            }
            self.slot(seat.rank).copy_from_slice(card);
            self.ranks[seat.rank] = Attendance::Noted;
            // The job fails with the first rank to give up, which should learn who is missing.
            let patience = Duration::from_millis(u64::from_le_bytes(*patience));
            let gives_up = Instant::now().checked_add(patience).unwrap_or(self.deadline);
            self.deadline = self.deadline.min(gives_up);
        }
        Some(seat.rank)
    }

    pub fn note_refusal(&mut self, reason: &str) {
        self.refusal = format!(", and {reason}");
    }

    /// A guest has gone before the answer, so its rank may be started again.
    pub fn note_departure(&mut self, rank: usize) {
        self.ranks[rank] = Attendance::Absent;
    }

    /// A guest has collected some of the answer, and now has the `whole` of it or not.
    pub fn note_delivery(&mut self, rank: usize, whole: bool) {
        if self.failure.is_none() {
            self.deadline = Instant::now() + RETURN_TIME;
            if whole {
                self.ranks[rank] = Attendance::Answered;
            }
        }
    }

    fn fail(&mut self, error: Error) {
        let kind = if error.kind() == ErrorKind::TimedOut { TIMED_OUT } else { FAILED };
        self.decide([&[kind], error.to_string().as_bytes()].concat(), LINGER_TIME);
        self.failure = Some(error);
    }

    fn decide(&mut self, answer: Vec<u8>, stay: Duration) {
        self.answer = Some(answer);
        self.deadline = Instant::now() + stay;
    }

    fn ranks_that_are(&self, wanted: Attendance) -> impl Iterator<Item = usize> {
        (0..self.ranks.len()).filter(move |&rank| self.ranks[rank] == wanted)
    }

    /// Decides when it is time to, and returns the outcome when the meeting is over.
    pub fn conclude(&mut self) -> Option<Result<()>> {
        let (late, size) = (Instant::now() >= self.deadline, self.ranks.len());
        if let Some(failure) = &self.failure {
            return late.then(|| Err(failure.clone()));
        }
        if self.answer.is_some() {
            if !self.ranks.contains(&Attendance::Noted) {
                return Some(Ok(()));
            }
            return late
                .then(|| Err(missing(self.ranks_that_are(Attendance::Noted), size, " stay")));
        }
        if !self.ranks.contains(&Attendance::Absent) {
            if self.me.place.is_unique || late || self.last_arrival.elapsed() >= SETTLE_TIME {
                self.decide([&[CARDS][..], &self.table].concat(), RETURN_TIME);
            }
        } else if late {
            self.fail(missing(self.ranks_that_are(Attendance::Absent), size, &self.refusal));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::card::Seat;
    use crate::job::launch::meeting::Place;

    #[test]
    fn the_host_stays_while_guests_are_collecting() {
        let (place, seat) = (Place::derived("", None, true), Seat { rank: 0, size: 3 });
        let (card, deadline) = (&[0; CARD_LEN], Instant::now());
        let me = Member { place: &place, token: None, seat, card, deadline };
        let mut roll = Roll::new(&me);
        roll.ranks[1..].fill(Attendance::Noted);
        roll.decide(vec![CARDS], Duration::ZERO);
        assert!(matches!(roll.conclude(), Some(Err(_))));
        roll.note_delivery(1, true);
        assert!(roll.conclude().is_none());
    }
}
