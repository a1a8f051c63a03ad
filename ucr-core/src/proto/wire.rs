//! One peer's lane: the answers that wait for room on it, and how far the connection's life has got.

use std::collections::VecDeque;
use std::fmt::Display;

use ucr_transports::frame::{Header, Sent};
use ucr_transports::lane::{AnyLane, Limits, Violation};

use super::frames::{Encoded, Failed, Failure};
use super::id::{OpId, PeerId};
use super::trim::{Trim, UNTIL_SWEEP};
use crate::error::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Open,
    /// No new operation starts. The connection ends when both sides have said goodbye.
    Closing,
    /// The connection has ended, but the peer may still be writing to a receive's memory.
    Draining,
    Ended,
}

pub struct Wire {
    id: PeerId,
    phase: Phase,
    /// Why the connection ends or has ended.
    fault: Option<Error>,
    /// There may be something to send, to copy or to end.
    has_work: bool,
    lane: AnyLane,
    limits: Limits,
    /// Answers and other small frames, which pass the queued messages.
    control: VecDeque<Encoded>,
    most_unread_answers: usize,
    /// More of them are no sign of a broken peer: answers to the most announcements that it could ever
    /// make, and the application's own requests since none waited.
    most_announcements: usize,
    requests: usize,
    /// In this round the lane has refused a frame, or a payload could not be had on this thread.
    refused: bool,
    postponed: bool,
    closed_by_peer: bool,
    heard_goodbye: bool,
    /// For error messages.
    name: String,
    rank: Option<usize>,
}

impl Wire {
    pub(super) fn new(id: PeerId, name: String, most_unread_answers: usize) -> Self {
        Self {
            id,
            phase: Phase::Connecting,
            fault: None,
            has_work: false,
            lane: AnyLane::default(),
            limits: Limits::default(),
            control: VecDeque::new(),
            most_unread_answers,
            most_announcements: 0,
            requests: 0,
            refused: false,
            postponed: false,
            closed_by_peer: false,
            heard_goodbye: false,
            name,
            rank: None,
        }
    }

    #[inline(always)]
    pub fn id(&self) -> PeerId {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn rename(&mut self, name: String) {
        self.name = name;
    }

    /// Notes the peer's rank in a job, which its errors then carry.
    pub fn set_rank(&mut self, rank: usize) {
        self.rank = Some(rank);
    }

    #[inline(always)]
    pub fn lane(&mut self) -> &mut AnyLane {
        &mut self.lane
    }

    #[inline(always)]
    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub(super) fn attach(&mut self, lane: AnyLane) {
        (self.limits, self.lane) = (lane.limits(), lane);
    }

    pub(super) fn adopt_limits(&mut self) {
        self.limits = self.lane.limits();
    }

    /// Lets operations leave, unless a close has begun meanwhile.
    pub(super) fn open(&mut self) {
        (self.limits, self.has_work) = (self.lane.limits(), true);
        if self.phase == Phase::Connecting {
            self.phase = Phase::Open;
        }
    }

    #[inline(always)]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    #[inline(always)]
    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref()
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.fault.is_none() && self.phase == Phase::Open
    }

    /// Whether a new operation may start.
    #[inline(always)]
    pub fn takes_operations(&self) -> bool {
        self.fault.is_none() && matches!(self.phase, Phase::Connecting | Phase::Open)
    }

    pub fn is_retired(&self) -> bool {
        matches!(self.phase, Phase::Draining | Phase::Ended)
    }

    pub fn has_heard_goodbye(&self) -> bool {
        self.heard_goodbye
    }

    /// Whether no further message will come.
    #[inline(always)]
    pub fn has_finished_sending(&self) -> bool {
        self.heard_goodbye || self.is_retired()
    }

    pub(super) fn is_closed_by_peer(&self) -> bool {
        self.closed_by_peer
    }

    /// Lets no new operation start. False if that is so already.
    pub(super) fn begin_closing(&mut self, by_peer: bool) -> bool {
        let begins = matches!(self.phase, Phase::Connecting | Phase::Open);
        if begins {
            (self.phase, self.closed_by_peer, self.has_work) = (Phase::Closing, by_peer, true);
        }
        begins
    }

    /// Notes the peer's goodbye. False if it is not the first.
    pub(super) fn hear_goodbye(&mut self) -> bool {
        !std::mem::replace(&mut self.heard_goodbye, true)
    }

    /// Ends the connection. The lane is kept while the peer `still_writes` this process's memory.
    pub(super) fn retire(&mut self, still_writes: bool) {
        (self.control, self.has_work, self.refused, self.postponed) = Default::default();
        self.phase = if still_writes { Phase::Draining } else { Phase::Ended };
        if !still_writes {
            self.attach(AnyLane::default());
        }
    }

    #[cold]
    pub fn error(&self, kind: ErrorKind, text: impl Display) -> Error {
        self.attribute(&Error::new(kind, text.to_string()))
    }

    /// Makes an error name this peer, in its text and for programs.
    #[cold]
    pub fn attribute(&self, error: &Error) -> Error {
        let error = error.reworded(format!("{}: {error}", self.name)).with_peer(self.id);
        self.rank.into_iter().fold(error, Error::with_rank)
    }

    /// What operations fail with once the connection takes none.
    #[cold]
    pub fn refusal(&self) -> Error {
        let text = match self.closed_by_peer {
            true => "the peer has closed the endpoint",
            false => "the endpoint is closed",
        };
        self.fault.clone().unwrap_or_else(|| self.error(ErrorKind::Closed, text))
    }

