//! A schedule's sends.

use std::mem::MaybeUninit;
use std::slice;
use std::time::Instant;

use ucr_transports::copy::copy;

use super::middling::{MIDDLING_BYTES, PIECE_BYTES};
use super::{Flight, JOINED_BYTES_IN_MEMORY, Peer, Purpose};
use crate::job::collective::call::{Call, Collective};
use crate::job::collective::communicator::Communicator;
use crate::job::collective::run::Run;
use crate::job::collective::schedule::Transfer;
use crate::job::collective::wire::OVERFLOWED;
use crate::{Result, SendMode};

/// In an alltoall among ranks that take turns, a shorter part is eager.
const CROWD_EAGER_BYTES: usize = 16 << 10;
/// So is a part if one of its length for each rank would come to less than this.
const CROWD_EAGER_TOTAL_BYTES: usize = 1 << 20;

impl Communicator {
    /// False if the step has to be taken again, once the rank is connected.
    #[inline(always)]
    pub(in crate::job::collective) fn send(
        &self,
        run: &mut Run,
        transfer: Transfer,
    ) -> Result<bool> {
        let Transfer { rank, data, whole } = transfer;
        let Some(peer) = self.peers[rank].get() else { return self.connect(run, rank) };
        let number = self.number();
        let tag = peer.tags.data(number) | if run.spoils_others { OVERFLOWED } else { 0 };
        // SAFETY: the schedule writes nothing there until the round's transfers have ended.
        let mut data = Some(unsafe { &*run.bytes(data) });
        if peer.sent_in.replace(number) != number {
            let (call, joined) =
                (self.opening(whole), data.take_if(|it| it.len() <= peer.joined_bytes));
            let joined = joined.unwrap_or_default();
            if !(peer.shares_memory && self.try_open((rank, peer), tag, call, joined)?) {
                self.open(run, (rank, peer), tag, call, joined)?;
            }
        }
        data.map_or(Ok(()), |data| self.send_bare(run, (rank, peer), tag, data)).map(|()| true)
    }

    #[inline(always)]
    fn try_open(&self, to: (usize, &Peer), tag: u64, call: Call, data: &[u8]) -> Result<bool> {
        let mut message = MaybeUninit::<[u8; Call::BYTES + JOINED_BYTES_IN_MEMORY]>::uninit();
        let (start, len) =
            (message.as_mut_ptr().cast::<u8>(), data.len().min(JOINED_BYTES_IN_MEMORY));
        // SAFETY: the call and `len` bytes fit, and the slice covers only what has been written.
        let message = unsafe {
            start.cast::<[u8; Call::BYTES]>().write(call.to_bytes());
            copy(data.as_ptr(), start.add(Call::BYTES), len);
            slice::from_raw_parts(start, Call::BYTES + len)
        };
        self.try_send(to, tag, message)
    }

    /// Sends the call and `data` from a copy that outlasts this step.
    #[inline(never)]
    fn open(
        &self,
        run: &mut Run,
        to: (usize, &Peer),
        tag: u64,
        call: Call,
        data: &[u8],
    ) -> Result<()> {
        let (rank, peer) = to;
        if !peer.shares_memory {
            run.on_network.push(rank);
        }
        let mut message = run.staging.outgoing.pop().unwrap_or_default();
        message.clear();
        message.extend(call.to_bytes().iter().chain(data));
        // SAFETY: the flight keeps the vector until the operation has ended.
        match unsafe { peer.endpoint.start_send(tag, &message, SendMode::Standard) }
            .map_err(|it| self.blame(rank, it))?
        {
            Some(id) => {
                run.flights.push_back(Flight { id, rank, purpose: Purpose::Send(Some(message)) })
            }
            None => run.staging.outgoing.push(message),
        }
        Ok(())
    }

    #[inline(never)]
    fn send_bare(&self, run: &mut Run, to: (usize, &Peer), tag: u64, data: &[u8]) -> Result<()> {
        let (rank, peer) = to;
        if peer.shares_memory && self.is_middling(data.len()) {
            return self.send_middling(run, to, tag, data);
        } else if peer.copies_directly && self.spares_rings(data.len()) {
            return self.start_send(
                run,
                to,
                (tag, SendMode::Synchronous),
                data,
                Purpose::Send(None),
            );
        } else if peer.shares_memory && self.try_send(to, tag, data)? {
            return Ok(());
        }
        self.start_send(run, (rank, peer), (tag, SendMode::Standard), data, Purpose::Send(None))
    }

    #[inline(always)]
    fn try_send(&self, (rank, peer): (usize, &Peer), tag: u64, data: &[u8]) -> Result<bool> {
        peer.endpoint.try_send(tag, data).map_err(|error| self.blame(rank, error))
    }

    fn start_send(
        &self,
        run: &mut Run,
        (rank, peer): (usize, &Peer),
        (tag, mode): (u64, SendMode),
        data: &[u8],
        purpose: Purpose,
    ) -> Result<()> {
        // SAFETY: the data stays as it is until the round's transfers have ended or been given up.
        let id = unsafe { peer.endpoint.start_send(tag, data, mode) };
        let id = id.map_err(|error| self.blame(rank, error))?;
        run.flights.extend(id.map(|id| Flight { id, rank, purpose }));
        Ok(())
    }

    /// Whether data of this length waits for its receive, which then copies it once. The rings of all
    /// pairs of a large crowd would outgrow any cache, and take gigabytes.
    #[inline(always)]
    fn spares_rings(&self, bytes: usize) -> bool {
        bytes >= CROWD_EAGER_BYTES
            && bytes.saturating_mul(self.at.size) >= CROWD_EAGER_TOTAL_BYTES
            && self.at.is_star()
            && matches!(self.call().collective(), Collective::Alltoall | Collective::Alltoallv)
    }

    /// Whether the sender chooses how data of this length travels. In a flat group no round has a second
    /// receive from the same rank, which could take one of its pieces. What an allreduce passes on has
    /// just been written, and does better eagerly. So does all data of ranks that take turns, which need
    /// not wait then for each receiver to get a CPU.
    #[inline(always)]
    fn is_middling(&self, bytes: usize) -> bool {
        MIDDLING_BYTES.contains(&bytes)
            && self.at.is_flat()
            && !self.at.is_crowded()
            && self.call().collective() != Collective::Allreduce
    }

    #[inline(never)]
    fn send_middling(
        &self,
        run: &mut Run,
        to: (usize, &Peer),
        tag: u64,
        data: &[u8],
    ) -> Result<()> {
        let (peer, is_mutual, start) = (to.1, self.call().collective().is_mutual(), Instant::now());
        let chooser = &peer.choosers[usize::from(is_mutual)];
        if peer.copies_directly && chooser.waits() {
            let purpose = Purpose::TimedSend { start, bytes: data.len() };
            return self.start_send(run, to, (tag, SendMode::Synchronous), data, purpose);
        }
        let mut is_timed = true;
        for piece in data.chunks(if is_mutual { data.len() } else { PIECE_BYTES }) {
            if !self.try_send(to, tag, piece)? {
                self.start_send(run, to, (tag, SendMode::Standard), piece, Purpose::Send(None))?;
                is_timed = false;
            }
        }
        if is_timed {
            // The receiver's copy takes longer than this one, of which pieces hide a part. Where data
            // crosses, a wait would also have included the copy of this rank's own part.
            chooser.learn(start.elapsed() * if is_mutual { 11 } else { 7 } / 4, data.len());
        }
        Ok(())
    }
}
