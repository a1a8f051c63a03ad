//! What the clients import from UCX's other libraries, and from UCC.
//!
//! NIXL's wheel loads a UCX of its own, whose constructors then call these functions and write this
//! data in the place of theirs. So nothing is exported that no client imports, and what shares
//! memory with the caller has UCX's layout and uses `malloc`.

#[macro_use]
mod variadic;

mod abi;
mod clock;
mod log;
mod socket;
mod string_buffer;
mod string_set;
mod system;
mod text;
mod ucc;
mod ucm;
mod uct;

pub use self::log::publish_log_level;
