//! From the ranks' timings to the figures of one row.

use super::footprint::Footprint;
use super::options::{Family, Options, Test};
use super::run::{PERCENTILES, Timing};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Microseconds(f64),
    /// Megabytes or messages.
    PerSecond(f64),
    Mebibytes(f64),
    Count(u64),
    Passed(bool),
}

pub struct Figure {
    /// In JSON and CSV.
    pub key: String,
    /// In the table; `None` for a figure that OSU's table lacks.
    pub heading: Option<String>,
    pub amount: Amount,
}

/// What was measured at one size.
pub enum Measured {
    /// By rank.
    Times(Vec<Timing>),
    Memory(Footprint),
}

impl Measured {
    /// Zeros, from which to learn the columns.
    pub fn blank(options: &Options, ranks: usize) -> Self {
        match options.test.family() {
            Family::Memory => Self::Memory(Footprint::default()),
            _ => Self::Times(vec![Timing::default(); ranks]),
        }
    }
}

/// The figures of one size. Which there are depends only on the options.
pub fn figures(options: &Options, size: usize, measured: &Measured, passed: bool) -> Vec<Figure> {
    let figure = |key: &str, heading: &str, amount| Figure {
        key: key.into(),
        heading: Some(heading.into()),
        amount,
    };
    let mebibytes = |kibibytes: u64| Amount::Mebibytes(kibibytes as f64 / 1024.0);
    let mut figures = match measured {
        Measured::Times(ranks) => of_times(options, size, ranks),
        Measured::Memory(footprint) => vec![
            figure("host_mib", "Host growth (MiB)", mebibytes(footprint.host)),
            figure("mapped_mib", "Mapped (MiB)", mebibytes(footprint.mapped)),
        ],
    };
    if options.validation {
        figures.push(figure("validated", "Validation", Amount::Passed(passed)));
    }
    figures
}

fn of_times(options: &Options, size: usize, ranks: &[Timing]) -> Vec<Figure> {
    let (test, family) = (options.test, options.test.family());
    let timed = match family {
        Family::Collective => ranks,
        Family::Quiet => &ranks[1..],
        // Of a pair, the rank that starts each exchange has the whole of it on its clock.
        _ => &ranks[..ranks.len() / 2],
    };
    let average =
        |of: &dyn Fn(&Timing) -> f64| timed.iter().map(of).sum::<f64>() / timed.len() as f64;
    let legs = if matches!(test, Test::Latency | Test::AmLatency) { 2.0 } else { 1.0 };
    let latency = |seconds: f64| Amount::Microseconds(seconds * 1e6 / legs);
    let streams = if test == Test::Bibw { 2 } else { timed.len() };
    let rate = |seconds: f64| (streams * options.window_size) as f64 / seconds;
    let bandwidth = |seconds| Amount::PerSecond(rate(seconds) * size as f64 / 1e6);

    let mut figures = Vec::new();
    let mut add = |key: &str, heading: Option<&str>, amount| {
        figures.push(Figure { key: key.into(), heading: heading.map(Into::into), amount });
    };
    let mean = average(&|timing| timing.mean);
    if family == Family::Bandwidth {
        add("bandwidth_mb_s", Some("Bandwidth (MB/s)"), bandwidth(mean));
        let heading = (test == Test::MbwMr).then_some("Messages/s");
        add("messages_per_s", heading, Amount::PerSecond(rate(mean)));
    } else {
        add("latency_us", Some("Avg Latency(us)"), latency(mean));
    }
    if options.full && family == Family::Collective {
        let means = timed.iter().map(|timing| timing.mean);
        add("min_latency_us", Some("Min Latency(us)"), latency(means.clone().fold(mean, f64::min)));
        add("max_latency_us", Some("Max Latency(us)"), latency(means.fold(mean, f64::max)));
    }
    if options.full {
        add("iterations", Some("Iterations"), Amount::Count(ranks[0].iterations));
    }
    let tails = options.tail_lat || family == Family::Quiet;
    for (index, p) in PERCENTILES.iter().enumerate().filter(|_| tails) {
        let seconds = average(&|timing| timing.percentiles[index]);
        if family == Family::Bandwidth {
            add(&format!("p{p}_mb_s"), Some(&format!("P{p} Tail BW(MB/s)")), bandwidth(seconds));
        } else {
            add(&format!("p{p}_us"), Some(&format!("P{p} Tail Lat(us)")), latency(seconds));
        }
    }
    figures
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::Amount::*;
    use super::*;

    fn amounts(arguments: &str, means: &[f64]) -> Vec<Amount> {
        let options = Options::parse_from(format!("ucr-bench {arguments}").split(' '));
        let timing = |&mean| Timing { iterations: 7, mean, ..Timing::default() };
        let ranks = Measured::Times(means.iter().map(timing).collect());
        figures(&options, 1_000_000, &ranks, true).iter().map(|figure| figure.amount).collect()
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
}
