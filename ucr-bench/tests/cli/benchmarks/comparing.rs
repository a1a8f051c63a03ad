//! `--vary` and `--rounds`.

use serde_json::{Value, json};
use ucr_testkit::Ranks;

use crate::{column, command, expect, parse, run};

const BRIEF: &str = "--sizes 8,64k -i 3 -x 1 -W 4";

fn variants(report: &Value) -> &[Value] {
    report["variants"].as_array().unwrap()
}

fn message_lanes(report: &Value) -> Vec<Value> {
    variants(report).iter().map(|variant| variant["lanes"]["message"].clone()).collect()
}

#[test]
fn each_variant_runs_on_its_own_settings_and_a_ratio_pairs_their_rounds() {
    let line = format!("UCR_TLS=self,mm ucr-bench bw {BRIEF} --vary TLS=sm,tcp --rounds 3");
    let report = parse(&run(0, &format!("{line} --format json")));
    let [first, second] = variants(&report) else { panic!("{report}") };
    for (variant, carrier, idle) in [(first, "mm", "tcp"), (second, "tcp", "mm")] {
        assert_eq!(variant["lanes"]["message"], carrier);
        assert_eq!(variant["traffic"][idle]["sent"], 0);
        assert_eq!(column(&variant["results"], "size"), [8, 65536]);
    }
    let payload = 3 * (3 + 1) * 4 * (8 + 65536);
    let sent = second["traffic"]["tcp"]["sent"].as_u64().unwrap();
    assert!((payload..payload + 8192).contains(&sent), "{report}");
    assert_eq!(report["settings"].get("UCR_TLS"), None);

    let rates = |variant: &Value| column(&variant["results"][1]["rounds"], "bandwidth_mb_s");
    let pairs = rates(second).into_iter().zip(rates(first));
    let mut ratios: Vec<_> =
        pairs.map(|(a, b)| a.as_f64().unwrap() / b.as_f64().unwrap()).collect();
    ratios.sort_by(f64::total_cmp);
    for (key, ratio) in ["min_ratio", "ratio", "max_ratio"].into_iter().zip(ratios) {
        assert!((second["results"][1][key].as_f64().unwrap() / ratio - 1.0).abs() < 1e-9, "{key}");
        assert_eq!(first["results"][1][key], 1.0);
    }
}

#[test]
fn names_and_values_are_read_as_people_type_them() {
    for typed in ["TLS=sm,tcp;tcp;default", " ucr_tls = sm,tcp ; tcp ; Default "] {
        let mut command = command(&format!("UCR_TLS=tcp ucr-bench latency {BRIEF} --format json"));
        command.args(["--rounds", "1", "--vary", typed]);
        let report = parse(&expect(0, ucr_testkit::Process::spawn("none", command)));
        assert_eq!(report["options"]["vary"], json!(["UCR_TLS=sm,tcp;tcp;default"]));
        assert_eq!(report["variants"][0]["settings"], json!({ "UCR_TLS": "sm,tcp" }));
        assert_eq!(message_lanes(&report), ["mm", "tcp", "mm"]);
    }
}

#[test]
fn several_settings_are_compared_in_every_combination() {
    let line = format!("ucr-bench latency {BRIEF} --vary TLS=sm,tcp --vary RNDV_THRESH=8k,1M");
    let table = run(0, &line).stdout;
    let rows = table.lines().filter(|line| line.starts_with("8 "));
    let labels =
        rows.map(|row| row.split_whitespace().skip(1).take(2).collect::<Vec<_>>().join(" "));
    let expected = [("sm", "8k"), ("sm", "1M"), ("tcp", "8k"), ("tcp", "1M")];
    let expected = expected.map(|(lanes, size)| format!("UCR_TLS={lanes} UCR_RNDV_THRESH={size}"));
    assert_eq!(Vec::from_iter(labels), expected, "{table}");
    assert!(table.contains("--rounds=5") && table.contains("Max Ratio\n"), "{table}");
}

#[test]
fn ranks_that_were_started_apart_compare_every_kind_of_test() {
    let tests = "bibw put_bw am_latency allreduce ialltoall";
    let line =
        format!("ucr-bench {tests} {BRIEF} -c -z --vary TLS=sm,tcp --rounds 2 --format json");
    let printed = Ranks::new(2).job().spawn(|_| command(&line)).finish().remove(0).stdout;
    let reports: Vec<Value> = printed.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!(
        Vec::from_iter(reports.iter().map(|it| &it["test"])),
        Vec::from_iter(tests.split(' '))
    );
    for report in &reports {
        assert_eq!(message_lanes(report), ["mm", "tcp"]);
        assert_eq!(column(&report["variants"][1]["results"], "validated"), [true; 2]);
    }
}

#[test]
fn rounds_alone_give_a_spread_and_no_ratio() {
    let report = parse(&run(0, "ucr-bench barrier -i 3 --rounds 4 --format json"));
    let row = &report["variants"][0]["results"][0];
    assert_eq!((row["rounds"].as_array().unwrap().len(), row.get("ratio")), (4, None));
    assert!(row["spread_percent"].is_f64(), "{row}");
}

#[test]
fn wrong_data_ends_a_comparison_and_names_the_variant() {
    let line = |seed| format!("ucr-bench bw {BRIEF} -c --seed {seed} --vary TLS=tcp,sm");
    let mut group = Ranks::new(2).job().spawn(|rank| command(&line(rank)));
    let ranks: Vec<_> = group.processes.drain(..).map(|rank| expect(3, rank)).collect();
    assert!(ranks[0].stderr.contains("UCR_TLS=tcp: wrong data at rank"), "{}", ranks[0]);
    assert!(ranks[0].stdout.contains(" Fail ") && !ranks[0].stdout.contains("\n65536 "));
}

#[test]
fn a_variant_that_cannot_connect_is_named_before_any_row() {
    let finished = run(1, &format!("ucr-bench latency {BRIEF} --vary TLS=sm,self"));
    assert!(finished.stderr.contains("UCR_TLS=self: ") && finished.stdout.is_empty(), "{finished}");
}
