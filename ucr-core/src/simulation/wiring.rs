//! Wire-up's steps, as `wireup::connector` shows them to a node.

use ucr_transports::lane::Limits;
use ucr_transports::sim::{Habits, Link, Method};

use super::world::{At, Connection, End, World, note};
use crate::error::ErrorKind;
use crate::lane::Lane;
use crate::proto::connection::Identity;
use crate::proto::credit::Cost;
use crate::proto::id::WorkerId;
use crate::proto::methods::Methods;
use crate::select::Lanes;

const MOST_CONNECTIONS: usize = 6;
const STEPS: usize = 4;

impl World {
    /// Has a worker dial another.
    pub fn connect(&mut self, dialer: usize) {
        let count = self.workers.len();
        let dialled = (dialer + self.rng.usize(1..count)) % count;
        if self.connections.len() == MOST_CONNECTIONS {
            return;
        }
        let (whole, is_memory) = (self.pick(&[256, 2048]), self.rng.bool());
        let (eager, divisible) = (self.pick(&[64, whole]), self.pick(&[300, 4096, 32 << 10]));
        let habits = Habits {
            limits: Limits { eager, whole, divisible, is_memory },
            room: self.pick(&[100, 1000, 8 << 10, 64 << 10]),
            refusals: self.pick(&[0, 30, 128]),
            failures: self.pick(&[0, 0, 20, 100]),
        };
        let methods: &[&[_]] = match is_memory {
            true => &[&[], &[Method::Shared], &[Method::Synchronous, Method::Shared]],
            false => &[&[], &[Method::Asynchronous]],
        };
        let (methods, index) = (self.pick(methods).to_vec(), self.connections.len());
        let workers = [dialer.max(dialled), dialer.min(dialled)];
        note!(self, "  connection {index} of {workers:?}: {habits:?} {methods:?}");
        let (link, ends) = (Link::new(habits, self.rng.u64(..)), workers);
        let ends = ends.map(|worker| End { worker, ..End::default() });
        self.connections.push(Connection {
            link,
            methods,
            ends,
            steps: 0,
            credit: [Cost::default(); 2],
        });
        self.add_peer(At(index, usize::from(dialer < dialled)));
        // Otherwise most calls of a run would meet a connection that is not open.
        if self.rng.u8(..3) > 0 {
            while self.shake_hands(index) {}
        }
    }

    fn add_peer(&mut self, at: At) {
        let worker = Some(WorkerId(self.end(at.other()).worker as u64));
        let (identity, node) =
            (Identity { worker, ..Identity::default() }, self.node(self.end(at).worker));
        let id = node.add_peer(format!("{at:?}"), identity).unwrap();
        node.add_handle(id);
        (self.end_mut(at).id, self.end_mut(at).has_handle) = (Some(id), true);
    }

    /// Whether an end exists, and has no fault.
    pub fn is_sound(&mut self, at: At) -> bool {
        let &End { worker, id, .. } = self.end(at);
        let peer = self.workers[worker].node.as_mut().zip(id).and_then(|(node, id)| node.peer(id));
        peer.is_some_and(|peer| peer.wire().fault().is_none())
    }

    /// Takes the next step of a connection's handshake. False if there is none.
    pub fn shake_hands(&mut self, index: usize) -> bool {
        let (leader, follower) = (At(index, 0), At(index, 1));
        let dialled = if self.end(leader).id.is_none() { leader } else { follower };
        let steps = self.connections[index].steps;
        match steps {
            STEPS => return false,
            0 if self.is_running(self.end(dialled).worker) => self.add_peer(dialled),
            1 if self.is_sound(leader) && self.is_sound(follower) => {
                self.connections[index].credit = [leader, follower].map(|at| {
                    let (node, id) = self.endpoint(at);
                    node.first_credit(id)
                });
                let (node, id) = self.endpoint(leader);
                node.peer(id).unwrap().commit();
            }
            // What the other side has said arrives even if that has ended since.
            2 if self.is_sound(follower) => self.open(follower),
            3 if self.is_sound(leader) => self.open(leader),
            _ => {
                [leader, follower].into_iter().for_each(|at| self.give_up_dialling(at));
                self.connections[index].steps = STEPS - 1;
            }
        }
        self.connections[index].steps += 1;
        true
    }

    fn give_up_dialling(&mut self, at: At) {
        if !self.end(at).has_lane && self.is_sound(at) {
            let (node, id) = self.endpoint(at);
            node.peer(id).unwrap().wire().fail(ErrorKind::Unreachable, "the handshake has failed");
            node.attend(id);
        }
    }

    fn open(&mut self, at: At) {
        note!(self, "  {at:?} opens");
        let (Connection { link, methods: kinds, credit, .. }, mut methods) =
            (&self.connections[at.0], Methods::default());
        for &kind in kinds {
            // SAFETY: the world keeps every buffer until its workers are gone.
            methods.push(Lane::Cma, unsafe { link.method(at.1, kind) });
        }
        let (lane, credit) = (link.lane(at.1), credit[1 - at.1]);
        let message = Some(if lane.limits().is_memory { Lane::Mm } else { Lane::Tcp });
        self.end_mut(at).has_lane = true;
        let (node, id) = self.endpoint(at);
        node.peer(id).unwrap().attach(lane, methods, credit);
        node.open(id, Lanes { message, ..Lanes::default() });
    }
}
