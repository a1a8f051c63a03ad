//! The log: how much it takes, and where it goes. There is one in the process.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use super::grammar::{self, Parsed};
use super::sources;

/// UCX's levels in the order of `ucs_log_level_t`.
const LEVELS: [&str; 12] = [
    "FATAL", "ERROR", "WARN", "DIAG", "INFO", "DEBUG", "TRACE", "REQ", "DATA", "ASYNC", "FUNC",
    "POLL",
];

/// What ucr logs at one of UCX's levels, or at one of its own.
fn filter_at(level: &str) -> Option<LevelFilter> {
    grammar::as_engine("LOG_LEVEL", level).ok().map(|config| config.log_level())
}

struct Log {
    level: reload::Handle<LevelFilter, Registry>,
    output: Arc<BoxMakeWriter>,
}

/// Lends the output to the subscriber.
struct Shared(Arc<BoxMakeWriter>);

impl<'a> MakeWriter<'a> for Shared {
    type Writer = Box<dyn Write + 'a>;

    fn make_writer(&'a self) -> Self::Writer {
        (*self.0).make_writer()
    }
}

pub(super) fn read_level(text: &str) -> Parsed<String> {
    let name = LEVELS.into_iter().find(|name| name.eq_ignore_ascii_case(text));
    name.map(Into::into).ok_or_else(|| format!("it is none of {}", LEVELS.join(", ")))
}

/// Starts the log, unless it has started.
pub fn start() {
    started();
}

fn started() -> &'static Log {
    static LOG: OnceLock<Log> = OnceLock::new();
    LOG.get_or_init(|| {
        let (assignments, _) = sources::assignments("", None);
        let text = |name| assignments.get(name).map_or("", |(text, _)| text.trim());
        let (output, fault) = match open(text("LOG_FILE")) {
            Ok(output) => (output, None),
            Err(error) => (BoxMakeWriter::new(io::stderr), Some(error)),
        };
        let (filter, level) = reload::Layer::new(LevelFilter::WARN);
        let log = Log { level, output: Arc::new(output) };
        let lines = tracing_subscriber::fmt::layer().with_writer(Shared(log.output.clone()));
        let lines = lines.log_internal_errors(false).without_time();
        // The library has its own copy of `tracing`, so this takes nothing from the program.
        _ = tracing_subscriber::registry().with(filter).with(lines).try_init();

        // The engine says at this level which lanes and thresholds it chose for each peer.
        let explains =
            grammar::word(text("PROTO_INFO")).is_ok_and(|it| !["", "n", "auto"].contains(&&*it));
        log.set_level(match text("LOG_LEVEL") {
            "" if explains => "INFO",
            "" => "WARN",
            chosen => chosen,
        });
        if let Some(error) = fault {
            tracing::warn!("UCX_LOG_FILE={}: {error}; the log stays here", text("LOG_FILE"));
        }
        log
    })
}

impl Log {
    /// Takes one of UCX's levels, unless `UCR_LOG_LEVEL` names one of ucr's.
    fn set_level(&self, name: &str) {
        let native = std::env::var("UCR_LOG_LEVEL").ok().filter(|it| !it.trim().is_empty());
        let index = match native.and_then(|it| filter_at(&it)) {
            Some(native) => LEVELS.iter().position(|it| filter_at(it) == Some(native)),
            None => LEVELS.iter().position(|it| it.eq_ignore_ascii_case(name)),
        };
        if let Some(index) = index
            && let Some(filter) = filter_at(LEVELS[index])
        {
            _ = self.level.reload(filter);
            crate::support::publish_log_level(index as u32);
        }
    }
}

pub(super) fn set_level(name: &str) {
    started().set_level(name);
}

fn open(destination: &str) -> io::Result<BoxMakeWriter> {
    Ok(match destination {
        "" | "stderr" => BoxMakeWriter::new(io::stderr),
        "stdout" => BoxMakeWriter::new(io::stdout),
        // Ranks that share a file must not overwrite each other's lines.
        _ => {
            let path = fill_in(destination.strip_prefix("file:").unwrap_or(destination));
            BoxMakeWriter::new(File::options().append(true).create(true).open(path)?)
        }
    })
}

/// Replaces UCX's placeholders in the name of a file.
fn fill_in(template: &str) -> String {
    let first_cpu = rustix::thread::sched_getaffinity(None)
        .ok()
        .and_then(|cpus| (0..rustix::thread::CpuSet::MAX_CPU).find(|&cpu| cpus.is_set(cpu)));
    let program = std::env::current_exe().unwrap_or_default();
    let (user, system) = (rustix::process::geteuid().as_raw().to_string(), rustix::system::uname());
    let values = [
        ("%p", std::process::id().to_string()),
        ("%h", system.nodename().to_string_lossy().split('.').next().unwrap_or_default().into()),
        ("%c", format!("{:02}", first_cpu.unwrap_or(0))),
        ("%t", local_time()),
        ("%u", std::env::var("USER").unwrap_or(user.clone())),
        ("%e", program.file_name().unwrap_or_default().to_string_lossy().into()),
        ("%i", user),
    ];
    values
        .iter()
        .fold(template.into(), |path, (placeholder, value)| path.replace(placeholder, value))
}

fn local_time() -> String {
    let mut text = [0u8; 32];
    // SAFETY: zeroes are a valid `tm`, and each call is told the size of what it fills.
    let len = unsafe {
        let mut parts = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut parts);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), c"%F-%H-%M-%S".as_ptr(), &parts)
    };
    String::from_utf8_lossy(&text[..len]).into()
}

/// Open MPI alone makes up to three contexts, and each reads the same settings.
pub(super) fn warn_once(warning: String) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if GIVEN.lock().insert(warning.clone()) {
        tracing::warn!(target: "ucr", "{warning}");
    }
}

/// Writes a message that a client has already found worth logging.
pub fn write_for_client(level: u32, source: &str, message: &str) {
    let level = LEVELS.get(level as usize).unwrap_or(&"PRINT");
    let line = format!("{level:>5} {source}: {}\n", message.trim_end());
    _ = (*started().output).make_writer().write_all(line.as_bytes());
}
