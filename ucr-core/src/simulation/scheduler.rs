//! Turns and time, as `engine` gives them to a node. A peer is served only if the node or the poller
//! asks for that, so that work which nobody has noted stays undone, and shows.

use std::time::Duration;

use super::world::{At, Life, World, note};
use crate::error::ErrorKind;
use crate::proto::id::PeerId;
use crate::proto::wire::Phase;

impl World {
    /// One turn of a worker, which overlooks some of its lanes unless it is `thorough`.
    pub fn turn(&mut self, worker: usize, thorough: bool) -> bool {
        self.turn_beside(worker, thorough, true)
    }

    /// If it `overlaps`, another worker may take a turn between its reading and its copying.
    fn turn_beside(&mut self, worker: usize, thorough: bool, overlaps: bool) -> bool {
        if self.workers[worker].life == Life::Gone {
            return false;
        }
        let (mut worked, mut due) = (false, Vec::new());
        for (at, id) in self.ends_of(worker) {
            if self.end(at).has_lane && (thorough || self.rng.u8(..4) > 0) {
                worked |= self.look_at(at, id);
            }
        }
        self.node(worker).take_agenda(&mut due);
        due.into_iter().for_each(|id| worked |= self.serve(worker, id, overlaps));
        worked | self.linger(worker)
    }

    fn look_at(&mut self, at: At, id: PeerId) -> bool {
        let is_ready = self.connections[at.0].link.is_ready(at.1);
        let node = self.endpoint(at).0;
        let Some(peer) = node.peer(id) else { return false };
        let (is_memory, is_retired) = (peer.wire().limits().is_memory, peer.wire().is_retired());
        if is_ready && peer.wire().phase() != Phase::Ended {
            peer.note_fetchable();
            node.attend(id);
        }
        is_memory && !is_retired && node.read(id)
    }

    fn serve(&mut self, worker: usize, id: PeerId, overlaps: bool) -> bool {
        let mut worked = self.node(worker).exchange(id);
        self.tell_time(worker, id);
        let other = self.rng.usize(..self.workers.len());
        if overlaps && other != worker {
            note!(self, "  meanwhile, a turn of {other}");
            worked |= self.turn_beside(other, false, false);
        }
        if self.node(worker).copy(id) {
            self.tell_time(worker, id);
            worked = true;
        }
        if self.node(worker).peer(id).is_some_and(|peer| peer.wire().fault().is_some()) {
            self.retire(worker, id);
            worked = true;
        }
        self.node(worker).end_turn(id);
        worked
    }

    fn tell_time(&mut self, worker: usize, id: PeerId) {
        let now = self.now;
        if let Some(peer) = self.node(worker).peer(id).filter(|peer| peer.awaits_time()) {
            peer.note_time(now);
            self.now += Duration::from_micros(self.rng.u64(1..100));
        }
    }

    /// Takes down a peer that has a fault.
    pub fn retire(&mut self, worker: usize, id: PeerId) {
        let (at, _) = self.ends_of(worker).into_iter().find(|end| end.1 == id).unwrap();
        self.node(worker).begin_retirement(id);
        let fault = self.node(worker).peer(id).and_then(|peer| peer.wire().fault().cloned());
        if let Some(fault) = fault {
            note!(self, "  retired: {fault:?}");
            assert!(fault.kind() != ErrorKind::Protocol, "honest use was refused: {fault}");
            assert!(self.explains_end(at, fault.kind()), "nothing has caused {fault:?}");
        }
        self.node(worker).retire(id);
        self.connections[at.0].link.stop(at.1);
    }

    /// Lets time pass, and has one worker notice.
    pub fn tick(&mut self, worker: usize) {
        self.now += Duration::from_millis(self.rng.u64(..700));
        let (now, sweeps) = (self.now, self.rng.bool());
        if let Some(node) = &mut self.workers[worker].node {
            node.on_time(now);
            if sweeps {
                node.sweep();
            }
        }
    }
}
