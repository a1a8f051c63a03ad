//! A job of the program in `checks/`, and what it must have printed.

use ucr_testkit::Finished;

use crate::rig::{Program, traffic};

pub const MIB: u64 = 1 << 20;
pub const MPIS: [&str; 2] = ["ompi", "mpich"];

const LANES: [&str; 5] = ["mm", "cma", "rc", "ud", "tcp"];
pub const SHARED_MEMORY: &[&str] = &["mm", "cma"];

pub fn checks(mpi: &str) -> Program {
    Program::build(mpi, "tests/mpi/checks", "mpi")
}

/// Requires that each of the cases passed, and that nothing else was printed.
#[track_caller]
pub fn assert_passed(run: &Finished, cases: &str) {
    let expected: String = cases.split(' ').map(|case| format!("{case} passed\n")).collect();
    assert_eq!(run.stdout, expected, "{run}");
}

/// Requires that the lanes carried at least `bytes` between ranks, and the others nothing.
#[track_caller]
pub fn assert_carried(run: &Finished, ranks: usize, lanes: &[&str], bytes: u64) {
    let chosen @ [sent, received] = traffic(run, ranks, lanes);
    // A direct put counts only as sent, and a direct get only as received.
    assert!(sent.max(received) >= bytes && chosen == traffic(run, ranks, &LANES), "{run}");
}

/// Removes the lines of standard error that hold `text`, and counts them.
pub fn excuse(run: &mut Finished, text: &str) -> usize {
    let (excused, kept): (Vec<_>, Vec<_>) =
        run.stderr.split_inclusive('\n').partition(|line| line.contains(text));
    let count = excused.len();
    run.stderr = kept.concat();
    count
}
