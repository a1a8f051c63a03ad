//! What rank 0 prints of a comparison: a row for each size and variant.

use serde_json::{Map, Value};

use super::summary::{Round, summarize};
use super::values::Variant;
use crate::bench::catalog::Family;
use crate::bench::chart::Chart;
use crate::bench::company::CompanyTraffic;
use crate::bench::figures::{Figure, columns};
use crate::bench::format::{self, csv_line};
use crate::bench::options::{Format, Options};
use crate::bench::record::Record;
use crate::bench::report::{members, preamble};
use crate::bench::routes::Routes;

/// Holds a bandwidth or a time in microseconds with its decimals.
const LEAST_WIDTH: usize = 11;

pub struct Comparison<'a> {
    options: &'a Options,
    record: &'a Record,
    variants: &'a [Variant],
    columns: Vec<Figure>,
    chart: Chart,
    // These three are by variant.
    labels: Vec<String>,
    routes: &'a [Routes],
    results: Vec<Vec<Value>>,
}

impl<'a> Comparison<'a> {
    pub fn new(
        options: &'a Options,
        record: &'a Record,
        variants: &'a [Variant],
        routes: &'a [Routes],
    ) -> Self {
        let blank = [columns(options, record.ranks)];
        let (columns, _) = summarize(&blank, (variants.len() > 1).then_some(&blank));
        let labels = Vec::from_iter(variants.iter().map(Variant::label));
        let legend =
            labels.iter().zip(routes).map(|(it, routes)| format!("{it} ({})", routes.at_start));
        let chart = Chart::new(&columns[0], legend.collect(), options.rounds());
        let results = vec![Vec::new(); variants.len()];
        Self { options, record, variants, columns, chart, labels, routes, results }
    }

    pub fn header(&self) -> String {
        match self.options.format {
            Format::Json => String::new(),
            Format::Csv => {
                let record = self.record.columns().map(|(key, _)| key.to_owned());
                let first = ["size".to_owned(), "variant".to_owned()];
                csv_line(first.into_iter().chain(format::csv_keys(&self.columns)).chain(record))
            }
            Format::Table => {
                let mut header = preamble(self.options, self.record);
                for (label, routes) in self.labels.iter().zip(self.routes) {
                    header += &format!("# Lanes of {label}: {}\n", routes.at_start);
                }
                header +=
                    &format!("# Figures are medians over the rounds ({}).", self.options.rounds());
                if self.variants.len() > 1 {
                    let is_rate = self.options.test.family() == Family::Bandwidth;
                    let (first, side) = (&self.labels[0], if is_rate { "above" } else { "below" });
                    header += &format!(" Ratios are to {first}, and {side} 1 is faster.");
                }
                let headings = format::table_headings(&self.columns);
                header + "\n" + &self.table_line("# Size", "Variant", headings)
            }
        }
    }

    /// `rounds` are by variant.
    pub fn rows(&mut self, size: usize, rounds: &[Vec<Round>]) -> String {
        let first = (rounds.len() > 1).then_some(&rounds[0][..]);
        let (mut text, mut points) = (String::new(), Vec::new());
        for (index, own) in rounds.iter().enumerate() {
            let ((figures, point), label) = (summarize(own, first), &self.labels[index]);
            points.push(point);
            match self.options.format {
                Format::Table => {
                    text +=
                        &self.table_line(&size.to_string(), label, format::table_cells(&figures));
                }
                Format::Csv => {
                    let record = self.record.columns().map(|(_, cell)| cell);
                    let first = [size.to_string(), label.clone()];
                    text += &csv_line(
                        first.into_iter().chain(format::csv_cells(&figures)).chain(record),
                    );
                }
                Format::Json => {
                    let mut row = format::json_row(size, &figures);
                    let each = own.iter().map(|round| format::json_row(size, round));
                    row.insert("rounds".into(), each.collect());
                    self.results[index].push(row.into());
                }
            }
        }
        self.chart.add(size, points);
        text
    }

    /// `company` is by variant.
    pub fn footer(&self, company: &[CompanyTraffic]) -> String {
        match self.options.format {
            Format::Csv => String::new(),
            Format::Table => {
                let changed = |(label, routes): (_, &Routes)| {
                    Some(format!("# Lanes of {label} at the end: {}\n", routes.changed()?))
                };
                self.labels.iter().zip(self.routes).filter_map(changed).collect()
            }
            Format::Json => {
                let variants = self.variants.iter().enumerate().map(|(index, variant)| {
                    let (routes, results) = (&self.routes[index], &self.results[index]);
                    let mut all =
                        Map::from_iter([("settings".into(), variant.settings().collect())]);
                    all.extend(members(self.options, routes, results, company[index]));
                    all
                });
                self.record.document(Map::from_iter([("variants".into(), variants.collect())]))
            }
        }
    }

    pub fn into_chart(self) -> Chart {
        self.chart
    }

    fn table_line(&self, size: &str, label: &str, cells: impl Iterator<Item = String>) -> String {
        let label_width = self.labels.iter().map(|label| label.chars().count()).max().unwrap_or(0);
        let widths = format::table_headings(&self.columns).map(|it| it.len().max(LEAST_WIDTH));
        let cells = cells.zip(widths).map(|(cell, width)| format!("  {cell:>width$}"));
        format!("{size:<10} {label:<label_width$}{}\n", String::from_iter(cells))
    }
}
