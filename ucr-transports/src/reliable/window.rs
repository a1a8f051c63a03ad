//! Sequence numbers, credits, acknowledgements and retransmission for one path.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Outbound, Packet, Violation};

/// The most packets in flight: one for each bit in the receiver's record of arrivals.
pub const MAX_CREDITS: u32 = u128::BITS;
/// An acknowledgement follows at most this many packets, so that their sender keeps few bytes.
const ACK_EVERY: u32 = 16;
/// An idle sender goes back to its first credits after this long, well before the
/// receiver gives the rest to others.
const CREDIT_LEASE: Duration = Duration::from_millis(250);
/// How long an acknowledgement waits for an outgoing packet that can carry it.
const ACK_DELAY: Duration = Duration::from_millis(1);
/// The first retransmission timeout. It doubles up to the last while the peer is silent.
const FIRST_TIMEOUT: Duration = Duration::from_millis(5);
const LAST_TIMEOUT: Duration = Duration::from_secs(1);
/// A packet counts as lost once one that left this many transmissions later has arrived.
const REORDERING: u64 = 3;

/// Receives that a lossless path needs beyond the `credits` that it grants. Bare acknowledgements
/// take no credit, and those in flight are the regular ones for one window, and one answer.
pub fn spare_receives(credits: u32) -> u32 {
    credits.div_ceil(ACK_EVERY).max(2) + 1
}

/// What one end of a path tells the other before either sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The [`Packet::token`] that packets to this end must carry. Its upper half is also their
    /// first sequence number.
    pub token: u64,
    /// How many numbered packets may always be in flight to this end.
    pub credits: u32,
    /// Whether it can grant more for a while, up to [`MAX_CREDITS`].
    pub lends: bool,
}

#[derive(Debug)]
struct InFlight {
    range: Range<u64>,
    flags: u16,
    /// Which transmission on this path last carried it.
    transmission: u64,
    arrived: bool,
    lost: bool,
}

/// One end of one path.
#[derive(Debug)]
pub struct Window {
    lossy: bool,
    remote: Terms,

    in_flight: VecDeque<InFlight>,
    /// The number of the first packet in flight, or else of the next.
    oldest: u32,
    transmissions: u64,
    any_lost: bool,
    /// How many packets the peer has allowed in flight, and when it last said so.
    allowed: u32,
    allowed_at: Option<Instant>,
    /// Flags for a packet that has to go even without bytes.
    ping: Option<u16>,
    /// A padded packet has to follow that one.
    owes_test: bool,
    timeout: Duration,
    retransmit_at: Option<Instant>,

    expected: u32,
    beyond: u128,
    granted: u32,
    peer_is_starved: bool,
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
            remote,
            in_flight: VecDeque::new(),
            oldest: (remote.token >> 32) as u32,
            transmissions: 0,
            any_lost: false,
            allowed: remote.credits,
            allowed_at: None,
            ping: None,
            owes_test: false,
            timeout: FIRST_TIMEOUT,
            retransmit_at: None,
            expected: (local.token >> 32) as u32,
            beyond: 0,
            granted: local.credits,
            peer_is_starved: false,
            owed: 0,
            acknowledge_now: false,
            acknowledge_at: None,
        }
    }

    /// Whether a packet is unacknowledged, or about to be.
    pub fn is_waiting(&self) -> bool {
        !self.in_flight.is_empty() || self.ping.is_some() || self.owes_test
    }

    /// Whether another numbered packet may go.
    pub fn has_credit(&self) -> bool {
        self.in_flight.len() < self.allowed as usize
    }

    /// Whether the peer has run out of credits since the last call.
    pub fn take_demand(&mut self) -> bool {
        std::mem::take(&mut self.peer_is_starved)
    }

    /// Sets the credits that the following packets give the peer. Only an end that lends may call it.
    pub fn grant(&mut self, credits: u32) {
        self.acknowledge_now |= credits > self.granted;
        self.granted = credits;
    }

    /// When [`Self::next`] has something to send even if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.retransmit_at.into_iter().chain(self.acknowledge_at).min()
    }

    /// Makes [`Self::next`] send a numbered packet with `flags`, even if the stream has no bytes
    /// for it.
    pub fn ping(&mut self, flags: u16) {
        self.ping = Some(self.ping.unwrap_or(0) | flags);
    }

    /// Makes [`Self::next`] send a [padded](Packet::PADDED) packet.
    pub fn test(&mut self) {
        self.owes_test = true;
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
        if self.in_flight.is_empty()
            && self.allowed_at.take_if(|then| now > *then + CREDIT_LEASE).is_some()
        {
            self.allowed = self.remote.credits;
        }
        let has_news = self.ping.is_some() || self.owes_test || room > 0 && stream.unsent() > 0;
        let (index, flags) = if let Some(index) = self.first_lost(now) {
            (index, Packet::ASKS)
        } else if self.has_credit() && has_news {
            let test =
                || std::mem::take(&mut self.owes_test).then_some(Packet::PADDED | Packet::ASKS);
            let flags = Packet::NUMBERED | self.ping.take().or_else(test).unwrap_or(0);
            let range = if flags & Packet::PADDED == 0 { stream.take(room) } else { 0..0 };
            let (arrived, lost) = (false, false);
            self.in_flight.push_back(InFlight { range, flags, transmission: 0, arrived, lost });
            (self.in_flight.len() - 1, self.hunger())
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

    /// The flags by which a packet that has taken the last credit asks for more.
    fn hunger(&self) -> u16 {
        match (self.remote.lends && !self.has_credit(), self.allowed == self.remote.credits) {
            (false, _) => 0,
            (true, false) => Packet::STARVED,
            // A lease may have ended, and the peer be waiting for half of a larger window.
            (true, true) => Packet::STARVED | Packet::ASKS,
        }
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
        let (token, expected) = (self.remote.token, self.expected);
        let (beyond, credits) = (self.beyond as u32, self.granted as u16);
        Packet { token, expected, beyond, credits, ..Packet::default() }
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
        if self.remote.lends {
            self.allowed = u32::from(packet.credits).clamp(self.remote.credits, MAX_CREDITS);
            self.allowed_at = Some(now);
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
        // A header says nothing of the packets after these.
        let reported = ..self.in_flight.len().min(u32::BITS as usize);
        for (index, packet) in self.in_flight.range_mut(reported).enumerate() {
            if beyond >> index & 1 == 1 {
                packet.arrived = true;
                newest = newest.max(packet.transmission);
            }
        }
        for packet in self.in_flight.range_mut(reported) {
            packet.lost |= !packet.arrived && packet.transmission + REORDERING <= newest;
            self.any_lost |= packet.lost;
        }
    }

    fn count(&mut self, packet: &Packet, now: Instant) -> Result<(), Violation> {
        let ahead = packet.sequence.wrapping_sub(self.expected);
        if ahead < MAX_CREDITS {
            self.beyond |= 1 << ahead;
            let run = self.beyond.trailing_ones();
            self.beyond = self.beyond.unbounded_shr(run);
            self.expected = self.expected.wrapping_add(run);
            self.owed += run;
        } else if ahead.cast_signed() > 0 {
            return Err(Violation("it sent more packets than it had credits"));
        }
        let disorder = ahead != 0 || self.beyond != 0;
        let is_due = self.owed >= self.granted.div_ceil(2).min(ACK_EVERY);
        self.acknowledge_now |= disorder || is_due || packet.has(Packet::ASKS);
        self.peer_is_starved |= packet.has(Packet::STARVED);
        if self.lossy {
            self.acknowledge_at.get_or_insert(now + ACK_DELAY);
        }
        Ok(())
    }
}
