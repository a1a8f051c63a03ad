//! What every output records of its run, and the chart.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;
use ucr_testkit::{Process, Ranks};

use crate::{command, expect, parse, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A path that no other test uses.
fn chart_path(test: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{test}-{}.svg", std::process::id()))
}

/// Runs the command with `--svg`, and returns what it printed and what it drew.
fn run_and_draw(test: &str, mut command: Command) -> (String, String) {
    let path = chart_path(test);
    command.arg("--svg").arg(&path);
    let printed = expect(0, Process::spawn("none", command)).stdout;
    let drawn = fs::read_to_string(&path).unwrap();
    fs::remove_file(path).unwrap();
    (printed, drawn)
}

#[test]
fn every_output_records_version_options_and_settings_but_never_the_token() {
    let line = "UCR_TOKEN=sesame UCR_RNDV_THRESH=12345 ucr-bench bw --sizes 8 -i 2 -W 3";
    for mode in ["", "--vary TLS=sm,tcp"] {
        for format in ["table", "csv", "json"] {
            let command = command(&format!("{line} {mode} --format {format}"));
            let (printed, drawn) = run_and_draw("recorded", command);
            for output in [printed, drawn] {
                for recorded in [VERSION, "UCR_RNDV_THRESH", "12345", "--window-size=3"] {
                    assert!(output.contains(recorded), "{recorded}: {output}");
                }
                assert!(!output.contains("sesame") && !output.contains("TOKEN"), "{output}");
            }
        }
    }
    let refused = run(2, "ucr-bench bw --vary token=sesame,seed");
    assert!(
        refused.stderr.contains("UCR_TOKEN") && !refused.stderr.contains("sesame"),
        "{refused}"
    );
}

#[test]
fn the_recorded_command_repeats_the_run() {
    for arguments in [
        "BW -m 1k:2K -i 2 -c --seed 4 -z75 --held 2 --local-peers 1 --vary tls=sm,mm --rounds 1",
        "put_latency --sizes 8,1k -t 0.001 -w Create --touch -f",
        "ibcast -n 3 -m 2 -i 1 -x 0 --num-test-calls 2",
    ] {
        let first = parse(&run(0, &format!("ucr-bench {arguments} --format json")));
        let again =
            parse(&run(0, &format!("{} --format json", first["command"].as_str().unwrap())));
        assert!(first["options"].is_object(), "{first}");
        assert_eq!(first["options"], again["options"]);
    }
}

#[test]
fn what_is_capped_or_ignored_is_recorded_as_it_holds() {
    let line = "UCR_MAX_RAILS=16 ucr-bench fop_latency -i 1 --sizes 4 --format json";
    let report = parse(&run(0, line));
    assert_eq!(report["settings"]["UCR_MAX_RAILS"], "8");
    assert_eq!(report["options"]["sizes"], json!(null));
}

#[test]
fn ranks_whose_settings_differ_are_recorded_apart() {
    let ranks = Ranks::new(3).job().env_of(1, "UCR_ADAPTIVE", "n");
    let run = |options| {
        ranks.spawn(|_| command(&format!("ucr-bench barrier -i 1 {options}"))).finish().remove(0)
    };
    let report = parse(&run("--format json"));
    assert_eq!(report["settings"]["UCR_ADAPTIVE"], "y");
    assert_eq!(report["other_settings"][0]["ranks"], json!([1]));
    assert_eq!(report["other_settings"][0]["settings"]["UCR_ADAPTIVE"], "n");
    let table = run("").stdout;
    assert!(table.contains("(ranks 0,2) | UCR_ADAPTIVE=n "), "{table}");
}

#[test]
fn a_value_stays_text_in_every_output() {
    let name = format!("ucr-{}<b>&\",\n1", std::process::id());
    let directory = std::env::temp_dir().join(name);
    fs::create_dir(&directory).unwrap();
    let output = |format| {
        let mut command = command(&format!("ucr-bench latency --sizes 8 -i 1 --format {format}"));
        command.env("UCR_SOCKET_DIR", &directory);
        run_and_draw("text", command)
    };
    let ((table, drawn), (csv, _)) = (output("table"), output("csv"));
    fs::remove_dir_all(&directory).unwrap();
    assert_eq!(table.lines().filter(|line| !line.starts_with('#')).count(), 1, "{table}");
    assert!(drawn.contains("&lt;b&gt;&amp;") && !drawn.contains("<b>"), "{drawn}");
    assert!(csv.lines().count() == 2 && csv.contains(r#","UCR_NET_DEVICES=lo UCR_"#), "{csv}");
    assert!(csv.trim_end().ends_with(r#"<b>&"",\u000a1'""#), "{csv}");
}

#[test]
fn the_chart_has_a_point_for_each_figure_and_each_ratio() {
    // A bandwidth of 0 has no place on a logarithmic axis, but its ratio has.
    for (mode, points) in [("", 2), ("--vary TLS=sm,tcp --rounds 2", 2 * 2 + 2 * 3)] {
        let command = command(&format!("ucr-bench bw --sizes 0,8,64k -i 2 -W 2 {mode}"));
        let (_, drawn) = run_and_draw("points", command);
        assert_eq!(drawn.matches("<circle").count(), points, "{drawn}");
        assert!(drawn.contains(">64k<") && !drawn.contains("NaN"), "{drawn}");
    }
}

#[test]
fn a_run_that_fails_leaves_the_path_of_its_chart_as_it_was() {
    let path = chart_path("failed");
    let fail = || {
        let mut command = command("ucr-bench latency --vary TLS=sm,self --svg");
        command.arg(&path);
        expect(1, Process::spawn("none", command));
    };
    fail();
    assert!(!path.exists());
    fs::write(&path, "earlier").unwrap();
    fail();
    assert_eq!(fs::read_to_string(&path).unwrap(), "earlier");
    fs::remove_file(path).unwrap();
}
