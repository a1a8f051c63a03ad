//! Runs the ranks of a test as real processes, each confined and without capabilities.
//!
//! ```no_run
//! use ucr_testkit::{Ranks, check, pattern};
//!
//! Ranks::new(2).confine(1, "container,seccomp-kill").env("UCR_TLS", "sm").run(|rank| {
//!     let all = rank.allgather(&pattern(rank.index() as u64, 100)); // addresses, usually
//!     check(1, &all[1]);
//!     match rank.index() {
//!         0 => rank.kill(1),
//!         _ => rank.park(),
//!     }
//! });
//! ```
//!
//! [`Ranks::run`] executes the test binary once per rank, with a filter for the calling test. So
//! **code outside the closure runs in every rank too**, and must do the same there: keep it to
//! loops and builders. A test may call `run` many times. It fails, showing each rank's output, when
//! a rank panics or dies unasked, or when the deadline passes.
//!
//! | To | Use |
//! |---|---|
//! | run a closure as several ranks | [`Ranks::run`]; add [`Ranks::job`] for `UCR_RANK` and its kin |
//! | run a program as several ranks | [`Ranks::spawn`], then [`Group::finish`] |
//! | run one program | [`Process::spawn`] |
//! | swap bytes, wait, kill, stop, cut a link | [`Rank`] |
//! | fork a rank | [`fork()`], [`reap`] |
//! | deny system calls mid-run | [`deny`] |
//! | make and verify payloads | [`pattern`], [`fill`], [`check`] |
//! | measure the calling process | [`usage`] |
//! | run a script on a Slurm cluster | [`slurm`] |
//! | change the devices of `tools/rdma-vm` | [`vm`] |
//! | confine from a script | `cargo run -p ucr-testkit --bin confine -- --list` |
//!
//! [`SCENARIOS`] lists the confinements. `other-uid` and [`Ranks::hosts`] need root, so tests that
//! use them are `#[ignore]`d. Outside [`Ranks::hosts`], `UCR_NET_DEVICES` is `lo` unless the test
//! sets it. This is a test fixture, not a security sandbox.

mod channel;
mod confine;
mod fork;
mod network;
mod pattern;
mod pidns;
mod process;
mod rank;
mod ranks;
mod scenario;
mod seccomp;
pub mod slurm;
pub mod usage;
pub mod vm;

pub use fork::{fork, reap};
pub use pattern::{check, fill, pattern};
pub use process::{Finished, Process, eventually};
pub use rank::Rank;
pub use ranks::{Group, Ranks};
pub use scenario::{ALL_AT_ONCE, Confinement, SCENARIOS};
pub use seccomp::{CMA_CALLS, Verdict, deny, deny_when};

/// How long a test may take by default: enough for a loaded machine or an emulated CPU.
pub const DEADLINE: std::time::Duration = std::time::Duration::from_secs(120);
