//! The cma bulk method, which works beside an mm lane.

use rustix::io::Errno;

use super::gate::Gate;
use super::process::{MOST_RANGES, Process, Range};
use crate::bulk::{
    Bulk, Chunk, Costs, Description, Descriptions, Direction, Exposure, Invitation, MOST_SHARED,
    Moved, Piece, SharedCopy, Transfer, WindowMemory,
};
use crate::copy::prefetch_for_write;
use crate::lane::{AnyLane, Event};
use crate::mm::{self, MmLane, Offer};

const ID: u8 = 3;
/// The kernel pins the pages of each run by itself, so shorter runs are quicker in frames.
const LEAST_MEAN_RUN_BYTES: usize = 4 << 10;

/// What the trials at wire-up have shown.
#[derive(Clone, Copy, Debug)]
pub struct Rights {
    /// The peer, if this side can read it.
    pub process: Option<Process>,
    /// This side can write it too.
    pub writes: bool,
    /// The peer can write this process.
    pub peer_writes: bool,
}

/// The notice that a direction which worked at wire-up has failed.
#[derive(Clone, Copy, Debug)]
pub struct Revoked {
    /// What the call returned.
    pub errno: Errno,
    /// It is the first direction to fail.
    pub is_first: bool,
    /// Messages to this side can still be copied in one of the directions.
    pub still_receives: bool,
}

/// What a description says. Its first word is the count of withdrawals.
enum Source {
    /// An address.
    Run(u64),
    /// The address and the length of a list in the peer's memory. Each entry is the offset at which a
    /// run ends, and its address.
    List(u64, u64),
    /// An address, and the address and the value of the window's stamp.
    Window(u64, u64, u64),
}

impl Source {
    fn of(remote: Description) -> Option<Self> {
        let window = remote.words(1).map(|[start, at, stamp]| Self::Window(start, at, stamp));
        let list = || remote.words(1).map(|[list, len]| Self::List(list, len));
        window.or_else(list).or_else(|| remote.words(1).map(|[start]| Self::Run(start)))
    }
}

/// Reads the peer's memory, and shares the copying of long messages with it.
pub struct CmaCopy {
    process: Option<Process>,
    reads: bool,
    writes: bool,
    peer_writes: bool,
    has_warned: bool,
    /// What the peer's writes pass through. It is made at the first invitation.
    gate: Option<Gate>,
    /// The writes that this side has made through the peer's gate.
    written: u64,
    /// One bit for each claim that is open.
    claims: u64,
    /// The last offer of each claim.
    tickets: [u32; MOST_SHARED],
    /// Where in its list the last read from scattered memory ended: the list's address and an index.
    list_cursor: (u64, u64),
}

impl CmaCopy {
    /// For a peer of which at least one side can read the other.
    pub fn new(Rights { process, writes, peer_writes }: Rights) -> Self {
        Self {
            process,
            reads: process.is_some(),
            writes,
            peer_writes,
            has_warned: false,
            gate: None,
            written: 0,
            claims: 0,
            tickets: [0; _],
            list_cursor: (0, 0),
        }
    }

    #[cold]
    fn revoke(&mut self, lane: &mut AnyLane, errno: Errno, right: fn(&mut Self) -> &mut bool) {
        // The socket is about to report a peer that has died, or has ended the connection.
        let has_ended = errno == Errno::SRCH || lane.has_stopped_there();
        if std::mem::take(right(self))
            && let (false, Some(lane)) = (has_ended, lane.downcast::<MmLane>())
        {
            let is_first = !std::mem::replace(&mut self.has_warned, true);
            let notice =
                Revoked { errno, is_first, still_receives: self.reads || self.peer_writes };
            lane.events.push_back(Event::Notice(Box::new(notice)));
        }
    }

    /// The peer's ranges that hold up to `len` bytes of a list's message from `offset` on.
    fn look_up(
        &mut self,
        process: Process,
        (list, count): (u64, u64),
        (offset, len): (u64, usize),
    ) -> Result<Vec<Range>, Errno> {
        let read = |first: u64| {
            let mut entries =
                vec![[0_u64; 2]; count.saturating_sub(first).min(MOST_RANGES as _) as _];
            let local = Range::of(entries.as_mut_ptr().cast(), size_of_val(&entries[..]));
            let remote = list.wrapping_add(first.wrapping_mul(16));
            // SAFETY: any bytes are a valid entry.
            unsafe { process.read_run(local, remote) }.map(|()| entries)
        };
        // A transfer mostly goes on where the last one ended. The entry before tells where a run starts.
        let mut first =
            if self.list_cursor.0 == list && offset > 0 { self.list_cursor.1 } else { 0 };
        let mut entries = read(first)?;
        if first > 0 && entries.first().is_none_or(|&[end, _]| end > offset) {
            (first, entries) = (0, read(0)?);
        }
        // The list is the peer's, so it is followed only while it makes headway.
        while let Some(&[end, _]) = entries.last().filter(|&&[end, _]| end <= offset) {
            first += entries.len() as u64 - 1;
            entries = read(first)?;
            if entries.last().is_none_or(|&[next, _]| next <= end) || first > offset {
                return Err(Errno::FAULT);
            }
        }
        let (mut ranges, mut start, limit) = (Vec::new(), 0, offset + len as u64);
        for (index, &[end, address]) in (first..).zip(&entries) {
            let (from, to) = (start.max(offset), end.min(limit));
            if from < to {
                let address = address.wrapping_add(from - start);
                ranges.push(Range { address, len: (to - from) as usize });
            }
            if end <= limit {
                self.list_cursor = (list, index);
            }
            start = start.max(end);
        }
        Ok(ranges)
    }

