//! Frames in order and exactly once, over paths that may lose packets or die. No I/O and no clock.
//!
//! Frames are laid end to end in a byte stream ([`Outbound`], [`Inbound`]), and every packet says
//! where in that stream its bytes belong. The stream outlives any path: when one dies, the sender
//! rewinds to the last acknowledged byte and goes on over another, and the receiver ignores what it
//! already has. A [`Window`] adds what one path needs: sequence numbers, credits and retransmission.

mod stream;
#[cfg(test)]
mod tests;
mod window;

pub use stream::{Frames, Inbound, MAX_FRAME, Outbound};
pub use window::{MAX_CREDITS, Packet, SPARE_RECEIVES, Terms, Window};

/// The peer sent what no correct peer sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);
