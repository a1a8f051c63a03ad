//! What rank 0 prints, as a table, CSV or JSON.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use ucr::{Endpoint, Job, Lane, Lanes};

use super::company::{CompanyOptions, CompanyTraffic};
use super::figures::{Amount, Figure, Measured, figures};
use super::options::{Family, Format, Options, name};
use crate::json;

pub struct Report<'a> {
    options: &'a Options,
    job: &'a Job,
    /// To every other rank, the partner first; in a job of one, to itself.
    endpoints: Vec<Endpoint>,
    first_lanes: String,
    results: Vec<Value>,
}

impl<'a> Report<'a> {
    /// Connects to the other ranks, which must be progressing.
    pub fn new(options: &'a Options, job: &'a Job) -> ucr::Result<Self> {
        let partner = if options.test.family() == Family::Collective { 1 } else { job.size() / 2 };
        let ranks = [partner % job.size()].into_iter();
        let ranks = ranks.chain((1..job.size()).filter(|&rank| rank != partner));
        let endpoints = ranks.map(|rank| job.endpoint(rank)).collect::<ucr::Result<Vec<_>>>()?;
        endpoints.iter().try_for_each(|endpoint| endpoint.connected().wait().0)?;
        let mut report =
            Self { options, job, endpoints, first_lanes: String::new(), results: Vec::new() };
        report.first_lanes = report.describe_lanes();
        Ok(report)
    }

    pub fn header(&self) -> String {
        let (options, ranks) = (self.options, self.job.size());
        let columns = figures(options, 0, &Measured::blank(options, ranks), true);
        match options.format {
            Format::Json => String::new(),
            Format::Csv => csv_line("size", columns.into_iter().map(|figure| figure.key)),
            Format::Table => {
                let mut conditions = format!("Ranks: {ranks}; memory: {}", name(&options.memory));
                if options.test.family() == Family::Bandwidth {
                    let (window, buffers) = (options.window_size, name(&options.buffers()));
                    conditions += &format!("; window: {window}; buffers: {buffers}");
                }
                if options.test.family() == Family::Quiet {
                    conditions += &format!(
                        "; window: {}; quiet peers: {} on {}, for {:?}",
                        options.window_size,
                        options.quiet_peers(),
                        options.quiet_lane().name(),
                        options.quiet_time(),
                    );
                }
                if options.touch {
                    conditions += "; touched";
                }
                let company =
                    CompanyOptions { stretch: options.stretch(), ..options.company }.given();
                if !company.is_empty() {
                    conditions += &format!("\n# Company: {}", company.join(" "));
                }
                format!(
                    "# ucr-bench {} {}\n# {conditions}\n# Lanes: {}\n{}",
                    env!("CARGO_PKG_VERSION"),
                    name(&options.test),
                    self.first_lanes,
                    table_line("# Size", columns.into_iter().filter_map(|figure| figure.heading)),
                )
            }
        }
    }

    pub fn row(&mut self, size: usize, measured: &Measured, passed: bool) -> String {
        let figures = figures(self.options, size, measured, passed).into_iter();
        let size_text = size.to_string();
        match self.options.format {
            Format::Table => {
                let shown = figures.filter(|figure| figure.heading.is_some());
                table_line(&size_text, shown.map(|figure| cell(figure.amount, ["Fail", "Pass"])))
            }
            Format::Csv => {
                csv_line(&size_text, figures.map(|figure| cell(figure.amount, ["false", "true"])))
            }
            Format::Json => {
                let mut row = Map::from_iter([("size".to_owned(), size.into())]);
                row.extend(figures.map(|Figure { key, amount, .. }| (key, value(amount))));
                self.results.push(row.into());
                String::new()
            }
        }
    }

    pub fn footer(&self, company: CompanyTraffic) -> String {
        match self.options.format {
            Format::Table => match self.describe_lanes() {
                lanes if lanes == self.first_lanes => String::new(),
                lanes => format!("# Lanes at the end: {lanes}\n"),
            },
            Format::Csv => String::new(),
            Format::Json => format!("{}\n", self.document(company)),
        }
    }

