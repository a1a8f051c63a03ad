//! The table of operations in flight. It holds what all kinds have in common; each protocol keeps
//! the rest in a table of its own.

mod scopes;
mod shrinking;
mod watching;

use std::any::Any;
use std::collections::VecDeque;
use std::mem;

use super::id::{OpId, PeerId, Space};
use super::memory::Memory;
use super::trim::UNTIL_SWEEP;
use crate::error::{Error, ErrorKind, Result};

/// In the place of a scope.
const FREE: u32 = u32::MAX;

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
    /// A copy by fields, as with `Match::copied`.
    #[inline(always)]
    pub(crate) fn copied(&self) -> Self {
        Self { tag: self.tag, len: self.len, source: self.source }
    }

    /// The result of an operation that is no receive, with an atomic's old value as the tag.
    #[inline(always)]
    pub(crate) const fn of(value: u64) -> Self {
        Self { tag: value, len: 0, source: PeerId::ANY }
    }
}

/// An operation that has succeeded already, or one that is in flight.
pub enum Started {
    /// A receive comes with the [age](Op::age) of its message.
    Done(Received, u64),
    Pending(OpId),
}

impl Started {
    /// An operation that has nothing to report.
    pub const DONE: Self = Self::with_value(0);

    #[inline(always)]
    pub const fn with_value(old: u64) -> Self {
        Self::Done(Received::of(old), 0)
    }
}

/// Who learns that an operation is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Watcher {
    /// Nobody: its request looks for itself.
    Request,
    /// The worker's handle, from [`Ops::next_due`]. It has a waker, a callback or a buffer for it.
    Handle,
    /// The application, from [`Ops::next_completion`], under this token.
    Queue(u64),
    /// An operation that ends when all its parts have.
    Whole(OpId),
    /// Nobody ever, so the entry frees itself.
    Nobody,
}

/// Something that an operation makes: a vector, an opened window, a client, or a message that is kept.
pub type Product = Box<dyn Any + Send>;

/// Allocates a vector for a message of this many bytes.
pub type Allocator = fn(usize) -> Result<(Product, Memory)>;

/// What an operation is waiting for. A key leads into the table of its peer's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Stage {
    /// An event in the life of its peer or listener.
    Waiting,
    /// A message.
    Posted {
        space: Space,
        serial: u64,
    },
    /// Nothing: a message has been copied to it, and it has nothing to drop.
    Filled,
    /// The end of the transfer of a message that was given back, which this receive may have matched.
    Keeping {
        heir: Option<OpId>,
    },
    /// That operation.
    Inheriting {
        keeper: OpId,
    },
    Sending {
        key: usize,
    },
    Receiving {
        key: usize,
    },
    OneSided {
        key: usize,
    },
    /// The peer's answer to a key.
    Opening,
    /// A time.
    Timer,
    /// The end of a collective, which cannot be cancelled.
    Collective,
    /// This many parts.
    Joining {
        parts: usize,
    },
}

/// One operation. Entries are reused, so a release leaves each field as the next use expects it.
pub struct Op {
    id: OpId,
    is_done: bool,
    has_deadline: bool,
    copies_alone: bool,
    /// The depth of the scope that lent the memory, from 1, or 0. [`FREE`] once it is released.
    scope: u32,
    info: Received,
    age: u64,
    memory: Memory,
    error: Option<Error>,
    product: Option<Product>,
    allocator: Option<Allocator>,
    watcher: Watcher,
    stage: Stage,
}

