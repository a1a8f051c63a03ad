//! `--svg`: the main figure over the sizes and, in a comparison, the ratios below it.

use std::fs::{self, OpenOptions};
use std::path::Path;

use super::figures::Figure;
use super::record::Record;
use crate::exit::{Code, Failure, Result};

// Lengths are in pixels.
const WIDTH: f64 = 900.0;
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 30.0;
const PANEL_HEIGHT: f64 = 250.0;
const LINE_HEIGHT: f64 = 18.0;
/// How many characters of the monospaced text fit between the margins.
const LINE_CHARACTERS: usize = 100;
const MOST_SIZE_LABELS: usize = 16;
const MOST_TICKS: usize = 10;

/// Okabe and Ito's, which colour-blind readers can tell apart. Further lines are dashed.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
const DASHES: [&str; 3] = ["none", "7 4", "2 3"];

/// The median and the range of a figure over the rounds.
#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    /// There must be a value.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self { median, least: values[0], most: values[last] }
    }

    /// Whether a logarithmic axis has a place for it.
    fn is_drawable(&self) -> bool {
        self.least > 0.0 && self.most.is_finite()
    }
}

/// One line at one size.
pub struct Point {
    pub figure: Spread,
    /// To the first line, in a comparison.
    pub ratio: Option<Spread>,
}

impl Point {
    pub fn single(figure: f64) -> Self {
        Self { figure: Spread::of([figure]), ratio: None }
    }
}

pub struct Chart {
    heading: String,
    /// The name of each line.
    legend: Vec<String>,
    rounds: usize,
    /// Each size, with a point for each line.
    columns: Vec<(usize, Vec<Point>)>,
}

/// Why the chart could not be written to `path`. It leaves the path as it was.
pub fn refusal(path: &Path) -> Option<String> {
    let opened = match path.symlink_metadata() {
        Ok(_) => OpenOptions::new().append(true).create(true).open(path).map(drop),
        Err(_) => fs::File::create_new(path).and_then(|_| fs::remove_file(path)),
    };
    opened.err().map(|error| format!("--svg cannot write {}: {error}", path.display()))
}

impl Chart {
    pub fn new(figure: &Figure, legend: Vec<String>, rounds: usize) -> Self {
        let heading = figure.heading.clone().unwrap_or_default();
        Self { heading, legend, rounds, columns: Vec::new() }
    }

    pub fn add(&mut self, size: usize, points: Vec<Point>) {
        let place = self.columns.partition_point(|&(known, _)| known <= size);
        self.columns.insert(place, (size, points));
    }

    pub fn write(&self, path: &Path, record: &Record) -> Result<()> {
        fs::write(path, self.draw(record)).map_err(|error| {
            Failure::new(Code::Failed, format!("cannot write {}: {error}", path.display()))
        })
    }

    fn draw(&self, record: &Record) -> String {
        let mut page = Page { body: String::new(), y: 32.0 };
        let title = format!("{} on {} ranks", record.title(), record.ranks);
        page.text((LEFT, page.y), r#"font-size="17" font-weight="bold""#, &title);
        page.y += 8.0;
        for (line, name) in self.legend.iter().enumerate() {
            let y = page.y + LINE_HEIGHT - 4.0;
            page.path(&format!("M{LEFT} {y}h28"), &pen(line));
            page.paragraph(LEFT + 36.0, name);
        }
        self.panel(&mut page, &self.heading, |point| Some(point.figure));
        if self.legend.len() > 1 {
            self.panel(&mut page, "Ratio to the first", |point| point.ratio);
        }
        if self.rounds > 1 {
            let note =
                format!("Points are medians of {} rounds, and bars their range.", self.rounds);
            page.paragraph(LEFT, &note);
        }
        record.lines().iter().for_each(|line| page.paragraph(LEFT, line));
        let (height, body) = (page.y + LINE_HEIGHT, page.body);
        let (title, lines) = (escape(&title), escape(&record.lines().join("\n")));
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">
<title>{title}</title>
<desc>{lines}</desc>
<rect width="{WIDTH}" height="{height}" fill="white"/>
{body}</svg>
"#
        )
    }

