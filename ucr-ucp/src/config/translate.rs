//! From UCX's settings to the engine's, with a warning for each that is lost on the way.

use tracing::subscriber::{NoSubscriber, with_default};
use ucr::{Config, Context, Device, Lane};

use super::known::{self, Effect};
use super::{Settings, grammar, native_value, transports};
use crate::abi::ucs_status_t;
use crate::status::{Failure, Outcome};

const UCS_ERR_NO_DEVICE: ucs_status_t = -14;

/// Above 32 KiB one copy beats two. The engine's default is higher, since Rust programs may count on it.
const LOCAL_RENDEZVOUS_FROM: &str = "32769";

const SHARED_MEMORY: [Lane; 2] = [Lane::Mm, Lane::Cma];
const RDMA: [Lane; 2] = [Lane::Rc, Lane::Ud];

struct Translation<'a> {
    settings: &'a Settings,
    config: Config,
    warnings: Vec<String>,
}

pub fn to_engine(settings: &Settings) -> Outcome<(Config, Vec<String>)> {
    let mut it = Translation { settings, config: settings.native.clone(), warnings: Vec::new() };
    // This library follows UCX's variables, and its own log takes the engine's events.
    it.config.take_ucx_warning();
    it.config = it.config.set("LOG_LEVEL", "off")?;
    // Programs expect a first send, and a close, to end while the peer computes.
    it.set("SERVICE_THREAD", "y", "")?;
    // UCX buffers any number of short sends, and programs rely on it. One limit remains for a flood.
    it.set("EAGER_LIMIT", "inf", "")?;
    it.set("UNEXPECTED_LIMIT", "inf", "")?;
    it.set("HELD_LIMIT", "1G", "")?;
    // Programs send from their own memory, and count on its registrations being kept.
    it.set("REGISTRATION_CACHE", "1G", "")?;
    it.set_lanes()?;
    it.set_twins()?;
    if settings.value("RCACHE_ENABLE") == Some("n") {
        it.set("REGISTRATION_CACHE", "0", "RCACHE_ENABLE")?;
    }
    it.set_threshold()?;
    // The engine reports the names in its own variable, and is kept from repeating UCX's.
    let missing = (!it.is_outranked("NET_DEVICES")).then(|| it.config.take_device_warning());
    if settings.value("WARN_INVALID_CONFIG") != Some("n") {
        it.warn_of_missing_transports();
        missing.flatten().inspect(|problem| it.warn("NET_DEVICES", problem));
    }
    if settings.value("WARN_UNUSED_ENV_VARS") != Some("n") {
        it.warn_of_unused();
    }
    Ok((it.config, it.warnings))
}

/// The lanes that `UCX_TLS` and `UCX_SHM_DEVICES` leave.
fn lanes(settings: &Settings) -> Vec<Lane> {
    let mut lanes = transports::choose(settings.value("TLS").unwrap_or("all")).lanes;
    let devices = settings.value("SHM_DEVICES").and_then(grammar::allow_list);
    if devices.is_some_and(|(negated, names)| names.contains(&"memory") == negated) {
        lanes.retain(|lane| !SHARED_MEMORY.contains(lane));
    }
    lanes
}

/// The two parts of `UCX_RNDV_THRESH`: for peers on this host, and for the others.
fn thresholds(settings: &Settings) -> (&str, &str) {
    settings.value("RNDV_THRESH").and_then(|it| it.split_once(',')).unwrap_or(("auto", "auto"))
}

/// Whether no peer that the lanes can reach is left with a threshold of `auto`.
pub fn has_chosen_thresholds(settings: &Settings) -> bool {
    if native_value(&settings.native, "RNDV_THRESH").is_some() {
        return settings.native.rendezvous_thresholds().iter().all(Option::is_some);
    }
    let (intra, inter) = thresholds(settings);
    let stays_on_host = |lane: &Lane| *lane == Lane::Loopback || SHARED_MEMORY.contains(lane);
    intra != "auto" && (inter != "auto" || lanes(settings).iter().all(stays_on_host))
}

