//! The tests that `ucr-bench` offers, and the kinds that they fall into.

use clap::ValueEnum;

use super::options::name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Test {
    /// Half the round trip of a tagged message
    Latency,
    /// Windows of tagged messages, each acknowledged
    Bw,
    /// A window each way at once, both counted
    Bibw,
    /// bw between ranks r and r + N/2, summed, with the message rate
    MbwMr,
    /// A put and its flush
    PutLatency,
    /// Windows of puts, each flushed
    PutBw,
    /// A get
    GetLatency,
    /// Windows of gets
    GetBw,
    /// A 64-bit fetch-and-add
    FopLatency,
    /// Half the round trip of an active message
    AmLatency,
    /// A message from a peer that was quiet, to a worker that another keeps busy
    QuietLatency,
    /// A barrier
    Barrier,
    /// A broadcast from rank 0
    Bcast,
    /// A sum of 32-bit floats, for rank 0
    Reduce,
    /// A sum of 32-bit floats, for every rank
    Allreduce,
    /// A sum of 32-bit floats, of which every rank gets a share
    ReduceScatter,
    /// Every rank gets the sum of 32-bit floats over the ranks up to itself
    Scan,
    /// Rank 0 gets one block from each rank
    Gather,
    /// gather, with a count for each rank
    Gatherv,
    /// Every rank gets its own block from rank 0
    Scatter,
    /// scatter, with a count for each rank
    Scatterv,
    /// Every rank gets one block from each rank
    Allgather,
    /// allgather, with a count for each rank
    Allgatherv,
    /// Every rank gets its own block from each rank
    Alltoall,
    /// alltoall, with a count for each rank
    Alltoallv,
    /// A nonblocking barrier, and how far it overlaps with computing
    Ibarrier,
    /// A nonblocking bcast, likewise
    Ibcast,
    /// A nonblocking allreduce, likewise
    Iallreduce,
    /// A nonblocking alltoall, likewise
    Ialltoall,
    /// The shared memory that the ranks hold after every pair has exchanged a message
    SharedMemory,
}

/// What a test's steps are, which decides its defaults and its figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Latency,
    Bandwidth,
    Collective,
    Quiet,
    Memory,
}

impl Test {
    pub fn family(self) -> Family {
        use Test::*;
        match self {
            Latency | PutLatency | GetLatency | FopLatency | AmLatency => Family::Latency,
            Bw | Bibw | MbwMr | PutBw | GetBw => Family::Bandwidth,
            Barrier | Bcast | Reduce | Allreduce | ReduceScatter | Scan | Gather | Gatherv
            | Scatter | Scatterv | Allgather | Allgatherv | Alltoall | Alltoallv | Ibarrier
            | Ibcast | Iallreduce | Ialltoall => Family::Collective,
            QuietLatency => Family::Quiet,
            SharedMemory => Family::Memory,
        }
    }

    pub fn is_nonblocking(self) -> bool {
        matches!(self, Self::Ibarrier | Self::Ibcast | Self::Iallreduce | Self::Ialltoall)
    }

    pub fn is_barrier(self) -> bool {
        matches!(self, Self::Barrier | Self::Ibarrier)
    }

    /// The size of a test that ignores the options for sizes.
    pub fn only_size(self) -> Option<usize> {
        match self {
            Self::FopLatency | Self::QuietLatency => Some(size_of::<u64>()),
            _ => self.is_barrier().then_some(0),
        }
    }

    /// How many of the `ranks`, from the first, have times that are averaged for each iteration.
    pub fn averaged_ranks(self, ranks: usize) -> Option<usize> {
        match self {
            Self::MbwMr => Some(ranks / 2),
            _ => (self.family() == Family::Collective).then_some(ranks),
        }
    }

    /// Whether the data are floats that the ranks add up.
    pub fn is_sum(self) -> bool {
        use Test::*;
        matches!(self, Reduce | Allreduce | ReduceScatter | Scan | Iallreduce)
    }

    /// Whether the figure rests on a clock or a counter that only the ranks of one host share.
    pub fn needs_one_host(self) -> bool {
        matches!(self.family(), Family::Quiet | Family::Memory)
    }

    pub fn check_ranks(self, ranks: usize) -> Result<(), String> {
        let needed = match self {
            _ if matches!(self.family(), Family::Collective | Family::Memory) => return Ok(()),
            Self::MbwMr if !ranks.is_multiple_of(2) => "an even number of",
            Self::MbwMr => return Ok(()),
            _ if ranks != 2 => "exactly 2",
            _ => return Ok(()),
        };
        Err(format!("{} needs {needed} ranks, not {ranks}", name(&self)))
    }
}
