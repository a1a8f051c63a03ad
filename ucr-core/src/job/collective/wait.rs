//! A collective's waits, which stop now and then to look for a reason to give up.

use std::time::{Duration, Instant};

use super::link::Link;
use super::wire::{Report, Topic};
use crate::{Endpoint, Request, Result};

/// How often a wait looks for reports and leftover messages.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// One wait of a collective, which is interrupted now and then for a look.
pub struct Wait<'a> {
    link: &'a Link<'a>,
    /// The peer that is waited for, and for what, until it has been told.
    untold: Option<(&'a Endpoint, Topic)>,
    /// The timer runs on between waits, so only a second look shows that this one is long.
    has_looked: bool,
    /// The report, if it could not leave at once.
    report: Option<Request<(), Vec<u8>>>,
}

impl<'a> Wait<'a> {
    #[inline]
    pub fn new(link: &'a Link<'a>, awaited: Option<(&'a Endpoint, Topic)>) -> Self {
        Self { link, untold: awaited, has_looked: false, report: None }
    }

    /// The request's result, unless a look finds a failure first.
    pub fn outcome<T, B>(mut self, mut request: Request<T, B>) -> Result<Result<T>> {
        loop {
            match request.wait_until(self.link.links.next_look.get()) {
                Ok((result, _)) => return Ok(result),
                Err(pending) => request = pending,
            }
            self.look()?;
        }
    }

    #[cold]
    pub fn look(&mut self) -> Result<()> {
        let link = self.link;
        link.restart_look_timer_if_due();
        link.look()?;
        if std::mem::replace(&mut self.has_looked, true)
            && let Some((peer, topic)) = self.untold.take()
        {
            let (tag, mut buffer) = (link.links.tags.report(link.number), [0; Report::MAX_BYTES]);
            let report = Report::encode(link.call, topic, "", &mut buffer);
            // If the peer has ended, the wait itself fails.
            if let Ok(false) = peer.try_send(tag, report) {
                self.report = Some(peer.isend(tag, report.to_vec()));
            }
        }
        Ok(())
    }
}

impl Drop for Wait<'_> {
    /// A report that the peer never takes would hold up the application's `flush`.
    #[inline]
    fn drop(&mut self) {
        if let Some(report) = &self.report {
            report.cancel();
        }
    }
}

impl Link<'_> {
    pub fn restart_look_timer_if_due(&self) -> bool {
        let now = Instant::now();
        let is_due = now >= self.links.next_look.get();
        if is_due {
            self.links.next_look.set(now + LOOK_INTERVAL);
        }
        is_due
    }
}
