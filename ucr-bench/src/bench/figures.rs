//! From the ranks' timings to the figures of one row.

use super::catalog::{Family, Test};
use super::collective::Phases;
use super::footprint::Footprint;
use super::options::Options;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Microseconds(f64),
    /// Megabytes or messages.
    PerSecond(f64),
    Mebibytes(f64),
    Percent(f64),
    Ratio(f64),
    Count(u64),
    Passed(bool),
}

impl Amount {
    pub fn number(self) -> f64 {
        use Amount::*;
        match self {
            Microseconds(it) | PerSecond(it) | Mebibytes(it) | Percent(it) | Ratio(it) => it,
            Count(count) => count as f64,
            Passed(passed) => passed.into(),
        }
    }
}

#[derive(Clone)]
pub struct Figure {
    /// In JSON and CSV.
    pub key: String,
    /// In the table; `None` for a figure that OSU's table lacks.
    pub heading: Option<String>,
    pub amount: Amount,
    pub is_percentile: bool,
}

impl Figure {
    pub fn new(key: &str, heading: &str, amount: Amount) -> Self {
        Self { key: key.into(), heading: Some(heading.into()), amount, is_percentile: false }
    }
}

/// What was measured at one size.
pub enum Measured {
    Times(Times),
    Memory(Footprint),
}

/// Seconds per iteration.
pub struct Times {
    pub iterations: u64,
    /// By rank.
    pub means: Vec<f64>,
    /// By rank, for a nonblocking collective.
    pub phases: Vec<Phases>,
    /// By [`Options::percentiles`].
    pub percentiles: Vec<f64>,
}

/// Figures without meaningful amounts, from which to learn the columns.
pub fn columns(options: &Options, ranks: usize) -> Vec<Figure> {
    let blank = match options.test.family() {
        Family::Memory => Measured::Memory(Footprint::default()),
        _ => Measured::Times(Times {
            iterations: 0,
            means: vec![0.0; ranks],
            phases: vec![Phases::default(); ranks],
            percentiles: vec![0.0; options.percentiles().len()],
        }),
    };
    figures(options, 0, &blank, true)
}

/// The figures of one size, the main one first. Which there are depends only on the options.
pub fn figures(options: &Options, size: usize, measured: &Measured, passed: bool) -> Vec<Figure> {
    let mebibytes = |kibibytes: u64| Amount::Mebibytes(kibibytes as f64 / 1024.0);
    let mut figures = match measured {
        Measured::Times(times) => of_times(options, size, times),
        Measured::Memory(footprint) => vec![
            Figure::new("host_mib", "Host growth (MiB)", mebibytes(footprint.host)),
            Figure::new("mapped_mib", "Mapped (MiB)", mebibytes(footprint.mapped)),
        ],
    };
    if options.validation {
        figures.push(Figure::new("validated", "Validation", Amount::Passed(passed)));
    }
    figures
}

fn of_times(options: &Options, size: usize, times: &Times) -> Vec<Figure> {
    let (test, family) = (options.test, options.test.family());
    let timed = match family {
        Family::Collective => &times.means[..],
        Family::Quiet => &times.means[1..],
        // Of a pair, the rank that starts each exchange has the whole of it on its clock.
        _ => &times.means[..times.means.len() / 2],
    };
    let legs = if matches!(test, Test::Latency | Test::AmLatency) { 2.0 } else { 1.0 };
    let latency = |seconds: f64| microseconds(seconds / legs);
    let streams = if test == Test::Bibw { 2 } else { timed.len() };
    let rate = |seconds: f64| (streams * options.window_size) as f64 / seconds;
    let bandwidth = |seconds| Amount::PerSecond(rate(seconds) * size as f64 / 1e6);

    let (mean, least, most) = mean_and_range(timed.iter().copied());
    let mut figures = Vec::new();
    if family == Family::Bandwidth {
        figures.push(Figure::new("bandwidth_mb_s", "Bandwidth (MB/s)", bandwidth(mean)));
        let rate = Figure::new("messages_per_s", "Messages/s", Amount::PerSecond(rate(mean)));
        figures.push(if test == Test::MbwMr { rate } else { Figure { heading: None, ..rate } });
    } else if test.is_nonblocking() {
        figures = of_overlap(mean, &times.phases, options.full);
    } else {
        figures.push(Figure::new("latency_us", "Avg Latency(us)", latency(mean)));
        if options.full && family == Family::Collective {
            figures.push(Figure::new("min_latency_us", "Min Latency(us)", latency(least)));
            figures.push(Figure::new("max_latency_us", "Max Latency(us)", latency(most)));
        }
    }
    if options.full {
        figures.push(Figure::new("iterations", "Iterations", Amount::Count(times.iterations)));
    }
    for (p, &seconds) in options.percentiles().iter().zip(&times.percentiles) {
        let (unit, title, amount) = match family {
            Family::Bandwidth => ("mb_s", "BW(MB/s)", bandwidth(seconds)),
            _ => ("us", "Lat(us)", latency(seconds)),
        };
        let figure = Figure::new(&format!("p{p}_{unit}"), &format!("P{p} Tail {title}"), amount);
        figures.push(Figure { is_percentile: true, ..figure });
    }
    figures
}

