//! `-p`: what the workers of a live process are doing.

use serde_json::{Map, Value, json};
use ucr::inspect::{self, Collective, Entry, Label, List, Peer, State, Worker};
use ucr::{Lane, Traffic};

use super::{items, line, say};
use crate::exit::Result;
use crate::json::{self, plain};

pub fn ask(pid: u32) -> Result<Value> {
    Ok(json!({ "pid": pid, "workers": list(&inspect::process(pid)?.workers, worker) }))
}

fn list<T>(list: &List<T>, item: impl Fn(&T) -> Value) -> Value {
    json!({ "total": list.total, "items": Vec::from_iter(list.items.iter().map(item)) })
}

fn names(names: &List<String>) -> Value {
    list(names, |name| name.as_str().into())
}

fn worker(worker: &Worker) -> Value {
    let collective = |collective: &Collective| {
        json!({
            "call": collective.call,
            "seconds": collective.duration.as_secs_f64(),
            "waits_for": names(&collective.waits_for),
        })
    };
    json!({
        "name": worker.name,
        "rank": worker.rank,
        "thread": worker.thread,
        "state": match worker.state {
            State::Blocked => "blocked",
            State::Polling => "polling",
            State::Armed => "armed",
            State::Computing => "computing",
            _ => "unresponsive",
        },
        "seconds": worker.duration.as_secs_f64(),
        "call": worker.call.as_ref().map(entry),
        "waits_for": names(&worker.waits_for),
        "collectives": list(&worker.collectives, collective),
        "receives": list(&worker.receives, entry),
        "unexpected": list(&worker.unexpected, entry),
        "operations": list(&worker.operations, entry),
        "peers": list(&worker.peers, peer),
    })
}

fn entry(entry: &Entry) -> Value {
    let (kind, tag, mask) = match entry.label {
        Some(Label::Tag { tag, mask }) => (Some("tagged"), Some(tag), Some(mask)),
        Some(Label::Collective) => (Some("collective"), None, None),
        Some(Label::Stream) => (Some("stream"), None, None),
        Some(Label::Handler(id)) => (Some("active"), Some(id.into()), None),
        _ => (None, None, None),
    };
    json!({
        "name": entry.name,
        "kind": kind,
        "tag": tag,
        "mask": mask,
        "peer": entry.peer,
        "bytes": entry.len,
    })
}

fn peer(peer: &Peer) -> Value {
    let counters = |(lane, traffic): &(Lane, Traffic)| {
        let counters = json!({
            "sent": traffic.sent,
            "received": traffic.received,
            "zero_copy": traffic.zero_copy,
            "fallbacks": traffic.fallbacks,
            "registrations": traffic.registrations,
            "registration_hits": traffic.registration_hits,
            "copied": traffic.copied,
        });
        (lane.to_string(), counters)
    };
    json!({
        "name": peer.name,
        "host": peer.host,
        "state": peer.state,
        "error": peer.error,
        "message": peer.message.map(Lane::name),
        "bulk": json::names(&peer.bulk),
        "routes": peer.routes,
        "traffic": Map::from_iter(peer.traffic.iter().map(counters)),
    })
}

pub fn describe(process: &Value) -> String {
    let workers = &process["workers"];
    let mut text = format!("#\n{}", line("Process", &process["pid"]));
    text += &line("Workers", &workers["total"]);
    text.extend(items(&workers["items"]).iter().map(describe_worker));
    text + &left_out(workers).map_or(String::new(), |more| say("Workers", more))
}

fn left_out(list: &Value) -> Option<String> {
    let more = list["total"].as_u64()?.saturating_sub(items(&list["items"]).len() as u64);
    (more > 0).then(|| format!("and {more} more"))
}

/// A line for each item, and one that counts the rest.
fn lines(label: &str, list: &Value, describe: fn(&Value) -> String) -> String {
    let all = items(&list["items"]).iter().map(describe).chain(left_out(list));
    all.map(|text| say(label, text)).collect()
}

fn describe_names(names: &Value) -> Option<String> {
    let all = items(&names["items"]).iter().map(|name| plain(name, "")).chain(left_out(names));
    Some(Vec::from_iter(all).join(", ")).filter(|all| !all.is_empty())
}

