//! Has the C compiler compare every declaration with UCX's headers.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use super::constants::CONSTANTS;
use super::types::LAYOUTS;

/// The compiler's complaints, if any expression does not have its value.
pub fn compare(facts: impl Iterator<Item = (&'static str, i64)>) -> Result<(), String> {
    let peers = std::env::var_os("UCR_PEERS").map(Into::into);
    let peers = peers.unwrap_or_else(|| std::env::home_dir().unwrap().join(".cache/ucr"));
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-", "-I"])
        .arg(Path::join(&peers, "ompi/include"))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = String::from("#include <ucp/api/ucp.h>\n#include <ucm/api/ucm.h>\n");
    for (expression, value) in facts {
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

#[test]
#[ignore = "needs UCX's headers from tools/install-peers; .ci/mpi runs it"]
fn every_size_offset_and_constant_is_that_of_the_headers() {
    let layouts = LAYOUTS.iter().map(|&(expression, value)| (expression, value as i64));
    compare(layouts.chain(CONSTANTS.iter().copied())).unwrap_or_else(|text| panic!("{text}"));

    let complaint = compare([("sizeof(ucs_status_t)", 4)].into_iter()).unwrap_err();
    assert!(complaint.contains("sizeof(ucs_status_t)"), "{complaint}");
}
