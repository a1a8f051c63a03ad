//! Frames in order and exactly once, over paths that may lose packets or die. No I/O and no clock.
//!
//! Frames are laid end to end in a byte stream ([`Outbound`], [`Inbound`]), and every packet says
//! where in that stream its bytes belong. The stream outlives any path: when one dies, the sender
//! rewinds to the last acknowledged byte and goes on over another, and the receiver ignores what it
//! already has. A [`Window`] adds what one path needs: sequence numbers, credits and retransmission.
//!
//! The stream lies in [`Buffer`]s that the path lends. So the copy that is kept for a rewind is the
//! one that the device sends, and a [`Reader`] lends out frames where the device has put them.

mod buffer;
mod inbound;
mod outbound;
mod packet;
mod reader;
mod shares;
#[cfg(test)]
mod tests;
mod window;

pub use buffer::{Arrived, Buffer, Lender};
pub use inbound::Inbound;
pub use outbound::Outbound;
pub use packet::Packet;
pub use reader::Reader;
pub use shares::{Share, Shares};
pub use window::{MAX_CREDITS, Terms, Window, spare_receives};

/// The peer sent what no correct peer sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);
