//! RDMA as a bulk method, which works beside a [`VerbsLane`] while that has an rc link.

use std::ops::Range;
use std::sync::Arc;

use super::lane::{Happened, VerbsLane};
use super::{Fault, Part, Registration, RemoteMemory};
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
/// which it ends, and its [`RemoteMemory`]. A sender splits a message over rails by describing it as
/// several runs.
#[derive(Default)]
pub struct Rdma {
    has_told_of_copying: bool,
    has_told_of_cache: bool,
}

/// The exposure of a message. That of a window is one [`Registration`].
type Lease = Vec<Arc<Registration>>;

/// The described runs, each with the offsets that it covers.
fn runs(remote: Description) -> impl Iterator<Item = (Range<u64>, RemoteMemory)> {
    (0..MOST_RUNS).scan(0, move |start, index| {
        let [end, address, keys] = remote.words(3 * index)?;
        Some((std::mem::replace(start, end)..end, RemoteMemory::from_words([address, keys])?))
    })
}

fn addresses(bytes: *mut [u8]) -> Range<usize> {
    bytes.expose_provenance()..bytes.addr() + bytes.len()
}

/// As many bytes from the front of a transfer as the description covers and [`MOST_RUNS`] parts hold.
fn parts(transfer: &Transfer) -> Vec<Part> {
    let (mut parts, mut last_run) = (Vec::<Part>::new(), None);
    for &(mut rest) in transfer.pieces {
        while rest.len > 0 {
            let found = runs(transfer.remote).find(|(run, _)| run.contains(&rest.remote));
            let Some((run, remote)) = found else { return parts };
            let len = rest.len.min((run.end - rest.remote) as usize);
            let piece = Piece { local: rest.local, remote: rest.remote - run.start, len };
            let joins =
                last_run.replace(run.start) == Some(run.start) && transfer.is_one_allocation;
            let is_full = parts.len() == MOST_RUNS;
            match parts.last_mut().filter(|_| joins) {
                Some(part) => part.pieces.push_back(piece),
                None if is_full => return parts,
                None => parts.push(Part { remote, pieces: [piece].into() }),
            }
            let (local, remote) = (rest.local.wrapping_add(len), rest.remote + len as u64);
            rest = Piece { local, remote, len: rest.len - len };
        }
    }
    parts
}

impl Rdma {
    /// Tells once of each thing that has made an attempt to register slower, or made it fail.
    fn note<T>(&mut self, lane: &mut VerbsLane, result: Result<T, Fault>) -> Option<T> {
        let member = lane.member.as_ref().filter(|_| !self.has_told_of_cache);
        let uncached =
            member.and_then(|it| it.with(|_, it| it.ports.adapters.registry.cache_fault()));
        if let Some((fault, is_first)) = uncached {
            self.has_told_of_cache = true;
            lane.notify(Happened::Uncached(fault, is_first));
        }
        let note_copying = |fault| {
            if !std::mem::replace(&mut self.has_told_of_copying, true) {
                lane.notify(Happened::Copying(fault));
            }
        };
        result.map_err(note_copying).ok()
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
        let (mut lease, mut words) = (Lease::new(), Vec::new());
        for &run in runs {
            // SAFETY: the caller keeps the run until it drops the lease.
            let shown = lane.member.as_ref()?.with(|session, shared| unsafe {
                session.show(addresses(run), MOST_RUNS / runs.len(), shared)
            });
            for shown in self.note(lane, shown).filter(|shown| !shown.is_empty())? {
                end += shown.len as u64;
                words.extend([end].into_iter().chain(shown.memory.to_words()));
                lease.push(shown.registration);
            }
        }
        descriptions.push(ID, &words);
        Some(Box::new(lease))
    }

    /// Peers on one device share a registration, whichever worker they belong to.
    unsafe fn describe_window(
        &mut self,
        lane: &mut AnyLane,
        window: WindowMemory,
        descriptions: &mut Descriptions,
    ) {
        let Some(lane) = lane.downcast::<VerbsLane>() else { return };
        let Some(member) = &lane.member else { return };
        window.exposures.retain(|it| !it.downcast_ref().is_some_and(Registration::is_stale));
        let known = window.exposures.iter().filter_map(|it| it.downcast_ref());
        let rights = [(window.readable, Direction::Read), (window.writable, Direction::Write)];
        let allowed: Vec<_> = rights.iter().filter(|right| right.0).map(|right| right.1).collect();
        // SAFETY: the caller keeps the bytes until it drops the exposures.
        let exposed = member.with(|session, shared| unsafe {
            session.expose(addresses(window.bytes), &allowed, known, shared)
        });
        if let Some((memory, made)) = self.note(lane, exposed).flatten() {
            window.exposures.extend(made.map(|it| Box::new(it) as Exposure));
            let [address, keys] = memory.to_words();
            descriptions.push(ID, &[window.bytes.len() as u64, address, keys]);
        }
    }

    fn reaches(
        &mut self,
        lane: &mut AnyLane,
        remote: Description,
        way: Direction,
        _: usize,
    ) -> bool {
        let member = lane.downcast::<VerbsLane>().and_then(|lane| lane.member.as_ref());
        member.filter(|_| runs(remote).next().is_some()).is_some_and(|member| {
            member.with(|session, shared| {
                runs(remote).all(|(_, it)| session.reaches(it, way, shared))
            })
        })
    }

    unsafe fn transfer(&mut self, lane: &mut AnyLane, transfer: &Transfer) -> Moved {
        let Some(lane) = lane.downcast::<VerbsLane>() else { return Moved::Refused };
        let parts = parts(transfer);
        let len = parts.iter().flat_map(|part| &part.pieces).map(|piece| piece.len).sum();
        let (Some(member), 1..) = (&lane.member, len) else { return Moved::Refused };
        let transfer = super::Transfer { id: transfer.id, direction: transfer.direction, parts };
        // SAFETY: each part lies in one allocation, and the caller keeps them for long enough.
        let registered = unsafe { member.fabric().transfer(member.index, transfer) };
        self.note(lane, registered);
        Moved::Started(len)
    }

    fn revoke(&mut self, lane: &mut AnyLane, exposure: &mut Exposure) {
        let member = lane.downcast::<VerbsLane>().and_then(|lane| lane.member.as_ref());
        if let (Some(member), Some(lease)) = (member, exposure.downcast_mut::<Lease>()) {
            member.fabric().revoke(member.index, std::mem::take(lease));
        }
    }

    fn epoch(&self, lane: &mut AnyLane) -> u32 {
        lane.downcast::<VerbsLane>().map_or(0, |lane| lane.rc_links)
    }
}
