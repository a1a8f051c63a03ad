//! What the workers of a live process are doing, as `ucr-info -p` shows it.
//!
//! ```
//! # use ucr_core as ucr;
//! use ucr::inspect::{self, Label};
//!
//! let worker = ucr::Context::new()?.worker()?;
//! let _receive = worker.irecv_vec::<u8>(ucr::Match::tag(7));
//!
//! let process = inspect::process(std::process::id())?;
//! let receive = &process.workers.items[0].receives.items[0];
//! assert_eq!(receive.label, Some(Label::Tag { tag: 7, mask: u64::MAX }));
//! # Ok::<(), ucr::Error>(())
//! ```

mod client;
mod codec;
mod report;
mod server;

pub use self::client::process;
pub use self::report::{Collective, Entry, Label, List, Peer, Process, State, Worker};
pub(crate) use self::report::{MOST_ENTRIES, MOST_PEERS};
pub(crate) use self::server::Inspector;

/// Starts the name of the thread that answers, and six random hexadecimal digits end it. Its
/// abstract socket has the same name. So `/proc` leads to the socket from any pid namespace, no
/// other user can take the name first, and no file is left behind.
const NAME_PREFIX: &str = "ucr-info-";
