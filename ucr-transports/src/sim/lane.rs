//! The scripted lane: a ring of whole frames, or a stream of bytes that is cut anywhere.

use super::{Link, State};
use crate::deframer::Deframer;
use crate::frame::{Frame, Header, Sent};
use crate::lane::{Event, Fetched, Lane, Limits, Violation};

pub(super) struct SimLane {
    link: Link,
    side: usize,
    limits: Limits,
    input: Deframer,
    staged: Option<Vec<u8>>,
}

impl SimLane {
    pub fn new(link: Link, side: usize) -> Self {
        let limits = link.0.lock().habits.limits;
        Self { link, side, limits, input: Deframer::default(), staged: None }
    }
}

impl State {
    /// Hands the kernel as much of a side's backlog as it takes, and tells whether that was all.
    fn flush(&mut self, side: usize) -> bool {
        let (room, ours) = (self.socket_room(side), &mut self.sides[side]);
        let len = room.min(ours.backlog.len());
        ours.flying.extend_from_slice(&ours.backlog[..len]);
        ours.backlog.drain(..len);
        ours.backlog.is_empty()
    }
}

impl Lane for SimLane {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn try_send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        let state = &mut *self.link.0.lock();
        let (ours, len) = (&mut state.sides[self.side], prefix.len() + payload.len());
        let in_ring: usize = ours.ring.iter().map(|(_, bytes)| Header::LEN + bytes.len()).sum();
        // An empty lane takes any frame, so that the room can be smaller than the limits.
        let waiting = in_ring + ours.backlog.len();
        let is_full = waiting > 0 && waiting + Header::LEN + len > state.habits.room;
        // A real peer makes room at any moment, so one frame may be refused and the next taken.
        let is_unread = waiting + ours.flying.len() + ours.arrived.len() > 0;
        if ours.is_stopped || is_full || is_unread && state.rng.u8(..) < state.habits.refusals {
            return Sent::Full;
        } else if self.limits.is_memory {
            ours.ring.push_back((header, [prefix, payload].concat()));
            return Sent::Gone;
        }
        for part in [&header.encode(len as u32), prefix, payload] {
            ours.backlog.extend_from_slice(part);
        }
        if state.rng.bool() && state.flush(self.side) { Sent::Gone } else { Sent::Buffered }
    }

    fn stage(&mut self, payload: &[u8]) -> bool {
        let is_kept = self.link.0.lock().rng.u8(..4) > 0;
        self.staged = (self.limits.is_memory && is_kept).then(|| payload.to_vec());
        self.limits.is_memory
    }

    fn send_staged(&mut self, header: Header) -> bool {
        self.staged.take().is_some_and(|payload| self.try_send(header, &[], &payload) == Sent::Gone)
    }

    fn flush(&mut self) -> bool {
        self.link.0.lock().flush(self.side)
    }

    fn has_arrived(&mut self) -> bool {
        self.flush() && self.link.0.lock().sides[self.side].flying.is_empty()
    }

    fn is_with_reader(&self) -> bool {
        let theirs = &self.link.0.lock().sides[1 - self.side];
        self.limits.is_memory && theirs.is_reading && !theirs.is_stopped
    }

    fn end_round(&mut self, refused: bool) {
        let ours = &mut self.link.0.lock().sides[self.side];
        ours.watches_room = !self.limits.is_memory && (refused || !ours.backlog.is_empty());
    }

    unsafe fn fetch(&mut self, landing: Option<*mut [u8]>) -> Fetched {
        let State { sides, rng, .. } = &mut *self.link.0.lock();
        let theirs = &mut sides[1 - self.side];
        let bytes = match (&theirs.arrived[..], theirs.has_hung_up) {
            ([], true) => return Fetched::End("the peer has hung up".into()),
            ([], false) => return Fetched::Nothing,
            (all, _) if rng.bool() => all,
            (all, _) => &all[..rng.usize(1..=all.len())],
        };
        let open = self.input.open().map_or(0, |(_, left)| left);
        let landed = landing.map_or(0, |memory| memory.len().min(open).min(bytes.len()));
        if let Some(memory) = landing.filter(|_| landed > 0) {
            // SAFETY: the caller vouches for the landing, which has room for `landed` bytes.
            unsafe { memory.cast::<u8>().copy_from(bytes.as_ptr(), landed) };
        }
        let spare = self.input.spare();
        let buffered = spare.len().min(bytes.len() - landed);
        spare[..buffered].copy_from_slice(&bytes[landed..][..buffered]);
        self.input.advance(landed, buffered);
        theirs.arrived.drain(..landed + buffered);
        Fetched::Bytes { landed, more: !theirs.arrived.is_empty() }
    }

    fn unfinished(&self) -> Option<Header> {
        self.input.open().map(|(header, _)| header)
    }

    unsafe fn peek(&mut self) -> Result<Option<Frame>, Violation> {
        if let Some((header, bytes)) = self.link.0.lock().sides[1 - self.side].ring.front() {
            // SAFETY: only this lane's `release` frees the bytes, and the frame ends before that.
            return Ok(Some(unsafe { Frame::new(*header, bytes.as_ptr(), bytes.len()) }));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.input.peek() }.map_err(|_| Violation("a frame is too long"))
    }

    fn release(&mut self, _: usize) {
        if self.link.0.lock().sides[1 - self.side].ring.pop_front().is_none() {
            self.input.release();
        }
    }

    fn next_event(&mut self) -> Option<Event> {
        self.link.0.lock().sides[self.side].events.pop_front()
    }

    fn is_on_socket(&self) -> bool {
        !self.limits.is_memory
    }

    fn set_reading(&mut self, reading: bool) {
        self.link.0.lock().sides[self.side].is_reading = reading;
    }

    fn stop(&mut self) {
        self.link.stop(self.side);
    }

    fn has_stopped_there(&self) -> bool {
        self.limits.is_memory && self.link.0.lock().sides[1 - self.side].withdrawals == u64::MAX
    }
}
