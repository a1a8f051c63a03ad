//! The end of a run: everybody progresses and receives, so all must end and all must come back.
//!
//! No time passes meanwhile, so a timeout cannot hide that something was stuck.

use super::buffer::REUSED;
use super::world::{Kind, Life, World, note};
use crate::proto::wire::Phase;

/// Far more than the longest messages need on the narrowest lane.
const MOST_ROUNDS: usize = 100_000;

impl World {
    pub fn settle(&mut self) {
        note!(self, "everybody progresses");
        self.quiesce();
        self.check_nobody_waits_in_vain();
        while self.running().into_iter().fold(false, |any, worker| self.claim_all(worker) | any) {
            self.quiesce();
        }
        self.check_nothing_is_stuck();
        self.check_credit();
        self.check_messages();
        self.check_windows();

        note!(self, "everybody closes");
        for at in self.ends() {
            if self.is_running(self.end(at).worker) && self.is_sound(at) {
                self.close(at);
                self.observe();
            }
        }
        self.quiesce();
        self.check_nothing_is_stuck();
        self.running().into_iter().for_each(|worker| self.check_all_is_back(worker));
        for (index, it) in self.operations.iter().enumerate() {
            let is_back = it.outcome.is_some() && self.is_running(it.worker);
            let is_left_alone = it.buffer.as_ref().is_none_or(|it| !is_back || it.is_all(REUSED));
            assert!(is_left_alone, "the memory of #{index} was written after its end");
        }
    }

    fn running(&self) -> Vec<usize> {
        (0..self.workers.len()).filter(|&worker| self.is_running(worker)).collect()
    }

    /// Gives the network and each worker one turn, and tells whether any did anything.
    pub fn round(&mut self) -> bool {
        let mut worked = false;
        for at in self.ends() {
            let link = &self.connections[at.0].link;
            worked |= link.deliver(at.1, usize::MAX) | link.end_transfer(at.1);
            worked |= self.shake_hands(at.0);
        }
        for worker in 0..self.workers.len() {
            worked |= self.turn(worker, true);
            // Only a sweep looks at a peer that was in the middle of a write.
            if let Some(node) = &mut self.workers[worker].node
                && node.peers().any(|peer| peer.wire().phase() == Phase::Draining)
            {
                node.sweep();
                worked = true;
            }
        }
        worked
    }

    /// Runs the workers and the network until neither does anything.
    fn quiesce(&mut self) {
        let mut idle_rounds = 0;
        for _ in 0..MOST_ROUNDS {
            self.running().into_iter().for_each(|worker| self.node(worker).feed_starved());
            let worked = self.round();
            self.observe();
            // A turn that only moves a lane's own buffer on does not count as work.
            idle_rounds = if worked { 0 } else { idle_rounds + 1 };
            if idle_rounds == 3 {
                return;
            }
        }
        panic!("the workers never come to rest");
    }

    /// While the programs receive nothing further, a cancellation still ends a send that nobody has
    /// been given, and a receive that names a sender still gets that one's message.
    fn check_nobody_waits_in_vain(&self) {
        for (send, it) in self.operations.iter().enumerate().filter(|(_, it)| it.outcome.is_none())
        {
            let (Some(message), Some(at)) = (it.message(), it.at) else { continue };
            let is_taken = message.has_matched && !message.has_timed_out || message.taker.is_some();
            if is_taken || message.is_snatched || !self.is_running(it.worker) {
                continue;
            }
            assert!(!it.is_cancelled, "#{send} outlives its cancellation");
            // A sender's own limit is the program's to keep to.
            let has_room =
                self.workers[self.end(at.other()).worker].settings.peer_announcements >= 1000;
            let is_awaited = self.operations.iter().any(|it| match &it.kind {
                Kind::Receive(receive) if it.outcome.is_none() && receive.message.is_none() => {
                    it.at == Some(at.other())
                        && receive.filter.accepts(message.tag, receive.filter.source)
                }
                _ => false,
            });
            assert!(
                !(has_room && is_awaited && message.header_len.is_none()),
                "#{send} is starved"
            );
        }
    }

    /// Receives all that a worker holds, and tells whether there was anything.
    fn claim_all(&mut self, worker: usize) -> bool {
        let held: Vec<_> = std::iter::from_fn(|| self.take(worker)).collect();
        // The books are the engine's own, so weigh the messages themselves too.
        let bytes: usize = held.iter().filter_map(|it| it.parts().1).map(<[u8]>::len).sum();
        let budget = self.workers[worker].settings.budget_bytes;
        assert!(bytes <= budget, "worker {worker} holds {bytes} bytes on a budget of {budget}");
        let any = !held.is_empty();
        held.into_iter().for_each(|arrival| self.claim(worker, arrival, false));
        self.observe();
        any
    }

    fn check_nothing_is_stuck(&mut self) {
        for index in 0..self.operations.len() {
            let it = &self.operations[index];
            let (is_unmatched, at) =
                (matches!(&it.kind, Kind::Receive(it) if it.message.is_none()), it.at);
            match (it.id, it.outcome) {
                (None, _) => {}
                (_, Some(_)) => self.release(index),
                _ => {
                    let may_wait = is_unmatched && at.is_none_or(|at| self.is_sound(at));
                    assert!(may_wait, "#{index} is stuck");
                }
            }
        }
        let is_leaving = self.workers.iter().any(|it| matches!(it.life, Life::Leaving(_)));
        assert!(!is_leaving, "the drop of a worker is stuck");
    }

    /// All of a share is either the sender's to spend, or owed to it.
    fn check_credit(&mut self) {
        for at in self.ends() {
            let is_sound = self.is_sound(at);
            assert!(is_sound == self.is_sound(at.other()), "only one end of {at:?} has ended");
            if is_sound {
                let [ours, theirs] = [at, at.other()].map(|at| {
                    let (node, id) = self.endpoint(at);
                    node.accounts(id).unwrap()
                });
                let is_back = ours.held == 0 && theirs.available + ours.owed == ours.share;
                assert!(
                    is_back,
                    "credit is lost between {at:?}, {ours:?}, and its peer, {theirs:?}"
                );
            }
        }
    }

    fn check_all_is_back(&mut self, worker: usize) {
        for index in 0..self.operations.len() {
            if self.operations[index].worker == worker {
                self.cancel(index);
            }
        }
        self.observe();
        self.check_nothing_is_stuck();
        for (at, _) in self.ends_of(worker) {
            if self.end(at).has_handle {
                self.drop_handle(at);
            }
        }
        let node = self.node(worker);
        assert!(node.ops().in_use() == 0, "worker {worker} keeps entries of operations");
        assert!(node.granted() == 0, "worker {worker} has not got its budget back");
        assert!(!node.has_peers(), "worker {worker} remembers a peer that has ended");
    }
}
