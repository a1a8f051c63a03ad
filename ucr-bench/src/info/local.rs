//! The sections that need no peer: version, system, settings and devices.

use serde_json::{Map, Value, json};
use ucr::{Config, Device, Facts, Setting};

use super::{describe_refusal, items, line};
use crate::json::{self, plain};

pub fn describe_version(version: &Value) -> String {
    format!("# Library version: {}\n", plain(version, ""))
}

pub fn system(facts: &Facts) -> Value {
    let limit = |limit: Option<u64>| match limit {
        Some(u64::MAX) => json!("unlimited"),
        other => json!(other),
    };
    json!({
        "host_name": facts.host_name,
        "boot_id": facts.boot_id.map(|id| format!("{id:032x}")),
        "uid": facts.uid,
        "ptrace_scope": facts.ptrace_scope,
        "user_namespace": facts.user_namespace,
        "pid_namespace": facts.pid_namespace,
        "ipc_namespace": facts.ipc_namespace,
        "mount_namespace": facts.mount_namespace,
        "network_namespace": facts.network_namespace,
        "seccomp_mode": facts.seccomp_mode,
        "dumpable": facts.dumpable,
        "capabilities": facts.capabilities.map(|bits| format!("{bits:#x}")),
        "memlock_limit": limit(facts.memlock_limit),
        "descriptor_limit": limit(facts.descriptor_limit),
        "fork_init": facts.fork_init.map(|state| state.to_string()),
    })
}

pub fn describe_system(system: &Value) -> String {
    format!("#\n{}", members(system))
}

fn members(object: &Value) -> String {
    object.as_object().into_iter().flatten().map(|(label, value)| line(label, value)).collect()
}

pub fn settings(config: &Config) -> Value {
    let setting =
        |Setting { name, value, in_force, reason, default, origin, help, accepts, .. }| {
            json!({
                "name": name,
                "value": value,
                "in_force": in_force,
                "reason": reason,
                "origin": origin.to_string(),
                "default": default,
                "accepts": accepts,
                "help": help,
            })
        };
    config.settings().into_iter().map(setting).collect()
}

pub fn describe_settings(settings: &Value, with_help: bool) -> String {
    let describe = |setting: &Value| {
        let [name, value, in_force, origin, default, accepts, help] =
            ["name", "value", "in_force", "origin", "default", "accepts", "help"]
                .map(|key| plain(&setting[key], ""));
        let adjusted = setting["reason"].as_str().map(|why| format!(" gives {value}; {why}"));
        let source = origin + &adjusted.unwrap_or_default();
        let assignment = format!("{:<39} # {source}\n", format!("{name}={in_force}"));
        if !with_help {
            return assignment;
        }
        let default = if default.is_empty() { "none" } else { &default };
        format!("# {help}\n# Accepts: {accepts}\n# Default: {default}\n{assignment}\n")
    };
    items(settings).iter().map(describe).collect()
}

pub fn devices(devices: Vec<Device>) -> Value {
    let device = |Device { lane, name, properties, refusal, .. }: Device| {
        let properties = properties.into_iter().map(|(key, value)| (key, Value::String(value)));
        json!({
            "transport": lane.name(),
            "device": name,
            "usable": refusal.is_none(),
            "properties": Map::from_iter(properties),
            "refusal": refusal.as_ref().map(json::refusal),
        })
    };
    devices.into_iter().map(device).collect()
}

pub fn describe_devices(devices: &Value) -> String {
    let describe = |device: &Value| {
        let status = match &device["refusal"] {
            Value::Null => line("status", &json!("usable")),
            refusal => line("status", &json!("unusable")) + &describe_refusal(refusal),
        };
        let (transport, name) = (&device["transport"], &device["device"]);
        let heading = line("Transport", transport) + &line("Device", name);
        format!("#\n{heading}{}{status}", members(&device["properties"]))
    };
    items(devices).iter().map(describe).collect()
}
