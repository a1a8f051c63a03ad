//! The values of `--vary`, and the variants of the settings that they make.

use std::fmt;

use ucr::{Config, Setting};

use crate::bench::format::assignments;
use crate::bench::options::Options;
use crate::bench::record::MEETING_SETTINGS;

/// Each variant keeps a worker on every rank for the whole test.
const MOST_VARIANTS: usize = 16;
/// Stands for the value that a setting has when nobody sets it.
const DEFAULT: &str = "default";
/// One variant's value of these would hold for the others too.
const PROCESS_SETTINGS: [&str; 4] =
    ["UCR_LOG_LEVEL", "UCR_INSPECT", "UCR_CMA_PTRACER", "UCR_IB_FORK_INIT"];

/// One `--vary`: a setting, and the values to compare.
#[derive(Clone, Debug)]
pub struct Varied {
    name: String,
    values: Vec<String>,
}

impl Varied {
    /// Only splits the text. [`variants`] checks it, since clap would repeat a token in its refusal.
    pub fn split(text: &str) -> Self {
        let (name, values) = text.split_once('=').unwrap_or((text, ""));
        let name = name.trim().to_ascii_uppercase();
        let values = values.split(if values.contains(';') { ';' } else { ',' }).map(str::trim);
        let tidy = |value| if DEFAULT.eq_ignore_ascii_case(value) { DEFAULT } else { value };
        Self {
            name: format!("UCR_{}", name.strip_prefix("UCR_").unwrap_or(&name)),
            values: values.map(|value| tidy(value).to_owned()).collect(),
        }
    }

    fn check(&self) -> Result<(), String> {
        let Self { name, values } = self;
        let accepts =
            |value| set(Config::default(), name, value).map(drop).map_err(|it| it.to_string());
        if *values == [""] {
            return Err("it takes a setting and its values, as in TLS=sm,tcp".into());
        }
        accepts(DEFAULT)?;
        if MEETING_SETTINGS.contains(&name.as_str()) || name == "UCR_JOIN_TIMEOUT" {
            return Err(format!("{name} only decides how the ranks meet, which they do once"));
        }
        if PROCESS_SETTINGS.contains(&name.as_str()) {
            return Err(format!("{name} holds for a whole process; compare separate runs instead"));
        }
        if values.iter().any(String::is_empty) {
            return Err(format!("a value of {name} is empty; write {DEFAULT} for its default"));
        }
        if values.len() < 2 {
            return Err(format!(
                "{name} needs two values or more, such as {DEFAULT},{}",
                values[0]
            ));
        }
        values.iter().try_for_each(|value| accepts(value))?;
        values.iter().try_for_each(|value| self.check_distinct(value))
    }

    /// Refuses a value that ucr turns into what another comes to, which would be compared with itself.
    fn check_distinct(&self, value: &str) -> Result<(), String> {
        let outcome = |value: &str| {
            let settings = set(Config::default(), &self.name, value).ok()?.settings();
            settings.into_iter().find(|it| it.name == self.name)
        };
        let Some(Setting { in_force, reason: Some(reason), .. }) = outcome(value) else {
            return Ok(());
        };
        let is_same = |other: &&String| {
            *other != value && outcome(other).is_some_and(|it| it.in_force == in_force)
        };
        self.values.iter().find(is_same).map_or(Ok(()), |other| {
            Err(format!("{}={value} and {other} both come to {in_force}: {reason}", self.name))
        })
    }
}

impl fmt::Display for Varied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.values.iter().any(|value| value.contains(',')) { ";" } else { "," };
        write!(f, "{}={}", self.name, self.values.join(separator))
    }
}

fn set(config: Config, name: &str, value: &str) -> ucr::Result<Config> {
    config.set(name, if value == DEFAULT { "" } else { value })
}

/// One value for each varied setting, by name.
#[derive(Clone, Default)]
pub struct Variant(Vec<(String, String)>);

impl Variant {
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn sets(&self, setting: &str) -> bool {
        self.settings().any(|(name, _)| name == setting)
    }

    pub fn apply(&self, config: &Config) -> ucr::Result<Config> {
        self.settings().try_fold(config.clone(), |config, (name, value)| set(config, name, value))
    }

    pub fn label(&self) -> String {
        if self.0.is_empty() { "unvaried".into() } else { assignments(self.settings()) }
    }
}

/// Every combination of the varied settings' values. Without `--vary` there is one, which is empty.
pub fn variants(options: &Options) -> Result<Vec<Variant>, String> {
    let mut variants = vec![Variant::default()];
    for varied @ Varied { name, values } in &options.vary {
        varied.check().map_err(|cause| format!("--vary: {cause}"))?;
        if variants[0].sets(name) {
            return Err(format!(
                "--vary names {name} twice. Give its values at once, with semicolons between them \
                 if they hold commas: --vary 'TLS=sm,tcp;tcp'"
            ));
        }
        if variants.len() * values.len() > MOST_VARIANTS {
            return Err(format!("--vary compares at most {MOST_VARIANTS} combinations of values"));
        }
        let extend = |variant: &Variant, value: &String| {
            Variant([&variant.0[..], &[(name.clone(), value.clone())]].concat())
        };
        let extended =
            variants.iter().flat_map(|it| values.iter().map(move |value| extend(it, value)));
        variants = extended.collect();
    }
    Ok(variants)
}
