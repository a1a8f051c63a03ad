//! Refusing a run whose memory cannot be had, before anything is measured.

use ucr::{Headroom, Job};

use super::catalog::Test;
use super::collective;
use super::memory::Layout;
use super::options::{Options, name};
use crate::exit::Result;

/// What a request, or a held message, takes in the library and here together.
const REQUEST_BYTES: usize = 512;

/// The bytes that one of `ranks` takes at this size.
fn need(options: &Options, size: usize, (rank, ranks): (usize, usize)) -> usize {
    use Test::*;
    let layout = options.layout(size);
    let (bytes, requests) = (layout.bytes(), layout.messages);
    // The count of buffers, the size of each, and the requests in flight.
    let (buffers, bytes, requests) = match options.test {
        Bw | MbwMr => (1, bytes, requests),
        Latency | AmLatency | QuietLatency | Bibw => (2, bytes, 2 * requests),
        // The window's owner keeps a copy, for `-c`.
        PutLatency | PutBw | GetLatency | GetBw | FopLatency if rank > 0 => (2, bytes, 0),
        PutLatency | PutBw | GetLatency | GetBw | FopLatency => (1, bytes, requests),
        SharedMemory => (ranks + 1, Layout::new(size, 1, false).bytes(), ranks),
        test => {
            let (input, output) = collective::buffer_bytes(test, size, (rank, ranks));
            (1, input.saturating_add(output), ranks)
        }
    };
    let waiting = requests + options.company.posted + 2 * options.company.held;
    let samples = if options.tail_lat.is_some() { options.iterations(size).1 as usize } else { 0 };
    // Samples that are summed over the ranks need a second vector.
    let copies = if options.test.averaged_ranks(ranks).is_some() { 2 } else { 1 };
    let parts = [(buffers, bytes), (waiting, REQUEST_BYTES), (samples, copies * size_of::<f64>())];
    parts.iter().fold(0, |sum, (count, each)| sum.saturating_add(count.saturating_mul(*each)))
}

/// Why a rank cannot run while these `sharers`, itself among them, draw on the same memory.
fn refusal(
    options: &Options,
    sizes: &[usize],
    headroom: &Headroom,
    (rank, ranks): (usize, usize),
    sharers: &[usize],
) -> Option<String> {
    let others = sharers.iter().filter(|&&other| other != rank);
    sizes.iter().find_map(|&size| {
        let need = |rank| need(options, size, (rank, ranks));
        let others = others.clone().map(|&other| need(other)).fold(0, usize::saturating_add);
        let error = headroom.check(need(rank), others).err()?;
        let (test, count) = (name(&options.test), sharers.len());
        Some(format!(
            "{test} cannot run at size {size} with {count} ranks in this memory: {error}. Or ask for \
             less with -m, -W or -n, or without -c, -z and -b multiple"
        ))
    })
}

/// Why the ranks that this process is about to start could not run.
pub fn local_refusal(options: &Options, sizes: &[usize], ranks: usize) -> Option<String> {
    let (headroom, all) = (Headroom::measure(), Vec::from_iter(0..ranks));
    // No rank needs more than the first or the last.
    [0, ranks - 1]
        .into_iter()
        .find_map(|rank| refusal(options, sizes, &headroom, (rank, ranks), &all))
}

/// Why this rank of a job cannot run. Every rank must call it.
pub fn own_refusal(job: &Job, options: &Options, sizes: &[usize]) -> Result<Option<String>> {
    let (headroom, mut pools) = (Headroom::measure(), vec![0; job.size()]);
    job.allgather(&[headroom.pool()], &mut pools)?;
    let place = |rank: usize| (job.nodes()[rank], pools[rank]);
    let sharers: Vec<_> = (0..job.size()).filter(|&it| place(it) == place(job.rank())).collect();
    Ok(refusal(options, sizes, &headroom, (job.rank(), job.size()), &sharers))
}
