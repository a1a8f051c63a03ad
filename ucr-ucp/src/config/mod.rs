//! The `UCX_*` settings, and what they become in ucr. `docs/ucx-settings.md` is their manual.
//!
//! `sources` finds the values, `known` says what each name does and `grammar` and `transports` read
//! them. `translate` turns them into the engine's settings, and `log` follows those about the log.

mod exports;
mod grammar;
mod known;
pub mod log;
mod sources;
#[cfg(test)]
mod tests;
mod translate;
mod transports;

use std::collections::BTreeMap;
use std::path::Path;

use ucr::{Config, Origin};

use self::grammar::Parsed;
use crate::status::{Failure, Outcome};

/// UCX buffers blocking sends below this size, and programs have come to rely on that.
const BUFFERED_BELOW: usize = 256 << 10;

/// The value of a setting.
#[derive(Clone)]
struct Given {
    /// As it was written.
    text: String,
    /// In the one spelling that `grammar` gives it.
    value: String,
    /// The assignment and where it was made, for messages.
    source: String,
}

/// What a `ucp_config_t` is.
#[derive(Clone)]
pub struct Settings {
    /// The `UCR_*` variables, which outrank their twins.
    native: Config,
    /// By name, without `UCX_`.
    given: BTreeMap<String, Given>,
}

/// Reads the variables and UCX's files. The first call starts the log.
pub fn read() -> Outcome<Settings> {
    read_for("", None)
}

/// The same for a client that has variables or a file of its own.
fn read_for(client: &str, file: Option<&Path>) -> Outcome<Settings> {
    log::start();
    let mut settings = Settings { native: Config::from_env()?, given: BTreeMap::new() };
    let (assignments, faults) = sources::assignments(client, file);
    faults.into_iter().for_each(log::warn_once);
    for (name, (text, source)) in assignments {
        settings.assign(&name, &text, source).map_err(Failure::invalid)?;
    }
    Ok(settings)
}

impl Settings {
    /// The engine's settings. What they cannot express gets a warning, once in the process.
    pub fn engine(&self) -> Outcome<Config> {
        let (config, warnings) = translate::to_engine(self)?;
        warnings.into_iter().for_each(log::warn_once);
        Ok(config)
    }

    /// A blocking send below this size is buffered. As in UCX, chosen rendezvous thresholds hold
    /// for these sends too, which then are ordinary ones.
    pub fn buffered_below(&self) -> usize {
        if translate::has_chosen_thresholds(self) {
            return 0;
        }
        self.value("RNDV_SEND_NBR_THRESH").and_then(grammar::bytes).unwrap_or(BUFFERED_BELOW)
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.given.get(name).map(|given| &*given.value)
    }

    /// An empty value restores the default, where it is not itself a value.
    fn assign(&mut self, name: &str, text: &str, source: String) -> Parsed<()> {
        let (text, known) = (text.trim(), known::find(name));
        if text.is_empty() && !known.is_some_and(|known| known.holds_at("")) {
            self.given.remove(name);
            return Ok(());
        }
        let value = known.map_or(grammar::word as grammar::Reader, |known| known.read)(text);
        let value = value.map_err(|why| format!("{source}: {why}"))?;
        self.given.insert(name.into(), Given { text: text.into(), value, source });
        Ok(())
    }
}

/// The value of `UCR_{name}`, if the user has set it.
fn native_value(config: &Config, name: &str) -> Option<String> {
    let mut chosen = config.settings().into_iter().filter(|it| it.origin != Origin::Default);
    chosen.find(|it| it.name.strip_prefix("UCR_") == Some(name)).map(|it| it.value)
}
