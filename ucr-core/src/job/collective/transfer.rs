//! The data messages of collectives.
//!
//! All ranks make the same calls in the same order, so the next message from a rank is always the
//! one that is due. To prove it, every tag holds the call's number, and the first message of a call
//! from one rank to another starts with the [`Call`]. Short data shares that message.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::slice_from_raw_parts_mut;
use std::slice;
use std::time::Instant;

use ucr_transports::copy::copy;

use super::call::{Call, Collective};
use super::communicator::Communicator;
use super::middling::{Chooser, MIDDLING_BYTES, PIECE_BYTES};
use super::run::Run;
use super::schedule::{Span, Step, Transfer};
use super::wire::{OVERFLOWED, Tags, Topic};
use crate::proto::id::{OpId, Space};
use crate::{Endpoint, ErrorKind, Lane, Received, Result, SendMode, Worker};

/// Up to this many bytes, copying data behind its call costs less than a second message does.
const JOINED_BYTES_IN_MEMORY: usize = 512;
const JOINED_BYTES_ON_NETWORK: usize = 8 << 10;

pub struct Peer {
    pub endpoint: Endpoint,
    /// Those that it receives by.
    tags: Tags,
    /// `try_send` is used only if this is set. Other lanes may hold back the end of a message until
    /// the worker next progresses, which may be long after the collective has returned.
    shares_memory: bool,
    /// Whether `cma` serves it.
    copies_directly: bool,
    /// For data that goes one way, and for data that crosses.
    choosers: [Chooser; 2],
    /// Both ends of a connection have the same.
    joined_bytes: usize,
    /// The numbers of the latest calls in which this rank sent to it, and received from it.
    pub sent_in: Cell<u64>,
    received_in: Cell<u64>,
    /// How much had left for it when the last call's steps had been taken. Later traffic, as of another
    /// group, must not hold that call up.
    pub mark: Cell<u64>,
    /// Room for a call that comes without data.
    call: Cell<[u8; Call::BYTES]>,
}

impl Peer {
    pub fn has_arrived(&self) -> bool {
        self.endpoint.has_arrived(self.mark.get())
    }
}

/// Room for calls and the data that shares their messages.
#[derive(Default)]
pub struct Staging {
    incoming: Vec<u8>,
    outgoing: Vec<Vec<u8>>,
}

/// An operation of the running call.
pub struct Flight {
    pub id: OpId,
    pub rank: usize,
    purpose: Purpose,
}

enum Purpose {
    Connection(Endpoint),
    /// With the copy that it is sent from, if it starts with the call.
    Send(Option<Vec<u8>>),
    TimedSend {
        start: Instant,
        bytes: usize,
    },
    Receive {
        expected: Expected,
        may_time_out: bool,
    },
}

/// What a receive has to get.
#[derive(Clone, Copy)]
enum Expected {
    /// The call, for a part of this length, and then the data if that is joined to it.
    Opening { whole: usize, joined: Option<Span> },
    /// All of this room, or a piece of it.
    Data(*mut [u8]),
}

impl Flight {
    /// What to tell the rank if this takes long. One that is not connected cannot be told.
    pub fn topic(&self) -> Option<Topic> {
        match self.purpose {
            Purpose::Connection(_) => None,
            Purpose::Send(_) | Purpose::TimedSend { .. } => Some(Topic::Sending),
            Purpose::Receive { .. } => Some(Topic::Receiving),
        }
    }

    pub fn give_up(self, worker: &Worker) {
        worker
            .give_up(self.id, matches!(self.purpose, Purpose::Receive { may_time_out: true, .. }));
    }
}

