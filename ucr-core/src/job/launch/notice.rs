//! What a rank says while it waits to join, and when it gives up.

use std::cell::Cell;
use std::time::Duration;

use crate::error::{Error, ErrorKind};
use crate::job::card::Membership;
use crate::job::deadline::Deadline;
use crate::log::log;

const FIRST_AFTER: Duration = Duration::from_secs(10);
const REPEAT_AFTER: Duration = Duration::from_secs(60);
/// In a larger job only rank 0 asks the launcher who is missing, which takes a request for each rank.
const MOST_THAT_ASK: usize = 64;

/// The warning by which a rank says what it is waiting for.
pub struct Notice<'a> {
    rank: usize,
    /// Sentences about a likely cause that the launcher's variables suggest, or nothing.
    hint: &'a str,
    /// When the next warning is due, and how long the rank will have waited by then.
    next: Cell<(Deadline, Duration)>,
}

impl<'a> Notice<'a> {
    pub fn new(rank: usize, hint: &'a str) -> Self {
        Self { rank, hint, next: Cell::new((Deadline::after(FIRST_AFTER), FIRST_AFTER)) }
    }

    pub fn due(&self) -> Deadline {
        self.next.get().0
    }

    pub fn give_if_due(&self, what: impl FnOnce() -> String) {
        let (due, waited) = self.next.get();
        if due.has_passed() {
            self.next.set((due + REPEAT_AFTER, waited + REPEAT_AFTER));
            let (rank, seconds, what, hint) = (self.rank, waited.as_secs(), what(), self.hint);
            log!(warn, "rank {rank} is still waiting to join after {seconds} s: {what}{hint}");
        }
    }
}

/// What a rank waits for at the barrier of a launcher's `channel`. `absent` asks the launcher.
pub fn at_barrier(channel: &str, me: Membership, absent: impl FnOnce() -> Vec<usize>) -> String {
    let who = if me.rank != 0 && me.size > MOST_THAT_ASK {
        "rank 0 names those that are missing, unless it is missing itself".to_owned()
    } else {
        listed(&absent()).map_or(UNKNOWN.to_owned(), |ranks| format!("{ranks} did not come yet"))
    };
    format!("not all {} ranks have reached the launcher's {channel} barrier, and {who}", me.size)
}

const UNKNOWN: &str = "the launcher does not say which";

/// Such as `ranks 1, 3`, or `None` if there are none.
pub fn listed(ranks: &[usize]) -> Option<String> {
    const NAMED: usize = 16;
    let named = Vec::from_iter(ranks.iter().take(NAMED).map(usize::to_string)).join(", ");
    match ranks.len() {
        0 => None,
        1 => Some(format!("rank {named}")),
        2..=NAMED => Some(format!("ranks {named}")),
        count => Some(format!("ranks {named} and {} more", count - NAMED)),
    }
}

/// The timeout that names the ranks in `absent`. `detail` is appended.
pub fn missing(absent: &[usize], size: usize, detail: &str) -> Error {
    let who = listed(absent).map_or(UNKNOWN.to_owned(), |ranks| format!("{ranks} did not"));
    let text = format!(
        "timed out waiting for all {size} ranks to join: {who}{detail}. Check that every rank \
         started, or raise UCR_JOIN_TIMEOUT on all of them"
    );
    absent
        .first()
        .copied()
        .into_iter()
        .fold(Error::new(ErrorKind::TimedOut, text), Error::with_rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_of_missing_ranks_is_cut_short() {
        let error = missing(&Vec::from_iter(1..1000), 1000, "");
        assert!(error.to_string().contains("15, 16 and 983 more did not"));
    }

    #[test]
    fn only_rank_zero_of_a_large_job_asks_who_is_missing() {
        let text = |rank| at_barrier("PMI", Membership { rank, size: 1000 }, || vec![7]);
        assert!(text(0).contains("rank 7 did not") && !text(1).contains("rank 7"));
    }
}