impl Translation<'_> {
    fn is_outranked(&self, twin: &str) -> bool {
        native_value(&self.settings.native, twin).is_some()
    }

    /// The assignment of the UCX setting, for a message.
    fn source(&self, name: &str) -> &str {
        self.settings.given.get(name).map_or("", |given| &given.source)
    }

    fn warn(&mut self, name: &str, problem: &str) {
        self.warnings.push(format!("{}: {problem}", self.source(name)));
    }

    /// Sets `UCR_{twin}` on behalf of `UCX_{name}`, unless the user has set it.
    fn set(&mut self, twin: &str, value: &str, name: &str) -> Outcome<()> {
        if !self.is_outranked(twin) {
            let changed = self.config.clone().set(twin, value);
            self.config = changed
                .map_err(|error| Failure::invalid(format!("{}: {error}", self.source(name))))?;
        }
        Ok(())
    }

    fn set_lanes(&mut self) -> Outcome<()> {
        let lanes = lanes(self.settings);
        if self.is_outranked("TLS") || lanes == transports::choose("all").lanes {
            return Ok(());
        } else if lanes.is_empty() {
            let sources = [self.source("TLS"), self.source("SHM_DEVICES")].join(" ");
            let cause = format!("{} leaves no transport that ucr has", sources.trim());
            return Err(Failure::new(UCS_ERR_NO_DEVICE, cause));
        }
        // There is no ud for the peers beyond the limit.
        if lanes.contains(&Lane::Rc) && !lanes.contains(&Lane::Ud) {
            self.set("RC_MAX_PEERS", "inf", "TLS")?;
        }
        self.set("TLS", &lanes.iter().map(|it| it.name()).collect::<Vec<_>>().join(","), "TLS")
    }

    fn set_twins(&mut self) -> Outcome<()> {
        for known in known::all() {
            if let Some(twin) = known.twin()
                && let Some(value) = self.settings.value(known.name)
                && !["auto", "try"].contains(&value)
            {
                self.set(twin, value, known.name)?;
            }
        }
        // Without an RDMA device a fork is safe, and the engine would warn that it cannot prepare.
        if self.settings.value("IB_FORK_INIT") == Some("y") && !self.has_device_for(&RDMA) {
            self.set("IB_FORK_INIT", "n", "IB_FORK_INIT")?;
        }
        Ok(())
    }

    fn set_threshold(&mut self) -> Outcome<()> {
        let (intra, inter) = thresholds(self.settings);
        let intra = if intra == "auto" { LOCAL_RENDEZVOUS_FROM } else { intra };
        self.set("RNDV_THRESH", &format!("intra:{intra},inter:{inter}"), "RNDV_THRESH")
    }

    /// What the engine finds. The context that follows logs whatever this one would.
    fn devices(&self) -> Vec<Device> {
        let config = self.config.clone().set("SERVICE_THREAD", "n");
        let list = || config.and_then(Context::with_config).map(|context| context.devices());
        with_default(NoSubscriber::new(), list).unwrap_or_default()
    }

    fn has_device_for(&self, lanes: &[Lane]) -> bool {
        self.devices().iter().any(|it| lanes.contains(&it.lane) && it.refusal.is_none())
    }

    fn warn_of_missing_transports(&mut self) {
        let Some(list) = self.settings.value("TLS").filter(|_| !self.is_outranked("TLS")) else {
            return;
        };
        let choice = transports::choose(list);
        let mut problems = Vec::new();
        if !choice.missing.is_empty() {
            let lanes: Vec<_> = lanes(self.settings).into_iter().map(Lane::name).collect();
            let (missing, lanes) = (choice.missing.join(", "), lanes.join(", "));
            problems.push(format!("ucr does not have {missing}, and chooses among {lanes}"));
        }
        let wants_rdma = choice.is_explicit && RDMA.iter().any(|it| choice.lanes.contains(it));
        if wants_rdma && !self.has_device_for(&RDMA) {
            problems.push("no RDMA device is usable, for reasons that `ucr-info -d` gives".into());
        }
        if !problems.is_empty() {
            self.warn("TLS", &problems.join("; "));
        }
    }

    fn warn_of_unused(&mut self) {
        for (name, given) in &self.settings.given {
            let problem = match known::find(name) {
                Some(known) if matches!(known.effect, Effect::Followed | Effect::Twin) => {
                    continue;
                }
                Some(known) if known.holds_at(&given.value) => continue,
                Some(_) => "it has no effect on ucr",
                None => "ucr knows no such setting",
            };
            self.warn(name, &format!("{problem} (UCX_WARN_UNUSED_ENV_VARS=n hides this)"));
        }
    }
}
