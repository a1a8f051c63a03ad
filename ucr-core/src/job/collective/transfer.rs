//! The data messages of collectives.
//!
//! All ranks make the same calls in the same order, so the next message from a rank is always the
//! one that is due. To prove it, every tag holds the call's number, and the first message of a call
//! from one rank to another starts with the [`Call`]. Short data shares that message.

use std::cell::{Cell, RefCell};

use ucr_transports::copy::copy;

use super::call::Call;
use super::communicator::Execution;
use super::wait::Wait;
use super::wire::{OVERFLOWED, Topic};
use crate::api::buffer::as_bytes;
use crate::proto::id::Space;
use crate::{
    Endpoint, Error, ErrorKind, Lane, Match, Plain, Received, Request, Result, Scope, Worker,
};

/// Up to this many bytes are received by a blocking call, which is the quickest. Longer data is
/// not, because such a call has to copy its buffer if it times out halfway.
const SHORT_BYTES: usize = 16 << 10;
/// Up to this many bytes, copying data behind its call costs less than a second message does.
const JOINED_BYTES_IN_MEMORY: usize = 512;
const JOINED_BYTES_ON_NETWORK: usize = 8 << 10;
const STAGING_BYTES: usize = Call::BYTES + JOINED_BYTES_ON_NETWORK;

pub struct Peer {
    pub endpoint: Endpoint,
    /// `try_send` is used only if this is set. Other lanes may hold back the end of a message until
    /// the worker next progresses, which may be long after the collective has returned.
    shares_memory: bool,
    joined_bytes: usize,
    /// The numbers of the latest calls in which this rank sent to it, and received from it.
    pub sent_in: Cell<u64>,
    received_in: Cell<u64>,
}

/// Room for a call and the data that shares its message.
pub struct Staging {
    outgoing: RefCell<[u8; STAGING_BYTES]>,
    incoming: RefCell<[u8; STAGING_BYTES]>,
}

impl Default for Staging {
    fn default() -> Self {
        Self { outgoing: [0; STAGING_BYTES].into(), incoming: [0; STAGING_BYTES].into() }
    }
}

