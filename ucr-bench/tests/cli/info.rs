//! The sections of `ucr-info`.

mod broken;
mod process;
mod speed;

use serde_json::{Value, json};
use ucr_testkit::{Process, Ranks};

use crate::{column, command, expect, parse, run, run_in};

fn find<'a>(array: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = array.as_array().unwrap().iter().find(|item| item[key] == value);
    found.unwrap_or_else(|| panic!("no {key} is {value} in {array}"))
}

#[test]
fn devices_are_the_default_and_unusable_ones_have_a_cause_and_a_remedy() {
    let text = run(0, "UCR_TLS=^cma ucr-info").stdout;
    assert!(text.lines().all(|line| line.starts_with('#')), "{text}");
    let devices = &parse(&run(0, "UCR_TLS=^cma ucr-info -d --json"))["devices"];
    for label in ["Transport:", "Device:"] {
        assert_eq!(text.matches(label).count(), devices.as_array().unwrap().len(), "{text}");
    }
    assert_eq!(find(devices, "transport", "mm")["usable"], true);
    assert_eq!(find(devices, "device", "lo")["transport"], "tcp");
    let cma = find(devices, "transport", "cma");
    assert_eq!([&cma["usable"], &cma["refusal"]["cause"]], [&json!(false), &json!("Disabled")]);
    assert!(text.contains(&format!("remedy: {}\n", cma["refusal"]["remedy"].as_str().unwrap())));
}

#[test]
fn the_facts_follow_the_confinement_and_survive_without_proc() {
    let facts = |scenarios| parse(&run_in(scenarios, 0, "ucr-info -s --json"))["system"].take();
    let plain = facts("none");
    let confined = facts("container,uts,seccomp-eperm,low-nofile=20,low-memlock=64");
    for fact in ["user_namespace", "pid_namespace", "ipc_namespace", "mount_namespace", "host_name"]
    {
        assert_ne!(confined[fact], plain[fact], "{fact}");
    }
    assert_eq!(confined["boot_id"].as_str().map(str::len), Some(32));
    assert_eq!([&confined["descriptor_limit"], &confined["memlock_limit"]], [20, 65536]);
    assert_eq!([&plain["dumpable"], &facts("nodump")["dumpable"]], [true, false]);

    let blind = facts("no-proc,seccomp-eperm");
    assert_eq!([&blind["boot_id"], &blind["seccomp_mode"]], [&Value::Null, &json!(2)]);
    assert_eq!([&blind["uid"], &blind["capabilities"]], [&plain["uid"], &json!("0x0")]);
    assert!(run_in("no-proc", 0, "ucr-info -s").stdout.contains("boot_id: unknown\n"));
}

#[test]
fn settings_show_their_origin_and_hide_the_token() {
    let text = run(0, "UCR_TLS=sm UCR_TOKEN=sesame ucr-info -cf").stdout;
    let words = |name| text.lines().find(|l| l.starts_with(name)).unwrap().split_whitespace();
    assert!(words("UCR_TLS").eq(["UCR_TLS=sm", "#", "environment"]), "{text}");
    assert!(words("UCR_ADAPTIVE").eq(["UCR_ADAPTIVE=y", "#", "default"]), "{text}");
    assert!(text.contains("# The lanes that may be used.\n") && !text.contains("sesame"), "{text}");

    let mut odd = command("ucr-info -c --json");
    odd.env("UCR_ROOT", "a\"b\n,\\c");
    let settings = &parse(&expect(0, Process::spawn("none", odd)))["settings"];
    assert_eq!(find(settings, "name", "UCR_ROOT")["value"], "a\"b\n,\\c");
}

#[test]
fn the_version_is_the_packages() {
    assert!(run(0, "ucr-info -v").stdout.contains(env!("CARGO_PKG_VERSION")));
    assert_eq!(parse(&run(0, "ucr-info -v --json")), json!({"version": env!("CARGO_PKG_VERSION")}));
}

#[test]
fn alone_it_connects_to_a_second_process() {
    let survey = &parse(&run(0, "ucr-info -e --json"))["endpoints"];
    assert_eq!([&survey["ranks"], &survey["nodes"]], [2, 1]);
    assert_eq!(column(&survey["groups"], "message"), ["mm"]);
    let ranges = &survey["groups"][0]["ranges"];
    let (starts, ends) = (column(ranges, "from"), column(ranges, "to"));
    assert_eq!([&starts[0], ends.last().unwrap()], [&json!(0), &Value::Null]);
    let text = run(0, "ucr-info -e").stdout;
    assert!(text.contains("Lanes: message mm; bulk ") && text.contains("..inf: "), "{text}");
}

#[test]
fn a_job_report_groups_pairs_and_gives_each_refusal_once() {
    let ranks = Ranks::new(5).job().confine_all("userns").env_of(4, "UCR_TLS", "tcp");
    let finished = ranks.spawn(|_| command("ucr-info -e --json")).finish();
    assert!(finished[1..].iter().all(|rank| rank.stdout.is_empty()));
    let survey = &parse(&finished[0])["endpoints"];
    let pairs = ["mm", "tcp"].map(|lane| &find(&survey["groups"], "message", lane)["pairs"]);
    assert_eq!(pairs, [6, 4], "{survey}");
    let routes = ["mm", "tcp"].map(|lane| &find(&survey["groups"], "message", lane)["routes"]);
    assert_eq!(
        routes,
        [&json!([]), &json!([{"lane": "tcp", "device": "lo", "peer": "127.0.0.1"}])]
    );
    let cma = find(&survey["refusals"], "cause", "UserNamespace");
    assert_eq!([&cma["lane"], &cma["pairs"]], [&json!("cma"), &json!(6)]);

    let text = &ranks.spawn(|_| command("ucr-info -e")).finish()[0].stdout;
    assert_eq!(text.matches(cma["remedy"].as_str().unwrap()).count(), 1, "{text}");
    assert!(text.contains("route: tcp through lo to 127.0.0.1\n"), "{text}");
}

#[test]
fn a_pair_that_cannot_connect_is_reported_and_is_a_failure() {
    let ranks = Ranks::new(3).job().env_of(1, "UCR_TLS", "mm").env_of(2, "UCR_TLS", "tcp");
    let mut group = ranks.spawn(|_| command("ucr-info -e --json"));
    let survey = &parse(&expect(1, group.processes.remove(0)))["endpoints"];
    let failed = survey["groups"].as_array().unwrap().iter().filter(|g| g["error"].is_string());
    assert!(failed.map(|group| &group["example"]).eq([&json!([1, 2])]), "{survey}");
}
