//! Settings, and the log that they control.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Once;

use tracing::level_filters::LevelFilter;
use ucr::{Config, Origin};

use crate::abi::*;
use crate::boundary::{given, guard};
use crate::status::{Failure, Outcome};

const SERVICE_THREAD: &str = "UCR_SERVICE_THREAD";

/// What a `ucp_config_t` is.
#[derive(Clone)]
pub struct Settings(Config);

impl Settings {
    pub fn engine(&self) -> Outcome<Config> {
        Ok(self.0.clone())
    }

    /// UCX buffers blocking sends below this size, and programs have come to rely on that.
    pub fn buffered_below(&self) -> usize {
        256 << 10
    }
}

/// Reads the `UCR_*` variables. The first call starts the log.
pub fn read() -> Outcome<Settings> {
    static STARTED: Once = Once::new();
    let config = Config::from_env();
    STARTED.call_once(|| {
        start_log(config.as_ref().ok());
        warn_of_ucx_settings();
    });
    Ok(Settings(prefer_service_thread(config?)?))
}

/// Programs expect a first send, and a close, to end while the peer computes.
fn prefer_service_thread(config: Config) -> ucr::Result<Config> {
    let mut chosen = config.settings().into_iter().filter(|it| it.origin != Origin::Default);
    if chosen.any(|it| it.name == SERVICE_THREAD) {
        return Ok(config);
    }
    config.set(SERVICE_THREAD, "y")
}

fn start_log(config: Option<&Config>) {
    let mut settings = config.into_iter().flat_map(|config| config.settings());
    let level = settings.find(|setting| setting.name == "UCR_LOG_LEVEL");
    let level = level.and_then(|level| level.value.parse().ok()).unwrap_or(LevelFilter::WARN);
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    // The library has its own copy of `tracing`, so this takes nothing from the program.
    _ = log.with_max_level(level).without_time().try_init();
}

fn warn_of_ucx_settings() {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("UCX_")) {
        tracing::warn!("{name} has no effect: ucr reads only its UCR_* settings");
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(
    _ucx_variable_prefix: *const c_char,
    file: *const c_char,
    config: Option<&mut MaybeUninit<Box<Settings>>>,
) -> ucs_status_t {
    guard(|| {
        let settings = read()?;
        if !file.is_null() {
            return Err(Failure::unsupported("settings in a file"));
        }
        given(config, "config_p")?.write(Box::new(settings));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(config: Option<Box<Settings>>) {
    drop(config);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_service_thread_is_on_unless_the_user_has_chosen() {
        for (chosen, expected) in [("", "y"), ("n", "n")] {
            let config = Config::default().set(SERVICE_THREAD, chosen).unwrap();
            let settings = prefer_service_thread(config).unwrap().settings();
            let setting = settings.iter().find(|it| it.name == SERVICE_THREAD).unwrap();
            assert_eq!(setting.value, expected);
        }
    }
}
