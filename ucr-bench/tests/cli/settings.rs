//! What the programs say about their settings.

use serde_json::json;

use crate::{parse, run, run_in};

#[test]
fn a_capped_setting_shows_the_value_in_force_the_one_given_and_the_cause() {
    let line = "UCR_REGISTRATION_CACHE=1G ucr-info -c";
    let text = run_in("low-memlock=4096", 0, line).stdout;
    let shown = text.lines().find(|it| it.starts_with("UCR_REGISTRATION_CACHE=1M ")).expect(&text);
    assert!(
        shown.contains("# environment gives 1G;") && shown.contains("RLIMIT_MEMLOCK"),
        "{text}"
    );

    let document = parse(&run_in("low-memlock=4096", 0, &format!("{line} --json")));
    let members = |name: &str| {
        let all = document["settings"].as_array().unwrap();
        let found = all.iter().find(|setting| setting["name"] == name).unwrap();
        json!([found["value"], found["in_force"], found["reason"].is_string()])
    };
    assert_eq!(members("UCR_REGISTRATION_CACHE"), json!(["1G", "1M", true]));
    assert_eq!(members("UCR_MAX_RAILS"), json!(["2", "2", false]));
}

#[test]
fn a_transport_that_ucr_lacks_gets_a_warning_and_the_others_are_used() {
    let finished = run(0, "UCR_TLS=posix,cuda_copy UCR_IB_FORK_INIT=try ucr-info -c");
    assert!(finished.stdout.starts_with("UCR_TLS=mm "), "{finished}");
    let lines = Vec::from_iter(finished.stderr.lines());
    assert!(matches!(lines[..], [only] if only.ends_with("does not have cuda_copy")), "{finished}");
}

#[test]
fn the_programs_own_warnings_follow_the_log_level() {
    let line = "UCR_RANK=0 UCR_SIZE=1 UCR_ROOT=127.0.0.1:1 ucr-info -e -n 1";
    assert!(run(0, line).stderr.contains("-n starts 1 local ranks"));
    assert_eq!(run(0, &format!("UCR_LOG_LEVEL=fatal {line}")).stderr, "");
}
