//! Measuring a socket: the dialer sends filler, and the other side returns as much.

use ucr_transports::channel::Channel;
use ucr_transports::frame::{DIVISIBLE, Header, Sent};

pub use super::view::End;

/// A race ends when this much has come back on one socket. It is several times what a traffic
/// shaper usually lets through at once.
pub const FULL_BYTES: usize = 8 << 20;
/// The dialer is ahead by as much as has come back, within these bounds. So a slow link is soon
/// empty again.
const LEAD_BYTES: (usize, usize) = (32 << 10, 1 << 20);

static FILLER: [u8; 64 << 10] = [0; 64 << 10];

#[derive(Default)]
pub struct Gauge {
    /// This side's end of the socket, and the other's once that has answered a probe.
    pub near: End,
    pub far: Option<End>,
    /// The dialer waits for the answer to a probe.
    pub is_asking: bool,
    pub pace: Pace,
    pub received: usize,
    sent: usize,
}

/// How much filler a side sends.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Pace {
    #[default]
    Idle,
    Leading,
    Echoing,
}

impl Gauge {
    pub fn new(near: End, pace: Pace) -> Self {
        Self { near, pace, ..Self::default() }
    }

    /// Counts filler that has come. False if it is more than any race takes.
    pub fn count(&mut self, len: usize) -> bool {
        // An empty frame counts too, so that no stream of them is endless.
        self.received += len.max(1);
        self.received <= 2 * FULL_BYTES
    }

    /// Sends as much filler as is due, and as the socket takes.
    pub fn pump(&mut self, channel: &mut Channel) {
        let due = match self.pace {
            Pace::Idle => 0,
            Pace::Leading => {
                self.received.min(FULL_BYTES) + self.received.clamp(LEAD_BYTES.0, LEAD_BYTES.1)
            }
            Pace::Echoing => self.received,
        };
        while self.sent < due {
            let filler = &FILLER[..FILLER.len().min(due - self.sent)];
            if channel.try_send(Header::new(DIVISIBLE, 0), &[], filler) == Sent::Full {
                break;
            }
            self.sent += filler.len();
        }
    }
}
