//! An opt-in progress thread, and handles to it that any thread or task may use.
//!
//! The thread owns a plain [`Worker`](crate::Worker) and all that belongs to it. A handle is the
//! number of such an object; each of its methods queues a command, and returns a future that the
//! thread completes.

mod active;
mod closures;
mod ending;
mod endpoint;
mod executor;
mod group;
mod listener;
#[cfg(all(test, loom))]
mod models;
mod progress_thread;
mod proxy;
mod queue;
mod request;
#[cfg(feature = "tokio")]
mod stream;
mod transfer;
mod window;
mod worker;

pub use active::SharedActiveMessage;
pub use endpoint::SharedEndpoint;
pub use group::{SharedGroup, SharedJob};
pub use listener::{SharedIncoming, SharedListener};
pub use request::SharedRequest;
#[cfg(feature = "tokio")]
pub use stream::ByteStream;
pub use transfer::SharedTransfer;
pub use window::{SharedRemoteWindow, SharedSubwindow, SharedWindow};
pub use worker::SharedWorker;
