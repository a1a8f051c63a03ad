//! Scripts on the test kit's Slurm cluster that run the two binaries.

use serde_json::{Deserializer, Value};

const COMMANDS: &str = r#"
export checked='-c -i 2 -x 1 --format json'
export allreduce="$powerless $PWD/ucr-bench allreduce $checked"
export survey="$powerless $PWD/ucr-info -e --json"
"#;

/// Returns what `script` printed to standard output.
#[track_caller]
pub fn output_of(script: &str) -> String {
    ucr_testkit::slurm::output_of(&format!("{COMMANDS}{script}"))
}

/// The `N` JSON documents that `script` printed.
#[track_caller]
pub fn reports_of<const N: usize>(script: &str) -> [Value; N] {
    let text = output_of(script);
    let reports: Result<Vec<_>, _> = Deserializer::from_str(&text).into_iter().collect();
    reports.unwrap().try_into().unwrap()
}
