//! Watching operations end, and the checks that hold for all of them after every step.

use std::sync::Arc;

use ucr_transports::sim::Method;

use super::buffer::Buffer;
use super::world::{Kind, Life, MOST_UNREAD_ANSWERS, Operation, World, note};
use crate::error::ErrorKind;
use crate::proto::credit::Accounts;
use crate::proto::rma::access::Action;
use crate::proto::rma::opened::Grant;
use crate::proto::tag::send::SendMode;

impl World {
    pub fn cancel(&mut self, index: usize) {
        let it = &mut self.operations[index];
        if let (Some(id), None, worker) = (it.id, it.outcome, it.worker) {
            it.is_cancelled = true;
            self.node(worker).cancel(id, false);
        }
    }

    /// Takes a send's memory back at once, as its deadline or a panic does.
    pub fn snatch(&mut self, index: usize) {
        let it = &mut self.operations[index];
        let (Kind::Send(message), Some(id), worker) = (&mut it.kind, it.id, it.worker) else {
            return;
        };
        if std::mem::replace(&mut message.is_snatched, true) {
            return;
        } else if self.rng.bool() {
            it.is_cancelled = true;
            self.node(worker).cancel(id, true);
        } else if self.node(worker).interrupt(id) {
            return self.operations[index].buffer.iter().for_each(Buffer::reuse);
        }
        assert!(self.node(worker).ops().pending(id).is_none(), "#{index} keeps its memory");
    }

    /// Takes note of all that has happened since the last look, and checks it.
    pub fn observe(&mut self) {
        self.note_matches();
        for index in 0..self.operations.len() {
            self.note_end(index);
        }
        for (index, value) in std::mem::take(&mut self.ended) {
            self.check_end(index, value);
        }
        for worker in 0..self.workers.len() {
            if self.workers[worker].life != Life::Gone {
                self.check_books(worker);
            }
        }
    }

    fn note_end(&mut self, index: usize) {
        let it = &self.operations[index];
        let (Some(id), None) = (it.id, it.outcome) else { return };
        let (is_watched, op) = (it.is_watched, self.node(it.worker).ops().at(id));
        assert!(op.id() == id, "#{index} has lost its entry");
        if op.is_done() {
            let error = op.error().cloned().map(|it| if is_watched { it.seen() } else { it });
            let value = op.info().tag;
            self.operations[index].outcome = Some(error.map_or(Ok(()), |it| Err(it.kind())));
            self.ended.push((index, value));
        }
    }

    fn check_end(&mut self, index: usize, value: u64) {
        let it = &self.operations[index];
        let outcome = it.outcome.unwrap();
        note!(self, "  #{index} ends: {outcome:?}");
        if let Err(kind) = outcome {
            assert!(self.explains(index, kind), "nothing has caused {kind:?} for #{index}");
        }
        match &self.operations[index].kind {
            // It can be given back until its program looks at it.
            Kind::Receive(_) if self.operations[index].id.is_some() => return,
            Kind::Send(message) if outcome.is_ok() && message.mode == SendMode::Synchronous => {
                let has_matched = message.has_matched || message.may_be_taken_in;
                assert!(has_matched, "#{index} is Ok before a receive has matched it");
            }
            Kind::Flush | Kind::FlushOneSided | Kind::Close if outcome.is_ok() => {
                self.concerned(index).into_iter().for_each(|at| self.check_flush(index, at));
            }
            _ => self.check_access(index, value),
        }
        self.release(index);
    }

    /// Gives the program the result and the memory of an operation that has ended.
    pub fn release(&mut self, index: usize) {
        let it = &mut self.operations[index];
        let (id, worker, at, kind) = (it.id.take(), it.worker, it.at, it.kind.clone());
        let (buffer, mut bytes) = (it.buffer.clone(), Vec::new());
        if let Some(id) = id {
            let (outcome, memory) = self.node(worker).ops().release(id);
            if buffer.is_none() {
                memory.gather(0, memory.len(), &mut bytes);
            }
            assert!(memory.finish(), "#{index} was packed or unpacked out of bounds");
            if let (&Kind::Open { window }, Some(grant)) = (&kind, outcome.product) {
                let grant = *grant.downcast::<Arc<Grant>>().unwrap();
                self.end_mut(at.unwrap()).grants.push((window, grant));
            }
        }
        if let Kind::Receive(receive) = &kind
            && !receive.is_abandoned
        {
            self.check_receive(index, receive, &buffer.as_ref().map_or(bytes, Buffer::read));
        }
        buffer.iter().for_each(Buffer::reuse);
    }

    /// Whether the programs or the script have done anything that can fail an operation in this way.
    fn explains(&self, index: usize, kind: ErrorKind) -> bool {
        let it = &self.operations[index];
        let is_own = match (&it.kind, kind) {
            (_, ErrorKind::Cancelled) if it.is_cancelled => true,
            (Kind::Receive(_), ErrorKind::Truncated { .. }) => true,
            (Kind::Receive(receive), _) => {
                let Some(send) = receive.message else {
                    return it.at.is_some_and(|at| self.explains_end(at, kind));
                };
                let from = self.operations[send].at.unwrap();
                // A peer's goodbye makes a sender take its messages back.
                let is_withdrawn = self.operations[send].message().unwrap().is_snatched
                    || self.explains_end(from, ErrorKind::Closed);
                return kind == ErrorKind::Cancelled && (is_withdrawn || receive.is_abandoned)
                    || self.explains_end(from.other(), kind);
            }
            (Kind::Send(message), ErrorKind::Cancelled) => message.is_snatched,
            (Kind::Send(message), ErrorKind::Rejected) => {
                message.is_discarded || self.end(it.at.unwrap().other()).deaf_from.is_some()
            }
            (
                Kind::Access { action: Action::Put | Action::PostedPut, .. },
                ErrorKind::OutcomeUnknown,
            ) => self.connections[it.at.unwrap().0].methods.contains(&Method::Asynchronous),
            (_, ErrorKind::Access) => self.may_be_denied(index),
            _ => false,
        };
        let passes_on = matches!(it.kind, Kind::Flush | Kind::FlushOneSided | Kind::Close)
            || it.message().is_some_and(|message| message.is_notification);
        let is_cause = |(earlier, it): (usize, &Operation)| {
            it.outcome == Some(Err(kind))
                || kind == ErrorKind::Access && self.may_be_denied(earlier)
        };
        is_own
            || self.concerned(index).into_iter().any(|at| {
                self.explains_end(at, kind) || passes_on && self.before(index, at).any(is_cause)
            })
    }

    fn check_books(&mut self, worker: usize) {
        let (ends, settings) = (self.ends_of(worker), self.workers[worker].settings);
        let node = self.node(worker);
        assert!(node.ops().is_balanced(), "an operation of worker {worker} has ended twice");
        let is_bounded =
            node.peers().all(|peer| peer.wire().unsent_answers() < MOST_UNREAD_ANSWERS);
        assert!(is_bounded, "worker {worker} piles up frames");
        let accounts: Vec<_> = ends.iter().filter_map(|&(_, id)| node.accounts(id)).collect();
        assert!(accounts.iter().all(|it| it.held <= it.share), "more is held than was granted");
        let granted: usize = accounts.iter().map(|it| it.share).sum();
        assert!(granted == node.granted(), "worker {worker} has lost track of its budget");
        let overdraft = Accounts::of_announcements(settings.peer_announcements);
        let most = settings.budget_bytes + accounts.len() * Accounts::MINIMUM + overdraft;
        assert!(granted <= most, "worker {worker} has granted {granted} of {most} bytes");
    }
}