impl Execution<'_> {
    #[inline]
    pub fn send<T: Plain>(&self, to: usize, data: &[T]) -> Result<()> {
        self.send_bytes(to, as_bytes(data))
    }

    #[inline]
    pub fn recv<T: Plain>(&self, from: usize, data: &mut [T]) -> Result<()> {
        self.recv_bytes(from, as_bytes_mut(data))
    }

    /// Sends and receives at once, so that a cycle of ranks cannot deadlock.
    #[inline]
    pub fn exchange<T: Plain>(
        &self,
        to: usize,
        outgoing: &[T],
        from: usize,
        incoming: &mut [T],
    ) -> Result<()> {
        self.exchange_bytes(to, as_bytes(outgoing), from, as_bytes_mut(incoming))
    }

    /// Both ends of a connection give the same answer.
    pub fn shares_memory(&self, rank: usize) -> Result<bool> {
        Ok(self.peer(rank)?.shares_memory)
    }

    // The functions on bytes hold the engine's inlined fast paths, and so are not compiled for each
    // type.
    fn send_bytes(&self, to: usize, data: &[u8]) -> Result<()> {
        self.send_during(to, data, || Ok(()))
    }

    fn exchange_bytes(
        &self,
        to: usize,
        outgoing: &[u8],
        from: usize,
        incoming: &mut [u8],
    ) -> Result<()> {
        self.send_during(to, outgoing, || self.recv_bytes(from, incoming))
    }

    /// Starts to send, runs `meanwhile`, and then waits for the send.
    #[inline(always)]
    fn send_during(
        &self,
        to: usize,
        data: &[u8],
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let peer = self.peer(to)?;
        if peer.sent_in.replace(self.number) == self.number {
            return self.send_messages(to, peer, &[data], &mut meanwhile);
        }
        self.note_lane(to, peer);
        if data.len() > peer.joined_bytes {
            return self.send_messages(to, peer, &[&self.call.to_bytes(), data], &mut meanwhile);
        }
        let mut staging = self.communicator.staging.outgoing.borrow_mut();
        let message = &mut staging[..Call::BYTES + data.len()];
        message[..Call::BYTES].copy_from_slice(&self.call.to_bytes());
        copy_short(data, &mut message[Call::BYTES..]);
        if self.try_send(to, peer, message)? {
            return meanwhile();
        }
        self.send_messages(to, peer, &[message], &mut meanwhile)
    }

    #[inline(never)]
    fn send_messages(
        &self,
        to: usize,
        peer: &Peer,
        mut messages: &[&[u8]],
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        while let Some((first, rest)) = messages.split_first() {
            if self.try_send(to, peer, first)? {
                messages = rest;
                continue;
            }
            return scoped(peer.endpoint.worker(), |scope| {
                let start = |message| scope.isend(&peer.endpoint, self.tag.get(), message);
                let (first, second) = (start(first), rest.first().copied().map(start));
                meanwhile()?;
                self.wait(to, Topic::Sending, first)?;
                second.map_or(Ok(()), |second| self.wait(to, Topic::Sending, second))
            });
        }
        meanwhile()
    }

    #[inline(always)]
    fn try_send(&self, to: usize, peer: &Peer, message: &[u8]) -> Result<bool> {
        if !peer.shares_memory {
            return Ok(false);
        }
        peer.endpoint.try_send(self.tag.get(), message).map_err(|error| self.blame(to, &error))
    }

    fn recv_bytes(&self, from: usize, data: &mut [u8]) -> Result<()> {
        let peer = self.peer(from)?;
        if peer.received_in.replace(self.number) == self.number {
            return self.receive_bare(from, peer, data);
        }
        self.has_received.set(true);
        self.note_lane(from, peer);
        let mut staging = self.communicator.staging.incoming.borrow_mut();
        let received = self.receive_short(from, peer, &mut *staging)?;
        let call = Call::from_bytes(std::array::from_fn(|index| staging[index]));
        if !self.accept_tag(received.tag) || call != self.call {
            return Err(self.unexpected(from, received.tag, call));
        } else if received.len == Call::BYTES + data.len() {
            copy_short(&staging[Call::BYTES..received.len], data);
            return Ok(());
        } else if received.len != Call::BYTES {
            return Err(self.malformed(from));
        }
        self.receive_bare(from, peer, data)
    }

    /// Receives data from a rank whose call is known to be the same as this one's.
    #[inline(never)]
    fn receive_bare(&self, from: usize, peer: &Peer, data: &mut [u8]) -> Result<()> {
        let len = data.len();
        let received = if len <= SHORT_BYTES {
            self.receive_short(from, peer, data)?
        } else {
            scoped(peer.endpoint.worker(), |scope| {
                self.wait(from, Topic::Receiving, scope.irecv(self.next_from(peer), data))
            })?
        };
        if self.accept_tag(received.tag) && received.len == len {
            Ok(())
        } else {
            Err(self.malformed(from))
        }
    }

    #[inline(always)]
    fn receive_short(&self, from: usize, peer: &Peer, buffer: &mut [u8]) -> Result<Received> {
        let deadline = self.communicator.next_check.get();
        match peer.endpoint.worker().recv_until(self.next_from(peer), buffer, deadline) {
            Ok(received) => Ok(received),
            Err(error) => self.keep_receiving(from, peer, buffer, error),
        }
    }

    #[cold]
    fn keep_receiving(
        &self,
        from: usize,
        peer: &Peer,
        buffer: &mut [u8],
        mut error: Error,
    ) -> Result<Received> {
        let mut wait = Wait::new(self, Some((&peer.endpoint, Topic::Receiving)));
        let mut was_alive = true;
        // `TimedOut` may be the deadline's error or a dead peer's, so the peer's status ends the
        // loop. A dead peer gets one more receive, since it may have sent the message before it
        // ended.
        while error.kind() == ErrorKind::TimedOut && was_alive {
            wait.check_for_failure()?;
            was_alive = peer.endpoint.status().is_ok();
            let deadline = self.communicator.next_check.get();
            match peer.endpoint.worker().recv_until(self.next_from(peer), buffer, deadline) {
                Ok(received) => return Ok(received),
                Err(next) => error = next,
            }
        }
        Err(self.blame(from, &error))
    }

    #[inline(always)]
    fn note_lane(&self, rank: usize, peer: &Peer) {
        if !peer.shares_memory {
            self.communicator.on_network.borrow_mut().push(rank);
        }
    }

    /// Whether the tag is this call's. If so, this rank takes over its mark of overflow.
    #[inline(always)]
    fn accept_tag(&self, tag: u64) -> bool {
        let own = self.tag.get();
        self.tag.set(own | tag & OVERFLOWED);
        (own ^ tag) & !OVERFLOWED == 0
    }

    #[inline(always)]
    fn next_from(&self, peer: &Peer) -> Match {
        self.communicator.tags.any_data().from(&peer.endpoint)
    }

    #[inline(always)]
    fn peer(&self, rank: usize) -> Result<&Peer> {
        self.communicator.peers[rank].get().map_or_else(|| self.connect(rank), Ok)
    }

    /// Waits for the connection, so that a rank which sends and exits leaves nothing in a queue.
    #[cold]
    fn connect(&self, rank: usize) -> Result<&Peer> {
        let peer = self.roster.endpoint(rank).map_err(|error| self.blame(rank, &error))?;
        // A peer that has already gone may have sent its messages first, so a failure is left to
        // the transfer to report.
        let _ = Wait::new(self, None).outcome(peer.connected())?;
        let shares_memory = peer.lanes().message == Some(Lane::Mm);
        self.communicator.uses_network.update(|before| before || !shares_memory);
        let peer = Peer {
            endpoint: peer.in_space(Space::Collective),
            shares_memory,
            joined_bytes: if shares_memory {
                JOINED_BYTES_IN_MEMORY
            } else {
                JOINED_BYTES_ON_NETWORK
            },
            sent_in: Cell::new(0),
            received_in: Cell::new(0),
        };
        Ok(self.communicator.peers[rank].get_or_init(|| peer))
    }

    fn wait<T, B>(&self, rank: usize, topic: Topic, request: Request<T, B>) -> Result<T> {
        let outcome =
            Wait::new(self, Some((&self.peer(rank)?.endpoint, topic))).outcome(request)?;
        outcome.map_err(|error| self.blame(rank, &error))
    }
}

/// Runs `body` in a scope. If `body` fails, what it has left unfinished is cancelled, because
/// the peer may never take it.
#[inline]
fn scoped<'env, R>(
    worker: &'env Worker,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
) -> Result<R> {
    worker.scope(|scope| body(scope).inspect_err(|_| scope.cancel()))
}

/// Like `copy_from_slice`, without its call to `memcpy` for a few bytes.
#[inline(always)]
fn copy_short(source: &[u8], target: &mut [u8]) {
    let target = &mut target[..source.len()];
    // SAFETY: both slices have this length, and a shared and a unique borrow cannot overlap.
    unsafe { copy(source.as_ptr(), target.as_mut_ptr(), source.len()) }
}

#[inline]
fn as_bytes_mut<T: Plain>(items: &mut [T]) -> &mut [u8] {
    // SAFETY: all bytes of a `Plain` value are initialized, and any bytes are one.
    unsafe { std::slice::from_raw_parts_mut(items.as_mut_ptr().cast(), size_of_val(items)) }
}