    /// Dooms the connection. It is taken down at the end of its turn, when no frame is being read.
    #[cold]
    pub fn fail(&mut self, kind: ErrorKind, text: impl Display) {
        self.fail_with(self.error(kind, text));
    }

    #[cold]
    pub fn fail_with(&mut self, error: Error) {
        self.fault.get_or_insert(error);
        self.has_work = true;
    }

    #[cold]
    pub(super) fn fail_for(&mut self, Violation(what): Violation) {
        self.fail(ErrorKind::Protocol, format_args!("the peer broke the protocol: {what}"));
    }

    pub(super) fn replace_fault(&mut self, fault: Option<Error>) -> Option<Error> {
        std::mem::replace(&mut self.fault, fault)
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    #[inline(always)]
    pub fn note_work(&mut self) {
        self.has_work = true;
    }

    /// Whether the lane had no room in the last round.
    pub fn was_refused(&self) -> bool {
        self.refused
    }

    /// Whether the work that is left waits for something other than a turn.
    pub fn is_stalled(&self) -> bool {
        self.fault.is_none() && self.refused | self.postponed
    }

    /// Notes that a payload has to wait for the application's thread.
    pub(super) fn postpone(&mut self) {
        self.postponed = true;
    }

    /// Offers a frame to the lane. `None` if that has no room, or small frames wait for it: some of
    /// those, such as a `Cut` or a `CountPuts`, speak of exactly the frames before them.
    #[inline]
    pub(super) fn offer(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Option<Sent> {
        let sent = match self.control.is_empty() {
            true => self.lane.try_send(header, prefix, payload),
            false => Sent::Full,
        };
        self.refused |= sent == Sent::Full;
        (sent != Sent::Full).then_some(sent)
    }

    /// Offers a frame whose fields are followed by `payload`.
    pub(super) fn offer_frame(
        &mut self,
        frame: impl Into<Encoded>,
        payload: &[u8],
    ) -> Option<Sent> {
        let Encoded { header, fields } = frame.into();
        self.offer(header, &fields, payload)
    }

    /// Sends a small frame ahead of the queued messages, now or when there is room.
    pub(super) fn send(&mut self, frame: impl Into<Encoded>) {
        self.send_encoded(frame.into());
    }

    /// The same for a frame that the application has caused, which a peer may leave unread for ever.
    #[inline(always)]
    pub(super) fn request(&mut self, frame: impl Into<Encoded>) {
        self.requests = if self.control.is_empty() { 1 } else { self.requests + 1 };
        self.send(frame);
    }

    /// Notes that the peer has credit for this many announcements, each of which may get an answer.
    pub(super) fn expect_announcements(&mut self, count: usize) {
        self.most_announcements = self.most_announcements.max(count);
    }

    /// Sends a small frame only if the peer can read it from now on, whatever becomes of this process.
    pub(super) fn send_at_once(&mut self, frame: impl Into<Encoded>) -> bool {
        self.limits.is_memory && self.phase == Phase::Open && self.offer_frame(frame, &[]).is_some()
    }

    /// Offers the payload that the lane has staged, if it still has it.
    pub(super) fn offer_staged(&mut self, header: Header) -> bool {
        self.control.is_empty() && self.lane.send_staged(header)
    }

    fn send_encoded(&mut self, frame: Encoded) {
        if self.is_retired() {
            return;
        }
        // Only an open lane in memory needs nothing further once it has taken a frame.
        self.has_work |= !self.limits.is_memory || self.phase != Phase::Open;
        let answers = self.control.len().saturating_sub(self.requests);
        // Each refusal of an announcement may come with its credit.
        if answers >= self.most_unread_answers + 2 * self.most_announcements {
            self.fail(ErrorKind::Protocol, "it keeps asking and never reads the answers");
        } else if self.offer(frame.header, &frame.fields, &[]).is_none() {
            self.control.push_back(frame);
            self.has_work = true;
        }
    }

    /// Fails one of the peer's operations.
    pub(super) fn refuse(&mut self, op: OpId, why: Failure) {
        self.send(Failed { op, why });
    }

    pub fn has_unsent_answers(&self) -> bool {
        !self.control.is_empty()
    }

    #[cfg(test)]
    pub fn unsent_answers(&self) -> usize {
        self.control.len()
    }

    /// Begins a round of sending with the answers that wait, and tells whether any has left.
    pub(super) fn begin_round(&mut self) -> bool {
        (self.has_work, self.refused, self.postponed) = (false, false, false);
        let waiting = self.control.len();
        while let Some(frame) = self.control.front() {
            if self.lane.try_send(frame.header, &frame.fields, &[]) == Sent::Full {
                self.refused = true;
                break;
            }
            self.control.pop_front();
            self.control.trim(UNTIL_SWEEP);
        }
        self.control.len() < waiting
    }

    /// Ends a round, after which another may have `more` to do.
    pub(super) fn end_round(&mut self, more: bool) {
        // A socket that was full wakes the poller when it has room. Memory has to be looked at.
        self.has_work |= more || self.postponed || self.refused && self.limits.is_memory;
        self.lane.end_round(self.refused);
    }
}

impl Trim for Wire {
    fn trim(&mut self, kept: usize) {
        self.control.trim(kept);
    }
}
