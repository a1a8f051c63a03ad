//! Holding a dial's sockets back from their last steps until the fastest of them is known.
//!
//! The dialer decides alone, by confirming only that socket. Nothing is opened or measured for this
//! before a first socket has answered, since the peer may be busy for any time until then.

use std::time::Duration;

use ucr_transports::sys::clock;

use super::Connector;
use crate::log::log;
use crate::proto::id::PeerId;
use crate::proto::node::Node;
use crate::wireup::attempt::{Attempt, Awaiting};
use crate::wireup::listeners::say;
use crate::wireup::message::Message;
use crate::wireup::network::Way;
use crate::wireup::network::contest::{self, Contest, Known, LONGEST_WAIT, Score, Stage};
use crate::wireup::network::gauge::{FULL_BYTES, Gauge, Pace};
use crate::wireup::route::Route;

/// How long the other ways have to answer, after the peer has last answered on any.
const GATHERING_TIME: Duration = Duration::from_millis(100);
/// How long a race lasts at most, if no way is fast enough to finish it.
const RACING_TIME: Duration = Duration::from_millis(150);
/// A longer pause between two echoes is a side's that was busy, and counts only for this much.
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// An attempt that has proved the peer and waits for the choice, with its way.
type Held = (usize, Way);

impl Connector {
    /// Moves a peer's contest on. False if no socket is held for one.
    pub(super) fn choose(&mut self, node: &mut Node, id: PeerId) -> bool {
        let Some(mut contest) = self.dial_of(id).contest.take() else { return false };
        let mut held = self.ways_of(id, |it| matches!(it.awaiting, Awaiting::Choice { .. }));
        held.sort_by_key(|&(_, way)| contest.place_of(way));
        if held.is_empty() {
            // One that has lost all its sockets starts no second time.
            self.dial_of(id).contest = Some(contest).filter(|it| it.stage == Stage::Unanswered);
            return false;
        }
        match self.advance(id, &mut contest, held) {
            Some(winner) => self.confirm(node, id, winner),
            None => self.dial_of(id).contest = Some(contest),
        }
        true
    }

    /// Counts the time of a race, in which filler has just come back.
    pub(super) fn note_echo(&mut self, id: PeerId) -> Option<()> {
        let contest = self.dials.get_mut(&id)?.contest.as_mut()?;
        if let Stage::Racing { spent, echoed_at, .. } = &mut contest.stage {
            *spent += (self.now - std::mem::replace(echoed_at, self.now)).min(LONGEST_PAUSE);
        }
        Some(())
    }

    /// Gives the silent ways their time anew, since the peer has just answered a probe.
    pub(super) fn note_answer(&mut self, id: PeerId) -> Option<()> {
        let contest = self.dials.get_mut(&id)?.contest.as_mut()?;
        if let Stage::Gathering { until, .. } = &mut contest.stage {
            *until = self.now + GATHERING_TIME;
        }
        Some(())
    }

    fn ways_of(&self, id: PeerId, wanted: impl Fn(&Attempt) -> bool) -> Vec<Held> {
        let indices = self.dials.get(&id).into_iter().flat_map(|dial| &dial.attempts);
        let with_way = |&index: &usize| match self.attempts[index].route()? {
            Route::Tcp(way) if wanted(&self.attempts[index]) => Some((index, way)),
            _ => None,
        };
        indices.filter_map(with_way).collect()
    }

    /// The winner, once there is one. `held` is in the contest's order, and not empty.
    fn advance(&mut self, id: PeerId, contest: &mut Contest, mut held: Vec<Held>) -> Option<usize> {
        let now = self.now;
        if let Stage::Unanswered | Stage::Queued { .. } = contest.stage {
            let until = if let Stage::Queued { until } = contest.stage {
                until
            } else {
                now + LONGEST_WAIT
            };
            let known = contest.consult(&self.local.host.races, clock::coarse(), now < until);
            if let Known::BeingMeasured = known {
                contest.stage = Stage::Queued { until };
                return None;
            }
            let (until, is_known) = (now + GATHERING_TIME, matches!(known, Known::Ranking));
            contest.stage = Stage::Gathering { until, is_known, has_asked_again: false };
            held.sort_by_key(|&(_, way)| contest.place_of(way));
            let rivals = if is_known { contest.place_of(held[0].1) } else { usize::MAX };
            contest.ways.iter().take(rivals).for_each(|&way| self.open_early(id, way));
        }
        if let Stage::Gathering { is_known, .. } = contest.stage {
            if !self.has_gathered(id, contest, &held) {
                return None;
            } else if is_known {
                return Some(held[0].0);
            }
            let is_complete = contest.ways.iter().all(|way| held.iter().any(|it| it.1 == *way));
            contest.stage = Stage::Racing { spent: Duration::ZERO, echoed_at: now, is_complete };
            self.start_race(&held);
        }
        self.finish_race(contest, &held)
    }

