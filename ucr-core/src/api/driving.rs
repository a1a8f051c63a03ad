//! Bare operations for the collectives, which drive many of them as one and own their memory.

use std::rc::Weak;
use std::time::{Duration, Instant};

use super::buffer;
use super::endpoint::Endpoint;
use super::finish::Finish;
use super::operation::{Loan, Observer, Waiter};
use super::request::Request;
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::proto::id::OpId;
use crate::proto::memory::Memory;
use crate::proto::node::Milestone;
use crate::proto::ops::{Received, Stage, Started};
use crate::proto::tag::filter::Match;
use crate::proto::tag::send::{Envelope, SendMode};

/// How often a receive gives its CPU away before it is posted.
const YIELDS: usize = 4;

impl Worker {
    /// Receives a message that is next on its ring. If it `may_wait`, it waits for a moment.
    ///
    /// # Safety
    /// `room` is writable.
    #[inline(always)]
    pub(crate) unsafe fn receive_at_once(
        &self,
        filter: Match,
        room: *mut [u8],
        may_wait: bool,
    ) -> Option<Received> {
        if self.shared.patience.get().crowded {
            // A filter that lived on the stack would be read back only when the last send had left.
            // SAFETY: passed on to the caller.
            return unsafe { self.receive_in_crowd(filter.copied(), room, may_wait) };
        }
        // SAFETY: the memory is used only within this call.
        let memory = unsafe { Memory::new(room.cast(), room.len()) };
        self.enter().ok()?.receive_now(self.space, filter.copied(), &memory, may_wait)
    }

    /// Yields where others would spin. It reads no other ring, whose messages would have to be held.
    ///
    /// # Safety
    /// As for [`Self::receive_at_once`].
    #[inline(never)]
    unsafe fn receive_in_crowd(
        &self,
        filter: Match,
        room: *mut [u8],
        may_wait: bool,
    ) -> Option<Received> {
        for _ in 0..if may_wait { YIELDS } else { 0 } {
            if !self.enter().ok()?.awaits_ring(self.space, filter) || !self.try_yield() {
                break;
            }
        }
        // SAFETY: the memory is used only within this call.
        let memory = unsafe { Memory::new(room.cast(), room.len()) };
        self.enter().ok()?.receive_from_ring(self.space, filter, &memory)
    }

    /// One that `may_time_out` is slower, but can be given up while its sender is stopped.
    ///
    /// # Safety
    /// `room` stays writable, and is left alone, until the operation is done or given up.
    #[inline]
    pub(crate) unsafe fn start_receive(
        &self,
        filter: Match,
        room: *mut [u8],
        may_time_out: bool,
    ) -> Result<OpId> {
        // SAFETY: passed on to the caller.
        let memory = unsafe { Memory::new(room.cast(), room.len()) };
        let node = &mut self.enter()?.node;
        Ok(match may_time_out {
            true => node.post_with(0, (self.space, filter), memory, None, true),
            false => node.post(0, self.space, filter, memory),
        })
    }

    /// Has a receive that was just started do without its sender's help in copying.
    pub(crate) fn copy_alone(&self, id: OpId) {
        _ = self.inspect().map(|mut engine| engine.node.ops().at(id).copy_alone());
    }

    /// Whether the caller runs inside the engine, as a [`Pack`](crate::Pack) does.
    pub(crate) fn is_entered(&self) -> bool {
        self.inspect().is_err() && !self.context().is_forked()
    }

    pub(crate) fn start_timer(&self, pause: Duration) -> Result<OpId> {
        Ok(self.enter()?.start_timer(pause))
    }

    /// Starts an operation that only [`Self::end_collective`] ends.
    pub(crate) fn start_collective(&self) -> Result<OpId> {
        Ok(self.enter()?.node.ops().create_outside(Stage::Collective))
    }

    pub(crate) fn end_collective(&self, id: OpId, result: Result<()>) {
        if let Ok(mut engine) = self.enter() {
            engine.node.ops().complete(id, result.err());
        }
    }

