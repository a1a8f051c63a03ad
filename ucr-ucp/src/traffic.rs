//! The report of `ucr-run --traffic`: how many bytes a worker sent on each lane.

use std::collections::HashMap;
use std::io::Write;

use ucr::{Address, Lane, Lanes};

/// `ucr-run` sets it. It does not start with `UCR_`, since the engine warns of names it does not know.
const VARIABLE: &str = "LIBUCR_TRAFFIC";

const LANES: [Lane; 6] = [Lane::Loopback, Lane::Mm, Lane::Cma, Lane::Rc, Lane::Ud, Lane::Tcp];

/// The latest counters of each peer, whose endpoints all share them. `None` if nobody asked.
pub struct Tally(Option<HashMap<Address, [u64; LANES.len()]>>);

impl Default for Tally {
    fn default() -> Self {
        Self(std::env::var_os(VARIABLE).is_some_and(|value| value == "y").then(HashMap::new))
    }
}

impl Tally {
    pub fn record(&mut self, peer: Address, lanes: impl FnOnce() -> Lanes) {
        let Some(peers) = &mut self.0 else { return };
        let lanes = lanes();
        for (sent, lane) in peers.entry(peer).or_default().iter_mut().zip(LANES) {
            // An endpoint that was never used has no counters to show.
            *sent = lanes.traffic(lane).sent.max(*sent);
        }
    }

    pub fn print(&self) {
        let Some(peers) = &self.0 else { return };
        let mut line = format!("ucr: process {} sent bytes:", std::process::id());
        for (index, lane) in LANES.iter().enumerate() {
            line += &format!(" {lane}={}", peers.values().map(|sent| sent[index]).sum::<u64>());
        }
        // One write keeps the lines of several ranks apart.
        _ = std::io::stderr().write_all((line + "\n").as_bytes());
    }
}
