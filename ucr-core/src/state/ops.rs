//! The table of operations in flight.

use std::any::Any;
use std::collections::VecDeque;
use std::rc::Rc;
use std::task::Waker;

use super::id::{OpId, PeerId, Space};
use super::memory::Memory;
use super::region::OneSided;
use super::salvage::Salvage;
use super::transfer::{Inbound, Outbound};
use crate::error::{Error, ErrorKind, Result};

/// What is known of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Received {
    /// The tag that it was sent with.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Who sent it. [`Worker::endpoint`](crate::Worker::endpoint) gives the way back.
    pub source: PeerId,
}

impl Received {
    /// The result of an operation that is no receive, with an atomic's old value as the tag.
    #[inline(always)]
    pub(crate) const fn of(value: u64) -> Self {
        Self { tag: value, len: 0, source: PeerId::ANY }
    }
}

/// A completion callback.
pub type Callback = Box<dyn FnOnce(Result<Received>)>;

/// Who learns that an operation is done.
#[derive(Default)]
#[repr(usize)]
pub enum Notify {
    /// Its request looks for itself.
    #[default]
    Nobody,
    Task(Waker),
    Call(Callback),
    /// Nobody will look. The buffer, if any, is parked here until then.
    Abandoned(#[expect(dead_code, reason = "held for its destructor")] Option<Box<dyn Any>>),
}

/// Allocates a vector for a message of this many bytes.
pub type Allocator = fn(usize) -> Result<(Box<dyn Any>, Memory)>;

/// What an operation is waiting for.
#[derive(Default)]
#[repr(usize)]
pub enum Work {
    /// An event in the life of its peer or listener, or a reply.
    #[default]
    Waiting,
    /// A message. The tag and the source to match are in the operation's `info`.
    Posted {
        space: Space,
        mask: u64,
        serial: u64,
    },
    /// Nothing: [`Ops::complete_plainly`] has completed it, and it has nothing to drop.
    Matched,
    /// The end of a salvaged transfer.
    Heir(Rc<Salvage>),
    Sending(Outbound),
    Receiving(Inbound),
    OneSided(Box<OneSided>),
    /// The peer's answer to a key.
    Opening(u128),
    /// The end of an RDMA transfer, after which this work goes on.
    Rdma(Box<Work>),
}

impl Work {
    /// The transfer of a receive that has matched an announcement.
    pub fn inbound(&mut self) -> Option<&mut Inbound> {
        match self {
            Self::Receiving(inbound) => Some(inbound),
            Self::Rdma(work) => work.inbound(),
            _ => None,
        }
    }
}

/// One operation. Entries are reused, so a release leaves each field as the next use expects it.
pub struct Op {
    pub id: OpId,
    pub done: bool,
    /// It must be able to end at a deadline, so no peer may write its memory.
    pub private: bool,
    /// The depth of the scope that lent the memory, from 1, or 0.
    pub scope: u32,
    /// `source` is the peer whose failure ends the operation.
    pub info: Received,
    /// The place of a receive's message among all arrivals, from 1, to which it would go back.
    /// 0 if there is nothing to give back: no message has matched, or the program has seen it.
    pub age: u64,
    pub memory: Memory,
    pub error: Option<Error>,
    /// An allocated vector, a grant, a client, or the whole of a message that was truncated.
    pub product: Option<Box<dyn Any>>,
    pub allocator: Option<Allocator>,
    pub notify: Notify,
    pub work: Work,
}

impl Op {
    /// The memory of a receive, if a message that fits needs no more than a copy to there.
    #[inline(always)]
    pub fn plain_room(&self) -> Option<*mut [u8]> {
        self.memory.whole().filter(|_| self.allocator.is_none())
    }
}

/// The result of an operation. An atomic's old value is in `info.tag`.
pub struct Outcome {
    pub info: Received,
    /// The bytes that a truncated receive has written.
    pub filled: usize,
    pub error: Option<Error>,
    pub product: Option<Box<dyn Any>>,
}

impl Outcome {
    #[inline(always)]
    pub fn plain(info: Received) -> Self {
        Self { info, filled: 0, error: None, product: None }
    }

