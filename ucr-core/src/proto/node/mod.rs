//! All the protocols of one worker, and the calls by which a scheduler drives them.
//!
//! A scheduler serves the peers on the agenda, and those whose lane has frames. Serving is
//! [`Node::exchange`] and then [`Node::copy`]; a peer that has a fault afterwards is retired.

mod blame;
mod ending;
mod giving_back;
mod hunger;
mod one_sided;
mod receiving;
mod report;
mod sending;

use std::sync::Arc;
use std::time::Duration;

use ucr_transports::lane::AnyLane;

use self::hunger::Recall;
use super::connection::Identity;
use super::credit::Cost;
use super::id::{OpId, PeerId, WorkerId};
use super::ops::{self, Ops, Stage, Started};
use super::peer::{Common, Culprit, Peer};
use super::peers::{Agenda, Peers, Ranks};
use super::rma::windows::Windows;
use super::settings::Settings;
use super::tag::inbox::Inbox;
use super::trim::{IN_USE, Trim};
use super::wire::Phase;
use crate::error::{Error, Result};
use crate::select::Lanes;

pub use super::close::Milestone;

pub struct Node {
    peers: Peers,
    common: Common,
    agenda: Agenda,
    /// The peers that may have one-sided operations which have not taken effect, each at least once.
    unflushed: Vec<PeerId>,
    /// The peers that may be closing, and so need to be told the time.
    closing: Vec<PeerId>,
    /// The peers that the budget may have left waiting for credit.
    starved: Vec<PeerId>,
    recall: Recall,
    /// The first rank whose end made an operation fail, here or at a rank that has ended since.
    first_failure: Option<Culprit>,
    /// A rank has aborted its job, so no receive waits for a message from any peer.
    job_abort: Option<Error>,
}

impl Node {
    /// `serial` should be random, so that one worker's ids mean nothing to another.
    pub fn new(worker: WorkerId, settings: Settings, windows: Arc<Windows>, serial: u64) -> Self {
        let (ops, inbox) = (Ops::default(), Inbox::new(&settings));
        Self {
            peers: Peers::new(serial),
            common: Common { ops, inbox, windows, worker, settings },
            agenda: Agenda::default(),
            unflushed: Vec::new(),
            closing: Vec::new(),
            starved: Vec::new(),
            recall: Recall::Free,
            first_failure: None,
            job_abort: None,
        }
    }

    #[inline(always)]
    pub fn ops(&mut self) -> &mut Ops {
        &mut self.common.ops
    }

    /// The context's windows, and the worker whose own they may be.
    pub fn windows(&self) -> (Arc<Windows>, WorkerId) {
        (self.common.windows.clone(), self.common.worker)
    }

    /// A peer. Whoever leaves it work has to [`attend`](Self::attend) to it.
    #[inline(always)]
    pub fn peer(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.peers.get(id)
    }

    /// Makes this peer the quickest to reach, since it is expected to have the next work.
    pub fn bring_near(&mut self, id: PeerId) {
        self.peers.bring_near(id);
    }

    pub fn peers(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.peers.iter()
    }

    /// Adds what has been carried to and from every peer, past or present.
    pub fn add_traffic_to(&mut self, total: &mut Lanes) {
        self.peers.add_traffic_to(total);
    }

    pub fn has_peers(&self) -> bool {
        !self.peers.is_empty()
    }

    /// The latest connection with a worker.
    pub fn peer_of(&mut self, worker: WorkerId) -> Option<&mut Peer> {
        self.peers.of_worker(worker)
    }

    /// Has [`Self::peer_of`] return this peer, although another has been added since.
    pub fn make_latest(&mut self, worker: WorkerId, id: PeerId) {
        self.peers.make_latest(worker, id);
    }

    pub fn worker_of(&mut self, id: PeerId) -> Option<WorkerId> {
        self.peers.worker_of(id)
    }

    pub fn rank_of(&self, worker: WorkerId) -> Option<usize> {
        self.peers.rank_of(worker)
    }

    /// Has peers named by their rank, and remembered after their end.
    pub fn join_job(&mut self, ranks: &Arc<Ranks>, is_crowded: bool) {
        self.peers.join_job(ranks);
        self.common.settings.is_crowded |= is_crowded;
    }

    /// Adds a peer that is not connected yet.
    pub fn add_peer(&mut self, name: String, identity: Identity) -> Result<PeerId> {
        self.peers.insert(name, identity, self.common.settings.most_unread_answers)
    }

    /// What a peer may send at first. Asking again gives the same.
    pub fn first_credit(&mut self, id: PeerId) -> Cost {
        let budget = self.common.inbox.budget();
        self.peers.get(id).map(|peer| peer.conn.credit.first_share(budget)).unwrap_or_default()
    }