impl Op {
    #[inline(always)]
    pub fn id(&self) -> OpId {
        self.id
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Its message or its result. The source is the peer that it concerns.
    #[inline(always)]
    pub fn info(&self) -> Received {
        self.info
    }

    #[inline(always)]
    pub fn stage(&self) -> Stage {
        self.stage
    }

    #[inline(always)]
    pub(super) fn set_stage(&mut self, stage: Stage) {
        self.stage = stage;
    }

    #[inline(always)]
    pub(super) fn memory(&mut self) -> &mut Memory {
        &mut self.memory
    }

    /// The place of a receive's message among all arrivals, from 1, to which it would go back.
    /// It is 0 if there is nothing to give back: no message has matched, or the program has seen it.
    pub fn age(&self) -> u64 {
        self.age
    }

    /// Gives up the right to give the message back, and returns its age.
    #[inline(always)]
    pub fn take_age(&mut self) -> u64 {
        mem::take(&mut self.age)
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    pub fn product(&mut self) -> &mut Option<Product> {
        &mut self.product
    }

    /// Whether it must be able to end at any moment, so that nothing else may write its memory.
    pub(super) fn has_deadline(&self) -> bool {
        self.has_deadline
    }

    /// Tells a receive that its sender has other copying to do, and so is not worth asking for help.
    pub fn copy_alone(&mut self) {
        self.copies_alone = true;
    }

    pub(super) fn copies_alone(&self) -> bool {
        self.copies_alone
    }

    /// Makes a receive one that has a deadline, or allocates its own memory.
    pub(super) fn configure(&mut self, allocator: Option<Allocator>, has_deadline: bool) {
        (self.allocator, self.has_deadline) = (allocator, has_deadline);
    }

    /// Sets an atomic operation's old value.
    pub(super) fn set_value(&mut self, value: u64) {
        self.info.tag = value;
    }

    #[inline(always)]
    fn recycle(&mut self) {
        self.id.0 = self.id.0.wrapping_add(1 << 32);
        (self.scope, self.copies_alone) = (FREE, false);
        (self.has_deadline, self.watcher, self.stage) = (false, Watcher::Request, Stage::Waiting);
    }

    /// The memory of a receive, if a message that fits needs no more than a copy to there.
    #[inline(always)]
    pub(super) fn plain_room(&self) -> Option<*mut [u8]> {
        self.memory.whole().filter(|_| self.allocator.is_none())
    }
}

/// The result of an operation. An atomic's old value is in `info.tag`.
pub struct Outcome {
    pub info: Received,
    /// The bytes that a truncated receive has written.
    pub filled: usize,
    pub error: Option<Error>,
    pub product: Option<Product>,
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
    /// With this many free entries it is time to see whether a burst is over.
    trim_at: usize,
    /// The count of uses that a new entry starts with, above that of any which has been trimmed.
    first_use: u64,
    /// Done, and watched by the handle. It runs the application's code, so only between turns.
    due: VecDeque<OpId>,
    /// Those from `next_completed` on wait to be taken. A vector is cheaper than a deque.
    completions: Vec<OpId>,
    next_completed: usize,
    /// Counts the messages that have been held, or matched by a receive that could give them back.
    arrivals: u64,
    /// Unfinished operations by their scope. Depths that share a count only cost each other a search.
    unfinished: [usize; 16],
    /// Operations of scopes whose requests have been dropped, each once. Some may be done by now.
    orphans: Vec<OpId>,
}

impl Ops {
    #[inline(always)]
    pub fn create(&mut self, peer: PeerId, tag: u64, memory: Memory) -> OpId {
        self.create_in(0, peer, tag, memory).id
    }

    /// Makes an operation that the scope at this depth waits for.
    #[inline(always)]
    pub(super) fn create_in(
        &mut self,
        scope: u32,
        peer: PeerId,
        tag: u64,
        memory: Memory,
    ) -> &mut Op {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        self.unfinished[scope as usize % 16] += 1;
        let op = &mut self.table[index as usize];
        (op.is_done, op.scope, op.age) = (false, scope, 0);
        op.info = Received { tag, len: memory.len(), source: peer };
        // A released entry's memory has nothing to drop.
        mem::forget(mem::replace(&mut op.memory, memory));
        op
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let index = self.table.len() as u32;
        self.trim_at = (self.table.len() - self.table.len() / 16).max(UNTIL_SWEEP);
        self.table.push(Op {
            id: OpId(self.first_use << 32 | u64::from(index)),
            is_done: true,
            has_deadline: false,
            copies_alone: false,
            scope: 0,
            info: Received::of(0),
            age: 0,
            memory: Memory::EMPTY,
            error: None,
            product: None,
            allocator: None,
            watcher: Watcher::Request,
            stage: Stage::Waiting,
        });
        index
    }

    /// Makes an operation that ends when all of `parts` have, with the first of their errors.
    pub(super) fn join(&mut self, parts: &[OpId]) -> Started {
        if parts.is_empty() {
            return Started::DONE;
        }
        let whole = self.create_in(0, PeerId::ANY, 0, Memory::EMPTY);
        whole.stage = Stage::Joining { parts: parts.len() };
        let whole = whole.id;
        parts.iter().for_each(|&part| self.watch(part, Watcher::Whole(whole)));
        Started::Pending(whole)
    }

    /// Makes an operation that no protocol ends: a timer, or one that stands for a whole collective.
    pub fn create_outside(&mut self, stage: Stage) -> OpId {
        let op = self.create_in(0, PeerId::ANY, 0, Memory::EMPTY);
        op.stage = stage;
        op.id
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
        self.table.get_mut(id.index()).filter(|op| op.id == id && !op.is_done)
    }

    /// Like [`Self::pending`] for an id that `peer` sent, which may not name another's operation.
    #[inline]
    pub(super) fn pending_for(&mut self, id: OpId, peer: PeerId) -> Option<&mut Op> {
        self.pending(id).filter(|op| op.info.source == peer)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Op> {
        self.table.iter().filter(|op| !op.is_done)
    }

    pub fn all_pending(&self, wanted: impl Fn(&Op) -> bool) -> Vec<OpId> {
        self.unfinished().filter(|op| wanted(op)).map(|op| op.id).collect()
    }

    /// Tells a receive which message it has matched, and allocates its memory if it has none.
    /// False if it has failed for want of that.
    pub(super) fn match_with(&mut self, id: OpId, info: Received, age: u64) -> bool {
        let op = self.at(id);
        (op.info, op.age, op.stage) = (info, age, Stage::Waiting);
        match op.allocator.map(|allocate| allocate(info.len)) {
            Some(Ok((vector, memory))) => (op.product, op.memory) = (Some(vector), memory),
            Some(Err(error)) => {
                self.complete(id, Some(error));
                return false;
            }
            None => {}
        }
        true
    }

    /// Ends a receive whose message has been copied to its [`Op::plain_room`].
    #[inline(always)]
    pub fn complete_plainly(&mut self, id: OpId, info: Received) {
        let age = self.next_age();
        let op = self.at(id);
        (op.info, op.age, op.stage) = (info, age, Stage::Filled);
        self.end(id);
    }

    /// Ends an operation, whose memory nothing touches from here on.
    #[inline(always)]
    pub fn complete(&mut self, id: OpId, error: Option<Error>) {
        if error.is_some() {
            self.at(id).error = error;
        }
        self.end(id);
    }

    #[inline(always)]
    fn end(&mut self, id: OpId) {
        let op = &mut self.table[id.index()];
        op.is_done = true;
        self.unfinished[op.scope as usize % 16] -= 1;
        if op.watcher != Watcher::Request {
            self.notify(id);
        }
    }

    /// Ends an operation unless it has ended already, as one that was cancelled has.
    pub fn complete_if_pending(&mut self, id: OpId, error: impl FnOnce() -> Option<Error>) {
        if self.pending(id).is_some() {
            self.complete(id, error());
        }
    }

    /// Ends an operation with something that it has made, and can give back.
    pub fn complete_with(&mut self, id: OpId, product: Product) {
        let age = self.next_age();
        let op = self.at(id);
        (op.product, op.age) = (Some(product), age);
        self.complete(id, None);
    }

    /// Ends a receive whose `info` describes the message.
    #[inline(always)]
    pub(super) fn complete_receive(&mut self, id: OpId) {
        let op = self.at(id);
        let (len, room) = (op.info.len, op.memory.len());
        self.complete(id, (len > room).then(|| truncated(len, room)));
    }

    /// Frees the entry of an operation that is done. Dropping the memory may run the application's code.
    #[inline(always)]
    pub fn release(&mut self, id: OpId) -> (Outcome, Memory) {
        let op = self.at(id);
        op.recycle();
        op.allocator = None;
        let memory = mem::replace(&mut op.memory, Memory::EMPTY);
        let (error, product) = (op.error.take(), op.product.take());
        let outcome = Outcome { info: op.info, filled: memory.len(), error, product };
        self.note_free(id);
        (outcome, memory)
    }

    /// [`Self::release`] for the commonest case, which has nothing to drop: a receive that a small
    /// message has filled, and that nobody watches. Any other operation is left alone.
    #[inline(always)]
    pub fn release_plain(&mut self, id: OpId) -> Option<Received> {
        let op = self.table.get_mut(id.index())?;
        if !matches!((op.stage, op.watcher), (Stage::Filled, Watcher::Request)) {
            return None;
        }
        Some(self.release_bare(id))
    }

    /// The same for any operation that has succeeded on adjacent bytes, and has made nothing.
    #[inline(always)]
    pub fn release_success(&mut self, id: OpId) -> Option<Received> {
        let op = self.table.get_mut(id.index())?;
        let is_bare = matches!(op.stage, Stage::Filled)
            || op.error.is_none() && op.product.is_none() && op.plain_room().is_some();
        is_bare.then(|| self.release_bare(id))
    }

    #[inline(always)]
    fn release_bare(&mut self, id: OpId) -> Received {
        let op = self.at(id);
        op.recycle();
        let info = op.info.copied();
        self.note_free(id);
        info
    }
}

#[cold]
pub fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the operation was cancelled")
}

#[cold]
pub fn forgotten() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint has ended, or belongs to another worker")
}

#[cold]
fn truncated(len: usize, room: usize) -> Error {
    Error::new(
        ErrorKind::Truncated { len },
        format!("a message of {len} bytes does not fit a buffer of {room}"),
    )
}

#[cfg(test)]
impl Ops {
    /// How many entries have not been released.
    pub fn in_use(&self) -> usize {
        self.table.len() - self.free.len()
    }

    /// Whether the counts of unfinished operations are right, which ending one twice would upset.
    pub fn is_balanced(&self) -> bool {
        self.unfinished.iter().sum::<usize>() == self.table.iter().filter(|op| !op.is_done).count()
    }
}
