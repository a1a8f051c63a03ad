//! What shaped a run, for every output to record: the version, the options and the settings.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use ucr::{Job, Origin};

use super::catalog::{Family, Test};
use super::format::{assignments, shell_word};
use super::options::{Options, name};
use super::ranks;
use super::vary::Variant;
use crate::exit::Result;
use crate::json;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The settings by which the ranks meet. They shape no figure, and one of them is a secret.
pub const MEETING_SETTINGS: [&str; 4] = ["UCR_RANK", "UCR_SIZE", "UCR_ROOT", "UCR_TOKEN"];

/// The values that somebody set, by name.
type Given = BTreeMap<String, String>;

pub struct Record {
    pub test: String,
    pub ranks: usize,
    launcher: String,
    /// By their long names.
    options: Vec<(&'static str, Value)>,
    /// All of this rank's settings, but for those that are varied.
    in_force: Vec<(&'static str, String)>,
    /// Each different set of values with the ranks that have it, rank 0's first.
    given: Vec<(Given, Vec<usize>)>,
}

impl Record {
    /// Every rank must call it.
    pub fn gather(job: &Job, options: &Options, variants: &[Variant]) -> Result<Self> {
        let mut settings = job.worker().context().config().settings();
        let is_varied = |name| variants.iter().any(|variant| variant.sets(name));
        settings.retain(|it| !MEETING_SETTINGS.contains(&it.name) && !is_varied(it.name));
        let own = settings.iter().filter(|setting| setting.origin != Origin::Default);
        let own = Value::from_iter(own.map(|setting| (setting.name, setting.value.as_str())));
        let mut given: Vec<(Given, Vec<usize>)> = Vec::new();
        for (rank, text) in ranks::gather_texts(job, &own.to_string())?.iter().enumerate() {
            let values = serde_json::from_str(text).unwrap_or_default();
            match given.iter_mut().find(|(known, _)| *known == values) {
                Some((_, ranks)) => ranks.push(rank),
                None => given.push((values, vec![rank])),
            }
        }
        Ok(Self {
            test: name(&options.test),
            ranks: job.size(),
            launcher: job.launcher().to_string(),
            options: options_in_force(options),
            in_force: settings
                .into_iter()
                .map(|setting| (setting.name, setting.in_force))
                .collect(),
            given,
        })
    }

    pub fn title(&self) -> String {
        format!("ucr-bench {VERSION} {}", self.test)
    }

    /// The command that repeats the run.
    fn command(&self) -> String {
        let mut command = format!("ucr-bench {}", self.test);
        for (name, value) in &self.options {
            let flag = name.replace('_', "-");
            let values = match value {
                Value::Null | Value::Bool(false) => continue,
                Value::Bool(true) => {
                    command += &format!(" --{flag}");
                    continue;
                }
                Value::Array(items) if *name == "vary" => items.iter().map(word).collect(),
                value => vec![word(value)],
            };
            command.extend(values.iter().map(|value| format!(" --{flag}={}", shell_word(value))));
        }
        command
    }

    /// The settings that somebody set, with the ranks that have them if those differ.
    fn settings(&self) -> String {
        let describe = |(given, ranks): &(Given, Vec<usize>)| {
            let values = match given.is_empty() {
                true => "defaults".to_owned(),
                false => assignments(given.iter().map(|(name, value)| (&**name, &**value))),
            };
            match (self.given.len(), &ranks[..]) {
                (1, _) => values,
                (_, [rank]) => format!("{values} (rank {rank})"),
                _ => format!("{values} (ranks {})", word(&json!(ranks))),
            }
        };
        self.given.iter().map(describe).collect::<Vec<_>>().join(" | ")
    }

    /// The options and the settings, for people.
    pub fn lines(&self) -> [String; 2] {
        [format!("Command: {}", self.command()), format!("Settings: {}", self.settings())]
    }

    /// The columns that end every row of CSV, by their keys.
    pub fn columns(&self) -> [(&'static str, String); 5] {
        [
            ("test", self.test.clone()),
            ("ranks", self.ranks.to_string()),
            ("version", VERSION.to_owned()),
            ("command", self.command()),
            ("settings", self.settings()),
        ]
    }

    /// A JSON document with these further `members`, on one line.
    pub fn document(&self, members: Map<String, Value>) -> String {
        let others = self.given[1..].iter();
        let others = others.map(|(given, ranks)| json!({ "ranks": ranks, "settings": given }));
        let mut document =
            json!({ "test": self.test, "launcher": self.launcher, "ranks": self.ranks });
        members.into_iter().for_each(|(key, value)| document[key] = value);
        document["version"] = VERSION.into();
        document["command"] = self.command().into();
        document["options"] = self.options.iter().cloned().collect();
        document["settings"] = self.in_force.iter().cloned().collect();
        document["other_settings"] = others.collect();
        format!("{document}\n")
    }
}

/// A value as an option takes it.
fn word(value: &Value) -> String {
    match value {
        Value::Array(items) => items.iter().map(word).collect::<Vec<_>>().join(","),
        value => json::plain(value, ""),
    }
}

/// Every option that can shape a figure. It is `null` where the test ignores it, and where it was
/// not given and has no single default.
fn options_in_force(options: &Options) -> Vec<(&'static str, Value)> {
    use Test::*;
    let (test, family) = (options.test, options.test.family());
    let (streams, quiet) = (family == Family::Bandwidth, family == Family::Quiet);
    let one_sided = matches!(test, PutLatency | PutBw | GetLatency | GetBw | FopLatency);
    let is_sized = test.only_size().is_none();
    let range = options.message_size.filter(|_| is_sized).map(|(min, max)| format!("{min}:{max}"));
    let percentiles = options.tail_lat.is_some().then(|| options.percentiles());
    let vary = Vec::from_iter(options.vary.iter().map(ToString::to_string));
    let mut all = vec![
        ("ranks", json!(options.ranks)),
        ("message_size", json!(range)),
        ("sizes", json!((is_sized && !options.sizes.is_empty()).then_some(&options.sizes))),
        ("iterations", json!(options.iterations)),
        ("warmup", json!(options.warmup)),
        ("time", json!(options.time)),
        ("window_size", json!((streams || quiet).then_some(options.window_size))),
        ("buffer_num", json!(streams.then(|| name(&options.buffers())))),
        ("validation", json!(options.validation)),
        ("seed", json!(options.validation.then_some(options.seed))),
        ("touch", json!(options.touch)),
        ("memory", json!(name(&options.memory))),
        ("win_options", json!(one_sided.then(|| name(&options.win_options)))),
        ("tail_lat", json!(percentiles)),
        ("full", json!(options.full)),
        (
            "num_test_calls",
            json!(test.is_nonblocking().then(|| options.num_test_calls.unwrap_or(0))),
        ),
        ("quiet_lane", json!(quiet.then(|| options.quiet_lane().name()))),
        ("quiet_peers", json!(quiet.then(|| options.quiet_peers()))),
        ("quiet_time", json!(quiet.then(|| options.quiet_time().as_secs_f64()))),
        ("any_source", json!(options.company.any_source)),
        ("stretch", json!(options.stretch())),
        ("vary", json!((!vary.is_empty()).then_some(vary))),
        ("rounds", json!(options.is_comparison().then(|| options.rounds()))),
    ];
    let company = options.company.counts();
    all.extend(company.map(|(name, count)| (name, json!((count > 0).then_some(count)))));
    all
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::super::options::Arguments;
    use super::*;

    #[test]
    fn every_option_is_recorded_but_those_that_choose_the_output() {
        let recorded = options_in_force(&Options::parse_line("bw"));
        let command = Arguments::command();
        let names = command.get_arguments().filter_map(|argument| argument.get_long());
        let left_out =
            names.filter(|it| !recorded.iter().any(|own| own.0.replace('_', "-") == *it));
        assert_eq!(Vec::from_iter(left_out), ["format", "svg"]);
    }
}
