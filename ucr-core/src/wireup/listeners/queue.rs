//! Pairing the clients of an application's listener with its accepts.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use ucr_transports::channel::Channel;
use ucr_transports::sys::descriptor::{Allowance, Counted};
use ucr_transports::sys::socket;

use crate::proto::id::OpId;
use crate::proto::ops::Ops;
use crate::wireup::message::{Message, Why};
use crate::wireup::room::{self, ALWAYS_ALLOWED};

/// The clients that wait for an accept, at all the listeners of this process.
static WAITING: Allowance = Allowance::one_in(8);

/// A client that has asked a listener.
pub struct Client {
    pub channel: Channel,
    pub from: SocketAddr,
    /// The listener that it came through, whose place a later listener may have taken since.
    pub listener: usize,
    queue: Weak<()>,
    _counted: Counted,
}

impl Client {
    /// Stands for a listener of another worker.
    pub const FOREIGN: usize = usize::MAX;

    pub fn reject(&mut self) {
        super::say(&mut self.channel, &Message::Decline(Why::Unwanted));
    }

    /// Whether its listener is still open.
    pub(super) fn has_queue(&self) -> bool {
        self.queue.strong_count() > 0
    }
}

/// What an application's listener has queued: clients or pending accepts, never both.
#[derive(Default)]
pub struct AcceptQueue {
    clients: VecDeque<Client>,
    /// Those that were cancelled stay until they are in the way.
    accepts: VecDeque<OpId>,
    /// Lets a client tell whether its queue is still open.
    open: Arc<()>,
}

impl AcceptQueue {
    pub fn has_clients(&self) -> bool {
        !self.clients.is_empty()
    }

    /// Whether further clients have to wait in the kernel, where they cost no descriptor.
    pub fn is_full(&self) -> bool {
        self.clients.len() >= ALWAYS_ALLOWED
            && (room::is_spent(&WAITING)
                || self.clients.back().is_some_and(|it| room::is_reserved(it.channel.socket())))
    }

    pub fn add_client(
        &mut self,
        listener: usize,
        channel: Channel,
        from: SocketAddr,
        ops: &mut Ops,
    ) {
        let (queue, _counted) = (Arc::downgrade(&self.open), WAITING.count());
        self.clients.push_back(Client { channel, from, listener, queue, _counted });
        self.pair(ops);
    }

    pub(super) fn put_back(&mut self, client: Client, ops: &mut Ops) {
        self.clients.push_front(client);
        self.pair(ops);
    }

    pub fn add_accept(&mut self, id: OpId, ops: &mut Ops) {
        if self.accepts.len() == self.accepts.capacity() {
            self.accepts.retain(|&id| ops.pending(id).is_some());
            self.accepts.reserve(self.accepts.len());
        }
        self.accepts.push_back(id);
        self.pair(ops);
    }

    fn pair(&mut self, ops: &mut Ops) {
        while self.has_clients()
            && let Some(id) = self.accepts.pop_front()
        {
            if let Some(client) = ops.pending(id).and_then(|_| self.clients.pop_front()) {
                ops.complete_with(id, Box::new(client));
            }
        }
    }

    /// Drops the clients that have left, and gives back the memory of a burst.
    pub(super) fn sweep(&mut self) {
        self.clients.retain(|client| socket::is_peer_there(client.channel.socket(), None));
        self.clients.shrink_to(2 * self.clients.len());
        self.accepts.shrink_to(2 * self.accepts.len());
    }

    /// Hangs up on the clients, and returns the accepts.
    pub(super) fn close(self) -> VecDeque<OpId> {
        self.clients.iter().for_each(|client| super::hang_up(client.channel.socket()));
        self.accepts
    }
}