fn seconds(of: &Value) -> String {
    format!("{:.1} s", of["seconds"].as_f64().unwrap_or(0.0))
}

fn describe_worker(worker: &Value) -> String {
    let [name, thread] = ["name", "thread"].map(|key| plain(&worker[key], ""));
    let time = seconds(worker);
    let state = match worker["state"].as_str() {
        Some("blocked") if worker["call"].is_null() => "returning from a call".into(),
        Some("blocked") => format!("blocked for {time} in {}", describe_operation(&worker["call"])),
        Some("polling") => format!("polling; nothing has happened for {time}"),
        Some("armed") => format!("left to an event loop; no progress for {time}"),
        Some("computing") => format!("computing outside ucr; no progress for {time}"),
        _ => "unresponsive: it is held up within one step of a call, such as a Pack".into(),
    };
    let mut text = format!("#\n{}", say("Worker", format!("{name}, made by thread {thread}")));
    text += &say("state", state);
    text.extend(describe_names(&worker["waits_for"]).map(|names| say("waits for", names)));
    text += &lines("collective", &worker["collectives"], describe_collective);
    text += &lines("posted receive", &worker["receives"], |it| describe_entry(it, "from"));
    text += &lines("unexpected message", &worker["unexpected"], |message| {
        let waits = if message["name"] == "rendezvous" { "; its sender waits" } else { "" };
        describe_entry(message, "from") + waits
    });
    text += &lines("unfinished", &worker["operations"], describe_operation);
    text.extend(items(&worker["peers"]["items"]).iter().map(describe_peer));
    text + &left_out(&worker["peers"]).map_or(String::new(), |more| say("peer", more))
}

fn describe_collective(collective: &Value) -> String {
    let waits = describe_names(&collective["waits_for"]).map(|it| format!("; waits for {it}"));
    let call = plain(&collective["call"], "");
    format!("{call}, for {}{}", seconds(collective), waits.unwrap_or_default())
}

fn describe_operation(operation: &Value) -> String {
    let name = plain(&operation["name"], "");
    let way = match name.as_str() {
        "recv" => "from",
        "send" => "to",
        _ => "with",
    };
    match describe_entry(operation, way) {
        details if details.is_empty() => name,
        details => format!("{name} ({details})"),
    }
}

/// Programs that pack several fields into a tag are read best in hexadecimal.
fn describe_tag(tag: u64, mask: u64) -> String {
    match (tag, mask) {
        (_, 0) => "any tag".into(),
        (..=0xffff_ffff, u64::MAX) => format!("tag {tag}"),
        (_, u64::MAX) => format!("tag {tag:#x}"),
        _ => format!("tag {tag:#x} under mask {mask:#x}"),
    }
}

fn describe_entry(entry: &Value, way: &str) -> String {
    let [tag, mask, bytes] = ["tag", "mask", "bytes"].map(|key| entry[key].as_u64().unwrap_or(0));
    let label = entry["kind"].as_str().map(|kind| match kind {
        "tagged" => describe_tag(tag, mask),
        "active" => format!("active message for handler {tag}"),
        _ => format!("part of a {kind}"),
    });
    let peer = entry["peer"].as_str().or(label.as_ref().map(|_| "any peer"));
    let size = (bytes > 0).then(|| format!("{bytes} bytes"));
    let parts = [label, peer.map(|peer| format!("{way} {peer}")), size];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn describe_peer(peer: &Value) -> String {
    let [name, state] = ["name", "state"].map(|key| plain(&peer[key], ""));
    let host = peer["host"].as_str().map(|host| format!(" on {host}")).unwrap_or_default();
    let lanes = json::describe_lanes(peer);
    let mut text = say("peer", format!("{name}{host}: {state}; {lanes}"));
    text.extend(items(&peer["routes"]).iter().map(|route| line("route", route)));
    for (lane, counters) in peer["traffic"].as_object().into_iter().flatten() {
        let mut counted =
            format!("{} bytes sent, {} received", counters["sent"], counters["received"]);
        let rare = counters.as_object().into_iter().flatten().skip(2).filter(|(_, it)| **it != 0);
        counted.extend(rare.map(|(name, count)| format!(", {} {count}", name.replace('_', " "))));
        text += &say(lane, counted);
    }
    text.extend(peer["error"].is_string().then(|| line("error", &peer["error"])));
    text
}
