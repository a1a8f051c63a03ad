//! What all peers together may make a worker hold.
//!
//! Any sender can have seven eighths of it. The rest goes out in small shares, so that no flood takes
//! it, and the last sixteenth only to senders for which a receive is waiting. Half of that is for
//! announcements alone, which come back when their sender leaves.

use std::io;

use super::cost::Cost;
use crate::error::explain;
use crate::log::log;
use crate::proto::settings::Settings;

/// What a held message takes beyond the overhead that its sender has paid for.
const UNPAID_BYTES: usize = 96;
/// What is kept of a peer that has left, for as long as its messages are.
const DEPARTED_BYTES: usize = 4 << 10;
const MANY_DEPARTED: usize = 32;
/// The system is asked whether it has the memory each time that the grants have grown by this much.
const CHECKED_BYTES: usize = 4 << 20;

/// Whether the application is waiting for a sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    None,
    /// It waits for any sender.
    Possible,
    Named,
}

#[derive(Debug)]
pub struct Budget {
    limit: usize,
    pub(super) granted: usize,
    pub(super) messages: usize,
    /// At least the number of peers that have left and whose messages are held.
    pub departed: usize,
    pub(super) most_for_one: Cost,
    check_memory: fn(usize) -> io::Result<()>,
    /// The system has had the memory for grants up to here.
    checked: usize,
    /// It lacks the memory for more, which stands in for the limit until the next sweep.
    ceiling: usize,
    lack: Option<io::Error>,
    has_warned: bool,
}

impl Budget {
    pub fn new(settings: &Settings) -> Self {
        let most_for_one =
            Cost { bytes: settings.peer_bytes, announcements: settings.peer_announcements };
        Self {
            limit: settings.budget_bytes,
            granted: 0,
            messages: 0,
            departed: 0,
            most_for_one,
            check_memory: settings.check_memory,
            checked: CHECKED_BYTES,
            ceiling: usize::MAX,
            lack: None,
            has_warned: false,
        }
    }

    /// How many messages are held.
    pub fn messages(&self) -> usize {
        self.messages
    }

    fn limit(&self) -> usize {
        self.limit.min(self.ceiling)
    }

    fn used(&self) -> usize {
        self.granted.saturating_add(self.messages * UNPAID_BYTES + self.departed * DEPARTED_BYTES)
    }

    pub(super) fn free(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }

    /// Whether shares may grow without being asked to.
    pub fn is_ample(&self) -> bool {
        self.free() > self.limit() / 2
    }

    /// Whether only the part for announcements is left, or only small shares while many peers that
    /// have left are still remembered.
    pub fn is_crowded(&self) -> bool {
        self.free() <= self.limit() / if self.departed < MANY_DEPARTED { 32 } else { 8 }
    }

    /// Forgets what the system has said, since the application's own use of memory changes.
    pub fn sweep(&mut self) {
        if self.lack.take().is_none() {
            self.checked = self.used().max(CHECKED_BYTES);
        }
        self.ceiling = usize::MAX;
    }

    /// Lowers the limit to what is in use if the process may not have the memory for `more`.
    fn check(&mut self, more: usize) {
        let wanted = self.used().saturating_add(more).min(self.limit());
        if wanted <= self.checked || self.lack.is_some() {
            return;
        }
        // None of the grants need have been spent yet, and the application gets as much again.
        match (self.check_memory)(wanted.saturating_mul(2)) {
            Ok(()) => self.checked = wanted.saturating_add(CHECKED_BYTES),
            // The last eighth stays for small shares.
            Err(error) => (self.ceiling, self.lack) = (self.checked / 7 * 8, Some(error)),
        }
    }

    /// Says once that a sender has had to wait for the system's memory, if that is the cause.
    pub(super) fn note_refusal(&mut self) {
        if let Some(error) = self.lack.as_ref().filter(|_| !self.has_warned) {
            let (held, cause) = (self.ceiling >> 20, explain(error));
            log!(
                warn,
                "senders are slowed, since only {held} MiB of unreceived messages can be held: {cause}"
            );
            self.has_warned = true;
        }
    }

    /// As much of `wanted` as there is for a peer that has `share`.
    pub(super) fn offer(&mut self, share: Cost, wanted: Cost, need: Need) -> Cost {
        let wanted = wanted.zip(self.most_for_one.minus(share), usize::min);
        self.check(wanted.weight());
        let (free, last) = (self.free(), self.limit() / 16);
        let small = |most: usize| most.saturating_sub(share.minus(Cost::MINIMUM).weight());
        let mut room = free.saturating_sub(2 * last).max(small(free.saturating_sub(last) / 8));
        if need != Need::None {
            room = room.max(small(free.saturating_sub(last / 2) / 4));
        }
        let overdraft = Cost { bytes: 0, ..self.most_for_one }.weight();
        let for_announcements = match need {
            Need::None => room,
            Need::Possible => room.max(small(free / 4)),
            // The awaited message may be behind any number of others, so these can go beyond the limit.
            Need::Named => self.limit().saturating_add(overdraft).saturating_sub(self.granted),
        };
        let announcements = wanted.announcements.min(for_announcements / Cost::ANNOUNCEMENT_BYTES);
        let bytes = room.saturating_sub(announcements * Cost::ANNOUNCEMENT_BYTES).min(wanted.bytes);
        Cost { bytes, announcements }
    }
}

#[cfg(test)]
impl Budget {
    pub fn granted(&self) -> usize {
        self.granted
    }
}
