//! `shared_memory`: what fully connected ranks hold once every pair has exchanged a message.

use ucr::{Lane, Match};

use super::payload::Stamp;
use super::run::Run;
use super::{lane, memory::Layout, tags};
use crate::exit::{Code, Failure, Result};

/// Two counts of the job's shared memory in KiB. Each has every page at most once.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    /// The growth of the host's total. It has pages that are reserved but untouched, or no longer
    /// mapped, and also whatever other programs did meanwhile.
    pub host: u64,
    /// The sum of the ranks' proportional shares of the pages that they have touched.
    pub mapped: u64,
}

/// All the shared memory of this host, in KiB.
pub fn host_total() -> Result<u64> {
    kibibytes("/proc/meminfo", "Shmem:")
}

/// `before` is [`host_total`] from before the job began.
pub fn measure(run: &Run, size: usize, before: u64) -> Result<Footprint> {
    // After only the exchange that connects them, pairs may not yet hold all that they will.
    let (warmup, _) = run.options.iterations(size);
    for round in 0..=warmup {
        exchange(run, size, round)?;
        run.job.barrier()?;
    }
    let host = host_total()?.saturating_sub(before);
    let mut mapped = [0];
    let share = kibibytes("/proc/self/smaps_rollup", "Pss_Shmem:")?;
    run.job.allreduce(&[share], &mut mapped, ucr::Sum)?;
    Ok(Footprint { host, mapped: mapped[0] })
}

/// Every rank sends to all others at once.
fn exchange(run: &Run, size: usize, round: u64) -> Result<()> {
    let (job, own) = (run.job, run.job.rank());
    let layout = Layout::new(size, job.size(), false);
    let (mut source, mut target) = (run.memory(layout.bytes())?, run.memory(size)?);
    run.payload.produce(layout.buffers(&mut source), Stamp::new(own, round));
    let others = (1..job.size()).map(|distance| (own + distance) % job.size());
    let peers = others.map(|rank| Ok((rank, job.endpoint(rank)?))).collect::<Result<Vec<_>>>()?;
    run.worker().scope(|scope| {
        let block = |rank: usize| &source[rank * layout.stride..][..size];
        let sends: Vec<_> =
            peers.iter().map(|(rank, peer)| scope.isend(peer, tags::DATA, block(*rank))).collect();
        for (rank, peer) in peers.iter().rev() {
            let received = run.worker().recv(Match::tag(tags::DATA).from(peer), &mut target)?;
            run.payload.expect_len(received.len, size);
            run.payload.consume([&*target], Stamp { index: own, ..Stamp::new(*rank, round) });
        }
        sends.into_iter().try_for_each(|request| request.wait().0)
    })?;
    // A pair that fell back to TCP would make the figure look better.
    peers.iter().try_for_each(|(_, peer)| lane::require(Lane::Mm, peer))
}

fn kibibytes(path: &str, field: &str) -> Result<u64> {
    let unreadable = |why: String| Failure::new(Code::Failed, format!("cannot read {path}: {why}"));
    let text = std::fs::read_to_string(path).map_err(|error| unreadable(error.to_string()))?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    let value = value.and_then(|number| number.trim().parse().ok());
    value.ok_or_else(|| unreadable(format!("it has no line {field}")))
}
