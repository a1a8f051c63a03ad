//! Workers on the test's own thread, which decides exactly when each progresses.

use std::time::Instant;

use ucr::{Config, Context, Endpoint, Worker};

/// A worker on shared memory alone, so that a large message moves only while its sender progresses.
pub fn worker() -> Worker {
    Context::with_config(Config::default().set("TLS", "mm").unwrap()).unwrap().worker().unwrap()
}

pub fn alternate(workers: [&Worker; 2], done: impl Fn() -> bool) {
    let deadline = Instant::now() + ucr_testkit::DEADLINE;
    while !done() {
        assert!(Instant::now() < deadline);
        workers.iter().for_each(|worker| _ = worker.progress().unwrap());
    }
}

/// The endpoints of two workers to each other.
pub fn pair() -> (Endpoint, Endpoint) {
    let (one, other) = (worker(), worker());
    let pair = (one.connect(other.address()).unwrap(), other.connect(one.address()).unwrap());
    alternate([&one, &other], || pair.0.connected().is_done() && pair.1.connected().is_done());
    pair
}