    #[inline(always)]
    pub fn result(&mut self) -> Result<Received> {
        self.error.take().map_or(Ok(self.info), Err)
    }
}

#[derive(Default)]
pub struct Ops {
    table: Vec<Op>,
    free: Vec<u32>,
    /// Done, with somebody to tell. That runs the application's code, so it waits until the engine
    /// is no longer borrowed.
    pub due: VecDeque<OpId>,
    /// Counts the messages that have been held, or matched by a receive that could give them back.
    arrivals: u64,
    /// How many scopes are open.
    pub depth: u32,
    /// Unfinished operations by their scope. Depths that share a count only cost each other a search.
    unfinished: [usize; 16],
}

impl Ops {
    #[inline(always)]
    pub fn create(&mut self, peer: PeerId, tag: u64, memory: Memory) -> OpId {
        self.create_in(0, peer, tag, memory).id
    }

    /// Makes an operation that the scope at this depth waits for.
    #[inline(always)]
    pub fn create_in(&mut self, scope: u32, peer: PeerId, tag: u64, memory: Memory) -> &mut Op {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        self.unfinished[scope as usize % 16] += 1;
        let op = &mut self.table[index as usize];
        (op.done, op.scope, op.age) = (false, scope, 0);
        op.info = Received { tag, len: memory.len(), source: peer };
        // A released entry holds no list of runs, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut op.memory, memory));
        op
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let index = self.table.len() as u32;
        self.table.push(Op {
            id: OpId(index.into()),
            done: true,
            private: false,
            scope: 0,
            info: Received { tag: 0, len: 0, source: PeerId::ANY },
            age: 0,
            memory: Memory::EMPTY,
            error: None,
            product: None,
            allocator: None,
            notify: Notify::Nobody,
            work: Work::Waiting,
        });
        index
    }

    /// The age of a message that has just arrived.
    #[inline(always)]
    pub fn next_age(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals
    }

    /// An operation that the caller knows has not been released.
    #[inline(always)]
    pub fn at(&mut self, id: OpId) -> &mut Op {
        &mut self.table[id.index()]
    }

    /// The operation, unless it is done. Any id may be asked for.
    #[inline]
    pub fn pending(&mut self, id: OpId) -> Option<&mut Op> {
        self.table.get_mut(id.index()).filter(|op| op.id == id && !op.done)
    }

    /// Like [`Self::pending`] for an id that `peer` sent, which may not name another's operation.
    #[inline]
    pub fn pending_for(&mut self, id: OpId, peer: PeerId) -> Option<&mut Op> {
        self.pending(id).filter(|op| op.info.source == peer)
    }

    pub fn all_pending(&self, wanted: impl Fn(&Op) -> bool) -> Vec<OpId> {
        self.table.iter().filter(|op| !op.done && wanted(op)).map(|op| op.id).collect()
    }

    /// Makes the scope at `depth` wait for the operation, or with 0 none.
    pub fn lend(&mut self, id: OpId, depth: u32) {
        if let Some(op) = self.pending(id) {
            let former = std::mem::replace(&mut op.scope, depth);
            self.unfinished[former as usize % 16] -= 1;
            self.unfinished[depth as usize % 16] += 1;
        }
    }

    /// True only if the scope at `depth` has no unfinished operation.
    #[inline(always)]
    pub fn is_idle(&self, depth: u32) -> bool {
        self.unfinished[depth as usize % 16] == 0
    }

    /// The unfinished operations of the scope at `depth`.
    pub fn lent(&self, depth: u32) -> Vec<OpId> {
        if self.is_idle(depth) { Vec::new() } else { self.all_pending(|op| op.scope == depth) }
    }

