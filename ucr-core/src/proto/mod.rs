//! The protocols: what each call and each frame does to a worker's state.

pub mod cancel;
pub mod close;
pub mod dispatch;
pub mod ending;
pub mod eviction;
pub mod express;
pub mod fabric;
pub mod flush;
pub mod heap;
pub mod job_abort;
pub mod mapped;
pub mod opening;
pub mod origin;
pub mod pump;
pub mod push;
pub mod rdma;
pub mod receive;
pub mod rendezvous;
pub mod salvage;
pub mod scope_end;
pub mod send;
pub mod stream;
pub mod target;

/// A frame that the protocol does not allow. It fails the peer that sent it.
#[derive(Debug)]
pub struct Violation(pub &'static str);

/// What handling a frame returns.
pub type Handled = Result<(), Violation>;

/// Takes a frame's fixed fields.
#[inline]
fn fields<const N: usize>(frame: &mut ucr_transports::frame::Frame) -> Result<[u64; N], Violation> {
    frame.take_words().ok_or(Violation("a frame is too short"))
}
