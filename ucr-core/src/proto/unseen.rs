//! Failures of one peer's operations that the program has not looked at.

use std::collections::BTreeMap;

use crate::error::Error;

/// Each failure under its operation's serial number, until the program is given it or a flush.
#[derive(Default)]
pub struct Unseen {
    /// Several can have one serial number, so they are counted too.
    failures: BTreeMap<(u64, u64), Error>,
    count: u64,
    /// How many were left when they were last pruned.
    pruned_len: usize,
    /// The serial number of the last operation that any flush so far covers.
    flushed: u64,
}

impl Unseen {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.failures.is_empty()
    }

    /// Records a failure, and returns the error that the operation is to end with. That is a new
    /// one, since many operations may fail with one error, and each is looked at by itself.
    #[cold]
    pub fn note(&mut self, serial: u64, error: &Error) -> Error {
        let own = error.reworded(error.to_string());
        self.push(serial, own.clone());
        own
    }

    fn push(&mut self, serial: u64, error: Error) {
        if self.failures.len() > 2 * self.pruned_len + 4 {
            self.prune();
        }
        self.count += 1;
        self.failures.insert((serial, self.count), error);
    }

    /// Takes over another peer's failures, for a flush of all operations.
    pub fn absorb(&mut self, other: Self) {
        other.failures.into_iter().for_each(|((serial, _), error)| self.push(serial, error));
    }

    /// Notes that a flush of the operations up to `serial` has started.
    pub fn note_flush(&mut self, serial: u64) {
        self.flushed = serial;
    }

    /// Of the failures whose requests are gone, the first and the last stand for those between. That
    /// holds only past the latest flush, since each earlier one may be all that a flush has to report.
    fn prune(&mut self) {
        self.failures.retain(|_, error| !error.is_seen());
        let unflushed = (self.flushed.saturating_add(1), 0)..;
        let mut orphans: Vec<_> =
            self.failures.extract_if(unflushed, |_, error| !error.is_shared()).collect();
        self.failures.extend(orphans.pop().into_iter().chain(orphans.into_iter().next()));
        self.pruned_len = self.failures.len();
    }

    /// The earliest failure among the operations up to `serial`.
    #[cold]
    pub fn first(&mut self, serial: u64) -> Option<&Error> {
        while let Some(seen) = self.failures.first_entry().filter(|first| first.get().is_seen()) {
            seen.remove();
        }
        self.failures.range(..=(serial, u64::MAX)).next().map(|(_, error)| error)
    }

    /// The error for a flush of the operations up to `serial`, if one of them has failed. It takes
    /// their place, in case nobody looks at the flush either.
    #[cold]
    pub fn report(&mut self, serial: u64) -> Option<Error> {
        const EARLIER: &str = "an earlier operation failed: ";
        let first = self.first(serial)?;
        let text = first.to_string();
        let error = first.reworded(format!("{EARLIER}{}", text.trim_start_matches(EARLIER)));
        self.failures = self.failures.split_off(&(serial, u64::MAX));
        self.push(serial, error.clone());
        Some(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn dropped_failures_take_no_room_and_still_fail_a_flush() {
        let (mut unseen, failure) = (Unseen::default(), Error::new(ErrorKind::Access, "no"));
        (1..=10_000).for_each(|serial| drop(unseen.note(serial, &failure)));
        assert!(unseen.failures.len() < 20);
        assert!(unseen.report(0).is_none());
        for serial in [1, 10_000] {
            assert_eq!(unseen.report(serial).unwrap().seen().kind(), ErrorKind::Access);
            assert!(unseen.report(serial).is_none());
        }
    }

    #[test]
    fn each_flush_under_way_keeps_its_own_dropped_failure() {
        let (mut unseen, failure) = (Unseen::default(), Error::new(ErrorKind::Access, "no"));
        (1..=100).for_each(|serial| unseen.note_flush(serial));
        (1..=100).for_each(|serial| drop(unseen.note(serial, &failure)));
        assert!((1..=100).all(|serial| unseen.report(serial).map(Error::seen).is_some()));
    }
}
