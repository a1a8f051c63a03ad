//! Failures of one peer's operations that the program has not looked at.

use crate::error::Error;

/// Each failure under its operation's serial number, until the program is given it or a flush.
#[derive(Default)]
pub struct Unseen {
    failures: Vec<(u64, Error)>,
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
        let own = Error::new(error.kind(), error.to_string());
        self.push(serial, own.clone());
        own
    }

    fn push(&mut self, serial: u64, error: Error) {
        if self.failures.len() == self.failures.capacity() {
            self.prune();
        }
        self.failures.push((serial, error));
    }

    /// Takes over another peer's failures, for a flush of all operations.
    pub fn absorb(&mut self, other: Self) {
        other.failures.into_iter().for_each(|(serial, error)| self.push(serial, error));
    }

    /// Notes that a flush of the operations up to `serial` has started.
    pub fn note_flush(&mut self, serial: u64) {
        self.flushed = serial;
    }

    /// Of the failures whose requests are gone, the first and the last stand for those between. That
    /// holds only past the latest flush, since each earlier one may be all that a flush has to report.
    fn prune(&mut self) {
        self.failures.retain(|(_, error)| !error.is_seen());
        let is_orphan =
            |(serial, error): &mut (u64, Error)| *serial > self.flushed && !error.is_shared();
        let mut orphans: Vec<_> = self.failures.extract_if(.., is_orphan).collect();
        orphans.sort_by_key(|&(serial, _)| serial);
        self.failures.extend(orphans.pop().into_iter().chain(orphans.into_iter().next()));
        self.failures.reserve(self.failures.len());
    }

    /// The earliest failure among the operations up to `serial`.
    #[cold]
    pub fn first(&mut self, serial: u64) -> Option<&Error> {
        self.failures.retain(|(_, error)| !error.is_seen());
        let covered = self.failures.iter().filter(|failure| failure.0 <= serial);
        covered.min_by_key(|failure| failure.0).map(|(_, error)| error)
    }

    /// The error for a flush of the operations up to `serial`, if one of them has failed. It takes
    /// their place, in case nobody looks at the flush either.
    #[cold]
    pub fn report(&mut self, serial: u64) -> Option<Error> {
        const EARLIER: &str = "an earlier operation failed: ";
        let first = self.first(serial)?;
        let text = first.to_string();
        let error =
            Error::new(first.kind(), format!("{EARLIER}{}", text.trim_start_matches(EARLIER)));
        self.failures.retain(|failure| failure.0 > serial);
        self.failures.push((serial, error.clone()));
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