/// The overlap is the share of the pure communication that computing hid.
fn of_overlap(overall: f64, ranks: &[Phases], full: bool) -> Vec<Figure> {
    let time = |key, heading, seconds| Figure::new(key, heading, microseconds(seconds));
    let mean = |of: fn(&Phases) -> f64| mean_and_range(ranks.iter().map(of)).0;
    let (pure, least, most) = mean_and_range(ranks.iter().map(|phases| phases.pure));
    let compute = mean(|phases| phases.compute);
    let overlap = (100.0 - 100.0 * (overall - compute) / pure).max(0.0);
    let all = [
        (true, time("overall_us", "Overall(us)", overall)),
        (true, time("compute_us", "Compute(us)", compute)),
        (full, time("init_us", "Coll. Init(us)", mean(|phases| phases.start))),
        (full, time("test_us", "MPI_Test(us)", mean(|phases| phases.test))),
        (full, time("wait_us", "MPI_Wait(us)", mean(|phases| phases.wait))),
        (true, time("pure_comm_us", "Pure Comm.(us)", pure)),
        (full, time("min_comm_us", "Min Comm.(us)", least)),
        (full, time("max_comm_us", "Max Comm.(us)", most)),
        (true, Figure::new("overlap_percent", "Overlap(%)", Amount::Percent(overlap))),
    ];
    all.into_iter().filter_map(|(shown, figure)| shown.then_some(figure)).collect()
}

fn microseconds(seconds: f64) -> Amount {
    Amount::Microseconds(seconds * 1e6)
}

/// The mean, the least and the most.
fn mean_and_range(values: impl ExactSizeIterator<Item = f64> + Clone) -> (f64, f64, f64) {
    let mean = values.clone().sum::<f64>() / values.len() as f64;
    (mean, values.clone().fold(mean, f64::min), values.fold(mean, f64::max))
}

#[cfg(test)]
mod tests {
    use super::Amount::*;
    use super::*;

    fn amounts_with(arguments: &str, means: &[f64], phases: Vec<Phases>) -> Vec<Amount> {
        let times = Times { iterations: 7, means: means.into(), phases, percentiles: Vec::new() };
        let figures =
            figures(&Options::parse_line(arguments), 1_000_000, &Measured::Times(times), true);
        figures.iter().map(|figure| figure.amount).collect()
    }

    fn amounts(arguments: &str, means: &[f64]) -> Vec<Amount> {
        amounts_with(arguments, means, Vec::new())
    }

    #[test]
    fn figures_follow_the_osu_method() {
        assert_eq!(amounts("latency", &[1.0, 9.0]), [Microseconds(5e5)]);
        assert_eq!(amounts("put_latency", &[1.0, 0.0]), [Microseconds(1e6)]);
        assert_eq!(amounts("quiet_latency", &[0.0, 2.0])[0], Microseconds(2e6));
        assert_eq!(amounts("bw", &[2.0, 9.0]), [PerSecond(32.0); 2]);
        assert_eq!(amounts("bibw -W 8", &[2.0, 9.0]), [PerSecond(8.0); 2]);
        assert_eq!(amounts("mbw_mr", &[1.0, 3.0, 9.0, 9.0]), [PerSecond(64.0); 2]);
        let spread = [Microseconds(3e6), Microseconds(1e6), Microseconds(6e6), Count(7)];
        assert_eq!(amounts("bcast -f", &[1.0, 2.0, 6.0]), spread);
    }

    #[test]
    fn the_overlap_is_the_hidden_share_of_the_pure_time_and_never_negative() {
        let rank = |pure| Phases { pure, compute: pure, ..Phases::default() };
        let of = |overall| amounts_with("ibcast", &[overall; 2], vec![rank(3.0), rank(5.0)]);
        assert_eq!(
            of(5.0),
            [Microseconds(5e6), Microseconds(4e6), Microseconds(4e6), Percent(75.0)]
        );
        assert_eq!(of(9.0)[3], Percent(0.0));
    }
}