    /// Ends a receive whose message has been copied to its [`Op::plain_room`].
    #[inline(always)]
    pub fn complete_plainly(&mut self, id: OpId, info: Received) {
        let age = self.next_age();
        let op = &mut self.table[id.index()];
        (op.info, op.done, op.age) = (info, true, age);
        // It was waiting or posted, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut op.work, Work::Matched));
        self.unfinished[op.scope as usize % 16] -= 1;
        if !matches!(op.notify, Notify::Nobody) {
            self.due.push_back(id);
        }
    }

    /// Ends an operation, whose memory nothing touches from here on.
    #[inline(always)]
    pub fn complete(&mut self, id: OpId, error: Option<Error>) {
        let op = &mut self.table[id.index()];
        op.done = true;
        if error.is_some() {
            op.error = error;
        }
        self.unfinished[op.scope as usize % 16] -= 1;
        if !matches!(op.notify, Notify::Nobody) {
            self.due.push_back(id);
        }
    }

    /// Ends a receive whose `info` describes the message.
    #[inline(always)]
    pub fn complete_receive(&mut self, id: OpId) {
        let op = &self.table[id.index()];
        let (len, room) = (op.info.len, op.memory.len());
        self.complete(id, (len > room).then(|| truncated(len, room)));
    }

    /// Frees the entry of an operation that is done. The caller has taken its `notify`.
    pub fn release(&mut self, id: OpId) -> Outcome {
        self.free.push(id.index() as u32);
        let op = &mut self.table[id.index()];
        op.id.0 = op.id.0.wrapping_add(1 << 32);
        (op.private, op.allocator, op.work) = (false, None, Work::Waiting);
        let filled = std::mem::replace(&mut op.memory, Memory::EMPTY).len();
        Outcome { info: op.info, filled, error: op.error.take(), product: op.product.take() }
    }

    /// [`Self::release`] for the commonest case, which has nothing to drop: a receive that a small
    /// message has filled, with nobody to notify. Any other operation is left alone.
    #[inline(always)]
    pub fn release_plain(&mut self, id: OpId) -> Option<Received> {
        let op = self.table.get_mut(id.index())?;
        if !matches!((&op.work, &op.notify), (Work::Matched, Notify::Nobody)) {
            return None;
        }
        op.id.0 = op.id.0.wrapping_add(1 << 32);
        op.private = false;
        std::mem::forget(std::mem::take(&mut op.work));
        let Received { tag, len, source } = op.info;
        self.free.push(id.index() as u32);
        Some(Received { tag, len, source })
    }

    /// [`Self::take_due`] for the commonest case: the callback of a receive that completed plainly.
    #[inline(always)]
    pub fn take_plain_call(&mut self) -> Option<(Callback, Received)> {
        let id = *self.due.front()?;
        let op = &mut self.table[id.index()];
        if op.id != id || !matches!((&op.work, &op.notify), (Work::Matched, Notify::Call(_))) {
            return None;
        }
        let Notify::Call(callback) = std::mem::take(&mut op.notify) else { return None };
        self.due.pop_front();
        self.release_plain(id).map(|info| (callback, info))
    }

    /// Takes the next notification, and releases its operation unless a request still holds it.
    #[inline(never)]
    pub fn take_due(&mut self) -> Option<(Notify, Option<Outcome>)> {
        let id = std::iter::from_fn(|| self.due.pop_front())
            .find(|&id| self.table[id.index()].id == id)?;
        let notify = std::mem::take(&mut self.at(id).notify);
        if matches!(notify, Notify::Task(_) | Notify::Nobody) {
            return Some((notify, None));
        }
        Some((
            notify,
            Some(self.release_plain(id).map_or_else(|| self.release(id), Outcome::plain)),
        ))
    }
}

#[cold]
fn truncated(len: usize, room: usize) -> Error {
    Error::new(
        ErrorKind::Truncated { len },
        format!("a message of {len} bytes does not fit a buffer of {room}"),
    )
}
