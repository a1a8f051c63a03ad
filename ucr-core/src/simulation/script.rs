//! Drawing what happens next.

use super::world::{At, Kind, MOST_OPERATIONS, MOST_UNREAD_ANSWERS, Operation, World, note};

/// What a worker's program does.
#[derive(Clone, Copy, Debug)]
enum Call {
    Progress,
    Connect,
    Send(At),
    Notify(At),
    Receive(Option<At>),
    Claim { discards: bool },
    Release(usize),
    Abandon(usize),
    Cancel(usize),
    Snatch(usize),
    Await(usize),
    Relieve,
    FlushAll,
    ExchangeReceipts(At),
    Open(At),
    Access(At),
    Fence(At),
    FlushOneSided(At),
    Revoke,
    Flush(At),
    Close(At),
    Abort(At),
    DropHandle(At),
    Leave,
    Exit,
}

/// Draws one kind of call for a worker. `None` if there is nothing to make it on.
type Draw = fn(&mut World, usize) -> Option<Call>;

/// The calls before this place in [`CALLS`] end no connection.
const LASTING: usize = 21;

/// These make or take messages. Some runs go without, and are all the busier with windows.
const OF_MESSAGES: std::ops::Range<usize> = 1..9;

/// Each kind of call, and its usual weight.
const CALLS: [(u32, Draw); 26] = [
    (4, |_, _| Some(Call::Connect)),
    (60, |world, worker| world.draw_end(worker).map(Call::Send)),
    (4, |world, worker| world.draw_end(worker).map(Call::Notify)),
    (25, |_, _| Some(Call::Receive(None))),
    (15, |world, worker| Some(Call::Receive(world.draw_end(worker)))),
    (6, |_, _| Some(Call::Claim { discards: false })),
    (2, |_, _| Some(Call::Claim { discards: true })),
    (20, |world, worker| world.draw_op(worker, |it| it.outcome.is_some()).map(Call::Release)),
    (15, |world, worker| {
        world.draw_op(worker, |it| matches!(it.kind, Kind::Receive(_))).map(Call::Abandon)
    }),
    (12, |world, worker| world.draw_op(worker, |it| it.outcome.is_none()).map(Call::Cancel)),
    (5, |world, worker| world.draw_op(worker, |it| it.message().is_some()).map(Call::Snatch)),
    (2, |world, worker| world.draw_end(worker).map(Call::Open)),
    (30, |world, worker| world.draw_end(worker).map(Call::Access)),
    (3, |world, worker| world.draw_end(worker).map(Call::Fence)),
    (6, |world, worker| world.draw_end(worker).map(Call::FlushOneSided)),
    (2, |_, _| Some(Call::FlushAll)),
    (2, |_, _| Some(Call::Revoke)),
    (6, |world, worker| world.draw_op(worker, |it| it.message().is_some()).map(Call::Await)),
    (4, |_, _| Some(Call::Relieve)),
    (2, |world, worker| world.draw_end(worker).map(Call::ExchangeReceipts)),
    (10, |world, worker| world.draw_end(worker).map(Call::Flush)),
    (4, |world, worker| world.draw_end(worker).map(Call::Close)),
    (1, |world, worker| world.draw_end(worker).map(Call::Abort)),
    (1, |world, worker| world.draw_end(worker).map(Call::DropHandle)),
    (1, |_, _| Some(Call::Leave)),
    (1, |_, _| Some(Call::Exit)),
];

impl World {
    /// Plays the programs, the workers and the network against each other.
    pub fn play(&mut self) {
        // Each run leaves some kinds of call out and favours others, and has its own slow workers.
        // That reaches states, such as a full queue, which an even mix would hardly ever build up.
        let mut weights = CALLS.map(|(weight, _)| weight * self.pick(&[0, 0, 1, 1, 1, 5]));
        if self.rng.u8(..6) == 0 {
            weights = CALLS.map(|(weight, _)| weight * self.pick(&[0, 1, 1, 1, 1]));
            weights[OF_MESSAGES].fill(0);
        }
        let paces: Vec<_> = (0..self.workers.len()).map(|_| self.pick(&[1, 4, 8, 8])).collect();
        let (calling, shaking) = (self.pick(&[15, 30, 60]), self.pick(&[1, 8]));
        let flowing = self.pick(&[0, 5, 20, 60]);
        for worker in 0..self.pick(&[1, 1, self.workers.len()]) {
            self.connect(worker);
        }
        let steps = self.pick(&[40, 200, 600]);
        // Connections that end early would leave little to do.
        let lasts = self.pick(&[0, steps / 2, steps * 4 / 5]);
        let is_unlucky = self.rng.u8(..4) == 0;
        for step in 0..steps {
            let worker = self.rng.usize(..self.workers.len());
            let at = At(self.rng.usize(..self.connections.len()), self.rng.usize(..2));
            if self.rng.u8(..100) < calling {
                self.draw_call(
                    worker,
                    &weights[..if step < lasts { LASTING } else { CALLS.len() }],
                );
            } else if self.rng.u8(..100) < flowing {
                note!(self, "everybody progresses once");
                self.round();
            } else {
                match self.rng.u8(..20) {
                    0 => {
                        note!(self, "worker {worker}: time passes");
                        self.tick(worker);
                    }
                    1..6 if self.rng.u8(..8) < shaking => _ = self.shake_hands(at.0),
                    1..11 => self.move_bytes(at),
                    _ if self.rng.u8(..8) < paces[worker] => self.make(worker, Call::Progress),
                    _ => {}
                }
            }
            self.observe();
            if is_unlucky {
                self.exit_under_a_finished_send();
            }
        }
    }

