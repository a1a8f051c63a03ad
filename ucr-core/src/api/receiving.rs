//! A worker's receives.

use std::io::IoSliceMut;
use std::time::Instant;

use super::buffer::{self, RecvBuffer};
use super::finish::{self, Finish};
use super::message::Message;
use super::operation::Loan;
use super::plain::Plain;
use super::request::Request;
use super::worker::Worker;
use crate::allocation;
use crate::error::Result;
use crate::proto::id::Space;
use crate::proto::memory::Memory;
use crate::proto::ops::{Outcome, Product, Received, Started};
use crate::proto::tag::filter::Match;
use crate::proto::tag::salvage::Items;

impl Worker {
    #[inline(always)]
    pub(super) fn post(
        &self,
        scope: (u32, bool),
        space: Space,
        filter: Match,
        memory: Memory,
    ) -> Result<Started> {
        Ok(self.enter()?.receive(scope, space, filter, memory))
    }

    #[inline(always)]
    fn receive_now(&self, filter: Match, memory: &Memory) -> Option<Received> {
        let spin = !self.shared.patience.get().crowded;
        self.enter().ok()?.receive_now(self.space, filter, memory, spin)
    }

    /// Receives the oldest message that `filter` accepts. One sender's messages match in order.
    ///
    /// # Errors
    /// [`Truncated`](crate::ErrorKind::Truncated) if the message is longer than `buffer`, or the error of
    /// the peer that `filter` names. A receive from any peer outlasts the failure of each, unless
    /// it matches a message whose payload was lost with its sender: it then fails in that one's place.
    #[inline]
    pub fn recv<T: Plain>(&self, filter: Match, buffer: &mut [T]) -> Result<Received> {
        // SAFETY: `block` ends the operation before the borrow does.
        let memory = unsafe { buffer::target(buffer) };
        match self.receive_now(filter, &memory) {
            Some(received) => Ok(received),
            None => self.receive_into(filter, memory),
        }
    }

    fn receive_into(&self, filter: Match, memory: Memory) -> Result<Received> {
        let id = self.enter()?.node.post(0, self.space, filter, memory);
        self.block(Started::Pending(id), None)
    }

    /// Like [`recv`](Self::recv), but gives up at the deadline, even if the sender is stopped.
    ///
    /// No message is lost: one that had begun to arrive goes to the next receive that accepts it. From
    /// 1 MiB on it then starts again. If that keeps happening, the worker gathers it in memory of its
    /// own, and the receive that gets it takes as long as one copy of it, whatever its deadline. To
    /// wait for a large message in steps, use [`irecv`](Self::irecv) and [`Request::wait_until`].
    #[inline]
    pub fn recv_until<T: Plain>(
        &self,
        filter: Match,
        buffer: &mut [T],
        deadline: Instant,
    ) -> Result<Received> {
        // SAFETY: `receive_with_deadline` lets go of the memory before the borrow ends.
        let memory = unsafe { buffer::target(buffer) };
        match self.receive_now(filter, &memory) {
            Some(received) => Ok(received),
            None => self.receive_with_deadline(filter, memory, deadline),
        }
    }

    /// The loan ends the operation, or `time_out` moves it to other memory.
    fn receive_with_deadline(
        &self,
        filter: Match,
        memory: Memory,
        deadline: Instant,
    ) -> Result<Received> {
        let id = self.enter()?.node.post_with(0, (self.space, filter), memory, None, true);
        let loan = Loan { worker: self, id };
        if let Err(error) = self.wait_for(id, Some(deadline))
            && let Some(error) = self.enter()?.node.time_out(self.space, id, error)
        {
            std::mem::forget(loan);
            return Err(error);
        }
        std::mem::forget(loan);
        self.block(Started::Pending(id), None)
    }