impl Communicator {
    /// False if the step has to be taken again, once the rank is connected.
    #[inline(always)]
    pub(super) fn send(&self, run: &mut Run, transfer: Transfer) -> Result<bool> {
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
            if !(peer.shares_memory && self.try_open(rank, peer, tag, call, joined)?) {
                self.open(run, (rank, peer), tag, call, joined)?;
            }
        }
        data.map_or(Ok(()), |data| self.send_bare(run, (rank, peer), tag, data)).map(|()| true)
    }

    /// The call as a message starts with it.
    #[inline(always)]
    fn opening(&self, whole: usize) -> Call {
        let call = self.call();
        if call.collective().has_private_counts() { call.with_count(whole) } else { call }
    }

    #[inline(always)]
    fn try_open(
        &self,
        rank: usize,
        peer: &Peer,
        tag: u64,
        call: Call,
        data: &[u8],
    ) -> Result<bool> {
        let mut message = MaybeUninit::<[u8; Call::BYTES + JOINED_BYTES_IN_MEMORY]>::uninit();
        let (start, len) =
            (message.as_mut_ptr().cast::<u8>(), data.len().min(JOINED_BYTES_IN_MEMORY));
        // SAFETY: the call and `len` bytes fit, and the slice covers only what has been written.
        let message = unsafe {
            start.cast::<[u8; Call::BYTES]>().write(call.to_bytes());
            copy(data.as_ptr(), start.add(Call::BYTES), len);
            slice::from_raw_parts(start, Call::BYTES + len)
        };
        peer.endpoint.try_send(tag, message).map_err(|error| self.blame(rank, error))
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

    /// Whether the sender chooses how data of this length travels. In a flat group no round has a second
    /// receive from the same rank, which could take one of its pieces. What an allreduce passes on has
    /// just been written, and does better eagerly.
    #[inline(always)]
    fn is_middling(&self, bytes: usize) -> bool {
        MIDDLING_BYTES.contains(&bytes)
            && self.at.is_flat()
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
        let (peer, collective, start) = (to.1, self.call().collective(), Instant::now());
        let (is_mutual, is_crowded) = (collective.is_mutual(), self.at.is_crowded);
        let chooser = &peer.choosers[usize::from(is_mutual)];
        // Among ranks that take turns, a time says little. Those that only send do best by leaving early.
        if peer.copies_directly && if is_crowded { collective.spreads() } else { chooser.waits() } {
            let purpose = Purpose::TimedSend { start, bytes: data.len() };
            return self.start_send(run, to, (tag, SendMode::Synchronous), data, purpose);
        }
        let mut is_timed = true;
        for piece in data.chunks(if is_mutual || is_crowded { data.len() } else { PIECE_BYTES }) {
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

    /// False if the step has to be taken again, once the rank is connected.
    #[inline(always)]
    pub(super) fn receive(&self, run: &mut Run, transfer: Transfer) -> Result<bool> {
        let Transfer { rank, data, whole } = transfer;
        let Some(peer) = self.peers[rank].get() else { return self.connect(run, rank) };
        let (number, room) = (self.number(), run.bytes(data));
        if peer.received_in.replace(number) != number {
            run.has_received = true;
            if !peer.shares_memory {
                run.on_network.push(rank);
            }
            if room.len() <= peer.joined_bytes {
                return self.receive_joined(run, (rank, peer), whole, data).map(|()| true);
            }
            let room = slice_from_raw_parts_mut(peer.call.as_ptr().cast(), Call::BYTES);
            self.receive_bare(run, (rank, peer), room, Expected::Opening { whole, joined: None })?;
        }
        self.receive_bare(run, (rank, peer), room, Expected::Data(room)).map(|()| true)
    }

    /// There is room for one such message, so the next step waits for it.
    #[inline(always)]
    fn receive_joined(
        &self,
        run: &mut Run,
        from: (usize, &Peer),
        whole: usize,
        data: Span,
    ) -> Result<()> {
        let (expected, len) =
            (Expected::Opening { whole, joined: Some(data) }, run.bytes(data).len());
        let incoming = &mut run.staging.incoming;
        if incoming.len() < Call::BYTES + len {
            incoming.resize(Call::BYTES + len, 0);
        }
        let room = slice_from_raw_parts_mut(incoming.as_mut_ptr(), incoming.len());
        let filter = self.mailbox.tags.any_data().from(&from.1.endpoint);
        // SAFETY: it is the vector's memory.
        match unsafe { self.worker.receive_at_once(filter, room, run.blocks) } {
            Some(received) => self.accept(run, from.0, expected, received),
            None => self.post(from, room, expected).map(|flight| run.gate = Some(flight)),
        }
    }

    #[inline(never)]
    fn receive_bare(
        &self,
        run: &mut Run,
        from: (usize, &Peer),
        room: *mut [u8],
        expected: Expected,
    ) -> Result<()> {
        // Messages are judged in their order, so that an error is about the first that differs.
        let is_next = run.flights.back().is_none_or(|it| it.topic() != Some(Topic::Receiving));
        let is_last = !matches!(run.steps_left().get(1), Some(Step::Receive(_)));
        let filter = self.mailbox.tags.any_data().from(&from.1.endpoint);
        // SAFETY: it is the peer's room for a call, or a span that the schedule has set aside.
        let at_once =
            || unsafe { self.worker.receive_at_once(filter, room, run.blocks && is_last) };
        match is_next.then(at_once).flatten() {
            Some(received) => self.accept(run, from.0, expected, received),
            None => self.post(from, room, expected).map(|flight| run.flights.push_back(flight)),
        }
    }

    #[inline(never)]
    fn post(
        &self,
        (rank, peer): (usize, &Peer),
        room: *mut [u8],
        expected: Expected,
    ) -> Result<Flight> {
        let filter = self.mailbox.tags.any_data().from(&peer.endpoint);
        let may_time_out = self.timeout.is_some();
        // SAFETY: the room is left alone, and stays where it is, until the flight has ended.
        let id = unsafe { self.worker.start_receive(filter, room, may_time_out) }?;
        if room.len() > peer.joined_bytes && self.call().collective().is_mutual() {
            self.worker.copy_alone(id);
        }
        Ok(Flight { id, rank, purpose: Purpose::Receive { expected, may_time_out } })
    }

    /// Concludes an operation that is done.
    #[inline(never)]
    pub(super) fn land(&self, run: &mut Run, Flight { id, rank, purpose }: Flight) -> Result<()> {
        let (received, error) = self.worker.conclude(id);
        match (purpose, error) {
            // A peer that has already gone may have sent its messages first, so a failure is left to
            // the transfer to report.
            (Purpose::Connection(endpoint), _) => self.add_peer(rank, &endpoint),
            (Purpose::Send(copy), None) => run.staging.outgoing.extend(copy),
            (Purpose::TimedSend { start, bytes }, None) => {
                let is_mutual = usize::from(self.call().collective().is_mutual());
                self.peers[rank]
                    .get()
                    .inspect(|it| it.choosers[is_mutual].learn(start.elapsed(), bytes));
            }
            (_, Some(error)) if !matches!(error.kind(), ErrorKind::Truncated { .. }) => {
                return Err(self.blame(rank, error));
            }
            // One that was too long still starts with its call, which tells why.
            (Purpose::Receive { expected, .. }, _) => self.accept(run, rank, expected, received)?,
            (_, Some(_)) => return Err(self.malformed(rank)),
        }
        Ok(())
    }

    /// Makes sure that a message is the one that was due, and takes over its mark of overflow.
    #[inline(always)]
    fn accept(
        &self,
        run: &mut Run,
        rank: usize,
        expected: Expected,
        received: Received,
    ) -> Result<()> {
        let is_due = received.tag & !OVERFLOWED == self.mailbox.tags.data(self.number());
        if received.tag & OVERFLOWED != 0 {
            (run.is_spoilt, run.spoils_others) = (true, true);
        }
        let (whole, joined) = match expected {
            Expected::Data(room) if is_due && received.len == room.len() => return Ok(()),
            Expected::Data(room) if is_due && received.len == PIECE_BYTES => {
                return self.receive_rest(run, rank, room);
            }
            Expected::Opening { whole, joined } if received.len >= Call::BYTES => (whole, joined),
            _ => return Err(self.malformed(rank)),
        };
        let staged = &run.staging.incoming;
        let call = Call::from_bytes(match (joined, self.peers[rank].get()) {
            (None, Some(peer)) => peer.call.get(),
            _ => std::array::from_fn(|index| staged[index]),
        });
        let room = run.bytes(joined.unwrap_or(Span::EMPTY));
        if !is_due || call != self.opening(whole) {
            return Err(self.unexpected(rank, received.tag, call, whole));
        } else if received.len != Call::BYTES + room.len() {
            return Err(self.malformed(rank));
        } else if joined.is_some() {
            let data = &staged[Call::BYTES..received.len];
            // SAFETY: the schedule has set the span aside, and it has the length of `data`.
            unsafe { copy(data.as_ptr(), room.cast(), data.len()) };
        }
        Ok(())
    }

    /// Goes on behind a piece that has filled the start of `room`.
    #[inline(never)]
    fn receive_rest(&self, run: &mut Run, rank: usize, room: *mut [u8]) -> Result<()> {
        let may_be_cut =
            self.at.is_flat() && (PIECE_BYTES..=*MIDDLING_BYTES.end()).contains(&room.len());
        let peer =
            self.peers[rank].get().filter(|_| may_be_cut).ok_or_else(|| self.malformed(rank))?;
        let rest = slice_from_raw_parts_mut(
            room.cast::<u8>().wrapping_add(PIECE_BYTES),
            room.len() - PIECE_BYTES,
        );
        self.receive_bare(run, (rank, peer), rest, Expected::Data(rest))
    }

    /// Waits for the connection, so that a rank which sends and exits leaves nothing in a queue.
    #[cold]
    fn connect(&self, run: &mut Run, rank: usize) -> Result<bool> {
        // The round's other handshakes go on meanwhile.
        for step in run.steps_left().iter().take_while(|step| !matches!(step, Step::Wait)) {
            if let Step::Send(transfer) | Step::Receive(transfer) = step {
                _ = self.roster.endpoint(self.job_rank(transfer.rank));
            }
        }
        let endpoint =
            self.roster.endpoint(self.job_rank(rank)).map_err(|it| self.blame(rank, it))?;
        match endpoint.start_connecting() {
            Ok(Some(id)) => {
                run.gate = Some(Flight { id, rank, purpose: Purpose::Connection(endpoint) })
            }
            _ => self.add_peer(rank, &endpoint),
        }
        Ok(false)
    }

    fn add_peer(&self, rank: usize, endpoint: &Endpoint) {
        let lanes = endpoint.lanes();
        let shares_memory = lanes.message == Some(Lane::Mm);
        self.uses_network.update(|before| before || !shares_memory);
        self.peers[rank].get_or_init(|| Peer {
            endpoint: endpoint.in_space(Space::Collective),
            tags: Tags::new(self.members[rank].id),
            shares_memory,
            copies_directly: lanes.bulk.contains(&Lane::Cma),
            joined_bytes: if shares_memory {
                JOINED_BYTES_IN_MEMORY
            } else {
                JOINED_BYTES_ON_NETWORK
            },
            sent_in: Cell::new(0),
            received_in: Cell::new(0),
            choosers: Default::default(),
            mark: Cell::new(0),
            call: Cell::default(),
        });
    }
}
