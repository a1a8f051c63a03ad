//! The command line of `ucr-bench`, and OSU's defaults for each test.

use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use ucr::Lane;

use super::company::{CompanyOptions, MOST_PEERS};
use super::memory::Layout;
use crate::launch;

/// Above this many bytes a size is large, and gets fewer iterations.
const LARGEST_SMALL: usize = 8192;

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
    /// A sum of 32-bit floats
    Allreduce,
    /// Every rank gets one block from each rank
    Allgather,
    /// Every rank gets its own block from each rank
    Alltoall,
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
            Barrier | Bcast | Allreduce | Allgather | Alltoall => Family::Collective,
            QuietLatency => Family::Quiet,
            SharedMemory => Family::Memory,
        }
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

/// A choice as it is typed.
pub fn name(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Buffers {
    Single,
    Multiple,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum MemoryKind {
    Heap,
    Ucr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum WindowKind {
    Allocate,
    Create,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum QuietLane {
    Mm,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
}

/// Measures ucr by the method of the OSU micro-benchmarks.
///
/// Under mpiexec, mpirun, srun or torchrun, or with UCR_RANK, UCR_SIZE and UCR_ROOT,
/// each process is one rank. Otherwise it starts and pins its own ranks. Rank 0 prints.
#[derive(Clone, Debug, Parser)]
#[command(name = "ucr-bench", version, arg_required_else_help = true, args_override_self = true)]
#[command(after_help = "\
Examples:
  ucr-bench latency
  ucr-bench bw -c -m 64k:4M
  ucr-bench latency -m 8:8 --any-source --local-peers 26 --tcp-peers 1
  UCR_TLS=tcp ucr-bench bibw --format json
  srun -N 2 -n 8 ucr-bench allreduce -f

Exit codes: 0 success, 1 failure, 2 bad arguments or settings, or sizes that cannot fit, 3 wrong data under -c")]
pub struct Options {
    #[arg(ignore_case = true)]
    pub test: Test,
    /// Start this many local ranks [default without a launcher: 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = launch::rank_count())]
    pub ranks: Option<usize>,
    /// Sizes in bytes, doubling from MIN to MAX; k, M and G are powers of 1024 [default: 1:4M, and
    /// 1:1M for collectives]
    #[arg(short, long, value_name = "[MIN:]MAX", value_parser = size_range)]
    message_size: Option<(usize, usize)>,
    /// Exactly these sizes
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = size)]
    #[arg(conflicts_with = "message_size")]
    sizes: Vec<usize>,
    /// Timed iterations for each size [default: OSU's]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// Untimed iterations before them [default: OSU's]
    #[arg(short = 'x', long, value_name = "N")]
    warmup: Option<u64>,
    /// Choose the iterations so that each size takes about this long
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds)]
    #[arg(conflicts_with = "iterations")]
    pub time: Option<f64>,
    /// Messages in flight in the bandwidth tests
    #[arg(short = 'W', long, value_name = "N", default_value_t = 64)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=1 << 20))]
    pub window_size: usize,
    /// Whether the messages of a window share one buffer; -c and get_bw imply multiple
    #[arg(short, long, value_name = "MODE", default_value = "single", ignore_case = true)]
    buffer_num: Buffers,
    /// Check every byte against a pattern that changes with each message
    #[arg(short = 'c', long)]
    pub validation: bool,
    /// Varies the pattern of -c; ranks with different seeds fail the check
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Write the send buffers and read the receive buffers in each iteration
    #[arg(long)]
    pub touch: bool,
    /// Buffers in ordinary memory, or in the library's shared heap
    #[arg(long, default_value = "heap", ignore_case = true)]
    pub memory: MemoryKind,
    /// The target of one-sided tests: the library's memory, or ordinary memory that is exposed
    #[arg(short, long, value_name = "KIND", default_value = "allocate", ignore_case = true)]
    pub win_options: WindowKind,
    /// Time each iteration alone, and add the 50th, 90th and 99th percentiles
    #[arg(short = 'z', long)]
    pub tail_lat: bool,
    /// Add the iterations and, for collectives, the fastest and slowest rank
    #[arg(short, long)]
    pub full: bool,
    /// What to print
    #[arg(long, default_value = "table", ignore_case = true)]
    pub format: Format,
    /// The lane of the quiet peers in quiet_latency [default: mm]
    #[arg(long, value_name = "LANE", ignore_case = true)]
    quiet_lane: Option<QuietLane>,
    /// How many quiet peers take turns [default: 16]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=MOST_PEERS))]
    quiet_peers: Option<usize>,
    /// How long each is quiet before it sends [default: 0.03]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    quiet_time: Option<f64>,
    #[command(flatten)]
    pub company: CompanyOptions,
}

impl Options {
    /// Refuses an option that the test would ignore, since its figure would then mislead.
    pub fn check(&self) -> Result<(), String> {
        use Test::*;
        let (test, company) = (self.test, &self.company);
        let tagged = matches!(test, Latency | Bw | Bibw | MbwMr | QuietLatency);
        let (quiet, memory) = (test == QuietLatency, test == SharedMemory);
        let any_company = company.given().into_iter().next();
        let unfit = [
            (
                any_company.as_deref().unwrap_or(""),
                any_company.is_some(),
                tagged || test == AmLatency,
            ),
            ("--any-source", company.any_source, tagged),
            ("--stretch", company.stretch.is_some(), !quiet),
            ("--quiet-lane", self.quiet_lane.is_some(), quiet),
            ("--quiet-peers", self.quiet_peers.is_some(), quiet),
            ("--quiet-time", self.quiet_time.is_some(), quiet),
            ("-c", self.validation, !quiet),
            ("--touch", self.touch, !quiet),
            ("-t", self.time.is_some(), !quiet && !memory),
            ("-i", self.iterations.is_some(), !memory),
            ("-z", self.tail_lat, !memory),
        ];
        match unfit.iter().find(|&&(_, given, applies)| given && !applies) {
            Some((option, ..)) => Err(format!("{option} does not apply to {}", name(&test))),
            None => Ok(()),
        }
    }

