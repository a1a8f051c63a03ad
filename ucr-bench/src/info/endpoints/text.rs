//! The report for people. What is wrong comes last, where it stays on the screen.

use serde_json::Value;

use crate::info::{describe_refusal, items, line, say};
use crate::json::{self, plain};

/// The most ranks, values or runs of ranks that one list shows.
const MOST_SHOWN: usize = 8;

/// The first of `all`, and a count of the rest.
fn some_of(all: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let more = all.len().checked_sub(MOST_SHOWN + 1).map(|more| format!("and {} more", more + 1));
    all.take(MOST_SHOWN).chain(more).collect()
}

/// Ranks in runs such as `0-3`, which keep the report of a large job short.
fn ranks(ranks: &Value) -> String {
    let ranks = Vec::from_iter(items(ranks).iter().filter_map(Value::as_u64));
    let runs = ranks.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", some_of(Vec::from_iter(runs).into_iter()).join(", "))
}

fn pairs(group: &Value) -> String {
    let [first, second] = [0, 1].map(|index| &group["example"][index]);
    match group["pairs"].as_u64().unwrap_or(0) {
        1 => format!("ranks {first} and {second}"),
        count => format!("{count} pairs, such as ranks {first} and {second}"),
    }
}

fn describe_group(group: &Value) -> String {
    let place = if group["same_node"] == true { "within a node" } else { "between nodes" };
    let mut text =
        format!("#\n{}{}", say("Lanes", json::describe_lanes(group)), say(place, pairs(group)));
    for route in items(&group["routes"]) {
        let [lane, device, peer] = ["lane", "device", "peer"].map(|key| plain(&route[key], ""));
        text += &say("route", format!("{lane} through {device} to {peer}"));
    }
    for range in items(&group["ranges"]) {
        let sizes = format!("{}..{}", range["from"], plain(&range["to"], "inf"));
        let [protocol, lanes] = ["protocol", "lanes"].map(|key| plain(&range[key], "none"));
        text += &say(&sizes, format!("{protocol} by {lanes}"));
    }
    text.extend(group["error"].is_string().then(|| line("error", &group["error"])));
    text
}

fn describe_setting(setting: &Value) -> String {
    let values = items(&setting["values"]).iter().map(|value| {
        let default = if value["default"] == true { " (the default)" } else { "" };
        format!("{}{default} on {}", value["value"], ranks(&value["ranks"]))
    });
    let lines: String = some_of(values).into_iter().map(|text| say("value", text)).collect();
    format!("#\n{}{lines}", line("Setting differs", &setting["name"]))
}

/// A line for each of some ranks, with what it has under `key`.
fn describe_ranks(label: &str, list: &Value, key: &str) -> String {
    let lines = items(list).iter().map(|entry| {
        let host = entry["host"].as_str().map(|host| format!(" on {host}")).unwrap_or_default();
        let why = match &entry[key] {
            Value::Array(all) => Vec::from_iter(all.iter().map(|it| plain(it, ""))).join("; "),
            one => plain(one, ""),
        };
        format!("rank {}{host}: {why}", entry["rank"])
    });
    let lines: String = some_of(lines).into_iter().map(|text| say(label, text)).collect();
    if lines.is_empty() { lines } else { format!("#\n{lines}") }
}

pub fn describe(survey: &Value) -> String {
    let mut text = String::from("#\n");
    for (label, key) in [("Launcher", "launcher"), ("Ranks", "ranks"), ("Nodes", "nodes")] {
        text += &line(label, &survey[key]);
    }
    text.extend(items(&survey["groups"]).iter().map(describe_group));
    for refusal in items(&survey["refusals"]) {
        let heading =
            say("Refused", format!("{}, for {}", plain(&refusal["lane"], ""), pairs(refusal)));
        text += &format!("#\n{heading}{}", describe_refusal(refusal));
    }
    text.extend(items(&survey["settings"]).iter().map(describe_setting));
    text += &describe_ranks("No report from", &survey["silent"], "error");
    text + &describe_ranks("Unlike the others", &survey["outliers"], "reasons")
}
