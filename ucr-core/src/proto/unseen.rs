//! Failures of one peer's operations that the program has not looked at.

use crate::error::Error;

/// Each failure under its operation's serial number, until the program is given it or a flush.
#[derive(Default)]
pub struct Unseen(Vec<(u64, Error)>);

impl Unseen {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Records a failure, and returns the error that the operation is to end with. That is a new
    /// one, since many operations may fail with one error, and each is looked at by itself.
    #[cold]
    pub fn note(&mut self, serial: u64, error: &Error) -> Error {
        if self.0.len() == self.0.capacity() {
            self.prune();
        }
        let own = Error::new(error.kind(), error.to_string());
        self.0.push((serial, own.clone()));
        own
    }

    /// Of the failures whose requests are gone, the first and the last stand for those between.
    fn prune(&mut self) {
        self.0.retain(|(_, error)| !error.is_seen());
        let mut orphans: Vec<_> = self.0.extract_if(.., |(_, error)| !error.is_shared()).collect();
        orphans.sort_by_key(|&(serial, _)| serial);
        self.0.extend(orphans.pop().into_iter().chain(orphans.into_iter().next()));
        self.0.reserve(self.0.len());
    }

    /// The earliest failure among the operations up to `serial`.
    #[cold]
    pub fn first(&mut self, serial: u64) -> Option<&Error> {
        self.0.retain(|(_, error)| !error.is_seen());
        let covered = self.0.iter().filter(|failure| failure.0 <= serial);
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
        self.0.retain(|failure| failure.0 > serial);
        self.0.push((serial, error.clone()));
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
        assert!(unseen.0.len() < 20);
        assert!(unseen.report(0).is_none());
        for serial in [1, 10_000] {
            assert_eq!(unseen.report(serial).unwrap().seen().kind(), ErrorKind::Access);
            assert!(unseen.report(serial).is_none());
        }
    }
}
