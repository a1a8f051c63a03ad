//! Giving back what a receive or an accept has matched, when the program will not look at it.

use super::buffer::{self, Plain};
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::{cancel, salvage};
use crate::state::id::{OpId, Space};
use crate::state::ops::{Received, Work};
use crate::state::salvage::Kept;
use crate::wireup::doors::Client;

/// What it takes, besides the buffer, to give a message back once its receive has been released.
pub(crate) struct Ticket {
    info: Received,
    age: u64,
    /// How many bytes the buffer has got, or the error that stands in the message's place.
    filled: Result<usize>,
    /// All of a message that the buffer was too short for, where that was kept.
    whole: Option<Vec<u8>>,
}

impl Ticket {
    /// For a message that has fitted its buffer.
    pub(super) fn whole(info: Received, age: u64) -> Option<Self> {
        (age != 0).then_some(Self { info, age, filled: Ok(info.len), whole: None })
    }
}

impl Worker {
    /// Like [`Self::is_done`], for an answer that the program gets.
    #[inline(always)]
    pub(super) fn is_seen_done(&self, id: OpId) -> bool {
        self.inspect().map_or(true, |mut engine| {
            let op = engine.hub.ops.at(id);
            if op.done {
                op.age = 0;
            }
            op.done
        })
    }

    /// Ends an operation that only waits, and gives back what one has matched.
    pub(super) fn abandon(&self, id: OpId) {
        let Ok(mut engine) = self.enter() else { return };
        let engine = &mut *engine;
        let op = engine.hub.ops.at(id);
        if op.age == 0 {
            if let Work::Posted { .. } | Work::Waiting | Work::Opening(_) = op.work {
                cancel::cancel(&mut engine.peers, &mut engine.hub, id, false);
            }
        } else if let Some(client) = op.product.take_if(|product| product.is::<Client>()) {
            let client = client.downcast().into_iter();
            client
                .for_each(|client| engine.connector.doors.give_back(*client, &mut engine.hub.ops));
        } else if self.space == Space::User {
            // The library drops a receive of its own only when it gives up that stream or job.
            salvage::give_back(&mut engine.peers, &mut engine.hub, self.space, id);
        }
    }

    pub(super) fn give_back(&self, info: Received, age: u64, message: Result<Kept>) {
        if let (Ok(mut engine), Space::User) = (self.enter(), self.space) {
            let engine = &mut *engine;
            salvage::hold(&mut engine.peers, &mut engine.hub, self.space, info, age, message);
        }
    }

    /// The ticket of a receive that is done and about to be released.
    pub(super) fn ticket(&self, id: OpId) -> Option<Ticket> {
        let mut engine = self.inspect().ok()?;
        let op =
            Some(engine.hub.ops.at(id)).filter(|op| op.age != 0 && self.space == Space::User)?;
        let whole = op.product.as_deref().and_then(|product| product.downcast_ref::<Kept>());
        let is_loss = |error: &Error| !matches!(error.kind(), ErrorKind::Truncated { .. });
        Some(Ticket {
            info: op.info,
            age: op.age,
            filled: op
                .error
                .clone()
                .filter(is_loss)
                .map_or(Ok(op.info.len.min(op.memory.len())), Err),
            whole: whole.map(|kept| kept.memory.bytes(0, usize::MAX).to_vec()),
        })
    }

    /// Gives back the message of a released receive, by copying it out of that one's buffer.
    pub(crate) fn redeem_buffer(&self, ticket: Ticket, buffer: &[u8]) {
        self.redeem(ticket, |filled| {
            // SAFETY: the slice outlives the copy, which only reads it.
            Kept::copy(&unsafe { buffer::source(&buffer[..filled.min(buffer.len())]) })
        });
    }

    /// Gives back the message of a released receive that has allocated its own vector.
    pub(crate) fn redeem_vector<T: Plain>(&self, ticket: Ticket, items: Result<Vec<T>>) {
        self.redeem(ticket, |_| items.map(Kept::from));
    }

    fn redeem(&self, ticket: Ticket, keep: impl FnOnce(usize) -> Result<Kept>) {
        let Ticket { info, age, filled, whole } = ticket;
        self.give_back(info, age, whole.map_or_else(|| filled.and_then(keep), |it| Ok(it.into())));
    }
}
