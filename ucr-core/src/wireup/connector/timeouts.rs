//! What time does to handshakes: ending those that cannot finish, and giving memory back.

use std::time::Duration;

use ucr_transports::sys::pidfd;

use super::{Connector, RETRY_PERIOD};
use crate::error::ErrorKind;
use crate::proto::id::PeerId;
use crate::proto::node::Node;
use crate::wireup::attempt::{Abandoned, Attempt, Then};
use crate::wireup::room::GRACE;

/// How often the kernel is asked about the other end of an attempt that has stalled.
const LOOK_PERIOD: Duration = Duration::from_millis(500);
/// A look can take several system calls, during which no deadline is kept.
const LOOKS_AT_ONCE: usize = 128;

impl Connector {
    /// Whether anything here needs [`Self::on_time`].
    pub fn is_active(&self) -> bool {
        !self.attempts.is_empty() || !self.dials.is_empty() || self.pause.is_some()
    }

    /// Whether a handshake has made a step so lately that its next is worth polling for.
    pub fn has_lately_stepped(&self) -> bool {
        !self.attempts.is_empty() && self.now < self.stepped_at + GRACE
    }

    /// How soon [`Self::on_time`] should next be called, while this is active.
    pub fn time_to_next(&self) -> Duration {
        if self.has_further_looks {
            return Duration::ZERO;
        }
        let resumption = self.pause.map(|pause| pause.until.saturating_sub(self.now));
        resumption.into_iter().chain(self.time_to_answers()).fold(RETRY_PERIOD, Duration::min)
    }

    /// Ends attempts that have stalled, and lets further routes join the races.
    pub fn on_time(&mut self, node: &mut Node) {
        self.take_answers(node);
        self.resume_handovers(node);
        let due = self.attempts.iter().filter(|(_, attempt)| self.now >= attempt.next_look);
        let due: Vec<_> = due.map(|(index, _)| index).take(LOOKS_AT_ONCE).collect();
        self.has_further_looks = due.len() == LOOKS_AT_ONCE;
        due.into_iter().for_each(|index| _ = self.look_at(node, index));
        let (now, timeout) = (self.now, self.local.host.config.connect_timeout);
        let due = self
            .dials
            .iter()
            .filter(|(_, it)| it.waits_for_time(now) || now - it.heard_at >= timeout);
        for id in due.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_if_overdue(node, id);
            self.carry_on(node, id);
        }
        self.shrink();
    }

    /// Ends a silent attempt whose caller is unknown, whose peer has died, or whose link is cut.
    fn look_at(&mut self, node: &mut Node, index: usize) -> Option<()> {
        let (attempt, timeout) =
            (self.attempts.get_mut(index)?, self.local.host.config.peer_timeout);
        attempt.next_look = self.now + LOOK_PERIOD;
        let is_overdue = self.now - attempt.since >= timeout;
        let why = || format!("no answer within UCR_PEER_TIMEOUT ({timeout:?})");
        if attempt.peer.is_none() {
            if is_overdue && self.is_still_silent(node, index) {
                self.dismiss(node, index, why());
            }
            return None;
        }
        let socket = attempt.channel.socket();
        let abandoned = if attempt.channel.is_local() {
            let why = "its process has ended, and another that it forked holds its socket";
            pidfd::has_peer_ended(socket)?
                .then(|| Abandoned::new(Then::Fail(ErrorKind::Unreachable), why))?
        } else {
            (attempt.silence.has_lasted(socket, timeout) && is_overdue)
                .then(|| Abandoned::because(why()))?
        };
        self.is_still_silent(node, index).then(|| self.abandon(node, index, abandoned))?
    }

    /// Reads an attempt before it is ended for its silence, which may have been this side's.
    pub(super) fn is_still_silent(&mut self, node: &mut Node, index: usize) -> bool {
        let steps =
            |this: &Self| Some((this.attempts.get(index)?.steps, this.attempts[index].since));
        let before = steps(self);
        self.on_attempt(node, index);
        before.is_some() && steps(self) == before
    }

    /// Gives up a peer that has not been heard of for `UCR_CONNECT_TIMEOUT`.
    fn end_if_overdue(&mut self, node: &mut Node, id: PeerId) -> Option<()> {
        let (now, timeout) = (self.now, self.local.host.config.connect_timeout);
        let is_overdue = |heard_at| now - heard_at >= timeout;
        for index in self.dials.get(&id).filter(|dial| is_overdue(dial.heard_at))?.attempts.clone()
        {
            self.on_attempt(node, index);
        }
        let dial = self.dials.get_mut(&id).filter(|dial| is_overdue(dial.heard_at))?;
        let attempts = || dial.attempts.iter().map(|&index| &self.attempts[index]);
        // A local peer that is known to live is only busy.
        let is_busy = attempts().any(|it| {
            it.channel.is_local() && pidfd::has_peer_ended(it.channel.socket()) == Some(false)
        });
        // No operation waits for these. An offer is not made twice, and a caller that this side has
        // committed to would find its connection lost as soon as it had opened it.
        let is_called = dial.target.is_none() && dial.ticket.is_none() && dial.committed.is_some();
        let is_offered = self.dormant.contains_key(&id);
        if is_busy || (is_called || is_offered) && attempts().any(Attempt::is_on_network) {
            dial.heard_at = now;
            return None;
        }
        if dial.may_be_called(now) && !attempts().any(Attempt::is_connected) {
            return None;
        }
        let why = format!("no answer within UCR_CONNECT_TIMEOUT ({timeout:?})");
        let routes: Vec<_> = attempts().filter_map(|attempt| attempt.route()).collect();
        match routes.is_empty() {
            true if dial.is_resolving => dial.failures.push(format!("the resolver gave {why}")),
            true => dial.failures.push(why),
            false => dial.failures.extend(routes.iter().map(|route| format!("{route}: {why}"))),
        }
        let verdict = dial.verdict();
        self.give_up(node, id, &verdict)
    }

    /// Gives back the tables' memory after a burst, which also keeps the walks above short.
    fn shrink(&mut self) {
        if self.attempts.len() < self.attempts.capacity() / 4 {
            self.attempts.shrink_to_fit();
        }
        if self.tickets.is_empty() {
            self.dismissed = Default::default();
        }
        self.dials.shrink_to(4 * self.dials.len());
        self.tickets.shrink_to(4 * self.tickets.len());
        self.dormant.shrink_to(4 * self.dormant.len());
    }
}
