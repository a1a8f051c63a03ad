//! The collectives.
//!
//! A call's typed arguments (`forms/`) become a [`Task`], which is checked (`arguments`) and turned
//! into a list of steps (`schedule/`). One executor (`run`, `transfer`) takes those steps for as
//! long as it can. What differs between the blocking and the nonblocking form is only who calls it
//! again: a loop (`blocking`) or the worker's progress (`queue`).

mod agreement;
mod arguments;
mod blame;
mod blocking;
mod call;
mod communicator;
mod fold;
mod forms;
mod history;
mod mailroom;
mod operation;
mod queue;
mod run;
mod schedule;
mod stall;
mod transfer;
mod wire;

pub(crate) use self::arguments::{Draft, Task};
pub(crate) use self::call::Collective;
pub(super) use self::communicator::{Communicator, Member};
pub use self::forms::{Elements, GroupScope};
pub(crate) use self::forms::{each_collective, input_of, output_of, start_owned, task};
pub(super) use self::mailroom::{Mailbox, Mailroom, new_id};
pub use self::operation::{Max, Min, Product, Reduce, Sum};
