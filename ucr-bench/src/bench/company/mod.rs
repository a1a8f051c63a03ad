//! Company: what a rank's worker has besides its partner, as it would in a real job.

mod bystanders;
mod options;
mod peers;

use ucr::{Endpoint, Lane};

use self::bystanders::Bystanders;
pub use self::options::{CompanyOptions, MOST_PEERS};
use self::peers::Peers;
use crate::exit::Result;

pub struct Company {
    local: Peers,
    tcp: Peers,
    bystanders: Bystanders,
}

/// The bytes that a worker received from its further peers, by the library's own counters.
#[derive(Clone, Copy, Default)]
pub struct CompanyTraffic {
    pub mm: u64,
    pub tcp: u64,
}

impl Company {
    /// Gives company to the worker that `partner` belongs to. The partner must do the same.
    pub fn new(partner: Endpoint, options: &CompanyOptions) -> Result<Self> {
        Ok(Self {
            local: Peers::connect(partner.worker(), Lane::Mm, options.local_peers)?,
            tcp: Peers::connect(partner.worker(), Lane::Tcp, options.tcp_peers)?,
            bystanders: Bystanders::new(partner, options)?,
        })
    }

    /// One message each way with every local peer, as in a halo exchange.
    #[inline(never)]
    pub fn exchange(&self) -> ucr::Result<()> {
        self.local.exchange()
    }

    /// Fails unless the company is still what was asked for. The partner must call it too.
    pub fn finish(self) -> Result<CompanyTraffic> {
        self.local.check()?;
        self.tcp.check()?;
        self.bystanders.finish()?;
        Ok(CompanyTraffic { mm: self.local.received(), tcp: self.tcp.received() })
    }
}
