//! `ucr-info -e` on jobs that are broken.

use serde_json::{Value, json};
use ucr_testkit::Ranks;

use crate::{column, command, expect, parse};

/// Rank 0's output. The other ranks must end well, or a launcher would end rank 0 too early.
fn output(ranks: &Ranks, code: i32, flags: &str) -> ucr_testkit::Finished {
    let mut group = ranks.spawn(|_| command(&format!("ucr-info -e {flags}")));
    let first = expect(code, group.processes.remove(0));
    group.processes.drain(..).for_each(|process| drop(expect(0, process)));
    first
}

fn survey(ranks: &Ranks, code: i32) -> Value {
    parse(&output(ranks, code, "--json"))["endpoints"].take()
}

#[test]
fn a_rank_that_nobody_reaches_is_named_with_its_setting_even_if_it_is_rank_zero() {
    for (odd, silent) in [(2, json!([2])), (0, json!([1, 2, 3]))] {
        let ranks = Ranks::new(4).job().env("UCR_TLS", "mm").env_of(odd, "UCR_TLS", "tcp");
        let survey = survey(&ranks, 1);
        assert_eq!(json!(column(&survey["silent"], "rank")), silent, "{survey}");
        assert_eq!(column(&survey["outliers"], "rank"), [odd], "{survey}");
        assert_eq!(column(&survey["settings"], "name"), ["UCR_TLS"]);
        assert_eq!(survey["settings"][0]["values"][1]["ranks"], json!([odd]));
        let pairs = column(&survey["groups"], "pairs");
        assert_eq!(pairs, [3, 3][..if odd == 0 { 1 } else { 2 }], "{survey}");

        let text = output(&ranks, 1, "").stdout;
        let verdict = text.lines().last().unwrap();
        let why = "it connects to no other rank; it has UCR_TLS=tcp, and most ranks mm";
        assert!(verdict.contains(&format!(": rank {odd} on ")) && verdict.ends_with(why), "{text}");
    }
}

#[test]
fn a_rank_with_slower_lanes_than_the_others_is_named_in_a_job_that_works() {
    let survey = survey(&Ranks::new(3).job().env_of(1, "UCR_TLS", "tcp"), 0);
    assert_eq!(
        (column(&survey["outliers"], "rank"), &survey["silent"]),
        (vec![json!(1)], &json!([]))
    );
    let reason = survey["outliers"][0]["reasons"][0].as_str().unwrap();
    assert!(reason.starts_with("within its node it gets tcp, and other ranks mm"), "{reason}");
}

#[test]
fn a_rank_that_joins_and_then_never_answers_does_not_hold_up_the_report() {
    Ranks::new(2).job().env("UCR_CLOSE_TIMEOUT", "0").run(|rank| {
        let _job = (rank.index() == 1).then(|| ucr::Job::from_env().unwrap());
        if rank.index() == 0 {
            let output = command("ucr-info -e --timeout 0.1").output().unwrap();
            let text = String::from_utf8(output.stdout).unwrap();
            assert_eq!(output.status.code(), Some(1));
            assert!(text.contains("error: no answer in time\n"), "{text}");
            assert!(text.contains("No report from: rank 1: rank 0 cannot connect"), "{text}");
        }
        rank.barrier();
    });
}

#[test]
fn a_healthy_job_names_nobody_and_no_token_is_shown() {
    let finished = output(&Ranks::new(3).job().env("UCR_TOKEN", "sesame"), 0, "--json");
    let survey = &parse(&finished)["endpoints"];
    assert_eq!([&survey["settings"], &survey["silent"], &survey["outliers"]], [&json!([]); 3]);
    assert!(!finished.stdout.contains("sesame"));
}

#[test]
fn settings_that_are_too_long_for_the_launcher_are_compared_all_the_same() {
    let long = format!("lo{}", ",absent\"0".repeat(60));
    let survey = survey(&Ranks::new(3).job().env_of(1, "UCR_NET_DEVICES", &long), 0);
    assert_eq!(column(&survey["settings"][0]["values"], "value"), ["lo", &long]);
}

#[test]
fn rdma_is_not_advised_on_a_host_that_has_no_such_device() {
    let has_device = std::fs::read_dir("/sys/class/infiniband").is_ok_and(|it| it.count() > 0);
    let survey = survey(&Ranks::new(2).job().env("UCR_TLS", "tcp"), 0);
    let refusal = |lane| super::find(&survey["refusals"], "lane", lane);
    assert_eq!(refusal("mm")["remedy"], "Allow it in UCR_TLS.");
    assert_eq!(["rc", "ud"].map(|lane| refusal(lane)["remedy"].is_string()), [has_device; 2]);

    let apart = Ranks::new(2).job().env_of(0, "UCR_TLS", "mm").env_of(1, "UCR_TLS", "tcp");
    let text = output(&apart, 1, "").stdout;
    assert!(text.contains(" tcp: ") && text.contains(" rc: ") == has_device, "{text}");
}
