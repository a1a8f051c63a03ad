//! The command line of `ucr-bench`, and OSU's defaults for each test.

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, ValueEnum};
use ucr::Lane;

use super::catalog::{Family, Test};
use super::company::{CompanyOptions, MOST_PEERS};
use super::memory::Layout;
use super::vary::Varied;
use crate::launch;

/// Above this many bytes a size is large, and gets fewer iterations.
const LARGEST_SMALL: usize = 8192;
const DEFAULT_PERCENTILES: [u8; 3] = [50, 90, 99];
const DEFAULT_ROUNDS: usize = 5;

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
  ucr-bench bw --vary RNDV_THRESH=8k,64k --rounds 9 --svg bw.svg
  srun -N 2 -n 8 ucr-bench allreduce -f

Exit codes: 0 success, 1 failure, 2 bad arguments or settings, or sizes that cannot fit, 3 wrong data under -c")]
pub struct Arguments {
    /// The tests to run, one after another
    #[arg(value_name = "TEST", required = true, ignore_case = true, value_delimiter = ',')]
    tests: Vec<Test>,
    #[command(flatten)]
    options: Options,
}

impl Arguments {
    /// Reads the command line, or exits with a message.
    pub fn from_command_line() -> Self {
        // OSU attaches percentiles as in -z95,99. Only an = lets clap tell them from other flags.
        let attach = |word: OsString| match word.to_str().and_then(|it| it.strip_prefix("-z")) {
            Some(list) if list.starts_with(|c: char| c.is_ascii_digit()) => {
                format!("-z={list}").into()
            }
            _ => word,
        };
        Self::parse_from(std::env::args_os().map(attach))
    }

    /// The options of each test, if all of them can run.
    pub fn per_test(&self) -> Result<Vec<Options>, String> {
        if self.tests.len() > 1 && self.options.svg.is_some() {
            return Err("--svg draws one test, so name only one".into());
        }
        if self.tests.iter().skip(1).any(|&test| test == Test::SharedMemory) {
            return Err(
                "shared_memory would count what earlier tests leave, so name it first".into()
            );
        }
        let each = self.tests.iter().map(|&test| Options { test, ..self.options.clone() });
        each.map(|options| options.check().map(|()| options)).collect()
    }
}

#[derive(Args, Clone, Debug)]
pub struct Options {
    // `Arguments::per_test` fills it in.
    #[arg(skip = Test::Latency)]
    pub test: Test,
    /// Start this many local ranks [default without a launcher: 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = launch::rank_count())]
    pub ranks: Option<usize>,
    /// Sizes in bytes, doubling from MIN to MAX; k, M and G are powers of 1024 [default: 1:4M, and
    /// 1:1M for collectives]
    #[arg(short, long, value_name = "[MIN:]MAX", value_parser = size_range)]
    pub message_size: Option<(usize, usize)>,
    /// Exactly these sizes
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = size)]
    #[arg(conflicts_with = "message_size")]
    pub sizes: Vec<usize>,
    /// Timed iterations for each size [default: OSU's]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub iterations: Option<u64>,
    /// Untimed iterations before them [default: OSU's]
    #[arg(short = 'x', long, value_name = "N")]
    pub warmup: Option<u64>,
    /// Choose the iterations so that each size takes about this long
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds)]
    #[arg(conflicts_with = "iterations")]
    pub time: Option<f64>,
    /// Messages in flight in the bandwidth tests
    #[arg(short = 'W', long, value_name = "N", default_value_t = 64)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=1 << 20))]
    pub window_size: usize,
    /// Whether the messages of a window share one buffer; -c, --touch and get_bw imply multiple
    /// [default: single, and multiple for put_bw]
    #[arg(short, long, value_name = "MODE", ignore_case = true)]
    buffer_num: Option<Buffers>,
    /// Check every byte against a pattern that changes with each message
    #[arg(short = 'c', long)]
    pub validation: bool,
    /// Varies the pattern of -c; ranks with different seeds fail the check
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Write every byte of each message before it is sent, and read every byte that is received
    #[arg(long)]
    pub touch: bool,
    /// Buffers in ordinary memory, or in the library's shared heap
    #[arg(long, default_value = "heap", ignore_case = true)]
    pub memory: MemoryKind,
    /// The target of one-sided tests: the library's memory, or ordinary memory that is exposed
    #[arg(short, long, value_name = "KIND", default_value = "allocate", ignore_case = true)]
    pub win_options: WindowKind,
    /// Time each iteration alone, and add the 50th, 90th and 99th percentiles, or those that are
    /// attached as in -z95,99
    #[arg(short = 'z', long, value_name = "P,...", num_args = 0..=1, require_equals = true)]
    #[arg(value_parser = percentiles, default_missing_value = "50,90,99")]
    pub tail_lat: Option<Percentiles>,
    /// Progress the worker this often while a nonblocking collective overlaps with computing
    /// [default: 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    pub num_test_calls: Option<u32>,
    /// Add the iterations and, for collectives, the fastest and slowest rank
    #[arg(short, long)]
    pub full: bool,
    /// What to print
    #[arg(long, default_value = "table", ignore_case = true)]
    pub format: Format,
    /// Also draw the figures into this file
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// Compare these values of a setting with the first. Put semicolons between values that hold
    /// commas, as in 'TLS=sm,tcp;tcp'. Repeat it to compare all combinations of several settings
    #[arg(long, value_name = "NAME=A,B", value_parser = |it: &str| Ok::<_, Infallible>(Varied::split(it)))]
    pub vary: Vec<Varied>,
    /// Measure each size this often, and give the medians [default with --vary: 5]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(1..=10_000))]
    rounds: Option<usize>,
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

