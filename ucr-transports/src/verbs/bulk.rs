//! RDMA as a bulk method, which works beside a [`VerbsLane`] while that has an rc link.

use std::collections::VecDeque;

use super::lane::{Happened, VerbsLane};
use super::{Fault, Registration, RemoteMemory};
use crate::bulk::{
    Bulk, Costs, Description, Descriptions, Direction, Exposure, Moved, Piece, Transfer,
    WindowMemory,
};
use crate::lane::AnyLane;

const ID: u8 = 4;
/// Below this, copying a run is taken to cost less than registering it on both sides.
const LEAST_MEAN_RUN_BYTES: usize = 64 << 10;
/// The most runs that fit in a description.
const MOST_RUNS: usize = 16;

/// Reads and writes registered memory. A description has three words for each run: the offset at
/// which it ends, and its [`RemoteMemory`].
#[derive(Default)]
pub struct Rdma {
    has_warned: bool,
}

/// A window's registration on one port of one worker.
struct WindowExposure {
    _registration: Registration,
    memory: RemoteMemory,
    /// Tells that worker's fabric from the others of the context.
    fabric: std::sync::Weak<parking_lot::Mutex<super::Fabric>>,
}

/// The described runs, each with the offsets that it covers.
fn runs(remote: Description) -> impl Iterator<Item = (std::ops::Range<u64>, RemoteMemory)> {
    (0..MOST_RUNS).scan(0, move |start, index| {
        let [end, address, keys] = remote.words(3 * index)?;
        Some((std::mem::replace(start, end)..end, RemoteMemory::from_words([address, keys])?))
    })
}

impl Rdma {
    #[cold]
    fn note_copying(&mut self, lane: &mut VerbsLane, fault: Fault) {
        if !std::mem::replace(&mut self.has_warned, true) {
            lane.notify(Happened::Copying(fault));
        }
    }

    /// # Safety
    /// As for [`Fabric::expose`](super::Fabric::expose).
    unsafe fn expose(
        &mut self,
        lane: &mut VerbsLane,
        bytes: *mut [u8],
        allowed: &[Direction],
    ) -> Option<(Registration, RemoteMemory)> {
        let member = lane.member.as_ref()?;
        // SAFETY: passed on to the caller.
        let result =
            unsafe { member.fabric().expose(member.index, bytes.cast(), bytes.len(), allowed) };
        result.map_err(|fault| self.note_copying(lane, fault)).ok()?
    }
}

impl Bulk for Rdma {
    fn costs(&self) -> Costs {
        Costs { id: ID, is_asynchronous: true, is_zero_copy: true, ..Costs::default() }
    }

    unsafe fn describe(
        &mut self,
        lane: &mut AnyLane,
        runs: &[*mut [u8]],
        descriptions: &mut Descriptions,
    ) -> Option<Exposure> {
        let len: usize = runs.iter().map(|run| run.len()).sum();
        if runs.len() > MOST_RUNS || len < LEAST_MEAN_RUN_BYTES * runs.len().max(1) {
            return None;
        }
        let (lane, mut end) = (lane.downcast::<VerbsLane>()?, 0);
        let (mut registrations, mut words) = (Vec::new(), Vec::new());
        for &run in runs {
            // SAFETY: the caller keeps the run until it drops the registrations.
            let (registration, memory) = unsafe { self.expose(lane, run, &[Direction::Read]) }?;
            end += run.len() as u64;
            words.extend([end].into_iter().chain(memory.to_words()));
            registrations.push(registration);
        }
        descriptions.push(ID, &words);
        Some(Box::new(registrations))
    }

    /// Peers on one port share a registration.
    unsafe fn describe_window(
        &mut self,
        lane: &mut AnyLane,
        window: WindowMemory,
        descriptions: &mut Descriptions,
    ) {
        let Some(lane) = lane.downcast::<VerbsLane>() else { return };
        let Some(member) = &lane.member else { return };
        let fabric = member.downgrade();
        let own = |exposure: &Exposure| {
            let exposure = exposure.downcast_ref::<WindowExposure>()?;
            exposure.fabric.ptr_eq(&fabric).then_some(exposure.memory)
        };
        // A region can outlive any number of workers.
        let is_orphan = |it: &WindowExposure| it.fabric.strong_count() == 0;
        window.exposures.retain(|it| !it.downcast_ref().is_some_and(is_orphan));
        window.exposures.retain(|it| own(it).is_none_or(|it| member.fabric().still_exposes(&it)));
        let mut known = window.exposures.iter().filter_map(own);
        let known = known.find(|memory| member.fabric().is_exposed_to(member.index, memory));
        let rights = [(window.readable, Direction::Read), (window.writable, Direction::Write)];
        let allowed: Vec<_> = rights.iter().filter(|right| right.0).map(|right| right.1).collect();
        let memory = known.or_else(|| {
            allowed.first()?;
            // SAFETY: the caller keeps the bytes until it drops the exposures.
            let (_registration, memory) = unsafe { self.expose(lane, window.bytes, &allowed) }?;
            window.exposures.push(Box::new(WindowExposure { _registration, memory, fabric }));
            Some(memory)
        });
        if let Some([address, keys]) = memory.map(RemoteMemory::to_words) {
            descriptions.push(ID, &[window.bytes.len() as u64, address, keys]);
        }
    }

    fn reaches(&mut self, lane: &mut AnyLane, remote: Description, _: Direction, _: usize) -> bool {
        let member = lane.downcast::<VerbsLane>().and_then(|lane| lane.member.as_ref());
        let first = runs(remote).next().zip(member);
        first.is_some_and(|((_, memory), member)| member.fabric().reaches(member.index, &memory))
    }

    /// One transfer needs one registration on each side, so it ends where a run does.
    unsafe fn transfer(&mut self, lane: &mut AnyLane, transfer: &Transfer) -> Moved {
        let (Some(lane), Some(first)) = (lane.downcast::<VerbsLane>(), transfer.pieces.first())
        else {
            return Moved::Refused;
        };
        let run = runs(transfer.remote).find(|(run, _)| run.contains(&first.remote));
        let (Some((run, remote)), Some(member)) = (run, &lane.member) else {
            return Moved::Refused;
        };
        let mut pieces = VecDeque::new();
        for piece in transfer.pieces.iter().take_while(|piece| run.contains(&piece.remote)) {
            let len = piece.len.min((run.end - piece.remote) as usize);
            pieces.push_back(Piece { local: piece.local, remote: piece.remote - run.start, len });
            if len < piece.len || !transfer.is_one_allocation {
                break;
            }
        }
        let len = pieces.iter().map(|piece| piece.len).sum();
        let transfer =
            super::Transfer { id: transfer.id, direction: transfer.direction, remote, pieces };
        // SAFETY: the pieces lie in one allocation, and the caller keeps them for long enough.
        let registered = unsafe { member.fabric().transfer(member.index, transfer) };
        registered.unwrap_or_else(|fault| self.note_copying(lane, fault));
        Moved::Started(len)
    }

    fn epoch(&self, lane: &mut AnyLane) -> u32 {
        lane.downcast::<VerbsLane>().map_or(0, |lane| lane.rc_links)
    }
}
