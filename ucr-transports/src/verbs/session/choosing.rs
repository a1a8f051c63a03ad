//! Choosing a session's links.
//!
//! One side leads: it proposes paths in their order, and tells the follower which ones passed. Both
//! sides therefore always agree on the links, and on whether there are any.

use std::time::{Duration, Instant};

use super::{Event, Phase, Session, Shared};
use crate::reliable::Violation;
use crate::verbs::Transport;
use crate::verbs::control::{Control, End, Offer};
use crate::verbs::fault::{Cause, Fault};
use crate::verbs::link::{Link, Plan};
use crate::verbs::paths::{self, Path, PortOffer, Stop};
use crate::verbs::search::Search;

/// Once trials have failed for this long, frames take the socket while the search goes on.
const FIRST_WAIT: Duration = Duration::from_millis(1500);
/// Without the socket, a peer that no path reaches is given up after this many rounds.
const FIRST_ROUNDS: u32 = 2;
/// A further rail may be this many times slower than the first.
const MOST_IMBALANCE: u32 = 4;

/// The rail that `path` would be beside `rails`, if it is of any use there.
fn rail_for(path: &Path, rails: &[Link], most: usize) -> Option<u8> {
    let Some(first) = rails.first().filter(|first| !path.beats(&first.plan.path)) else {
        return Some(0);
    };
    let has_rdma = first.local.reads > 0 && first.remote.is_some_and(|end| end.reads > 0);
    let has_cable = |side: fn(&Path) -> &Stop| {
        let users = rails.iter().filter(|it| side(&it.plan.path).port == side(path).port);
        users.count() < side(path).cables.into()
    };
    let helps = has_rdma
        && path.transport == Transport::Rc
        && path.megabits >= first.plan.path.megabits / MOST_IMBALANCE
        && has_cable(|path| &path.local)
        && has_cable(|path| &path.remote);
    (1..most as u8).find(|&rail| helps && rails.iter().all(|it| it.plan.rail != rail))
}

impl Session {
    /// Handles the control messages that are about links.
    pub(super) fn negotiate(
        &mut self,
        message: Control,
        shared: &mut Shared,
    ) -> Result<(), Violation> {
        let on_trial = |attempt| self.trial.as_ref().is_some_and(|it| it.plan.attempt == attempt);
        match (message, self.phase, self.role.leads) {
            (Control::Offer(theirs), Phase::Greeting, _) => self.compare(&theirs, shared),
            (Control::Propose(attempt, rail, path, end), phase, false)
                if phase != Phase::Greeting =>
            {
                return self.consider(path, (attempt, rail), end, shared);
            }
            (Control::Accept(attempt, end), _, true) if on_trial(attempt) => {
                self.connect_trial(end, shared);
            }
            (Control::Chosen(attempt), phase, false)
                if phase != Phase::Meanwhile && on_trial(attempt) =>
            {
                self.promote(shared)
            }
            // The leader has chosen a link that has since failed here, and will hear of that.
            (Control::Chosen(_), Phase::Choosing, false) => self.switch(None, shared),
            (Control::Accept(..), _, true) | (Control::Chosen(_), Phase::Running, false) => {}
            (Control::Down(attempt, transport, fault), ..) => {
                shared.ports.check();
                self.lose(attempt, transport, fault.at("on the peer"), shared);
            }
            (Control::Exhausted, _, false) => self.give_up(shared),
            (Control::Meanwhile, Phase::Choosing, false) if self.role.socket_carries => {
                self.use_socket_meanwhile(shared)
            }
            (Control::Stream, ..) if self.reads_socket => {
                self.reads_socket = false;
                self.begin_stream(shared);
            }
            _ => return Err(Violation("it sent a verbs message out of turn")),
        }
        Ok(())
    }

    fn compare(&mut self, theirs: &Offer, shared: &mut Shared) {
        self.search = Search::new(paths::rank(&self.offer.ports, &theirs.ports));
        for transport in Transport::ALL {
            if !self.search.has_path(transport) {
                let reason = "the two sides share no link layer, kind of GID or partition";
                let lack = theirs.lacks[transport as usize].as_ref().map(|f| f.at("on the peer"));
                let fault = lack.unwrap_or_else(|| Fault::new(Cause::NoPath, reason));
                self.faults[transport as usize].get_or_insert(fault);
            }
        }
        self.max_rails = self.offer.max_rails.min(theirs.max_rails).into();
        (self.phase, self.began) = (Phase::Choosing, shared.now);
        if self.search.path_count() == 0 {
            self.end(Event::Refused, shared);
        } else {
            self.search.due = self.role.leads.then_some(shared.now);
        }
    }

