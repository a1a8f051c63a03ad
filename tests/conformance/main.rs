//! What every lane must do. Each test runs as `on_self`, `on_mm`, `on_cma`, `on_tcp`, `on_rc` and
//! `on_ud`, between real processes, and checks which lane carried the bytes.
//!
//! `on_cma` turns `UCR_ADAPTIVE` off, so that cma must carry every large message. Each test also runs
//! as `on_adaptive`, where the library chooses between cma and mm as it does by default.
//!
//! The suite also passes with `UCR_SERVICE_THREAD=y`, which the few tests that it would upset turn off.
//!
//! `on_rc` and `on_ud` need a verbs device:
//! `cargo test --test conformance -- --ignored ::on_rc`.
//! `UCR_TEST_DEVICES="rxe0:1 rxe1:1"` gives each rank its own `UCR_NET_DEVICES`.

#[path = "../support/mod.rs"]
mod support;

#[macro_use]
mod lanes;

mod active;
mod buffered;
mod credit;
mod dropped;
mod ending;
mod errors;
mod lazy;
mod listeners;
mod matching;
mod memory;
mod messages;
mod one_sided;
mod packing;
mod portable;
mod posting;
mod progress_thread;
mod runtime;
mod scopes;
mod serialize;
mod service;
mod shared_bytes;
mod threads;
mod wakeup;
