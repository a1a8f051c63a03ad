//! The kinds of frame between connected peers. `docs/wire-format.md` gives their fields.

/// A whole message.
pub const EAGER: u8 = 1;
/// A message whose payload waits at the sender.
pub const ANNOUNCE: u8 = 2;
/// The receiver asks for a range as [`DATA`] frames. After a failed bulk method, this is the NACK.
pub const CLEAR: u8 = 3;
/// The receiver invites the sender to share the copying.
pub const PUSH: u8 = 4;
/// The sender says how far it has got with that.
pub const PUSHED: u8 = 5;
/// The receiver has the payload.
pub const FINISH: u8 = 6;
/// The sender asks to have an announcement back.
pub const WITHDRAW: u8 = 7;
/// An operation of the frame's receiver has failed, for a [`Failure`].
pub const FAILED: u8 = 8;
/// The receiver has let go of messages.
pub const CREDIT: u8 = 9;
/// Says how much the sender's worker has taken, and with [`ASK`] asks the same of the receiver.
pub const RECEIPT: u8 = 10;
/// An operation of the frame's receiver has succeeded.
pub const REPLY: u8 = 11;
/// The sender has finished all its operations and starts no more. It is a [`RECEIPT`] too.
pub const BYE: u8 = 12;
/// Presents a window's key.
pub const OPEN: u8 = 13;
/// Says how to reach that window.
pub const GRANT: u8 = 14;
/// Bytes for a window.
pub const PUT: u8 = 15;
/// Asks for ranges of a window as [`DATA`] frames.
pub const GET: u8 = 16;
/// An atomic operation on a window.
pub const ATOMIC: u8 = 17;
/// Beside shared memory: look at the ring.
pub const KICK: u8 = 18;
/// Beside shared memory: a file of the shared heap.
pub const SHARE: u8 = 19;
/// Beside shared memory: that file is no longer used.
pub const UNSHARE: u8 = 20;
/// An operation of the sender has failed because a rank of its job has ended.
pub const BLAME: u8 = 21;
/// The sender waits for this announced message at the end of a scope.
pub const AWAITED: u8 = 22;
/// A window has new pages. Beside shared memory, it comes with their file.
pub const MOVED: u8 = 23;
/// The sender is a rank that ends its job.
pub const JOB_ABORT: u8 = 24;
/// On the socket of a peer that may use rc or ud: a message between the two fabrics.
pub const FABRIC: u8 = 32;
/// The next bytes of a range that was asked for.
pub const DATA: u8 = ucr_transports::frame::DIVISIBLE;

/// The flag on the last [`PUT`] or [`PUSHED`] of an operation, and on the [`BYE`] of a worker that ends.
pub const LAST: u8 = 1;
/// The flag on the [`BYE`] of a side that has not finished its operations, and will not.
pub const ABORT: u8 = 2;
/// The flag on a [`MOVED`] that comes with a descriptor.
pub const WITH_FILE: u8 = 1;
/// The flag on [`DATA`] of a message, as against that of a get.
pub const OF_MESSAGE: u8 = 1;
/// The flag on a [`BLAME`] for a rank that has died, as against one that has left.
pub const DIED: u8 = 1;
/// The flag on a [`RECEIPT`] that asks for one.
pub const ASK: u8 = 1;

/// The flags of a [`FAILED`] frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The message was withdrawn.
    Withdrawn = 1,
    /// The receiver dropped the message unread.
    Refused = 2,
    /// The key does not open a window for this access.
    Denied = 3,
}