    /// The leader proposes the next path that would be of use, or ends this round.
    pub(super) fn propose(&mut self, shared: &mut Shared) {
        let (most, now) = (self.max_rails, shared.now);
        while self.trial.is_none() {
            let serve = |path: &Path| rail_for(path, &self.rails, most);
            let Some((path, rail, attempt)) = self.search.next(serve, now) else {
                let is_exhausted = self.search.is_exhausted();
                let goes_on = self.search.end_round(serve, now);
                return self.end_round(goes_on, is_exhausted, shared);
            };
            match self.begin_trial(path.clone(), (attempt, rail), shared) {
                Ok(end) => self
                    .send_control(&Control::Propose(attempt, rail, path.reversed(), end), shared),
                Err(cause) => self.search.failed(cause, None),
            }
        }
    }

    fn end_round(&mut self, goes_on: bool, is_exhausted: bool, shared: &mut Shared) {
        let gives_up = match self.phase {
            Phase::Running => is_exhausted,
            Phase::Choosing if !self.role.socket_carries => {
                !goes_on || self.search.rounds >= FIRST_ROUNDS
            }
            _ => !goes_on,
        };
        if gives_up {
            self.send_control(&Control::Exhausted, shared);
            self.give_up(shared);
        } else {
            self.use_socket_meanwhile(shared);
        }
    }

    /// Lets frames flow while the search goes on, if they are waiting and the socket may carry them.
    fn use_socket_meanwhile(&mut self, shared: &mut Shared) {
        if self.phase == Phase::Choosing && self.role.socket_carries {
            if self.role.leads {
                self.send_control(&Control::Meanwhile, shared);
            }
            (self.phase, self.reads_socket) = (Phase::Meanwhile, true);
            shared.events.push_back((self.index, Event::Carrier(None)));
        }
    }

    /// Has this side's frames go into the stream, which follows the earlier ones on the socket.
    fn begin_stream(&mut self, shared: &mut Shared) {
        if self.phase == Phase::Meanwhile {
            self.send_control(&Control::Stream, shared);
            self.phase = Phase::Running;
        }
    }

    /// The follower takes up a proposal.
    fn consider(
        &mut self,
        path: Path,
        (attempt, rail): (u32, u8),
        end: End,
        shared: &mut Shared,
    ) -> Result<(), Violation> {
        let previous = self.trial.take();
        self.close(previous, shared);
        let offered = |port: &PortOffer| {
            port.name == path.local.port && port.transports[path.transport as usize]
        };
        if !self.offer.ports.iter().any(offered) {
            return Err(Violation("it proposed a port that was not offered"));
        }
        // The leader may not know yet that the first rail has failed here.
        let has_place =
            (1..self.max_rails).contains(&self.rails.len()) && path.transport == Transport::Rc;
        let refusal = match self.proposals.take(self.search.path_count(), shared.now) {
            false => "paths were proposed too often",
            true if rail > 0 && !has_place => "a further rail was proposed that has no place",
            true => {
                if self.begin_trial(path, (attempt, rail), shared).is_ok() {
                    self.connect_trial(end, shared);
                }
                self.proposals.finished(Instant::now());
                return Ok(());
            }
        };
        let down = Control::Down(attempt, path.transport, Fault::new(Cause::Failed, refusal));
        self.send_control(&down, shared);
        Ok(())
    }

    /// Makes this end of `path`, or tells the peer why not.
    fn begin_trial(
        &mut self,
        path: Path,
        (attempt, rail): (u32, u8),
        shared: &mut Shared,
    ) -> Result<End, Cause> {
        let (transport, flow) = (path.transport, self.flow + u16::from(rail % 8));
        let has_lane = !self.rails.is_empty() || self.role.socket_carries;
        let is_optional = self.phase != Phase::Choosing && has_lane;
        let plan = Plan { path, attempt, rail, rdma: self.role.trusts, flow, is_optional };
        match shared.ports.link(plan, self.index) {
            Ok(mut link) => {
                link.local.domain = self.domain_of(&link.device);
                Ok(self.trial.insert(link).local)
            }
            Err(fault) => {
                self.send_control(&Control::Down(attempt, transport, fault.clone()), shared);
                let cause = fault.cause;
                self.record_fault(transport, fault);
                Err(cause)
            }
        }
    }

