//! Returning a message that a receive has matched to its place among the held ones.

use super::{Inbox, Source};
use crate::error::{Error, Result};
use crate::proto::credit::Cost;
use crate::proto::id::{OpId, Space};
use crate::proto::ops::{self, Ops, Received, Stage};
use crate::proto::tag::arrival::{Arrival, Contents, Payload};
use crate::proto::tag::rendezvous::Offered;
use crate::proto::tag::salvage::{self, Kept};

impl Inbox {
    /// Gives back the message of a receive, if it has one. The receive still has to end and be released.
    pub fn give_back(&mut self, mut from: Option<Source>, ops: &mut Ops, space: Space, id: OpId) {
        let op = ops.at(id);
        let (info, age) = (op.info(), op.take_age());
        let keeper = match op.stage() {
            _ if age == 0 => return,
            _ if op.is_done() => {
                let message = salvage::keep(op, op.error().cloned());
                return self.put_back(from, ops, (space, info, age), message);
            }
            Stage::Inheriting { keeper } => {
                ops.at(keeper).set_stage(Stage::Keeping { heir: None });
                ops.complete(id, Some(ops::cancelled()));
                Some(keeper)
            }
            _ => from.as_mut().and_then(|from| from.receiver.salvage(&from.conn.wire, ops, id)),
        };
        if let Some(keeper) = keeper {
            self.requeue(from, ops, (space, info, age), keeper);
        }
    }

    /// Returns a message whose transfer has ended to the place of this space, description and age.
    pub fn put_back(
        &mut self,
        from: Option<Source>,
        ops: &mut Ops,
        place: (Space, Received, u64),
        message: Result<Kept>,
    ) {
        let keeper = salvage::create_keeper(ops);
        salvage::settle(ops, keeper, message);
        self.requeue(from, ops, place, keeper);
    }

    /// Has the receive of a message that will not be finished fail. It costs its credit until then.
    pub fn accept_failure(
        &mut self,
        from: Source,
        ops: &mut Ops,
        mut arrival: Arrival,
        error: Error,
    ) {
        let keeper = salvage::create_keeper(ops);
        salvage::settle(ops, keeper, Err(error));
        (arrival.bytes, arrival.payload) = (Vec::new(), Payload::Salvaged { keeper });
        self.accept(from, ops, arrival);
    }

    fn requeue(
        &mut self,
        mut from: Option<Source>,
        ops: &mut Ops,
        place: (Space, Received, u64),
        keeper: OpId,
    ) {
        let arrival = self.readmit(from.as_mut(), place, Payload::Salvaged { keeper });
        self.place(from, ops, arrival);
    }

    /// Makes a message of what a receive that has been rewound was offered.
    pub fn announce_again(
        &mut self,
        from: &mut Source,
        place: (Space, Received, u64),
        Offered { send, descriptions, helps, wasted, .. }: Offered,
    ) -> Arrival {
        let mut arrival = self.readmit(
            Some(from),
            place,
            Payload::Announced { send, helps, wasted, is_carried: false },
        );
        arrival.bytes = descriptions.as_bytes().to_vec();
        arrival
    }

    /// It costs no credit a second time, but keeps its sender known.
    fn readmit(
        &mut self,
        from: Option<&mut Source>,
        (space, info, age): (Space, Received, u64),
        payload: Payload,
    ) -> Arrival {
        if let Some(from) = from {
            _ = from.conn.credit.hold(&mut self.budget, Cost::default());
        }
        Box::new(Contents { age, payload, ..Contents::new(space, info, Cost::default()) })
    }
}