    /// Opens a way ahead of its turn, unless it has had that.
    fn open_early(&mut self, id: PeerId, way: Way) {
        let route = Route::Tcp(way);
        if let Some(channel) =
            self.dials.get_mut(&id).and_then(|it| it.open_now(&self.local, route))
        {
            self.race(id, route, channel);
        }
    }

    /// Whether every way that matters has answered, or has had its time.
    fn has_gathered(&mut self, id: PeerId, contest: &mut Contest, held: &[Held]) -> bool {
        let Stage::Gathering { until, is_known, has_asked_again } = contest.stage else {
            return true;
        };
        let rivals = if is_known { contest.place_of(held[0].1) } else { usize::MAX };
        let mut silent = self.ways_of(id, |it| matches!(it.awaiting, Awaiting::Welcome(_)));
        silent.retain(|&(_, way)| contest.place_of(way) < rivals);
        if is_known && silent.is_empty() {
            return true;
        }
        for &(index, _) in held {
            if self.attempts[index].gauge.is_none() {
                self.probe(index);
            }
        }
        let is_asking =
            |&(index, _): &Held| self.attempts[index].gauge.as_ref().is_some_and(|it| it.is_asking);
        if held.iter().any(is_asking) || !silent.is_empty() && self.now < until {
            return false;
        }
        // Whatever has taken a connection and says nothing is a stranger, or the peer has become busy.
        let is_doubtful =
            !has_asked_again && silent.iter().any(|it| self.attempts[it.0].is_connected());
        if is_doubtful {
            contest.stage = Stage::Gathering { until, is_known, has_asked_again: true };
            self.probe(held[0].0);
        }
        !is_doubtful
    }

    fn probe(&mut self, index: usize) {
        let Attempt { channel, awaiting, gauge, .. } = &mut self.attempts[index];
        if let Awaiting::Choice { mac } = *awaiting {
            let near = || self.local.publisher.view().end_of(channel.socket());
            gauge.get_or_insert_with(|| Gauge::new(near(), Pace::Idle).into()).is_asking = true;
            say(channel, &Message::Probe { mac });
        }
    }

    /// Of sockets that join the same two devices only the first runs, or they would share one link.
    fn start_race(&mut self, held: &[Held]) {
        let mut runners = Vec::new();
        for &(index, _) in held {
            let gauge = self.attempts[index].gauge.as_ref();
            let devices = gauge.and_then(|it| Some((it.near.index, it.far?.index)));
            if runners.iter().all(|&(_, known)| known != devices) {
                runners.push((index, devices));
            }
        }
        for &(index, _) in runners.iter().filter(|_| runners.len() > 1) {
            self.attempts[index].gauge.iter_mut().for_each(|gauge| gauge.pace = Pace::Leading);
            self.pump(index);
        }
    }

    fn finish_race(&mut self, contest: &Contest, held: &[Held]) -> Option<usize> {
        let Stage::Racing { spent, is_complete, .. } = contest.stage else { return None };
        let score = |&(index, way): &Held| {
            let gauge =
                self.attempts[index].gauge.as_ref().filter(|it| it.pace == Pace::Leading)?;
            Some(Score { way, bytes: gauge.received, ends: [gauge.near, gauge.far?] })
        };
        let scores = Vec::from_iter(held.iter().filter_map(score));
        if scores.len() > 1 && spent < RACING_TIME && scores.iter().all(|it| it.bytes < FULL_BYTES)
        {
            return None;
        }
        let scores = contest::rank(scores);
        let ranked =
            Vec::from_iter(scores.iter().map(|it| it.way).chain(held.iter().map(|it| it.1)));
        contest.remember(&self.local.host.races, clock::coarse(), &ranked, is_complete);
        if !scores.is_empty() {
            let view = self.local.publisher.view();
            let describe = |Score { way, bytes, ends }: &Score| {
                let [near, far] = ends.map(|end| end.mbps.map_or("?".into(), |it| it.to_string()));
                let (device, ip) = (view.name_of(ends[0].index), way.to.ip());
                format!(
                    "{device} to {ip} carried {bytes} bytes each way, and states {near} and {far} Mb/s"
                )
            };
            let results = Vec::from_iter(scores.iter().map(describe)).join("; ");
            log!(info, "networks by speed, after a race of {spent:.0?}: {results}");
        }
        held.iter().find(|it| it.1 == ranked[0]).map(|it| it.0)
    }

    /// Goes on with the winner. The other ways are kept in case that fails.
    fn confirm(&mut self, node: &mut Node, id: PeerId, winner: usize) {
        for (index, _) in self.ways_of(id, |it| !it.is_proved()).into_iter().rev() {
            if index != winner {
                // A reset empties a slow link of its filler.
                _ = self.attempts[index].channel.socket().set_linger(Some(Duration::ZERO));
                self.put_off(id, index);
            }
        }
        if let Awaiting::Choice { mac } = self.attempts[winner].awaiting
            && let Err(error) = self.send_confirm(node, winner, mac)
        {
            self.abandon(node, winner, error.into());
        }
    }
}
