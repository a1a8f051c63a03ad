//! The fabric's RDMA calls: exposing memory to a peer, and moving bytes to and from the peer's.

use std::sync::Arc;
use std::time::Instant;

use super::Fabric;
use crate::verbs::abi::*;
use crate::verbs::device::Device;
use crate::verbs::fault::{Cause, Fault};
use crate::verbs::library::ForkStatus;
use crate::verbs::memory::Registration;
use crate::verbs::rdma::{Direction, Ending, RemoteMemory, Transfer};
use crate::verbs::session::Event;

/// Transfers up to this many bytes are copied through the send queue, which beats registering.
const BOUNCE_LIMIT: usize = 32 << 10;
/// A scattered transfer is copied too if the range to register is at least this many times as long.
const SPARSENESS: usize = 16;

impl Fabric {
    /// Lets a peer move the `len` bytes at `start` in the `allowed` directions. `Ok(None)` if its
    /// link offers no RDMA.
    ///
    /// # Safety
    /// The memory stays valid for that until the registration is dropped.
    pub unsafe fn expose(
        &mut self,
        peer: usize,
        start: *mut u8,
        len: usize,
        allowed: &[Direction],
    ) -> Result<Option<(Registration, RemoteMemory)>, Fault> {
        let link =
            self.sessions[peer].active.as_ref().filter(|link| link.local.reads > 0 && len > 0);
        let Some(domain) = link.map(|link| link.local.domain) else { return Ok(None) };
        let access = allowed.iter().fold(0, |access, direction| match direction {
            Direction::Read => access | IBV_ACCESS_REMOTE_READ,
            Direction::Write => access | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        });
        let device = self.device_for_pages(domain)?;
        // SAFETY: the caller's promise.
        let (registration, address) =
            unsafe { Registration::at_random_address(device, start, len, access) }?;
        let key = registration.remote_key();
        Ok(Some((registration, RemoteMemory { address, key, domain })))
    }

    /// Whether the port on which `memory` was exposed is still open.
    pub fn still_exposes(&self, memory: &RemoteMemory) -> bool {
        self.shared
            .ports
            .open
            .iter()
            .any(|port| port.domain == memory.domain && port.fault.is_none())
    }

    /// Whether `memory`, exposed to some peer, is valid for this one as well.
    pub fn is_exposed_to(&self, peer: usize, memory: &RemoteMemory) -> bool {
        let link = self.sessions[peer].active.as_ref();
        link.is_some_and(|link| link.local.reads > 0 && link.local.domain == memory.domain)
    }

    /// The device with which to register the application's memory, if that is safe.
    fn device_for_pages(&mut self, domain: u32) -> Result<&Arc<Device>, Fault> {
        let gone = || Fault::new(Cause::NoDevice, "the port was closed");
        let asked = self.shared.ports.settings.fork_init;
        let device = self.shared.ports.find(domain).ok_or_else(gone)?.device();
        // After `ibv_fork_init`, whoever called it, a child lacks every page that is registered.
        let status = || match device.library.fork_status() {
            Some(ForkStatus::Unneeded) => true,
            Some(ForkStatus::Disabled) => false,
            Some(ForkStatus::Enabled) | None => asked,
        };
        if !*self.fork_safe.get_or_insert_with(status) {
            let reason = "registering the application's memory could break fork on this system";
            return Err(Fault::new(Cause::ForkUnsafe, reason));
        }
        Ok(device)
    }

    /// Whether the peer's present link reaches `memory`.
    pub fn reaches(&self, peer: usize, memory: &RemoteMemory) -> bool {
        let end = self.sessions[peer].active.as_ref().and_then(|link| link.remote);
        end.is_some_and(|end| end.reads > 0 && end.domain == memory.domain)
    }

    /// Starts a transfer, which ends in [`Event::Transferred`]. An error says that its memory could
    /// not be registered: it goes ahead all the same, through bounce buffers.
    ///
    /// # Safety
    /// The pieces stay valid, and for a read writable, until that event or [`Self::detach`], on
    /// whichever thread has the fabric.
    pub unsafe fn transfer(&mut self, peer: usize, mut transfer: Transfer) -> Result<(), Fault> {
        transfer.pieces.retain(|piece| piece.len > 0);
        let pieces = || transfer.pieces.iter();
        let (start, reaches) =
            (pieces().map(|p| p.local).min(), self.reaches(peer, &transfer.remote));
        let (Some(start), Some(link), true) = (start, &self.sessions[peer].active, reaches) else {
            let ending = if start.is_none() { Ending::Done } else { Ending::Untouched };
            self.shared.events.push_back((peer, Event::Transferred(transfer.id, ending)));
            return Ok(());
        };
        let span = pieces().map(|p| p.local.addr() + p.len - start.addr()).max().unwrap_or(0);
        let total: usize = pieces().map(|piece| piece.len).sum();
        let access = u32::from(transfer.direction == Direction::Read) * IBV_ACCESS_LOCAL_WRITE;
        let (domain, worthwhile) = (link.local.domain, total > BOUNCE_LIMIT.max(span / SPARSENESS));
        // SAFETY: the span lies in the pieces' allocation, and the registration ends with the transfer.
        let registration = worthwhile.then(|| unsafe {
            Registration::new(self.device_for_pages(domain)?, start, span, access)
        });
        let (registration, result) = match registration.transpose() {
            Ok(registration) => (registration, Ok(())),
            Err(fault) => (None, Err(fault)),
        };
        if let Some(link) = &mut self.sessions[peer].active {
            // SAFETY: empty pieces are gone, some remain, and the caller answers for their memory.
            unsafe { link.transfers.add(transfer, registration) };
        }
        self.shared.now = Instant::now();
        self.serve(peer);
        result
    }
}
