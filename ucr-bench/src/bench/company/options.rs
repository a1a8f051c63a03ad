//! The options that give a worker company.

use clap::Args;
use clap::builder::RangedU64ValueParser;

/// Each peer is a worker with several descriptors.
pub const MOST_PEERS: u64 = 1024;
/// Below the default `UCR_UNEXPECTED_LIMIT`, beyond which held messages would block the test's own.
const MOST_WAITING: u64 = 100_000;
/// Handler ids have 16 bits, and `am_latency` needs one.
const MOST_HANDLERS: u64 = 60_000;

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    (0..=most).into()
}

#[derive(Args, Clone, Copy, Debug, Default, PartialEq, Eq)]
#[command(next_help_heading = "Company of each rank's worker, in the tests of messages")]
pub struct CompanyOptions {
    /// Further peers on shared memory, which exchange a message with it before every stretch
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = up_to(MOST_PEERS))]
    pub local_peers: usize,
    /// Idle peers on TCP
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = up_to(MOST_PEERS))]
    pub tcp_peers: usize,
    /// Posted receives that nothing matches, half of them with masks
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = up_to(MOST_WAITING))]
    pub posted: usize,
    /// Messages that have arrived and that no receive matches
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = up_to(MOST_WAITING))]
    pub held: usize,
    /// Active-message handlers
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = up_to(MOST_HANDLERS))]
    pub handlers: usize,
    /// Receive from any peer instead of naming the partner
    #[arg(long)]
    pub any_source: bool,
    /// Time at most this many iterations at a stretch [default with --local-peers: 1000 round
    /// trips or 100 windows]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub stretch: Option<u64>,
}

impl CompanyOptions {
    /// Each count under its name in JSON.
    pub fn counts(&self) -> [(&'static str, usize); 5] {
        [
            ("local_peers", self.local_peers),
            ("tcp_peers", self.tcp_peers),
            ("posted", self.posted),
            ("held", self.held),
            ("handlers", self.handlers),
        ]
    }

    /// The options that were given, as they are typed.
    pub fn given(&self) -> Vec<String> {
        let counts = self.counts().into_iter().filter(|&(_, count)| count > 0);
        counts
            .map(|(name, count)| format!("--{} {count}", name.replace('_', "-")))
            .chain(self.any_source.then(|| "--any-source".into()))
            .chain(self.stretch.map(|iterations| format!("--stretch {iterations}")))
            .collect()
    }
}