    /// Lets the operations of a peer that has its lane begin, or fails it if `lanes` has none.
    pub fn open(&mut self, id: PeerId, lanes: Lanes) {
        if let Some(peer) = self.peers.get(id) {
            peer.open(&mut self.common, lanes);
            self.agenda.note(peer);
        }
    }

    /// Has an open peer go by the limits of its lane's new path.
    pub fn adopt_limits(&mut self, id: PeerId) {
        self.peers.get(id).into_iter().for_each(|peer| peer.adopt_limits(&self.common));
    }

    /// Counts a new endpoint to the peer.
    #[inline(always)]
    pub fn add_handle(&mut self, id: PeerId) {
        self.peers.get(id).into_iter().for_each(|peer| peer.handles += 1);
    }

    /// Counts an endpoint as dropped, and tells whether it was the last.
    #[inline(always)]
    pub fn drop_handle(&mut self, id: PeerId) -> bool {
        self.peers.get(id).is_some_and(|peer| {
            peer.handles -= 1;
            peer.handles == 0
        })
    }

    /// Forgets a peer if it has ended and nothing refers to it.
    pub fn reap(&mut self, id: PeerId) {
        self.peers.reap(id);
    }

    /// Puts a peer on the agenda if it has work.
    #[inline]
    pub fn attend(&mut self, id: PeerId) {
        self.peers.get(id).into_iter().for_each(|peer| self.agenda.note(peer));
    }

    #[inline(always)]
    pub fn has_agenda(&self) -> bool {
        !self.agenda.0.is_empty()
    }

    /// Moves the agenda to `due`, which must be empty. Each of these peers has to be served.
    pub fn take_agenda(&mut self, due: &mut Vec<PeerId>) {
        std::mem::swap(&mut self.agenda.0, due);
    }

    /// Returns the peers in `due`, which have not been served after all, to the front of the agenda.
    pub fn put_off(&mut self, due: impl Iterator<Item = PeerId>) {
        self.agenda.0.splice(..0, due);
    }

    /// Whether all the peers on the agenda wait for something other than a turn.
    pub fn is_stalled(&mut self) -> bool {
        self.agenda
            .0
            .iter()
            .all(|&id| self.peers.get(id).is_none_or(|peer| peer.wire().is_stalled()))
    }