    fn connect_trial(&mut self, remote: End, shared: &mut Shared) {
        let Some(link) = self.trial.as_mut().filter(|link| link.remote.is_none()) else { return };
        shared.ports.connect(link, remote, self.role.leads);
        if let (None, false) = (&link.fault, self.role.leads) {
            let accept = Control::Accept(link.plan.attempt, link.local);
            self.send_control(&accept, shared);
        }
    }

    /// Puts the link on trial to use if it has passed.
    pub(super) fn judge_trial(&mut self, shared: &mut Shared) {
        // The leader's stream can arrive before its `Chosen` message on the socket, and proves just
        // as well that the trial has passed.
        let passed =
            |link: &Link| if self.role.leads { link.received_test } else { link.received_stream };
        if self.trial.as_ref().is_some_and(passed) {
            self.begin_stream(shared);
            // A link would overtake the frames that are still on the socket.
            if !self.reads_socket {
                self.promote(shared);
            }
        }
    }

    pub(super) fn promote(&mut self, shared: &mut Shared) {
        let Some(mut link) = self.trial.take() else { return };
        (link.is_chosen, self.faults[link.transport() as usize]) = (true, None);
        if self.role.leads {
            self.send_control(&Control::Chosen(link.plan.attempt), shared);
            self.search.passed(shared.now);
        }
        if link.plan.rail == 0 {
            return self.switch(Some(link), shared);
        }
        self.rails.push(link);
        shared.events.push_back((self.index, Event::Rails(None)));
    }

    /// Moves the stream to another link, or to none.
    fn switch(&mut self, link: Option<Link>, shared: &mut Shared) {
        shared.events.push_back((self.index, Event::Carrier(link.as_ref().map(Link::transport))));
        let previous = std::mem::replace(&mut self.rails, link.into_iter().collect());
        self.former_token = previous.first().map(|it| it.local.terms.token).or(self.former_token);
        let helper_on_trial = self.trial.take_if(|link| link.plan.rail > 0);
        self.close(previous.into_iter().chain(helper_on_trial), shared);
        self.effort.copied += self.outbound.rewind() as u64;
        self.phase = Phase::Running;
    }

    fn record_fault(&mut self, transport: Transport, fault: Fault) {
        let is_news = fault.cause != Cause::Postponed;
        if is_news && self.rails.first().is_none_or(|link| link.transport() != transport) {
            self.faults[transport as usize] = Some(fault);
        }
    }

    /// Closes the link of an attempt, which has failed on either side.
    pub(super) fn lose(
        &mut self,
        attempt: u32,
        transport: Transport,
        fault: Fault,
        shared: &mut Shared,
    ) {
        let (leads, now) = (self.role.leads, shared.now);
        let place = self.rails.iter().position(|link| link.plan.attempt == attempt);
        if let Some(trial) = self.trial.take_if(|link| link.plan.attempt == attempt) {
            if leads {
                let is_choked = trial.has_heard && !trial.received_test;
                self.search.failed(fault.cause, is_choked.then(|| trial.mtu()));
                self.search.due = Some(now);
            }
            self.close([trial], shared);
        } else if place == Some(0) {
            let working = self.rails.get(1).map(|link| link.plan.path.clone());
            self.switch(None, shared);
            if leads {
                let timeout = shared.ports.adapters.settings.peer_timeout;
                self.search.lost(
                    working.as_ref(),
                    (!self.role.socket_carries).then_some(timeout),
                    now,
                );
                self.search.due = Some(now);
            }
        } else if let Some(place) = place {
            let rail = self.rails.remove(place);
            self.close([rail], shared);
            shared.events.push_back((self.index, Event::Rails(Some(fault.clone()))));
            if leads {
                self.search.resume(now);
            }
        }
        self.record_fault(transport, fault);
        if leads && now >= self.began + FIRST_WAIT {
            self.use_socket_meanwhile(shared);
        }
    }

    fn give_up(&mut self, shared: &mut Shared) {
        let faults = self.faults.iter().flatten();
        let event = match faults.min_by_key(|fault| fault.cause == Cause::Disabled) {
            Some(fault) if self.phase == Phase::Running => Event::Lost(fault.clone()),
            _ if self.phase == Phase::Running => {
                Event::Violated(Violation("it gave up a sound link"))
            }
            _ => Event::Refused,
        };
        self.end(event, shared);
    }
}
