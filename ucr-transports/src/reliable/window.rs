//! Sequence numbers, credits, acknowledgements and retransmission for one path.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Outbound, Violation};

/// The most packets in flight: one for each bit of [`Packet::beyond`].
pub const MAX_CREDITS: u32 = u32::BITS;
/// Receives that a lossless path needs beyond the credits that it grants. Bare acknowledgements
/// take no credit, and at most three are in flight: one for each half window, and one answer.
pub const SPARE_RECEIVES: u32 = 3;
/// How long an acknowledgement waits for an outgoing packet that can carry it.
const ACK_DELAY: Duration = Duration::from_millis(1);
/// The first retransmission timeout. It doubles up to the last while the peer is silent.
const FIRST_TIMEOUT: Duration = Duration::from_millis(5);
const LAST_TIMEOUT: Duration = Duration::from_secs(1);
/// A packet counts as lost once one that left this many transmissions later has arrived.
const REORDERING: u64 = 3;

/// The header of a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    /// Names the receiving end of the path, and is hard to guess, so that only the peer can send to
    /// that end.
    pub token: u64,
    /// Where in the stream the bytes belong.
    pub position: u64,
    /// This packet's number, if it is [`Self::NUMBERED`].
    pub sequence: u32,
    /// The first number that the sender of this packet still lacks.
    pub expected: u32,
    /// Bit `n` says that packet `expected + n` has arrived.
    pub beyond: u32,
    /// Any of [`Self::NUMBERED`], [`Self::ASKS`] and [`Self::PADDED`].
    pub flags: u32,
}

impl Packet {
    /// Bytes that it takes on the wire.
    pub const LEN: usize = 32;
    /// It has a sequence number and took a credit. Otherwise it is a bare acknowledgement.
    pub const NUMBERED: u32 = 1;
    /// The sender wants an acknowledgement at once.
    pub const ASKS: u32 = 2;
    /// The bytes are filler, which proves that a packet of full size gets through.
    pub const PADDED: u32 = 4;

    /// Whether `flag` is set.
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// The wire form.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let numbers = pair(self.sequence, self.expected);
        let words = [self.token, self.position, numbers, pair(self.beyond, self.flags)];
        let mut bytes = [0; Self::LEN];
        bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// Splits a packet into its header and its bytes.
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = bytes.split_at_checked(Self::LEN)?;
        let [token, position, numbers, bits] =
            header.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        let (sequence, expected) = (numbers as u32, (numbers >> 32) as u32);
        let (beyond, flags) = (bits as u32, (bits >> 32) as u32);
        Some((Self { token, position, sequence, expected, beyond, flags }, rest))
    }
}

/// What one end of a path tells the other before either sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The [`Packet::token`] that packets to this end must carry. Its upper half is also their
    /// first sequence number.
    pub token: u64,
    /// How many numbered packets may be in flight to this end, up to [`MAX_CREDITS`].
    pub credits: u32,
}

#[derive(Debug)]
struct InFlight {
    range: Range<u64>,
    flags: u32,
    /// Which transmission on this path last carried it.
    transmission: u64,
    arrived: bool,
    lost: bool,
}

/// One end of one path.
#[derive(Debug)]
pub struct Window {
    lossy: bool,
    local: Terms,
    remote: Terms,

    in_flight: VecDeque<InFlight>,
    /// The number of the first packet in flight, or else of the next.
    oldest: u32,
    transmissions: u64,
    any_lost: bool,
    /// Flags for a packet that has to go even without bytes.
    ping: Option<u32>,
    timeout: Duration,
    retransmit_at: Option<Instant>,

    expected: u32,
    beyond: u32,
    /// Packets taken since the last acknowledgement.
    owed: u32,
    acknowledge_now: bool,
    acknowledge_at: Option<Instant>,
}

impl Window {
    /// A path that is `lossy` retransmits. On any other, packets arrive once and in order.
    pub fn new(lossy: bool, local: Terms, remote: Terms) -> Self {
        Self {
            lossy,
            local,
            remote,
            in_flight: VecDeque::with_capacity(remote.credits as usize),
            oldest: (remote.token >> 32) as u32,
            transmissions: 0,
            any_lost: false,
            ping: None,
            timeout: FIRST_TIMEOUT,
            retransmit_at: None,
            expected: (local.token >> 32) as u32,
            beyond: 0,
            owed: 0,
            acknowledge_now: false,
            acknowledge_at: None,
        }
    }

    /// Whether a packet is unacknowledged, or about to be.
    pub fn is_waiting(&self) -> bool {
        !self.in_flight.is_empty() || self.ping.is_some()
    }

    /// Whether another numbered packet may go.
    pub fn has_credit(&self) -> bool {
        self.in_flight.len() < self.remote.credits as usize
    }

