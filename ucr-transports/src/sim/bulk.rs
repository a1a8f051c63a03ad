//! The scripted bulk methods. A description is a count of withdrawals and the index of a region.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::{Link, State};
use crate::bulk::{
    Bulk, Chunk, Costs, Description, Descriptions, Direction, Ending, Exposure, Invitation, Moved,
    Piece, SharedCopy, Transfer, WindowMemory,
};
use crate::lane::{AnyLane, Event};

/// What a refused read leaves in local memory.
const RUBBISH: u8 = 0xfd;

/// The kinds of bulk method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Reads within the call, even memory that its owner has taken back.
    Synchronous = 1,
    /// The same, and the sender can copy a part.
    Shared,
    /// Reads and writes when the script says, but only memory that is still exposed.
    Asynchronous,
}

/// Memory that has been described.
pub(super) struct Region {
    /// The address and the length of each run.
    runs: Vec<(usize, usize)>,
    /// `None` if nothing ends the access.
    exposure: Option<Weak<()>>,
    is_window: bool,
}

/// An invitation's target address, and the chunks that neither side has taken.
pub(super) struct Claim(usize, Range<u16>);

/// A transfer that a device has yet to do.
pub(super) struct Started {
    id: u64,
    region: usize,
    direction: Direction,
    pieces: Vec<Piece>,
}

impl Region {
    /// # Safety
    /// The piece must be valid for this direction, and the region still allocated.
    unsafe fn copy(&self, piece: Piece, direction: Direction) {
        let (mut skip, mut done) = (piece.remote as usize, 0);
        for &(address, len) in &self.runs {
            let count = len.saturating_sub(skip).min(piece.len - done);
            let remote = std::ptr::with_exposed_provenance_mut::<u8>(address + skip.min(len));
            // SAFETY: the `count` bytes lie within both the run and the piece.
            unsafe {
                match direction {
                    Direction::Read => piece.local.add(done).copy_from(remote, count),
                    Direction::Write => piece.local.add(done).copy_to(remote, count),
                }
            }
            (skip, done) = (skip.saturating_sub(len), done + count);
        }
        assert_eq!(done, piece.len, "a transfer reaches past the described memory");
    }
}

impl State {
    /// Whether `side` can touch a region of the other.
    fn can_reach(&self, side: usize, region: usize) -> bool {
        let theirs = &self.sides[1 - side];
        match &self.regions[region].exposure {
            Some(exposure) => exposure.strong_count() > 0 && !theirs.is_stopped,
            None => !theirs.is_dead,
        }
    }

    pub(super) fn end_transfer(&mut self, side: usize) -> Option<()> {
        let Started { id, region, direction, pieces } = self.sides[side].transfers.pop_front()?;
        let ending = match (self.can_reach(side, region), self.fails(), self.rng.bool()) {
            (true, false, _) => Ending::Done,
            (true, true, true) => Ending::Interrupted,
            _ => Ending::Untouched,
        };
        for piece in pieces.into_iter().filter(|_| ending != Ending::Untouched) {
            let len = if ending == Ending::Done { piece.len } else { self.rng.usize(..=piece.len) };
            // SAFETY: the pieces are lent until this end or the lane's stop, which drops the
            // transfer. `Link::method` vouches for the region.
            unsafe { self.regions[region].copy(Piece { len, ..piece }, direction) };
        }
        self.sides[side].events.push_back(Event::Transferred(id, ending));
        Some(())
    }
}

pub(super) struct SimBulk {
    link: Link,
    side: usize,
    costs: Costs,
    shares: bool,
    /// The directions that have not failed for good.
    reads: bool,
    peer_writes: bool,
}

impl SimBulk {
    pub fn new(link: Link, side: usize, method: Method) -> Self {
        let mut state = link.0.lock();
        let (rng, shares) = (&mut state.rng, method == Method::Shared);
        let costs = Costs {
            id: method as u8,
            from_bytes: rng.usize(..600),
            shared_from_bytes: rng.usize(..6000),
            chunks: rng.usize(1..10),
            outruns_sender: rng.bool(),
            varies: shares && rng.bool(),
            is_asynchronous: method == Method::Asynchronous,
            is_zero_copy: true,
        };
        // As where the kernel lets only one of two processes attach to the other.
        let reads = !shares || rng.u8(..4) > 0;
        drop(state);
        Self { link, side, costs, shares, reads, peer_writes: true }
    }

    fn add(&self, runs: &[*mut [u8]], is_window: bool, all: &mut Descriptions) -> Option<Exposure> {
        let state = &mut *self.link.0.lock();
        let exposure = (is_window || self.costs.is_asynchronous).then(|| Arc::new(()));
        all.push(self.costs.id, &[state.sides[self.side].withdrawals, state.regions.len() as u64]);
        let runs = runs.iter().map(|run| (run.expose_provenance(), run.len())).collect();
        let weak = exposure.as_ref().map(Arc::downgrade);
        state.regions.push(Region { runs, exposure: weak, is_window });
        exposure.map(|it| Box::new(it) as Exposure)
    }
}

impl Bulk for SimBulk {
    fn costs(&self) -> Costs {
        self.costs
    }