    /// Each different choice of lanes once.
    fn describe_lanes(&self) -> String {
        let mut groups = BTreeMap::<_, usize>::new();
        for endpoint in &self.endpoints {
            *groups.entry(json::describe_lanes(&json::lanes(&endpoint.lanes()))).or_default() += 1;
        }
        let peers = self.endpoints.len();
        let describe = |(lanes, count)| match peers {
            1 => lanes,
            _ => format!("{lanes} ({count} of {peers} peers)"),
        };
        groups.into_iter().map(describe).collect::<Vec<_>>().join(" | ")
    }

    fn company(&self, traffic: CompanyTraffic) -> Value {
        let options = self.options;
        let mut company = Value::from_iter(options.company.counts());
        company["any_source"] = options.any_source().into();
        company["stretch"] = options.stretch().into();
        company["received"] = json!({ "mm": traffic.mm, "tcp": traffic.tcp });
        company
    }

    fn quiet(&self) -> Option<Value> {
        let options = self.options;
        (options.test.family() == Family::Quiet).then(|| {
            json!({
                "lane": options.quiet_lane().name(),
                "peers": options.quiet_peers(),
                "seconds": options.quiet_time().as_secs_f64(),
                "window": options.window_size,
            })
        })
    }

    fn document(&self, company: CompanyTraffic) -> Value {
        let lanes: Vec<Lanes> = self.endpoints.iter().map(Endpoint::lanes).collect();
        let refusals: BTreeMap<_, _> = (lanes.iter().flat_map(|lanes| &lanes.refusals))
            .map(|refusal| ((refusal.lane, refusal.cause), json::refusal(refusal)))
            .collect();
        let all = [Lane::Loopback, Lane::Mm, Lane::Cma, Lane::Rc, Lane::Ud, Lane::Tcp];
        let traffic = all.map(|lane| {
            let total = |of: fn(ucr::Traffic) -> u64| -> u64 {
                lanes.iter().map(|lanes| of(lanes.traffic(lane))).sum()
            };
            let totals = json!({
                "sent": total(|traffic| traffic.sent),
                "received": total(|traffic| traffic.received),
                "zero_copy": total(|traffic| traffic.zero_copy),
                "fallbacks": total(|traffic| traffic.fallbacks),
                "registrations": total(|traffic| traffic.registrations),
                "registration_hits": total(|traffic| traffic.registration_hits),
                "copied": total(|traffic| traffic.copied),
            });
            (lane.name().to_owned(), totals)
        });
        json!({
            "test": name(&self.options.test),
            "launcher": self.job.launcher().to_string(),
            "ranks": self.job.size(),
            "lanes": json::lanes(&lanes[0]),
            "results": self.results,
            "traffic": Map::from_iter(traffic),
            "refusals": Vec::from_iter(refusals.into_values()),
            "company": self.company(company),
            "quiet": self.quiet(),
        })
    }
}

fn table_line(first: &str, cells: impl Iterator<Item = String>) -> String {
    format!("{first:<10}{}\n", cells.map(|cell| format!("{cell:>20}")).collect::<String>())
}

/// No cell holds a user's text, so none needs quoting.
fn csv_line(first: &str, cells: impl Iterator<Item = String>) -> String {
    format!("{first},{}\n", cells.collect::<Vec<_>>().join(","))
}

fn cell(amount: Amount, verdicts: [&str; 2]) -> String {
    match amount {
        Amount::Microseconds(time) => format!("{time:.3}"),
        Amount::PerSecond(figure) | Amount::Mebibytes(figure) => format!("{figure:.2}"),
        Amount::Count(count) => count.to_string(),
        Amount::Passed(passed) => verdicts[usize::from(passed)].to_owned(),
    }
}

fn value(amount: Amount) -> Value {
    match amount {
        Amount::Microseconds(figure) | Amount::PerSecond(figure) | Amount::Mebibytes(figure) => {
            figure.into()
        }
        Amount::Count(count) => count.into(),
        Amount::Passed(passed) => passed.into(),
    }
}
