//! Tells a dead path from a peer that is stopped or busy. No I/O.
//!
//! A link is dead once its peer has answered enough probes on the socket but nothing on the link.

use std::time::{Duration, Instant};

use super::Transport;
use super::objects::RETRIES;

/// How often a link is checked while its packets are not acknowledged.
const TICK: Duration = Duration::from_millis(250);
/// The probes after which a trial has failed: 1.75 s, in which an rc device by default tries twice.
pub const TRIAL_PROBES: u32 = 6;

/// The probes after which a link in use is dead. On rc the device is to report that first, and a
/// long RDMA request may delay an answer.
pub fn patience(transport: Transport, timeout_exponent: u8) -> u32 {
    let all_tries = (4096_u128 << timeout_exponent) * (u128::from(RETRIES) + 1);
    match transport {
        Transport::Rc => ((all_tries * 4 / 3 / TICK.as_nanos()) as u32).max(40),
        Transport::Ud => 12,
    }
}

/// What a tick asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tick {
    /// The first is ordinary, because a receiver on rc acknowledges only now and then: ask it to.
    Ask,
    /// Probe the peer on its socket.
    Probe,
    /// The last probe has no answer yet.
    Wait,
}

/// The state since the link last made progress.
#[derive(Default)]
pub struct Watchdog {
    pub due: Option<Instant>,
    has_asked: bool,
    is_probing: bool,
    pub answered_probes: u32,
}

impl Watchdog {
    pub fn tick(&mut self, now: Instant) -> Option<Tick> {
        if now < *self.due.get_or_insert(now + TICK) {
            return None;
        }
        self.due = Some(now + TICK);
        if !std::mem::replace(&mut self.has_asked, true) {
            return Some(Tick::Ask);
        }
        Some(if std::mem::replace(&mut self.is_probing, true) { Tick::Wait } else { Tick::Probe })
    }

    /// Counts an answer, if one was awaited.
    pub fn on_reply(&mut self) -> bool {
        self.answered_probes += u32::from(self.is_probing);
        std::mem::take(&mut self.is_probing)
    }
}