    /// A request for the collective that `start` has left running, if it has.
    ///
    /// # Safety
    /// As for [`Request::start`].
    #[inline(always)]
    pub(crate) unsafe fn collective_request<B>(
        &self,
        buffers: B,
        start: impl FnOnce(&mut B) -> Result<Option<OpId>>,
    ) -> Request<(), B> {
        let start = |buffers: &mut B| Ok(start(buffers)?.map_or(Started::DONE, Started::Pending));
        // SAFETY: passed on to the caller.
        unsafe { Request::start(self, buffers, Finish::NOTHING, start) }
    }

    /// Has `observer` told when the operation is done, from a later progress.
    pub(crate) fn observe(&self, id: OpId, observer: Weak<dyn Observer>) {
        self.set_waiter(id, Waiter::Observer(observer));
    }

    /// Frees an operation that is done. A receive tells of its message even if it has failed.
    #[inline]
    pub(crate) fn conclude(&self, id: OpId) -> (Received, Option<Error>) {
        match self.release_plain(id) {
            Some(received) => (received, None),
            None => match self.release(id) {
                Ok(outcome) => (outcome.info, outcome.error.map(Error::seen)),
                Err(error) => (Received::of(0), Some(error)),
            },
        }
    }

    /// Ends an operation, after which nothing touches its memory. `may_time_out` is what a receive
    /// was started with.
    #[cold]
    pub(crate) fn give_up(&self, id: OpId, may_time_out: bool) {
        self.cancel(id, true);
        let time_out =
            || self.enter().ok()?.node.time_out(self.space, id, super::waiting::timed_out());
        if may_time_out && time_out().is_some() {
            // The worker has taken the operation over.
            self.shared.waiters.forget(id);
        } else if self.is_done(id) {
            self.conclude(id);
        } else {
            drop(Loan { worker: self, id });
        }
    }

    /// Like [`recv_until`](Self::recv_until), but it runs none of the application's code, and a message
    /// that is too long is no error.
    #[cold]
    pub(crate) fn receive_quietly(
        &self,
        filter: Match,
        room: &mut [u8],
        deadline: Instant,
    ) -> Result<Received> {
        // SAFETY: it is done or given up below, and nothing between can unwind.
        let id = unsafe { self.start_receive(filter, room, true) }?;
        self.wait_quietly(deadline, || self.is_done(id)).inspect_err(|_| self.give_up(id, true))?;
        match self.conclude(id) {
            (received, Some(error)) if received.len <= room.len() => Err(error),
            (received, _) => Ok(received),
        }
    }

    /// The oldest message that is here or on a ring, or with `takes_turn` that a turn finds. It runs none
    /// of the application's code.
    #[inline(always)]
    pub(crate) fn probe_quietly(
        &self,
        filter: Match,
        takes_turn: bool,
    ) -> Result<Option<Received>> {
        let mut engine = self.enter()?;
        _ = if takes_turn { engine.progress_everywhere() } else { engine.read_all_rings() };
        Ok(engine.node.peek(self.space, filter))
    }

    /// Reads every ring, and with `polls` every socket too. It runs none of the application's code.
    #[inline]
    pub(crate) fn look_quietly(&self, polls: bool) -> Result<()> {
        let mut engine = self.enter()?;
        if polls {
            engine.poll(Duration::ZERO);
        }
        engine.progress_everywhere();
        Ok(())
    }
}

fn pending(started: Result<Started>) -> Result<Option<OpId>> {
    Ok(if let Started::Pending(id) = started? { Some(id) } else { None })
}

/// Each call that starts an operation returns `None` if that has ended at once.
impl Endpoint {
    /// # Safety
    /// `data` stays as it is until the operation is done or given up.
    #[inline]
    pub(crate) unsafe fn start_send(
        &self,
        tag: u64,
        data: &[u8],
        mode: SendMode,
    ) -> Result<Option<OpId>> {
        // SAFETY: passed on to the caller.
        pending(
            self.queue(&Envelope { mode, ..self.envelope(tag) }, unsafe { buffer::source(data) }),
        )
    }

    pub(crate) fn start_connecting(&self) -> Result<Option<OpId>> {
        pending(self.enter()?.node.wait_for(self.id, Milestone::Connected))
    }

    /// Ends when a receipt shows that the peer's worker has what has left so far.
    pub(crate) fn await_receipt(&self) -> Result<Option<OpId>> {
        pending(self.worker.enter()?.node.await_receipt(self.id))
    }
}
