//! Cross-memory attach: one copy between two address spaces, by the kernel.

mod bulk;
mod gate;
mod process;

pub use bulk::{CmaCopy, Revoked, Rights};
pub use process::{Beacon, Process, allow_any_ptracer, is_survivable};
