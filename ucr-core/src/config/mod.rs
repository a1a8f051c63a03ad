//! Settings, from `UCR_*` variables and from the builder.

mod device_filter;
mod devices;
mod grammar;
mod in_force;
mod startup;
mod table;
#[cfg(test)]
mod tests;
mod transports;
mod ucx;

use std::ffi::OsString;
use std::fmt;

use tracing::level_filters::LevelFilter;

pub(crate) use self::device_filter::DeviceFilter;
pub(crate) use self::devices::rdma_ports;
pub(crate) use self::grammar::Thresholds;
pub use self::table::Config;
use self::table::{DECLARED, Declared};
use crate::error::{Error, ErrorKind, Result};
use crate::lane::Lane;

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
    /// The value that holds. It is `value`, unless ucr caps, rounds or translates that.
    pub in_force: String,
    /// Why `in_force` differs from `value`, if it does.
    pub reason: Option<&'static str>,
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
            if name.starts_with(ucx::UCX_PREFIX) && !value.to_string_lossy().trim().is_empty() {
                config.ucx_variables.push(name.to_string());
            }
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
        config.ucx_variables.sort();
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

    /// Every setting, with its value, where that came from, and the value that holds.
    pub fn settings(&self) -> Vec<Setting> {
        let report = |(index, declared): (usize, &Declared)| {
            let unset = || (declared.default.to_owned(), Origin::Default);
            let (value, origin) = self.given.get(&index).cloned().unwrap_or_else(unset);
            let Declared { name, default, help, accepts, .. } = *declared;
            let (in_force, reason) = self.adjustment(name, &value).unzip();
            let in_force = in_force.unwrap_or_else(|| value.clone());
            Setting { name, value, in_force, reason, default, origin, help, accepts }
        };
        DECLARED.iter().enumerate().map(report).collect()
    }

    /// The lanes that `UCR_TLS` allows.
    pub fn lanes(&self) -> Vec<Lane> {
        Lane::ALL.into_iter().filter(|&lane| self.tls.contains(lane)).collect()
    }

    /// The sizes in `UCR_RNDV_THRESH`: for shared memory, and for the network lanes. `None` is
    /// `auto`, and `usize::MAX` is `inf`.
    pub fn rendezvous_thresholds(&self) -> [Option<usize>; 2] {
        [self.rndv_thresh.intra, self.rndv_thresh.inter]
    }

    /// The level in `UCR_LOG_LEVEL`, for a program whose own log follows it.
    pub fn log_level(&self) -> LevelFilter {
        self.log_level
    }

    /// One line for each `UCR_*` variable that is not a setting, with the likely intended name.
    /// A context logs them when it is created.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The text of the setting `name`, if somebody has set it.
    fn given(&self, name: &str) -> Option<&str> {
        self.given.get(&position(name)?).map(|(value, _)| &**value)
    }

    fn assign(&mut self, index: usize, value: &str, origin: Origin) -> Result<()> {
        let (declared, value) = (&DECLARED[index], value.trim());
        let effective = if value.is_empty() { declared.default } else { value };
        match (declared.apply)(self, effective) {
            // UCX takes `auto` for most numbers and many switches, where it asks for the default.
            Err(_) if value.eq_ignore_ascii_case("auto") => self.assign(index, "", origin)?,
            Err(why) => return Err(refuse(declared, value, &why)),
            Ok(()) if value.is_empty() => _ = self.given.remove(&index),
            Ok(()) => _ = self.given.insert(index, (declared.shown(value).to_owned(), origin)),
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