    /// # Safety
    /// The pieces must be writable.
    unsafe fn read(&mut self, source: &Source, pieces: &[Piece]) -> Result<usize, Errno> {
        let mut process = self.process.filter(|_| self.reads).ok_or(Errno::SRCH)?;
        if let Source::Window(_, beacon, cookie) = *source {
            // The stamp serves as the beacon, so a read of a revoked window fails.
            process = Process { beacon, cookie, ..process };
        }
        let here = |it: &Piece| Range::of(it.local, it.len);
        let there =
            |start: u64, it: &Piece| Range { address: start.wrapping_add(it.remote), len: it.len };
        let pieces = &pieces[..pieces.len().min(MOST_RANGES)];
        let remote: Vec<_> = match (source, pieces) {
            (
                &(Source::Run(start) | Source::Window(start, ..)),
                [piece @ Piece { len: 1.., .. }],
            ) => {
                // SAFETY: passed on to the caller.
                return unsafe { process.read_run(here(piece), there(start, piece).address) }
                    .map(|()| piece.len);
            }
            (&(Source::Run(start) | Source::Window(start, ..)), _) => {
                pieces.iter().map(|piece| there(start, piece)).collect()
            }
            // The pieces of a message follow each other.
            (&Source::List(list, count), _) => {
                let wanted = (pieces[0].remote, pieces.iter().map(|piece| piece.len).sum());
                self.look_up(process, (list, count), wanted)?
            }
        };
        let local: Vec<_> = pieces.iter().map(here).collect();
        let len = remote.iter().map(|range| range.len).sum();
        // SAFETY: passed on to the caller.
        unsafe { process.read(&local, &remote) }?;
        if len == 0 { Err(Errno::FAULT) } else { Ok(len) }
    }
}

impl Bulk for CmaCopy {
    fn costs(&self) -> Costs {
        // Below the first size, frames beat a system call. From the second, two system calls on two
        // cores beat one.
        let (from_bytes, shared_from_bytes) = (4 << 10, 32 << 10);
        Costs { id: ID, from_bytes, shared_from_bytes, chunks: 2, varies: true, ..Costs::default() }
    }

    unsafe fn describe(
        &mut self,
        lane: &mut AnyLane,
        runs: &[*mut [u8]],
        descriptions: &mut Descriptions,
    ) -> Option<Exposure> {
        let segment = &lane.downcast::<MmLane>()?.segment;
        let withdrawals = segment.own_status().withdrawals();
        if let [run] = runs {
            // A message that travels alone gets the first claim, which is here by then.
            prefetch_for_write(segment.claim(false, 0));
            descriptions.push(ID, &[withdrawals, run.expose_provenance() as u64]);
            return None;
        }
        let entry = |end: &mut usize, run: &*mut [u8]| {
            *end += run.len();
            Some([*end as u64, run.expose_provenance() as u64])
        };
        let list: Vec<[u64; 2]> = runs.iter().scan(0, entry).collect();
        list.last().filter(|&&[len, _]| len as usize / list.len() >= LEAST_MEAN_RUN_BYTES)?;
        let address = list.as_ptr().expose_provenance() as u64;
        descriptions.push(ID, &[withdrawals, address, list.len() as u64]);
        Some(Box::new(list))
    }

    unsafe fn describe_window(
        &mut self,
        _: &mut AnyLane,
        window: WindowMemory,
        descriptions: &mut Descriptions,
    ) {
        if window.readable {
            let start = window.bytes.expose_provenance() as u64;
            descriptions.push(ID, &[0, start, window.stamp_address, window.stamp]);
        }
    }

    /// A write could not be tied to a window's stamp, so it would outlast a revocation.
    fn reaches(&mut self, _: &mut AnyLane, _: Description, way: Direction, _: usize) -> bool {
        self.reads && way == Direction::Read
    }