#[derive(Clone, Debug)]
pub struct Percentiles(Vec<u8>);

impl Options {
    /// The options of the first test in a command line.
    #[cfg(test)]
    pub fn parse_line(line: &str) -> Self {
        let arguments = Arguments::parse_from(format!("ucr-bench {line}").split(' '));
        arguments.per_test().unwrap().remove(0)
    }

    /// Refuses an option that the test would ignore, since its figure would then mislead.
    fn check(&self) -> Result<(), String> {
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
            ("-z", self.tail_lat.is_some(), !memory),
            ("--num-test-calls", self.num_test_calls.is_some(), test.is_nonblocking()),
            ("--vary", !self.vary.is_empty(), !memory),
            ("--rounds", self.rounds.is_some(), !memory),
            ("--svg", self.svg.is_some(), !memory),
        ];
        match unfit.iter().find(|&&(_, given, applies)| given && !applies) {
            Some((option, ..)) => Err(format!("{option} does not apply to {}", name(&test))),
            None => Ok(()),
        }
    }

    pub fn sizes(&self) -> Result<Vec<usize>, String> {
        if let Some(size) = self.test.only_size() {
            return Ok(vec![size]);
        }
        let collective = self.test.family() == Family::Collective;
        let (min, max) = self.message_size.unwrap_or((1, if collective { 1 } else { 4 } << 20));
        let unit = match self.test {
            Test::SharedMemory if self.message_size.is_none() && self.sizes.is_empty() => {
                return Ok(vec![1024]);
            }
            test if test.is_sum() => size_of::<f32>(),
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
            Family::Collective if small && self.test != Test::Ibarrier => (100, 1000),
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

    /// The percentiles that are reported, if any.
    pub fn percentiles(&self) -> &[u8] {
        match &self.tail_lat {
            Some(Percentiles(chosen)) => chosen,
            None if self.test == Test::QuietLatency => &DEFAULT_PERCENTILES,
            None => &[],
        }
    }

    /// Whether each size is measured in rounds.
    pub fn is_comparison(&self) -> bool {
        self.rounds.is_some() || !self.vary.is_empty()
    }

    pub fn rounds(&self) -> usize {
        self.rounds.unwrap_or(DEFAULT_ROUNDS)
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

    /// In a buffer that many messages share, only the last could be touched or checked. Nor can it be
    /// lent to many gets.
    pub fn buffers(&self) -> Buffers {
        match (self.test, self.buffer_num) {
            _ if self.validation || self.touch => Buffers::Multiple,
            (Test::GetBw, _) | (Test::PutBw, None) => Buffers::Multiple,
            (_, chosen) => chosen.unwrap_or(Buffers::Single),
        }
    }

    /// The messages of one iteration.
    pub fn layout(&self, size: usize) -> Layout {
        let shared = self.buffers() == Buffers::Single;
        match self.test.family() {
            _ if matches!(self.test, Test::PutBw | Test::GetBw) && !shared => {
                Layout::end_to_end(size, self.window_size)
            }
            Family::Bandwidth => Layout::new(size, self.window_size, shared),
            _ => Layout::new(size, 1, true),
        }
    }

    /// The options on which all ranks must agree, or they would wait for each other for ever.
    pub fn agreement(&self) -> String {
        let shared = Self { ranks: None, seed: 0, memory: MemoryKind::Heap, ..self.clone() };
        // The owner of a window must make room for as many buffers as its partner puts into.
        let buffer_num = (self.test == Test::PutBw).then(|| self.buffers());
        let win_options = WindowKind::Allocate;
        let shared = Self { buffer_num, win_options, format: Format::Table, ..shared };
        format!("{:?}", Self { touch: false, full: false, svg: None, ..shared })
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

fn percentiles(text: &str) -> Result<Percentiles, String> {
    let mut chosen = Vec::new();
    for word in text.split(',') {
        match word.trim().parse() {
            Ok(p) if chosen.contains(&p) => {}
            Ok(p @ 1..=100) => chosen.push(p),
            _ => return Err(format!("{word:?} is not a whole percentile from 1 to 100")),
        }
    }
    Ok(Percentiles(chosen))
}

pub fn seconds(text: &str) -> Result<f64, String> {
    let seconds = text.trim().parse().ok().filter(|seconds| (1e-6..=1e6).contains(seconds));
    seconds.ok_or_else(|| "it is not a positive number of seconds".into())
}
