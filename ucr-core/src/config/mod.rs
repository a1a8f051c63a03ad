//! Settings, from `UCR_*` variables and from the builder.

mod devices;
mod grammar;
mod table;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fmt;

pub(crate) use self::devices::rdma_ports;
pub(crate) use self::grammar::{DeviceFilter, Thresholds};
pub use self::table::Config;
use self::table::{DECLARED, Declared};
use crate::error::{Error, ErrorKind, Result};

const PREFIX: &str = "UCR_";

/// Where a setting's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// Nobody set it.
    Default,
    /// A `UCR_*` variable.
    Environment,
    /// [`Config::set`].
    Builder,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Default => "default",
            Self::Environment => "environment",
            Self::Builder => "builder",
        })
    }
}

/// One setting, as [`Config::settings`] reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The variable's name, such as `UCR_TLS`.
    pub name: &'static str,
    /// The value as it was given, without surrounding spaces. A secret reads `<hidden>`.
    pub value: String,
    /// The value that holds when nobody sets it; empty if there is none.
    pub default: &'static str,
    /// Where the value came from.
    pub origin: Origin,
    /// What the setting does.
    pub help: &'static str,
    /// The values that it accepts.
    pub accepts: &'static str,
}

impl Config {
    /// The defaults, overridden by the `UCR_*` variables. An empty variable counts as unset.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if a value is not accepted. A variable that is not a setting only
    /// adds to [`warnings`](Self::warnings).
    pub fn from_env() -> Result<Self> {
        Self::from_variables(std::env::vars_os())
    }

    fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let (mut config, mut unknown) = (Self::default(), Vec::new());
        for (name, value) in variables {
            let name = name.to_string_lossy();
            let upper = name.to_ascii_uppercase();
            if !upper.starts_with(PREFIX) || name == "UCR_PEERS" || name.starts_with("UCR_TEST_") {
                continue;
            }
            let Some(index) = position(&name) else {
                unknown.push(name.into_owned());
                continue;
            };
            let value = value.to_str().ok_or_else(|| {
                refuse(&DECLARED[index], &value.to_string_lossy(), "it is not UTF-8")
            })?;
            config.assign(index, value, Origin::Environment)?;
        }
        let services =
            Vec::from_iter(unknown.iter().filter_map(|it| it.strip_suffix("_SERVICE_HOST")));
        let mistyped = unknown.iter().filter(|name| !services.iter().any(|it| describes(name, it)));
        config.warnings.extend(mistyped.map(|name| not_a_setting(name)));
        config.warnings.sort();
        Ok(config)
    }

    /// Gives a setting a value, in the grammar of its variable. `name` is `"TLS"` or `"UCR_TLS"`,
    /// in any letter case. An empty value restores the default.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if there is no such setting, or it does not accept the value.
    pub fn set(mut self, name: &str, value: &str) -> Result<Self> {
        let upper = name.trim().to_ascii_uppercase();
        let name = format!("{PREFIX}{}", upper.strip_prefix(PREFIX).unwrap_or(&upper));
        let index =
            position(&name).ok_or_else(|| Error::new(ErrorKind::Config, not_a_setting(&name)))?;
        self.assign(index, value, Origin::Builder)?;
        Ok(self)
    }

    /// Every setting, with its value and where that came from.
    pub fn settings(&self) -> Vec<Setting> {
        let report = |(index, declared): (usize, &Declared)| {
            let unset = || (declared.default.to_owned(), Origin::Default);
            let (value, origin) = self.given.get(&index).cloned().unwrap_or_else(unset);
            let Declared { name, default, help, accepts, .. } = *declared;
            Setting { name, value, default, origin, help, accepts }
        };
        DECLARED.iter().enumerate().map(report).collect()
    }

    /// One line for each `UCR_*` variable that is not a setting, with the likely intended name.
    /// A context logs them when it is created.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn assign(&mut self, index: usize, value: &str, origin: Origin) -> Result<()> {
        let (declared, value) = (&DECLARED[index], value.trim());
        let effective = if value.is_empty() { declared.default } else { value };
        (declared.apply)(self, effective).map_err(|why| refuse(declared, value, &why))?;
        if value.is_empty() {
            self.given.remove(&index);
        } else {
            self.given.insert(index, (declared.shown(value).to_owned(), origin));
        }
        Ok(())
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let given = self.given.iter().map(|(&index, (value, _))| (DECLARED[index].name, value));
        f.write_str("Config ")?;
        f.debug_map().entries(given).finish()
    }
}

fn position(name: &str) -> Option<usize> {
    DECLARED.iter().position(|declared| declared.name == name)
}

/// Whether Kubernetes gives pods the variable `name` for a Service that is called `service`.
fn describes(name: &str, service: &str) -> bool {
    let Some(rest) = name.strip_prefix(service) else { return false };
    matches!(rest, "_SERVICE_HOST" | "_SERVICE_PORT" | "_PORT")
        || rest.starts_with("_SERVICE_PORT_")
        || rest
            .strip_prefix("_PORT_")
            .is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()))
}

fn refuse(declared: &Declared, value: &str, why: &str) -> Error {
    let (Declared { name, accepts, .. }, value) = (declared, declared.shown(value));
    Error::new(ErrorKind::Config, format!("{name}={value:?}: {why}. It accepts {accepts}"))
}

fn not_a_setting(name: &str) -> String {
    let upper = name.to_ascii_uppercase();
    let stems = DECLARED.iter().map(|declared| &declared.name[PREFIX.len()..]);
    match grammar::nearest(&upper[PREFIX.len()..], stems) {
        Some(stem) => format!("{name} is not a setting; did you mean {PREFIX}{stem}?"),
        None => format!("{name} is not a setting; `ucr-info -c` lists them"),
    }
}
