//! What rank 0 prints of a test that measures each size once, as a table, CSV or JSON.

use serde_json::{Map, Value, json};

use super::catalog::Family;
use super::chart::{Chart, Point};
use super::company::{CompanyOptions, CompanyTraffic};
use super::figures::{Figure, Measured, columns, figures};
use super::format::{self, csv_line};
use super::options::{Format, Options, name};
use super::record::Record;
use super::routes::Routes;

pub struct Report<'a> {
    options: &'a Options,
    record: &'a Record,
    routes: &'a Routes,
    columns: Vec<Figure>,
    results: Vec<Value>,
    chart: Chart,
}

impl<'a> Report<'a> {
    pub fn new(options: &'a Options, record: &'a Record, routes: &'a Routes) -> Self {
        let columns = columns(options, record.ranks);
        let chart = Chart::new(&columns[0], vec![routes.at_start.clone()], 1);
        Self { options, record, routes, columns, results: Vec::new(), chart }
    }

    pub fn header(&self) -> String {
        match self.options.format {
            Format::Json => String::new(),
            Format::Csv => {
                let record = self.record.columns().map(|(key, _)| key.to_owned());
                csv_line(
                    ["size".into()]
                        .into_iter()
                        .chain(format::csv_keys(&self.columns))
                        .chain(record),
                )
            }
            Format::Table => format!(
                "{}# Lanes: {}\n{}",
                preamble(self.options, self.record),
                self.routes.at_start,
                table_line("# Size", format::table_headings(&self.columns)),
            ),
        }
    }

    pub fn row(&mut self, size: usize, measured: &Measured, passed: bool) -> String {
        let figures = figures(self.options, size, measured, passed);
        self.chart.add(size, vec![Point::single(figures[0].amount.number())]);
        match self.options.format {
            Format::Table => table_line(&size.to_string(), format::table_cells(&figures)),
            Format::Csv => {
                let record = self.record.columns().map(|(_, cell)| cell);
                csv_line(
                    [size.to_string()].into_iter().chain(format::csv_cells(&figures)).chain(record),
                )
            }
            Format::Json => {
                self.results.push(format::json_row(size, &figures).into());
                String::new()
            }
        }
    }

    pub fn footer(&self, company: CompanyTraffic) -> String {
        match (self.options.format, self.routes.changed()) {
            (Format::Table, Some(lanes)) => format!("# Lanes at the end: {lanes}\n"),
            (Format::Table | Format::Csv, _) => String::new(),
            (Format::Json, _) => {
                self.record.document(members(self.options, self.routes, &self.results, company))
            }
        }
    }

    pub fn into_chart(self) -> Chart {
        self.chart
    }
}

/// The lines with which a table starts.
pub fn preamble(options: &Options, record: &Record) -> String {
    let mut conditions = format!("Ranks: {}; memory: {}", record.ranks, name(&options.memory));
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
    let company = CompanyOptions { stretch: options.stretch(), ..options.company }.given();
    let company = (!company.is_empty()).then(|| format!("Company: {}", company.join(" ")));
    let lines =
        [record.title()].into_iter().chain(record.lines()).chain([conditions]).chain(company);
    lines.map(|line| format!("# {line}\n")).collect()
}

/// What JSON says of one job's run.
pub fn members(
    options: &Options,
    routes: &Routes,
    results: &[Value],
    traffic: CompanyTraffic,
) -> Map<String, Value> {
    let mut company = Value::from_iter(options.company.counts());
    company["any_source"] = options.any_source().into();
    company["stretch"] = options.stretch().into();
    company["received"] = json!({ "mm": traffic.mm, "tcp": traffic.tcp });
    let quiet = (options.test.family() == Family::Quiet).then(|| {
        json!({
            "lane": options.quiet_lane().name(),
            "peers": options.quiet_peers(),
            "seconds": options.quiet_time().as_secs_f64(),
            "window": options.window_size,
        })
    });
    let members = [
        ("lanes", routes.to_partner()),
        ("results", results.into()),
        ("traffic", routes.traffic()),
        ("refusals", routes.refusals()),
        ("company", company),
        ("quiet", quiet.into()),
    ];
    members.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

fn table_line(first: &str, cells: impl Iterator<Item = String>) -> String {
    format!("{first:<10}{}\n", cells.map(|cell| format!("{cell:>20}")).collect::<String>())
}
