//! The report for people, written from its JSON.

use serde_json::Value;

use super::findings::some_of;
use crate::info::items;
use crate::json::plain;

const FIGURES: [(&str, &str, usize); 4] = [
    ("latency_us", "Latency(us)", 2),
    ("p99_us", "P99(us)", 2),
    ("bandwidth_mb_s", "MB/s", 1),
    ("buf_bandwidth_mb_s", "Buf MB/s", 1),
];

pub fn describe(report: &Value) -> String {
    let [version, launcher, ranks, hosts, size] =
        ["version", "launcher", "ranks", "hosts", "size"].map(|key| plain(&report[key], ""));
    let mut lines = vec![format!(
        "ucr {version} check. Launcher: {launcher}. Ranks: {ranks}. Hosts: {hosts}. Large messages: \
         {size} bytes."
    )];
    items(&report["groups"]).iter().for_each(|group| describe_group(group, &mut lines));
    for (same_host, title) in [(true, "Within a host"), (false, "Between hosts")] {
        let rows = items(&report["rows"]).iter().filter(|row| row["same_host"] == same_host);
        describe_rows(title, &Vec::from_iter(rows), &mut lines);
    }
    lines.push(String::new());
    for (label, key) in [("Note", "notes"), ("Problem", "problems")] {
        lines.extend(items(&report[key]).iter().map(|it| format!("{label}: {}", plain(it, ""))));
    }
    lines.push(format!("Result: {}", if report["passed"] == true { "passed" } else { "FAILED" }));
    lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
}

fn members(object: &Value, between: &str) -> Vec<String> {
    let member = |(name, value)| format!("{name}{between}{}", plain(value, "unknown"));
    object.as_object().into_iter().flatten().map(member).collect()
}

fn listed(array: &Value) -> String {
    some_of(items(array).iter().map(|item| plain(item, "")))
}

fn describe_group(group: &Value, lines: &mut Vec<String>) {
    lines.push(format!("\nRanks {} on {}", listed(&group["ranks"]), listed(&group["host_names"])));
    lines.push(format!("  system: {}", members(&group["system"], " ").join("; ")));
    let settings = plain(&members(&group["settings"], "=").into(), "none");
    lines.push(format!("  settings other than the defaults: {settings}"));
    // A port that is the same for rc and ud gets one entry.
    let mut entries = Vec::<(Vec<String>, String)>::new();
    for device in items(&group["devices"]).iter().filter(|it| it["transport"] != "self") {
        let mut details = members(&device["properties"], " ");
        if let Some(reason) = device["refusal"]["reason"].as_str() {
            details
                .push(format!("unusable: {reason}. {}", plain(&device["refusal"]["remedy"], "")));
        }
        let lane = plain(&device["transport"], "");
        let entry = format!("{}: {}", plain(&device["device"], ""), details.join("; "));
        match entries.iter_mut().find(|(_, known)| *known == entry) {
            Some((lanes, _)) => lanes.push(lane),
            None => entries.push((vec![lane], entry)),
        }
    }
    lines.extend(entries.iter().map(|(lanes, entry)| format!("  {} {entry}", lanes.join(","))));
}

/// What a row is about: its devices, or else the lanes that carried its bytes.
fn path(row: &Value) -> String {
    match items(&row["devices"]) {
        [Value::String(one), Value::String(other)] => format!("{one} - {other}"),
        _ if row["lane"] == "default" => plain(&row["carriers"], "-"),
        _ => "memory".into(),
    }
}

fn describe_rows(title: &str, rows: &[&Value], lines: &mut Vec<String>) {
    let Some(width) = rows.iter().map(|row| path(row).chars().count().max(4)).max() else { return };
    let columns = |[lane, path, pairs, result]: [&str; 4], figures: [String; 4]| {
        let figures: String = figures.iter().map(|figure| format!(" {figure:>11}")).collect();
        format!("  {lane:<7} {path:<width$} {pairs:>6}  {result:<11}{figures}")
    };
    lines.push(format!("\n{title}"));
    lines.push(columns(["Lane", "Path", "Pairs", "Result"], FIGURES.map(|it| it.1.into())));
    let is_apart = |row: &Value| row["status"] == "apart";
    for alike in rows.chunk_by(|a, b| is_apart(a) && is_apart(b) && a["lane"] == b["lane"]) {
        let row = alike[0];
        let figure = |(key, _, digits): (&str, _, usize)| {
            row[key].as_f64().map_or_else(String::new, |figure| format!("{figure:.digits$}"))
        };
        let [lane, status] = ["lane", "status"].map(|key| plain(&row[key], ""));
        let pairs = items(&row["pairs"]).len().to_string();
        lines.push(columns([&lane, &path(row), &pairs, &status], FIGURES.map(figure)));
        let mut details = details(row);
        if alike.len() > 1 {
            details.push(format!("likewise: {}", some_of(alike[1..].iter().map(|row| path(row)))));
        }
        lines.extend(details.iter().map(|detail| format!("{:10}{detail}", "")));
    }
}

fn details(row: &Value) -> Vec<String> {
    let mut details = Vec::new();
    if items(&row["pairs"]).len() > 1 {
        for (key, unit) in [("worst_latency", "us"), ("worst_bandwidth", "MB/s")] {
            let (figure, pair) = (row[key]["figure"].as_f64(), plain(&row[key]["pair"], ""));
            details.extend(figure.map(|figure| format!("worst: {figure:.2} {unit} for {pair}")));
        }
    }
    for route in items(&row["routes"]) {
        let [lane, device, peer] = ["lane", "device", "peer"].map(|key| plain(&route[key], ""));
        details.push(format!("route: {lane} through {device} to {peer}"));
    }
    for (lane, counters) in row["traffic"].as_object().into_iter().flatten() {
        let shown = ["registrations", "registration_hits", "copied", "fallbacks"].into_iter();
        let shown = shown.filter_map(|key| Some(format!("{key} {}", counters.get(key)?)));
        let shown = Vec::from_iter(shown).join(", ");
        details.extend((!shown.is_empty()).then(|| format!("{lane}: {shown}")));
    }
    // Devices that are apart need no remedy.
    let keys = if row["status"] == "apart" { &["cause"][..] } else { &["cause", "remedy"] };
    details.extend(keys.iter().filter_map(|key| Some(format!("{key}: {}", row[key].as_str()?))));
    details
}
