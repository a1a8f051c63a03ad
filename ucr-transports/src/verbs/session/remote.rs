//! A session's RDMA: showing memory to the peer, and moving bytes to and from the peer's.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Event, Session, Shared};
use crate::verbs::Transport;
use crate::verbs::abi::*;
use crate::verbs::device::Device;
use crate::verbs::fault::{Cause, Fault};
use crate::verbs::label::Label;
use crate::verbs::link::Link;
use crate::verbs::memory::Registration;
use crate::verbs::rdma::{Direction, Ending, Moving, Part, RemoteMemory, Transfer};

/// Parts up to this many bytes are copied through the send queue, which beats registering.
const BOUNCE_LIMIT: usize = 32 << 10;
/// A scattered part is copied too if the range to register is at least this many times as long.
const SPARSENESS: usize = 16;
/// A run is split only so far that each rail gets this many bytes on average.
const LEAST_SHARE: usize = 64 << 10;

/// A transfer of which some parts are still moving.
pub struct Unfinished {
    id: u64,
    parts: usize,
    /// What the other parts have come to.
    ending: Option<Ending>,
}

/// Memory that the peer can read through one rail.
pub struct Shown {
    pub len: usize,
    pub memory: RemoteMemory,
    pub registration: Arc<Registration>,
}

fn remote_memory(link: &Link, registration: &Registration, start: usize) -> RemoteMemory {
    let (address, key) = (registration.translate(start), registration.remote_key());
    RemoteMemory { address, key, domain: link.local.domain }
}

fn reaches(link: &Link, memory: &RemoteMemory) -> bool {
    // The peer's word is not enough: on ud a request's remote address would pass for a pointer.
    let end = link.remote.filter(|_| link.transport() == Transport::Rc);
    end.is_some_and(|end| end.reads > 0 && end.domain == memory.domain)
}

impl Session {
    /// The number that keys for this device have towards the peer.
    pub(super) fn domain_of(&mut self, device: &Device) -> u32 {
        if let Some(&(_, domain)) = self.domains.iter().find(|(serial, _)| *serial == device.serial)
        {
            return domain;
        }
        self.last_domain = self.last_domain.wrapping_add(1).max(1);
        self.domains.push((device.serial, self.last_domain));
        self.last_domain
    }

    /// Makes every key that the peer has been given useless to it, although the keys stay valid for
    /// others. Its links end when it is next served, and later ones have other numbers.
    pub fn disown_keys(&mut self) {
        self.domains.clear();
        let fault = Fault::new(Cause::Failed, "a send was withdrawn whose memory other sends use");
        let exposed = self.links().filter(|link| link.local.reads > 0);
        exposed.for_each(|link| link.note(Err(fault.clone())));
    }

    /// Lets the peer read a run of a message, split over up to `most` rails by their speed. The
    /// result is empty if no link offers RDMA.
    ///
    /// # Safety
    /// The provenance of `bytes` is exposed, and they stay readable while the registrations are kept.
    pub unsafe fn show(
        &mut self,
        bytes: Range<usize>,
        most: usize,
        shared: &Shared,
    ) -> Result<Vec<Shown>, Fault> {
        let count = most.min(bytes.len() / LEAST_SHARE).max(1);
        let rails = self.rails.iter().filter(|link| link.local.reads > 0).take(count);
        let speed = |link: &Link| u128::from(link.plan.path.megabits.max(1));
        let (mut speed_left, mut start) = (rails.clone().map(speed).sum::<u128>(), bytes.start);
        let show = |link: &Link| {
            let share = (bytes.end - start) as u128 * speed(link) / speed_left;
            let part = start..bytes.end.min(start + (share as usize).next_multiple_of(4096));
            (speed_left, start) = (speed_left - speed(link), part.end);
            let (registry, access) = (&shared.ports.adapters.registry, IBV_ACCESS_REMOTE_READ);
            // SAFETY: passed on to the caller.
            let registration = unsafe {
                registry.obtain(&link.device, (part.clone(), false), access, &mut self.effort)
            }?;
            let memory = remote_memory(link, &registration, part.start);
            Ok(Shown { len: part.len(), memory, registration })
        };
        rails.map(show).collect()
    }

