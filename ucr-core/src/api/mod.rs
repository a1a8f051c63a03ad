//! The handles that applications hold. They own the buffers and run the application's code; the
//! engine below them does neither.

pub mod active;
pub mod buf;
pub mod buffer;
pub mod context;
pub mod driving;
pub mod ending;
pub mod endpoint;
mod finish;
pub mod giving_back;
pub mod headroom;
pub mod key;
pub mod listener;
pub mod message;
pub mod operation;
pub mod plain;
pub mod portable;
pub mod posting;
pub mod raw;
pub mod receiving;
pub mod region;
pub mod remote_window;
pub mod request;
pub mod scope;
pub mod showing;
pub mod waiting;
pub mod window;
pub mod worker;