    unsafe fn transfer(&mut self, lane: &mut AnyLane, transfer: &Transfer) -> Moved {
        let Some(source) = Source::of(transfer.remote) else { return Moved::Refused };
        // SAFETY: passed on to the caller.
        match (unsafe { self.read(&source, transfer.pieces) }, source) {
            (Ok(_), Source::Window(..)) if lane.has_stopped_there() => {}
            (Ok(len), _) => return Moved::Done(len),
            // A revoked window faults or shows another stamp, and so may a withdrawn message.
            (Err(Errno::FAULT | Errno::SRCH), Source::Window(..)) => {}
            (Err(_), Source::Run(_) | Source::List(..))
                if !self.is_intact(lane, transfer.remote) => {}
            (Err(errno), _) => self.revoke(lane, errno, |cma| &mut cma.reads),
        }
        Moved::Refused
    }

    fn withdraw(&mut self, lane: &mut AnyLane) {
        mm::bulk::withdraw(lane);
    }

    fn is_intact(&self, lane: &mut AnyLane, remote: Description) -> bool {
        mm::bulk::is_intact(lane, remote)
    }

    fn shared_copy(&mut self) -> Option<&mut dyn SharedCopy> {
        Some(self)
    }
}

/// An invitation is the target's address, a claim's index and its offer, and the gate's address.
fn claim_of(Invitation([_, word, _]): Invitation) -> (usize, Offer) {
    let chunks = u16::from((word >> 8) as u8)..(word >> 16) as u16;
    (usize::from(word as u8), Offer { ticket: (word >> 32) as u32, chunks })
}

impl SharedCopy for CmaCopy {
    fn may_invite(&self) -> bool {
        self.peer_writes
    }

    unsafe fn invite(
        &mut self,
        lane: &mut AnyLane,
        target: *mut u8,
        chunks: std::ops::Range<u16>,
    ) -> Option<Invitation> {
        let first = u8::try_from(chunks.start).ok()?;
        let segment = &lane.downcast::<MmLane>().filter(|_| self.claims != u64::MAX)?.segment;
        if self.gate.is_none() {
            segment.reserve_claims().ok()?;
            self.gate = Gate::new(getrandom::u64().ok()?).ok();
        }
        let (gate, index) = (self.gate.as_ref()?.address(), self.claims.trailing_ones());
        self.claims |= 1 << index;
        let ticket = &mut self.tickets[index as usize];
        *ticket = ticket.wrapping_add(1);
        let offer = u64::from(first) | u64::from(chunks.end) << 8 | u64::from(*ticket) << 24;
        let claim = u64::from(index) | offer << 8;
        Some(Invitation([target.expose_provenance() as u64, claim, gate]))
    }

    fn take_front(&mut self, lane: &mut AnyLane, invitation: Invitation) -> bool {
        let (index, offer) = claim_of(invitation);
        lane.downcast::<MmLane>().is_some_and(|it| it.segment.claim(true, index).take_front(&offer))
    }

    fn close(&mut self, lane: &mut AnyLane, invitation: Invitation) -> u16 {
        let (index, offer) = claim_of(invitation);
        let first =
            lane.downcast::<MmLane>().map_or(0, |it| it.segment.claim(true, index).close(&offer));
        self.gate
            .iter_mut()
            .for_each(|gate| gate.allow(offer.chunks.end.saturating_sub(first).into()));
        self.claims &= !(1 << index);
        first
    }

    fn take_back(&mut self, lane: &mut AnyLane, invitation: Invitation) -> Option<u16> {
        let ((index, offer), lane) = (claim_of(invitation), lane.downcast::<MmLane>());
        lane.filter(|_| self.writes)?.segment.claim(false, index).take_back(&offer)
    }

    unsafe fn write<'a>(&mut self, lane: &mut AnyLane, chunks: &[Chunk<'a>]) -> Result<(), u32> {
        let Some(Invitation([.., gate])) = chunks.first().map(|it| it.invitation) else {
            return Ok(());
        };
        // The gate counts chunks, so one call takes the number of its last.
        self.written += chunks.len() as u64;
        let gate = (gate, self.written);
        let piece = |it: &Chunk<'a>| (it.invitation.0[0].wrapping_add(it.offset as u64), it.data);
        // SAFETY: passed on to the caller.
        let write = |process: Process| unsafe { process.write(gate, chunks.iter().map(piece)) };
        self.process.map_or(Err(Errno::SRCH), write).map_err(|errno| {
            self.revoke(lane, errno, |cma| &mut cma.writes);
            errno.raw_os_error() as u32
        })
    }

    fn on_failed_write(&mut self, lane: &mut AnyLane, code: u32) {
        let errno = Errno::from_raw_os_error(code.clamp(1, 4095) as i32);
        self.revoke(lane, errno, |cma| &mut cma.peer_writes);
    }

    fn shut_out(&mut self, is_gone: bool) -> bool {
        let Some(gate) = &mut self.gate else { return true };
        if is_gone {
            gate.expect_no_more();
        }
        gate.shut()
    }
}