    /// Lets the peer move the bytes of a window in the `allowed` directions, through the first rail.
    /// It uses one of the `known` registrations, or else returns a new one for the caller to keep.
    ///
    /// # Safety
    /// The provenance of `bytes` is exposed, and they stay valid for that while a registration lives.
    pub unsafe fn expose<'a>(
        &mut self,
        bytes: Range<usize>,
        allowed: &[Direction],
        mut known: impl Iterator<Item = &'a Registration>,
        shared: &Shared,
    ) -> Result<Option<(RemoteMemory, Option<Registration>)>, Fault> {
        let wanted = !bytes.is_empty() && !allowed.is_empty();
        let Some(link) = self.rails.first().filter(|link| link.local.reads > 0 && wanted) else {
            return Ok(None);
        };
        if let Some(known) = known.find(|it| it.is_on(&link.device) && *it.bytes() == bytes) {
            self.effort.hits += 1;
            return Ok(Some((remote_memory(link, known, bytes.start), None)));
        }
        // Its owner reads a window without waiting for any completion, so the ordering stays strict.
        let access = allowed.iter().fold(0, |access, direction| match direction {
            Direction::Read => access | IBV_ACCESS_REMOTE_READ,
            Direction::Write => access | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        });
        shared.ports.adapters.registry.check_fork(&link.device)?;
        // SAFETY: passed on to the caller.
        let made = unsafe { Registration::new(&link.device, bytes.clone(), access) }?;
        self.effort.registrations += 1;
        Ok(Some((remote_memory(link, &made, bytes.start), Some(made))))
    }

    /// The rails by which `memory` can be reached. Writes take only the first, which orders them
    /// with the stream.
    fn rails_to(
        &self,
        memory: RemoteMemory,
        direction: Direction,
    ) -> impl Iterator<Item = usize> + Clone {
        let count = if direction == Direction::Write { 1 } else { usize::MAX };
        let rails = self.rails.iter().take(count).enumerate();
        rails.filter(move |(_, link)| reaches(link, &memory)).map(|(place, _)| place)
    }

    /// Whether a link in use reaches `memory`.
    pub fn reaches(
        &mut self,
        memory: RemoteMemory,
        direction: Direction,
        shared: &mut Shared,
    ) -> bool {
        if self.rails_to(memory, direction).next().is_some() {
            return true;
        }
        // A key for a further rail can overtake the leader's word that the rail is chosen.
        let is_chosen = |it: &Link| it.plan.rail > 0 && it.received_test && reaches(it, &memory);
        if !self.role.leads && self.trial.as_ref().is_some_and(is_chosen) {
            self.promote(shared);
        }
        self.rails_to(memory, direction).next().is_some()
    }

    /// See [`Fabric::transfer`](crate::verbs::Fabric::transfer).
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn transfer(
        &mut self,
        transfer: Transfer,
        shared: &mut Shared,
    ) -> Result<(), Fault> {
        let Transfer { id, direction, mut parts } = transfer;
        parts.iter_mut().for_each(|part| part.pieces.retain(|piece| piece.len > 0));
        parts.retain(|part| !part.pieces.is_empty());
        if parts.is_empty() || !parts.iter().all(|it| self.reaches(it.remote, direction, shared)) {
            let ending = if parts.is_empty() { Ending::Done } else { Ending::Untouched };
            shared.events.push_back((self.index, Event::Transferred(id, ending)));
            return Ok(());
        }
        let key = self.transfers.insert(Unfinished { id, parts: parts.len(), ending: None });
        let mut result = Ok(());
        for (index, part) in parts.into_iter().enumerate() {
            // The cables of a bond, and the ports of one device, all take the same keys.
            let place = self.rails_to(part.remote, direction).cycle().nth(index).unwrap_or(0);
            let link = &mut self.rails[place];
            let access = u32::from(direction == Direction::Read) * IBV_ACCESS_LOCAL_WRITE;
            let registry = &shared.ports.adapters.registry;
            // SAFETY: only the pieces are used of the span, and the part keeps its registration.
            let registration = span_to_register(&part).map(|span| unsafe {
                registry.obtain(&link.device, span, access, &mut self.effort)
            });
            let registration =
                registration.and_then(|it| it.map_err(|fault| result = Err(fault)).ok());
            // SAFETY: empty pieces are gone, some remain, and the caller answers for their memory.
            unsafe { link.transfers.add(Moving { key, direction, part, registration }) };
        }
        result
    }

    /// Retires a link's requests up to the one in `slot`.
    pub fn complete(&mut self, label: Label, slot: usize, shared: &mut Shared) {
        let mut ended = SmallVec::<[usize; 4]>::new();
        if let Some(link) = self.links().find(|link| link.label == label) {
            link.complete(slot, |key| ended.push(key));
        }
        ended.into_iter().for_each(|key| self.end_part(key, Ending::Done, shared));
    }

    pub(super) fn end_part(&mut self, key: usize, ending: Ending, shared: &mut Shared) {
        let transfer = &mut self.transfers[key];
        let ending = if transfer.ending.is_none_or(|it| it == ending) {
            ending
        } else {
            Ending::Interrupted
        };
        (transfer.parts, transfer.ending) = (transfer.parts - 1, Some(ending));
        if transfer.parts == 0 {
            let id = self.transfers.remove(key).id;
            shared.events.push_back((self.index, Event::Transferred(id, ending)));
        }
    }
}

/// The range that holds a part's local bytes and whether it has gaps, unless copying them is cheaper
/// than registering that.
fn span_to_register(part: &Part) -> Option<(Range<usize>, bool)> {
    let start = part.pieces.iter().map(|piece| piece.local.expose_provenance()).min()?;
    let end = part.pieces.iter().map(|piece| piece.local.addr() + piece.len).max()?;
    let total: usize = part.pieces.iter().map(|piece| piece.len).sum();
    (total > BOUNCE_LIMIT.max((end - start) / SPARSENESS))
        .then_some((start..end, total < end - start))
}
