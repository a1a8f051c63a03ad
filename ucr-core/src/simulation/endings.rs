//! Flushing, closing, aborting, a worker's drop and its death, and what `Ok` promises of them.

use super::world::{At, End, Kind, Life, World, note};
use crate::error::{Error, ErrorKind};
use crate::proto::wire::Phase;

impl World {
    pub fn flush(&mut self, at: At) {
        self.start(at, Kind::Flush, None, |node, id| node.flush(id));
    }

    pub fn close(&mut self, at: At) {
        let now = self.now;
        self.end_mut(at).closed_at.get_or_insert(now);
        self.start(at, Kind::Close, None, |node, id| {
            node.begin_close(id, now);
            node.flush(id)
        });
    }

    pub fn abort(&mut self, at: At) {
        self.end_mut(at).is_aborted = true;
        self.deafen(at);
        let (node, id) = self.endpoint(at);
        node.begin_abort(id);
        self.retire(self.end(at).worker, id);
        let result = self.endpoint(at).0.finish_abort(id);
        note!(self, "  {result:?}");
    }

    pub fn drop_handle(&mut self, at: At) {
        self.end_mut(at).has_handle = false;
        let (node, id) = self.endpoint(at);
        node.drop_handle(id);
        node.reap(id);
    }

    fn deafen(&mut self, at: At) {
        let next = self.operations.len();
        self.end_mut(at).deaf_from.get_or_insert(next);
    }

    fn stop_running(&mut self, worker: usize, life: Life) {
        self.workers[worker].life = life;
        let own: Vec<_> = self.ends().filter(|&at| self.end(at).worker == worker).collect();
        own.into_iter().for_each(|at| self.deafen(at));
    }

    /// Drops a worker's last handle. Requests count as handles, so its receives go first.
    pub fn leave(&mut self, worker: usize) {
        for index in 0..self.operations.len() {
            if self.operations[index].worker == worker {
                self.abandon(index);
                self.observe();
            }
        }
        let deadline = self.now + self.workers[worker].settings.close_timeout;
        self.stop_running(worker, Life::Leaving(deadline));
        self.node(worker).stop_receiving();
        self.linger(worker);
    }

    /// One round of a worker that is being dropped. True if that was its last.
    pub fn linger(&mut self, worker: usize) -> bool {
        let Life::Leaving(deadline) = self.workers[worker].life else { return false };
        let (now, ends) = (self.now, self.ends_of(worker));
        let node = self.node(worker);
        ends.iter().for_each(|&(_, id)| node.begin_close(id, now));
        if now < deadline && !node.peers().all(|peer| peer.has_left()) {
            return false;
        }
        let error = Error::new(ErrorKind::Closed, "the worker was dropped");
        for (_, id) in ends {
            let wire = self.node(worker).peer(id).map(|peer| peer.wire());
            if let Some(wire) = wire.filter(|wire| wire.phase() != Phase::Ended) {
                wire.fail_with(error.clone());
                self.retire(worker, id);
            }
        }
        self.node(worker).fail_peerless(&error);
        self.observe();
        let node = self.node(worker);
        if node.peers().all(|peer| peer.wire().phase() == Phase::Ended) {
            assert!(node.ops().is_idle(0), "an operation outlasts the drop of worker {worker}");
        }
        self.kill(worker);
        true
    }

    /// Ends a worker's process.
    pub fn kill(&mut self, worker: usize) {
        note!(self, "  worker {worker} is gone");
        self.stop_running(worker, Life::Gone);
        for at in self.ends().filter(|&at| self.end(at).worker == worker) {
            self.connections[at.0].link.kill(at.1);
        }
        self.workers[worker].node = None;
        self.operations.iter_mut().filter(|it| it.worker == worker).for_each(|it| it.id = None);
    }

    /// Whether the programs have done anything that can end a connection with this error.
    pub fn explains_end(&self, at: At, kind: ErrorKind) -> bool {
        let (ours, theirs) = (self.end(at), self.end(at.other()));
        let has_left = |end: &End| end.is_aborted || !self.is_running(end.worker);
        let is_ending = |end: &End| has_left(end) || end.closed_at.is_some();
        let is_overdue = |end: &End| match self.workers[end.worker].life {
            Life::Leaving(deadline) if self.now >= deadline => true,
            _ => [ours.closed_at, theirs.closed_at].into_iter().flatten().any(|closed_at| {
                self.now >= closed_at + self.workers[end.worker].settings.close_timeout
            }),
        };
        match kind {
            ErrorKind::Closed => is_ending(ours) || is_ending(theirs),
            ErrorKind::Unreachable => is_ending(theirs) && !ours.has_lane,
            // Nobody waits for the last words to a worker that is being dropped.
            ErrorKind::PeerLost => has_left(theirs) || has_left(ours) || is_overdue(theirs),
            ErrorKind::TimedOut => is_overdue(ours),
            _ => false,
        }
    }

    /// Checks a flush of either kind, or a close, that has ended with `Ok`.
    pub fn check_flush(&mut self, index: usize, at: At) {
        let covers_messages = !matches!(self.operations[index].kind, Kind::FlushOneSided);
        let mut promised = Vec::new();
        for (earlier, it) in self.before(index, at) {
            match it.kind {
                Kind::Send(_) if covers_messages => promised.extend(it.is_ok().then_some(earlier)),
                Kind::Access { .. } | Kind::Add { .. } => {}
                _ => continue,
            }
            assert!(it.outcome.is_some(), "#{index} is Ok before #{earlier} has ended");
            if !self.is_reported(earlier, at) {
                let is_hidden = it.has_failed() && !it.is_watched && !it.is_cancelled;
                assert!(!is_hidden, "#{index} is Ok, though #{earlier} has failed unseen");
                assert!(self.has_landed(earlier), "#{index} is Ok, but #{earlier} has no effect");
            }
        }
        let deaf_from = self.end(at.other()).deaf_from;
        // Another flush may have found a message in the ring while the peer still read that.
        let worker = self.end(at).worker;
        let is_first_to_ask = !self.operations[..index]
            .iter()
            .any(|it| it.worker == worker && matches!(it.kind, Kind::Flush | Kind::Close));
        for earlier in promised {
            let is_unheard = deaf_from.is_some_and(|deaf_from| deaf_from <= earlier);
            assert!(!is_unheard, "#{index} is Ok, but the peer had left before #{earlier}");
            if is_first_to_ask && deaf_from.is_some_and(|deaf_from| deaf_from <= index) {
                let is_lost = self.is_lost(earlier);
                assert!(!is_lost, "#{index} is Ok, but the receive of #{earlier} had been lost");
            }
            self.message(earlier).is_promised = true;
        }
    }

    /// Whether the receive of a message has ended with its connection or its worker.
    fn is_lost(&mut self, send: usize) -> bool {
        let Some(taker) = self.message(send).taker else { return false };
        let taker = &self.operations[taker];
        match taker.outcome {
            Some(Err(ErrorKind::PeerLost | ErrorKind::TimedOut | ErrorKind::Closed)) => true,
            Some(_) => false,
            None => self.workers[taker.worker].life == Life::Gone,
        }
    }

    /// Whether a later flush has failed. An operation's failure fails only one.
    pub fn is_reported(&self, index: usize, at: At) -> bool {
        self.operations[index..].iter().any(|it| {
            matches!(it.kind, Kind::Flush | Kind::FlushOneSided | Kind::Close)
                && it.at.map_or(it.worker == self.end(at).worker, |own| own == at)
                // A flush of every peer keeps the failure until its last part has ended.
&& (it.has_failed() || it.at.is_none() && it.outcome.is_none())
        })
    }
}