    /// When [`Self::next`] has something to send even if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.retransmit_at.into_iter().chain(self.acknowledge_at).min()
    }

    /// Makes [`Self::next`] send a numbered packet with `flags`, even if the stream has no bytes
    /// for it.
    pub fn ping(&mut self, flags: u32) {
        self.ping = Some(self.ping.unwrap_or(0) | flags);
    }

    /// Asks the peer to acknowledge at once, unless it was asked already.
    pub fn ask(&mut self) {
        if !self.in_flight.iter().any(|packet| packet.flags & Packet::ASKS != 0) {
            self.ping(Packet::ASKS);
        }
    }

    /// Retransmits now and resets the timeout, for when the peer is known to be running.
    pub fn hurry(&mut self, now: Instant) {
        self.timeout = FIRST_TIMEOUT;
        self.retransmit_at = self.retransmit_at.map(|_| now);
    }

    /// The next packet to send, and which bytes of `stream` it carries: at most `room` new ones.
    pub fn next(
        &mut self,
        stream: &mut Outbound,
        room: usize,
        now: Instant,
    ) -> Option<(Packet, Range<u64>)> {
        let (index, flags) = if let Some(index) = self.first_lost(now) {
            (index, Packet::ASKS)
        } else if self.has_credit() && (self.ping.is_some() || room > 0 && stream.unsent() > 0) {
            let flags = Packet::NUMBERED | self.ping.take().unwrap_or(0);
            let range = if flags & Packet::PADDED == 0 { stream.take(room) } else { 0..0 };
            let (arrived, lost) = (false, false);
            self.in_flight.push_back(InFlight { range, flags, transmission: 0, arrived, lost });
            (self.in_flight.len() - 1, 0)
        } else if self.acknowledge_now || self.acknowledge_at.is_some_and(|due| due <= now) {
            return Some((self.acknowledgement(), 0..0));
        } else {
            return None;
        };
        if self.lossy {
            self.retransmit_at.get_or_insert(now + self.timeout);
        }
        self.transmissions += 1;
        let packet = &mut self.in_flight[index];
        (packet.transmission, packet.lost) = (self.transmissions, false);
        let (range, flags) = (stream.still_kept(&packet.range), packet.flags | flags);
        let sequence = self.oldest.wrapping_add(index as u32);
        Some((Packet { position: range.start, sequence, flags, ..self.acknowledgement() }, range))
    }

    fn first_lost(&mut self, now: Instant) -> Option<usize> {
        if self.retransmit_at.is_some_and(|due| due <= now) {
            // The peer may only be busy, so just the oldest packet is sent again. Its answer shows
            // what else is missing.
            self.timeout = (self.timeout * 2).min(LAST_TIMEOUT);
            self.retransmit_at = None;
            self.transmissions += REORDERING;
            return Some(0);
        }
        if !self.any_lost {
            return None;
        }
        let index = self.in_flight.iter().position(|packet| packet.lost && !packet.arrived);
        self.any_lost = index.is_some();
        index
    }

    fn acknowledgement(&mut self) -> Packet {
        (self.owed, self.acknowledge_now, self.acknowledge_at) = (0, false, None);
        let (token, expected, beyond) = (self.remote.token, self.expected, self.beyond);
        Packet { token, expected, beyond, ..Packet::default() }
    }

    /// Takes note of a packet's header, and says whether it acknowledged anything new. The caller
    /// gives the bytes of every packet that is not padded to its [`Inbound`](super::Inbound).
    pub fn receive(
        &mut self,
        packet: &Packet,
        stream: &mut Outbound,
        now: Instant,
    ) -> Result<bool, Violation> {
        if packet.has(Packet::NUMBERED) {
            self.count(packet, now)?;
        }
        let released = packet.expected.wrapping_sub(self.oldest);
        if released.cast_signed() < 0 {
            return Ok(false);
        }
        let released = released as usize;
        if released > self.in_flight.len() {
            return Err(Violation("it acknowledged packets that were never sent"));
        }
        if released == 0 && packet.beyond == 0 {
            return Ok(false);
        }
        let (mut newest, mut position) = (0, 0);
        for done in self.in_flight.drain(..released) {
            newest = newest.max(done.transmission);
            position = if done.range.is_empty() { position } else { done.range.end };
        }
        self.oldest = packet.expected;
        stream.acknowledge(position)?;
        if self.lossy {
            self.find_losses(packet.beyond, newest);
            if released > 0 {
                self.timeout = FIRST_TIMEOUT;
                self.retransmit_at = self.in_flight.front().map(|_| now + self.timeout);
            }
        }
        Ok(released > 0)
    }

    fn find_losses(&mut self, beyond: u32, mut newest: u64) {
        for (index, packet) in self.in_flight.iter_mut().enumerate() {
            if beyond >> index & 1 == 1 {
                packet.arrived = true;
                newest = newest.max(packet.transmission);
            }
        }
        for packet in &mut self.in_flight {
            packet.lost |= !packet.arrived && packet.transmission + REORDERING <= newest;
            self.any_lost |= packet.lost;
        }
    }

    fn count(&mut self, packet: &Packet, now: Instant) -> Result<(), Violation> {
        let ahead = packet.sequence.wrapping_sub(self.expected);
        if ahead < self.local.credits {
            self.beyond |= 1 << ahead;
            let run = self.beyond.trailing_ones();
            self.beyond = self.beyond.unbounded_shr(run);
            self.expected = self.expected.wrapping_add(run);
            self.owed += run;
        } else if ahead.cast_signed() > 0 {
            return Err(Violation("it sent more packets than it had credits"));
        }
        let disorder = ahead != 0 || self.beyond != 0;
        let half_used = self.owed >= self.local.credits.div_ceil(2);
        self.acknowledge_now |= disorder || half_used || packet.has(Packet::ASKS);
        if self.lossy {
            self.acknowledge_at.get_or_insert(now + ACK_DELAY);
        }
        Ok(())
    }
}