    pub fn sizes(&self) -> Result<Vec<usize>, String> {
        let collective = self.test.family() == Family::Collective;
        let (min, max) = self.message_size.unwrap_or((1, if collective { 1 } else { 4 } << 20));
        let unit = match self.test {
            Test::Barrier => return Ok(vec![0]),
            Test::FopLatency | Test::QuietLatency => return Ok(vec![size_of::<u64>()]),
            Test::SharedMemory if self.message_size.is_none() && self.sizes.is_empty() => {
                return Ok(vec![1024]);
            }
            Test::Allreduce => size_of::<f32>(),
            _ => 1,
        };
        let doubled = std::iter::successors(Some(min), |size| size.checked_mul(2).max(Some(1)));
        let mut sizes = self.sizes.clone();
        if sizes.is_empty() {
            sizes.extend(doubled.take_while(|&size| size <= max).filter(|size| size % unit == 0));
        }
        if sizes.is_empty() || sizes.iter().any(|size| size % unit != 0) {
            return Err(format!("{} needs sizes that are multiples of {unit}", name(&self.test)));
        }
        Ok(sizes)
    }

    /// The untimed and the timed iterations.
    pub fn iterations(&self, size: usize) -> (u64, u64) {
        let small = size <= LARGEST_SMALL;
        let (warmup, timed) = match self.test.family() {
            Family::Latency if small => (100, 10_000),
            Family::Latency => (10, 1000),
            Family::Bandwidth if small || self.test == Test::MbwMr => (10, 100),
            Family::Bandwidth => (2, 20),
            Family::Collective if small => (100, 1000),
            Family::Collective => (10, 100),
            Family::Quiet => (16, 500),
            Family::Memory => (1, 1),
        };
        // The trials that fit the iterations to a time are the rest of the warm-up.
        let warmup = if self.time.is_some() { 1 } else { warmup };
        (self.warmup.unwrap_or(warmup), self.iterations.unwrap_or(timed))
    }

    /// The most iterations that are timed without a pause, if there is a limit. The defaults last
    /// some hundreds of microseconds with small messages, so that local peers stay recent.
    pub fn stretch(&self) -> Option<u64> {
        let default = match self.test.family() {
            Family::Latency => Some(1000),
            Family::Bandwidth => Some(100),
            _ => None,
        };
        self.company.stretch.or(default.filter(|_| self.company.local_peers > 0))
    }

    pub fn any_source(&self) -> bool {
        self.company.any_source || self.test == Test::QuietLatency
    }

    pub fn quiet_lane(&self) -> Lane {
        if self.quiet_lane == Some(QuietLane::Tcp) { Lane::Tcp } else { Lane::Mm }
    }

    pub fn quiet_peers(&self) -> usize {
        self.quiet_peers.unwrap_or(16)
    }

    pub fn quiet_time(&self) -> Duration {
        Duration::from_secs_f64(self.quiet_time.unwrap_or(0.03))
    }

    /// A buffer that many messages overwrite cannot be checked, nor be lent to many gets.
    pub fn buffers(&self) -> Buffers {
        let apart = self.validation || self.test == Test::GetBw;
        if apart { Buffers::Multiple } else { self.buffer_num }
    }

    /// The messages of one iteration.
    pub fn layout(&self, size: usize) -> Layout {
        match self.test.family() {
            Family::Bandwidth => {
                Layout::new(size, self.window_size, self.buffers() == Buffers::Single)
            }
            _ => Layout::new(size, 1, true),
        }
    }

    /// The options on which all ranks must agree, or they would wait for each other for ever.
    pub fn agreement(&self) -> String {
        let shared = Self { ranks: None, seed: 0, memory: MemoryKind::Heap, ..self.clone() };
        let (buffer_num, win_options) = (Buffers::Single, WindowKind::Allocate);
        let shared = Self { buffer_num, win_options, format: Format::Table, ..shared };
        format!("{:?}", Self { touch: false, full: false, tail_lat: false, ..shared })
    }
}

pub fn size(text: &str) -> Result<usize, String> {
    let parsed = parse_size::Config::new().with_binary().parse_size(text.trim());
    match parsed.map(isize::try_from) {
        Ok(Ok(size)) => Ok(size.unsigned_abs()),
        _ => Err(format!("{text:?} is not a size such as 4096, 64k or 4M")),
    }
}

fn size_range(text: &str) -> Result<(usize, usize), String> {
    let (min, max) = match text.split_once(':') {
        Some((min, max)) => (size(min)?, size(max)?),
        None => size(text).map(|max| (max.min(1), max))?,
    };
    if min > max { Err("MIN is larger than MAX".into()) } else { Ok((min, max)) }
}

pub fn seconds(text: &str) -> Result<f64, String> {
    let seconds = text.trim().parse().ok().filter(|seconds| (1e-6..=1e6).contains(seconds));
    seconds.ok_or_else(|| "it is not a positive number of seconds".into())
}