    /// Kills a receiver whose sender has finished first, and has that flush. Chance alone hardly ever
    /// hits so short a moment.
    fn exit_under_a_finished_send(&mut self) -> Option<()> {
        let (at, taker) = self.operations.iter().filter(|it| it.is_ok()).find_map(|it| {
            let (at, taker) = (it.at?, &self.operations[it.message()?.taker?]);
            let is_pending = taker.outcome.is_none() && self.is_running(taker.worker);
            let may_flush = self.end(at).has_handle && it.worker != taker.worker;
            (is_pending && may_flush).then_some((at, taker.worker))
        })?;
        self.make(taker, Call::Exit);
        self.make(self.end(at).worker, Call::Flush(at));
        self.observe();
        Some(())
    }

    fn move_bytes(&mut self, at: At) {
        let (most, ends) = (self.pick(&[7, 100, 3000, usize::MAX, usize::MAX]), self.rng.bool());
        let link = &self.connections[at.0].link;
        if link.deliver(at.1, most) | (ends && link.end_transfer(at.1)) {
            note!(self, "the network serves {at:?}");
        }
    }

    fn draw_end(&mut self, worker: usize) -> Option<At> {
        let mut ends = self.ends_of(worker);
        let takes_any = self.rng.u8(..8) == 0;
        ends.retain(|&(at, _)| self.end(at).has_handle && (takes_any || self.is_sound(at)));
        self.rng.choice(ends).map(|(at, _)| at)
    }

    fn draw_op(&mut self, worker: usize, wanted: fn(&Operation) -> bool) -> Option<usize> {
        let is_wanted = |it: &Operation| it.worker == worker && it.id.is_some() && wanted(it);
        let all = 0..self.operations.len();
        let all: Vec<_> = all.filter(|&it| is_wanted(&self.operations[it])).collect();
        // The oldest is the likeliest to be half done.
        if self.rng.bool() { all.first().copied() } else { self.rng.choice(all) }
    }

    fn draw_call(&mut self, worker: usize, weights: &[u32]) -> Option<()> {
        let mut left = self.rng.u32(..=weights.iter().sum::<u32>());
        let is_drawn = |&weight: &u32| left.checked_sub(weight).map(|it| left = it).is_none();
        let (_, draw) = CALLS[weights.iter().position(is_drawn)?];
        let call = draw(self, worker).filter(|_| self.is_running(worker))?;
        self.make(worker, call);
        // An impatient program repeats its call, more often than a peer may leave answers unread.
        let repeats = match self.rng.u8(..32) {
            0 => 2 * MOST_UNREAD_ANSWERS,
            1 => 5,
            _ => 0,
        };
        let mut lines = 0;
        for repeat in 0..repeats {
            // A call that leaves no line in the trace has started and matched nothing.
            if repeat == 0 || self.trace.len() > lines {
                self.observe();
            }
            lines = self.trace.len();
            self.call(worker, call);
            // Calls that start operations would otherwise use up all that a run may have.
            if self.trace.len() > lines && repeat >= 40 {
                break;
            }
        }
        if repeats > 0 {
            note!(self, "  and again, up to {repeats} times");
        }
        Some(())
    }

    fn make(&mut self, worker: usize, call: Call) {
        note!(self, "worker {worker}: {call:?}");
        self.call(worker, call);
    }

    fn call(&mut self, worker: usize, call: Call) {
        match call {
            Call::Progress => _ = self.turn(worker, false),
            _ if !self.is_running(worker) => {}
            Call::Connect => self.connect(worker),
            Call::Release(index) if self.operations[index].id.is_some() => self.release(index),
            Call::Abandon(index) => self.abandon(index),
            Call::Cancel(index) => self.cancel(index),
            Call::Snatch(index) => self.snatch(index),
            Call::Fence(at) => {
                let (node, id) = self.endpoint(at);
                node.fence(id);
            }
            Call::Await(index) => self.tell_awaited(index),
            Call::Relieve => self.relieve(worker),
            Call::ExchangeReceipts(at) => {
                let (node, id) = self.endpoint(at);
                node.exchange_receipts(id);
            }
            Call::Revoke => self.revoke(worker),
            Call::Abort(at) => self.abort(at),
            Call::DropHandle(at) if self.end(at).has_handle => self.drop_handle(at),
            Call::Leave => self.leave(worker),
            Call::Exit => self.kill(worker),
            Call::Release(_) | Call::DropHandle(_) => {}

            _ if self.operations.len() >= MOST_OPERATIONS => {}
            Call::Send(at) => self.send(at, false),
            Call::Notify(at) => self.send(at, true),
            Call::Receive(at) => self.receive(worker, at),
            Call::Claim { discards } => {
                self.take(worker).into_iter().for_each(|it| self.claim(worker, it, discards));
            }
            Call::Open(at) => self.open_window(at),
            Call::Access(at) => self.access(at),
            Call::FlushOneSided(at) => self.flush_one_sided(at),
            Call::FlushAll => self.flush_all(worker),
            Call::Flush(at) => self.flush(at),
            Call::Close(at) => self.close(at),
        }
    }
}
