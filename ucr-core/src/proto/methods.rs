//! One peer's bulk methods, best first.

use smallvec::SmallVec;
use ucr_transports::bulk::{
    Bulk, Costs, Descriptions, Direction, Exposure, Moved, Piece, SharedCopy, Transfer,
    WindowMemory,
};
use ucr_transports::lane::AnyLane;

use super::id::OpId;
use super::memory::Memory;
use super::meter::Meter;
use crate::lane::Lane;

/// Names one of a peer's methods.
#[derive(Clone, Copy, Debug)]
pub struct MethodId {
    index: usize,
    /// The lane under which the report counts its traffic.
    pub lane: Lane,
    pub costs: Costs,
}

impl MethodId {
    /// Counts bytes that the method has moved, in the direction that the peer would give them.
    pub(super) fn count(self, meter: &mut Meter, is_outward: bool, len: usize) {
        let traffic = meter.of(self.lane);
        *if is_outward { &mut traffic.sent } else { &mut traffic.received } += len as u64;
        traffic.zero_copy += if self.costs.is_zero_copy { len as u64 } else { 0 };
    }

    /// Counts a transfer that the method could not finish. If a device has failed together with the
    /// lane that carries the frames, that lane's own failover is what gets counted.
    pub(super) fn count_fallback(self, meter: &mut Meter) {
        let fails_over = self.costs.is_asynchronous && meter.message_lane() == Some(self.lane);
        meter.of(self.lane).fallbacks += u64::from(!fails_over);
    }
}

/// What to move, for [`Methods::transfer`].
pub(super) struct Order<'a> {
    pub op: OpId,
    pub direction: Direction,
    pub remote: &'a Descriptions,
    pub pieces: &'a [Piece],
    pub is_one_allocation: bool,
}

#[derive(Default)]
pub struct Methods {
    all: Vec<(MethodId, Box<dyn Bulk>)>,
    /// The one by which a sender can help a receiver.
    helper: Option<MethodId>,
}

impl Methods {
    /// Adds a method that ranks below those added so far.
    pub fn push(&mut self, lane: Lane, mut bulk: Box<dyn Bulk>) {
        let id = MethodId { index: self.all.len(), lane, costs: bulk.costs() };
        self.helper = self.helper.or(bulk.shared_copy().map(|_| id));
        self.all.push((id, bulk));
    }

    /// The method that the peer names by this id.
    pub(super) fn named(&self, id: u8) -> Option<MethodId> {
        self.all.iter().map(|(method, _)| *method).find(|method| method.costs.id == id)
    }

    /// Whether a device does the copying for any of them.
    pub(super) fn has_device(&self) -> bool {
        self.all.iter().any(|(method, _)| method.costs.is_asynchronous)
    }

    pub(super) fn helper(&self) -> Option<MethodId> {
        self.helper
    }

    pub(super) fn shared_copy(&mut self) -> Option<&mut dyn SharedCopy> {
        self.all[self.helper?.index].1.shared_copy()
    }

    /// Has each method describe the memory of a send. The send keeps the exposures until it ends,
    /// and calls [`Self::withdraw`] if it ends early.
    pub(super) fn describe(
        &mut self,
        lane: &mut AnyLane,
        memory: &Memory,
    ) -> (Descriptions, SmallVec<[Exposure; 1]>) {
        let (mut descriptions, runs) = (Descriptions::default(), memory.runs());
        let methods = self.all.iter_mut().filter(|_| !runs.is_empty());
        // SAFETY: a send's memory stays readable for as long as that.
        let exposures = methods
            .filter_map(|(_, bulk)| unsafe { bulk.describe(lane, &runs, &mut descriptions) });
        let exposures = exposures.collect();
        (descriptions, exposures)
    }

    /// # Safety
    /// As for [`Bulk::describe_window`].
    pub(super) unsafe fn describe_window(
        &mut self,
        lane: &mut AnyLane,
        window: WindowMemory,
    ) -> Descriptions {
        let mut descriptions = Descriptions::default();
        for (_, bulk) in &mut self.all {
            let window = WindowMemory { exposures: &mut *window.exposures, ..window };
            // SAFETY: passed on to the caller.
            unsafe { bulk.describe_window(lane, window, &mut descriptions) };
        }
        descriptions
    }

    /// The best method that is `suitable` and reaches the first `len` described bytes.
    pub(super) fn choose(
        &mut self,
        lane: &mut AnyLane,
        remote: &Descriptions,
        (direction, len): (Direction, usize),
        suitable: impl Fn(&Costs) -> bool,
    ) -> Option<MethodId> {
        self.all.iter_mut().find_map(|(method, bulk)| {
            let description = remote.find(method.costs.id).filter(|_| suitable(&method.costs))?;
            bulk.reaches(lane, description, direction, len).then_some(*method)
        })
    }

    /// # Safety
    /// As for [`Bulk::transfer`].
    pub(super) unsafe fn transfer(
        &mut self,
        lane: &mut AnyLane,
        method: MethodId,
        order: Order,
    ) -> Moved {
        let Order { op, direction, remote, pieces, is_one_allocation } = order;
        let (Some((_, bulk)), Some(remote), [_, ..]) =
            (self.all.get_mut(method.index), remote.find(method.costs.id), pieces)
        else {
            return Moved::Refused;
        };
        let transfer = Transfer { id: op.0, direction, remote, pieces, is_one_allocation };
        // SAFETY: passed on to the caller.
        unsafe { bulk.transfer(lane, &transfer) }
    }

    pub(super) fn is_intact(
        &self,
        lane: &mut AnyLane,
        method: MethodId,
        remote: &Descriptions,
    ) -> bool {
        let found = self.all.get(method.index).zip(remote.find(method.costs.id));
        found.is_some_and(|((_, bulk), remote)| bulk.is_intact(lane, remote))
    }

    /// Lets the memory of a send that has these exposures be reused before it has been received.
    pub(super) fn withdraw(&mut self, lane: &mut AnyLane, exposures: &mut [Exposure]) {
        for (_, bulk) in &mut self.all {
            bulk.withdraw(lane);
            exposures.iter_mut().for_each(|exposure| bulk.revoke(lane, exposure));
        }
    }

    /// Changes whenever the peer might now describe a window differently.
    pub(super) fn epoch(&self, lane: &mut AnyLane) -> u32 {
        self.all.iter().fold(0, |sum, (_, bulk)| sum.wrapping_add(bulk.epoch(lane)))
    }

    pub(super) fn sweep(&mut self, lane: &mut AnyLane) {
        self.all.iter_mut().for_each(|(_, bulk)| bulk.sweep(lane));
    }
}