    unsafe fn describe(
        &mut self,
        _: &mut AnyLane,
        runs: &[*mut [u8]],
        descriptions: &mut Descriptions,
    ) -> Option<Exposure> {
        let fails = self.link.0.lock().fails();
        if fails { None } else { self.add(runs, false, descriptions) }
    }

    unsafe fn describe_window(
        &mut self,
        _: &mut AnyLane,
        it: WindowMemory,
        all: &mut Descriptions,
    ) {
        it.exposures.extend(self.add(&[it.bytes], true, all));
    }

    fn reaches(&mut self, _: &mut AnyLane, _: Description, way: Direction, _: usize) -> bool {
        self.reads && (way == Direction::Read || self.costs.is_asynchronous)
    }

    unsafe fn transfer(&mut self, _: &mut AnyLane, transfer: &Transfer) -> Moved {
        let (state, &Transfer { id, direction, remote, mut pieces, .. }) =
            (&mut *self.link.0.lock(), transfer);
        let [region] = remote.words(1).expect("a description is cut").map(|word| word as usize);
        let (fails, is_asynchronous) = (state.fails(), self.costs.is_asynchronous);
        // A device takes all the blocks of a one-sided operation or none.
        if !(is_asynchronous && state.regions[region].is_window) {
            pieces = &pieces[..state.rng.usize(1..=pieces.len())];
        }
        let len = pieces.iter().map(|piece| piece.len).sum();
        if is_asynchronous && !fails {
            let started = Started { id, region, direction, pieces: pieces.to_vec() };
            state.sides[self.side].transfers.push_back(started);
            return Moved::Started(len);
        } else if !fails && self.reads && state.can_reach(self.side, region) {
            // SAFETY: the caller vouches for the pieces, and `Link::method` for the region.
            pieces.iter().for_each(|&it| unsafe { state.regions[region].copy(it, direction) });
            return Moved::Done(len);
        } else if direction == Direction::Read {
            // SAFETY: the caller vouches for the pieces.
            unsafe { pieces[0].local.write_bytes(RUBBISH, pieces[0].len) };
        }
        self.reads &= state.rng.bool();
        Moved::Refused
    }

    fn withdraw(&mut self, _: &mut AnyLane) {
        let ours = &mut self.link.0.lock().sides[self.side];
        ours.withdrawals = ours.withdrawals.saturating_add(1);
    }

    fn is_intact(&self, _: &mut AnyLane, remote: Description) -> bool {
        let withdrawals = self.link.0.lock().sides[1 - self.side].withdrawals;
        self.costs.is_asynchronous || remote.words(0) == Some([withdrawals])
    }

    fn shared_copy(&mut self) -> Option<&mut dyn SharedCopy> {
        if self.shares { Some(self) } else { None }
    }
}

/// An invitation's first word is the index of its claim.
impl SharedCopy for SimBulk {
    fn may_invite(&self) -> bool {
        self.peer_writes
    }

    unsafe fn invite(
        &mut self,
        _: &mut AnyLane,
        to: *mut u8,
        chunks: Range<u16>,
    ) -> Option<Invitation> {
        let state = &mut *self.link.0.lock();
        let invitation = Invitation([state.claims.len() as u64, 0, 0]);
        state.claims.push(Claim(to.expose_provenance(), chunks));
        (!state.fails()).then_some(invitation)
    }

    fn take_front(&mut self, _: &mut AnyLane, Invitation([claim, ..]): Invitation) -> bool {
        self.link.0.lock().claims[claim as usize].1.next().is_some()
    }

    fn close(&mut self, _: &mut AnyLane, Invitation([claim, ..]): Invitation) -> u16 {
        let Claim(_, left) = &mut self.link.0.lock().claims[claim as usize];
        left.start = left.end;
        left.end
    }

    fn take_back(&mut self, _: &mut AnyLane, Invitation([claim, ..]): Invitation) -> Option<u16> {
        let Claim(_, left) = &mut self.link.0.lock().claims[claim as usize];
        left.next_back().map(|taken| taken - left.start)
    }

    unsafe fn write(&mut self, _: &mut AnyLane, chunks: &[Chunk]) -> Result<(), u32> {
        let state = &mut *self.link.0.lock();
        for &Chunk { invitation: Invitation([claim, ..]), offset, data } in chunks {
            let (fails, theirs) = (state.fails(), &state.sides[1 - self.side]);
            if fails || theirs.is_dead || theirs.has_shut_out {
                return Err(1);
            }
            let target = state.claims[claim as usize].0 + offset;
            let target = std::ptr::with_exposed_provenance_mut::<u8>(target);
            // SAFETY: the receiver has offered the range, and keeps it until it shuts this side out.
            unsafe { target.copy_from(data.as_ptr(), data.len()) };
        }
        Ok(())
    }

    fn on_failed_write(&mut self, _: &mut AnyLane, _: u32) {
        self.peer_writes = false;
    }

    fn shut_out(&mut self, is_gone: bool) -> bool {
        let state = &mut *self.link.0.lock();
        state.sides[self.side].has_shut_out = true;
        // As if the peer were stopped in the middle of a write.
        is_gone || state.rng.bool()
    }
}