    /// Whether a callback, a waker or a handler is due to run.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.common.ops.due() > 0 || self.common.inbox.has_active()
    }

    /// Whether the peer's lane has a frame to read.
    #[inline(always)]
    pub fn is_readable(&mut self, id: PeerId) -> bool {
        self.peers.get(id).is_some_and(|peer| peer.wire().lane().is_readable())
    }

    /// Handles the frames in a peer's lane, and tells whether there were any.
    #[inline(always)]
    pub fn read(&mut self, id: PeerId) -> bool {
        self.read_after(id, AnyLane::is_readable)
    }

    /// The same after `wait`, which may wait for a frame, and tells whether there is one.
    #[inline(always)]
    pub fn read_after(&mut self, id: PeerId, wait: impl FnOnce(&mut AnyLane) -> bool) -> bool {
        let Some(peer) = self.peers.get(id) else { return false };
        wait(peer.wire().lane()) && {
            peer.read_frames(&mut self.common);
            self.agenda.note(peer);
            true
        }
    }

    /// Asks the system for a peer's frames outright and handles them. True if there were any.
    pub fn fetch(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get(id) else { return false };
        let any = peer.fetch(&mut self.common);
        self.agenda.note(peer);
        any
    }

    /// The peer's process has ended. What it has left in the lane is still delivered.
    pub fn hang_up(&mut self, id: PeerId, cause: &str) {
        if let Some(peer) = self.peers.get(id) {
            peer.hang_up(&mut self.common, cause);
            self.agenda.note(peer);
        }
    }

    /// The first half of a peer's turn: receives and sends its frames. True if anything happened.
    pub fn exchange(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get(id) else { return false };
        let worked = peer.receive(&mut self.common) | peer.pump(&mut self.common);
        if peer.wire().phase() == Phase::Closing && self.closing.last() != Some(&id) {
            self.closing.push(id);
        }
        if peer.conn.credit.take_refusal() {
            self.note_starved(id);
        }
        worked
    }

    /// The second half: copies chunks of its large messages. True if there were any.
    pub fn copy(&mut self, id: PeerId) -> bool {
        self.peers.get(id).is_some_and(|peer| peer.copy(&mut self.common.ops))
    }

    /// Ends the turn of a peer that was taken from the agenda, and puts it back if it has more to do.
    pub fn end_turn(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get(id) {
            peer.is_on_agenda = false;
            self.agenda.note(peer);
        }
    }

    /// Whether a close may be under way or a sender starved, so that [`Self::on_time`] has work.
    pub fn has_deadlines(&self) -> bool {
        !self.closing.is_empty() || !self.starved.is_empty()
    }

    /// Ends the closes that are overdue, and looks after starved senders.
    pub fn on_time(&mut self, now: Duration) {
        self.feed_starved();
        self.closing.sort_unstable();
        self.closing.dedup();
        self.closing.retain(|&id| {
            let peer = self.peers.get(id).filter(|peer| peer.conn.wire.phase() == Phase::Closing);
            peer.map(|peer| {
                peer.closing.on_time(&mut peer.conn, now, self.common.settings.close_timeout);
                self.agenda.note(peer);
            })
            .is_some()
        });
    }

    /// Gives back the memory and the credit of quiet peers. It is meant for about once a second.
    pub fn sweep(&mut self) {
        let Common { ops, inbox, .. } = &mut self.common;
        let mut departed = 0;
        for peer in self.peers.iter() {
            peer.sweep(inbox);
            departed += usize::from(peer.wire().is_retired() && peer.conn.credit.holds_messages());
            self.agenda.note(peer);
        }
        inbox.budget().departed = departed;
        inbox.sweep();
        ops.trim(IN_USE);
        [&mut self.agenda.0, &mut self.unflushed, &mut self.closing, &mut self.starved]
            .into_iter()
            .for_each(|peers| peers.trim(IN_USE));
    }

    /// The peer, if a new operation on it may start.
    #[inline(always)]
    pub fn usable(&mut self, id: PeerId) -> Result<&mut Peer> {
        if !self.peers.get(id).is_some_and(|peer| peer.wire().takes_operations()) {
            return Err(self.refuse(id));
        }
        self.peers.get(id).ok_or_else(ops::forgotten)
    }

    /// The error for an operation that needs a peer which is closing or has ended.
    #[cold]
    fn refuse(&mut self, id: PeerId) -> Error {
        self.blame(id);
        self.peers.get(id).map_or_else(ops::forgotten, |peer| peer.wire().refusal())
    }

    /// Starts an operation on a peer, and sends what can be sent of it at once.
    fn start(
        &mut self,
        id: PeerId,
        create: impl FnOnce(&mut Peer, &mut Ops) -> OpId,
    ) -> Result<Started> {
        self.usable(id)?;
        let op = create(self.peers.get(id).ok_or_else(ops::forgotten)?, &mut self.common.ops);
        self.nudge(id);
        Ok(Started::Pending(op))
    }

    /// Sends what a call has just queued for a peer, and leaves the rest to its turn.
    fn nudge(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get(id) else { return };
        if peer.wire().phase() == Phase::Ended {
            return self.peers.reap(id);
        }
        peer.pump(&mut self.common);
        self.agenda.note(peer);
    }

    /// Cancels an operation if the peer has not acted on it. It ends as cancelled only if that is sure.
    ///
    /// With `now`, a send ends at once in any case, and may still arrive, but only whole.
    pub fn cancel(&mut self, id: OpId, now: bool) {
        let Common { ops, inbox, .. } = &mut self.common;
        let Some(op) = ops.pending(id) else { return };
        let (stage, source) = (op.stage(), op.info().source);
        match (stage, self.peers.get(source)) {
            (Stage::Posted { .. }, _) => _ = inbox.unpost(ops, id, ops::cancelled),
            (Stage::Waiting | Stage::Timer | Stage::Joining { .. }, _) => {
                ops.complete(id, Some(ops::cancelled()))
            }
            (Stage::Opening, Some(peer)) => peer.origin.grants().cancel(ops, id),
            (Stage::OneSided { .. }, Some(peer)) => peer.origin.cancel(&mut peer.conn, ops, id),
            (Stage::Sending { .. }, Some(peer)) => peer.sender.cancel(&mut peer.conn, ops, id, now),
            _ => {}
        }
        self.attend(source);
    }

    /// Records the failure of an operation that could not start, until the program looks at it.
    #[cold]
    pub fn note_failure(&mut self, id: PeerId, error: Error) -> Error {
        self.peers.get(id).map_or(error.clone(), |peer| peer.conn.delivery.note_refusal(&error))
    }
}

#[cfg(test)]
impl Node {
    pub fn accounts(&mut self, id: PeerId) -> Option<super::credit::Accounts> {
        self.peers.get(id).map(|peer| peer.conn.credit.accounts())
    }

    /// The bytes of the budget that peers have been granted.
    pub fn granted(&mut self) -> usize {
        self.common.inbox.budget().granted()
    }
}
