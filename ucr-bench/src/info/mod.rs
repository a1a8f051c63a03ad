//! `ucr-info`: each section is gathered as JSON, and its text is written from that.

mod check;
mod endpoints;
mod local;
mod process;

use clap::{ArgGroup, Parser};
use serde_json::{Map, Value};
use ucr::Context;

use crate::exit::{self, Result};
use crate::launch;

/// Shows what ucr finds on this host, and which lanes it uses between processes.
#[derive(Debug, Parser)]
#[command(name = "ucr-info", disable_version_flag = true, args_override_self = true)]
#[command(group = ArgGroup::new("job").args(["endpoints", "check"]))]
#[command(after_help = "\
Examples:
  ucr-info                   which devices are usable, and why the others are not
  ucr-info -c -f             every setting, with its help
  ucr-info -p 4711           what a process that hangs is waiting for
  srun -n 64 ucr-info -e     which lanes a job gets, and how to get faster ones
  srun -N 8 --ntasks-per-node 2 ucr-info --check
                             whether every lane and device of a cluster works, and how fast

Exit codes: 0 success, 1 failure or unreachable ranks, 2 bad arguments or settings, 3 wrong data")]
pub struct Options {
    /// Transports and devices, unusable ones included (the default)
    #[arg(short, long)]
    devices: bool,
    /// What was probed about this process and its host
    #[arg(short, long)]
    system: bool,
    /// The settings, and where each came from
    #[arg(short, long)]
    config: bool,
    /// The settings with their help
    #[arg(short, long)]
    full: bool,
    /// The version
    #[arg(short, long, short_alias = 'V')]
    version: bool,
    /// Connect to a second process, or to the job's other ranks, and show the lanes
    #[arg(short, long)]
    endpoints: bool,
    /// Show what a live process of this user is doing: its calls, receives, messages and peers
    #[arg(short, long, value_name = "PID", conflicts_with = "job")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Try every lane and pair of devices with validated data, measure them, and print one report
    #[arg(long, conflicts_with_all = ["devices", "system", "config", "full", "version"])]
    check: bool,
    #[command(flatten)]
    trials: check::Options,
    /// With -e or --check: start this many local ranks [default without a launcher: 2]
    #[arg(short = 'n', long, value_name = "N", requires = "job")]
    #[arg(value_parser = launch::rank_count())]
    ranks: Option<usize>,
    /// Print one JSON object, with a member for each section
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let config = launch::configure()?;
    if options.check {
        return check::run(config, options);
    } else if options.endpoints {
        return endpoints::run(config, options);
    }
    print(options, &Context::with_config(config)?, None)
}

fn print(options: &Options, context: &Context, survey: Option<Value>) -> Result<()> {
    let (mut document, mut text) = (Map::new(), String::new());
    let mut add = |key: &str, value: Value, describe: &dyn Fn(&Value) -> String| {
        text += &describe(&value);
        document.insert(key.to_owned(), value);
    };
    let settings = options.config || options.full;
    if options.version {
        add("version", env!("CARGO_PKG_VERSION").into(), &local::describe_version);
    }
    if options.system {
        add("system", local::system(context.facts()), &local::describe_system);
    }
    if settings {
        let describe = |settings: &Value| local::describe_settings(settings, options.full);
        add("settings", local::settings(context.config()), &describe);
    }
    let asks_others = options.endpoints || options.pid.is_some();
    if options.devices || !(options.version || options.system || settings || asks_others) {
        add("devices", local::devices(context.devices()), &local::describe_devices);
    }
    if let Some(survey) = survey {
        add("endpoints", survey, &endpoints::describe);
    }
    if let Some(pid) = options.pid {
        add("process", process::ask(pid)?, &process::describe);
    }
    if options.json {
        text = format!("{:#}\n", Value::from(document));
    }
    exit::print(&text).map(drop)
}

/// The elements of an array.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn say(label: &str, text: String) -> String {
    line(label, &text.into())
}

/// A labelled line, aligned as `ucx_info` aligns its own. The value may come from another process,
/// so its control characters are spelt out, where they can neither start a line nor reach a terminal.
fn line(label: &str, value: &Value) -> String {
    let spell =
        |it: char| if it.is_control() { it.escape_debug().collect() } else { it.to_string() };
    let text: String = crate::json::plain(value, "unknown").chars().map(spell).collect();
    format!("# {label:>19}: {text}\n")
}

fn describe_refusal(refusal: &Value) -> String {
    let remedy = refusal["remedy"].is_string().then(|| line("remedy", &refusal["remedy"]));
    line("cause", &refusal["reason"]) + &remedy.unwrap_or_default()
}