    /// Receives one message into several buffers, filling each before the next.
    pub fn recv_vectored(&self, filter: Match, buffers: &mut [IoSliceMut<'_>]) -> Result<Received> {
        // SAFETY: `block` ends the operation before the borrow does.
        self.receive_into(filter, unsafe {
            Memory::scattered(buffers.iter_mut().map(|buffer| &raw mut **buffer))
        })
    }

    /// Receives a message of any length into a new vector.
    ///
    /// The sender decides how much is allocated. To set a limit, [`claim`](Self::claim) it first.
    pub fn recv_vec<T: Plain>(&self, filter: Match) -> Result<(Received, Vec<T>)> {
        let (received, items) = self.irecv_vec(filter).wait();
        Ok((received?, items))
    }

    /// Starts a receive into an owned buffer. A `Vec` is filled up to its capacity.
    ///
    /// A message that is already there may match at once, without any progress.
    #[inline]
    pub fn irecv<B: RecvBuffer>(&self, filter: Match, buffer: B) -> Request<Received, B> {
        if let Err(error) = buffer.check_present() {
            return Request::failed(error, buffer);
        }
        // SAFETY: by `RecvBuffer`'s contract. After `set_filled` the bytes stay until the next use.
        unsafe {
            Request::receive(
                self,
                (None, filter),
                buffer,
                Finish::FILLED,
                #[inline(always)]
                |buffer| buffer.room(),
                #[inline(always)]
                |buffer, len| buffer.set_filled(len).then(|| buffer.as_bytes().get(..len))?,
            )
        }
    }

    /// Starts a [`recv_vec`](Self::recv_vec).
    pub fn irecv_vec<T: Plain>(&self, filter: Match) -> Request<Received, Vec<T>> {
        let start = |_: &mut _| {
            Ok(Started::Pending(self.enter()?.node.post_with(
                0,
                (self.space, filter),
                Memory::EMPTY,
                Some(allocate::<T>),
                false,
            )))
        };
        let finish = |items: &mut Vec<T>, outcome: &mut Outcome, _: &Worker| {
            *items = finish::product::<Items<T>>(outcome)?.0;
            finish::filled(items, outcome, Vec::set_filled)
        };
        // SAFETY: the operation owns the vector that it writes to.
        unsafe { Request::start(self, Vec::new(), Finish::with(finish), start) }
    }

    /// Progresses once, and describes the message that a receive with `filter` would get now.
    ///
    /// # Errors
    /// If there is none, and the peer that `filter` names has ended.
    pub fn probe(&self, filter: Match) -> Result<Option<Received>> {
        self.drive(|engine| engine.progress_everywhere())?;
        self.peek(filter)
    }

    /// Like [`probe`](Self::probe), but takes the message out of matching, to be received later.
    pub fn claim(&self, filter: Match) -> Result<Option<Message>> {
        self.drive(|engine| engine.progress_everywhere())?;
        self.take(filter)
    }

    /// A [`probe`](Self::probe) that makes no progress, and so runs no callback or handler.
    pub fn peek(&self, filter: Match) -> Result<Option<Received>> {
        let node = &mut self.inspect()?.node;
        match node.peek(self.space, filter) {
            // A collective also looks at ranks that it does not need, which may have left.
            None => node.note_probe(filter.source, self.space == Space::User).map(|()| None),
            found => Ok(found),
        }
    }

    /// A [`claim`](Self::claim) that makes no progress.
    pub fn take(&self, filter: Match) -> Result<Option<Message>> {
        self.peek(filter)?;
        let arrival = self.inspect()?.node.take(self.space, filter);
        Ok(arrival.map(|arrival| Message::new(self, arrival)))
    }
}

pub(super) fn allocate<T: Plain>(len: usize) -> Result<(Product, Memory)> {
    let mut items = allocation::for_message::<T>(len)?;
    // SAFETY: the operation keeps the vector, untouched, until it is done.
    let memory = unsafe { buffer::room_of(&mut items) };
    Ok((Box::new(Items(items)), memory))
}