    /// Draws one quantity on a logarithmic axis. The sizes are evenly spaced.
    fn panel(&self, page: &mut Page, heading: &str, quantity: fn(&Point) -> Option<Spread>) {
        let drawn = |point| quantity(point).filter(Spread::is_drawable);
        let ticks = ticks(self.columns.iter().flat_map(|(_, points)| points).filter_map(drawn));
        let (low, high) = (ticks[0], ticks[ticks.len() - 1]);
        let top = page.y + 42.0;
        let bottom = top + PANEL_HEIGHT;
        let y = |value: f64| bottom - PANEL_HEIGHT * (value / low).ln() / (high / low).ln();
        let step = (RIGHT - LEFT) / self.columns.len().max(1) as f64;
        let x = |column: usize| LEFT + step * (column as f64 + 0.5);

        page.text((LEFT, top - 10.0), r#"font-weight="bold""#, heading);
        for &tick in &ticks {
            page.path(&format!("M{LEFT} {:.1}H{RIGHT}", y(tick)), r##"stroke="#ddd""##);
            page.text((LEFT - 8.0, y(tick) + 4.0), r#"text-anchor="end""#, &tick.to_string());
        }
        let labelled = self.columns.len().div_ceil(MOST_SIZE_LABELS).max(1);
        for (column, &(size, _)) in self.columns.iter().enumerate().step_by(labelled) {
            page.path(&format!("M{:.1} {top}V{bottom}", x(column)), r##"stroke="#eee""##);
            page.text((x(column), bottom + 17.0), r#"text-anchor="middle""#, &size_name(size));
        }
        page.text((LEFT.midpoint(RIGHT), bottom + 36.0), r#"text-anchor="middle""#, "Size (bytes)");

        let lines = self.legend.len();
        for line in 0..lines {
            // Each line is shifted a little, so that the bars of one size do not cover each other.
            let shift =
                (line as f64 - (lines - 1) as f64 / 2.0) * (step / 3.0 / lines as f64).min(4.0);
            let (mut course, colour) = (String::new(), COLOURS[line % COLOURS.len()]);
            for (column, (_, points)) in self.columns.iter().enumerate() {
                let Some(Spread { median, least, most }) = drawn(&points[line]) else { continue };
                let (x, middle) = (x(column) + shift, y(median));
                course +=
                    &format!("{}{x:.1} {middle:.1}", if course.is_empty() { 'M' } else { 'L' });
                page.path(
                    &format!("M{x:.1} {:.1}V{:.1}", y(least), y(most)),
                    &format!(r#"stroke="{colour}""#),
                );
                page.body += &format!(
                    "<circle cx=\"{x:.1}\" cy=\"{middle:.1}\" r=\"3\" fill=\"{colour}\"/>\n"
                );
            }
            page.path(&course, &pen(line));
        }
        page.y = bottom + 44.0;
    }
}

/// The elements so far, and how far down they reach.
struct Page {
    body: String,
    y: f64,
}

impl Page {
    fn text(&mut self, (x, y): (f64, f64), attributes: &str, text: &str) {
        self.body +=
            &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{}</text>\n", escape(text));
    }

    fn path(&mut self, course: &str, attributes: &str) {
        self.body += &format!("<path d=\"{course}\" fill=\"none\" {attributes}/>\n");
    }

    /// Adds text at the bottom, broken at spaces where it has any.
    fn paragraph(&mut self, x: f64, mut text: &str) {
        while !text.is_empty() {
            let end = match text.char_indices().nth(LINE_CHARACTERS) {
                Some((limit, _)) => text[..limit].rfind(' ').map_or(limit, |space| space + 1),
                None => text.len(),
            };
            self.y += LINE_HEIGHT;
            self.text((x, self.y), r#"font-family="monospace""#, &text[..end]);
            text = &text[end..];
        }
    }
}

fn pen(line: usize) -> String {
    let (colour, dashes) =
        (COLOURS[line % COLOURS.len()], DASHES[line / COLOURS.len() % DASHES.len()]);
    format!(r#"stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}""#)
}

/// At least two round values that enclose the spreads, as close together as leaves them readable.
fn ticks(spreads: impl Iterator<Item = Spread>) -> Vec<f64> {
    let ends = spreads.map(|it| (it.least, it.most)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    let (least, most) = ends.unwrap_or((1.0, 1.0));
    let decades = least.log10().floor() as i32 - 1..=most.log10().ceil() as i32 + 1;
    let enclosing = |tenths: &[u32]| {
        // Parsing gives the float that prints as the round value, which multiplying may not.
        let value = |decade, tenth| format!("{tenth}e{}", decade - 1).parse().ok();
        let all =
            decades.clone().flat_map(|it| tenths.iter().filter_map(move |tenth| value(it, tenth)));
        let all: Vec<f64> = all.collect();
        let (below, within) =
            (all.partition_point(|&it| it < least), all.partition_point(|&it| it <= most));
        all[below - 1..=within].to_vec()
    };
    let finer: [&[u32]; 3] = [
        &[10, 11, 12, 15, 20, 25, 30, 40, 50, 60, 70, 80, 90],
        &[10, 15, 20, 30, 50, 70],
        &[10, 20, 50],
    ];
    let readable = finer.into_iter().map(enclosing).find(|ticks| ticks.len() <= MOST_TICKS);
    readable.unwrap_or_else(|| enclosing(&[10]))
}

/// A size as `-m` takes it.
fn size_name(size: usize) -> String {
    let units = [(1 << 30, "G"), (1 << 20, "M"), (1 << 10, "k")];
    match units.into_iter().find(|&(unit, _)| size > 0 && size.is_multiple_of(unit)) {
        Some((unit, name)) => format!("{}{name}", size / unit),
        None => size.to_string(),
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_enclose_any_range() {
        let of = |values: &[f64]| ticks(values.iter().map(|&value| Spread::of([value])));
        assert_eq!(of(&[]), [0.9, 1.0, 1.1]);
        assert_eq!(of(&[0.3, 7.0]), [0.2, 0.5, 1.0, 2.0, 5.0, 10.0]);
        assert_eq!(of(&[0.08, 900.0]), [0.01, 0.1, 1.0, 10.0, 100.0, 1000.0]);
    }
}
