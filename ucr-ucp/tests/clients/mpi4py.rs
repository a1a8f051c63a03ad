//! mpi4py's own suite passes under both MPIs, wherever it passes on UCX.

use crate::sandbox::{Sandbox, prefix};
use crate::traffic::Transport::{self, SharedMemory, Tcp};
use crate::traffic::{KIB, MIB};

struct Mpi {
    name: &'static str,
    library: &'static str,
    /// The tests that fail or hang on UCX 1.22. Several of `test_util_sync` hang there.
    broken: &'static [&'static str],
}

const OPEN_MPI: Mpi = Mpi {
    name: "ompi",
    library: "libmpi.so.40",
    broken: &[
        "test_util_sync.*",
        "*.TestIntercommCreateFromGroups.testHalf",
        "*.TestIntercommCreateFromGroups.testPair",
        "test_ulfm.*.testRevoke",
    ],
};

const MPICH: Mpi = Mpi {
    name: "mpich",
    library: "libmpi.so.12",
    broken: &["*.testDistgraphcomm", "*.testGetFortranInfo"],
};

/// A part of the suite.
struct Cut {
    /// The options of `main.py` that choose it.
    selection: &'static str,
    /// Fewer tests than this mean that the selection has lost some.
    tests: usize,
    bytes: u64,
    seconds: u32,
}

/// One file or so for each part of UCP that an MPI uses.
const QUICK: Cut = Cut {
    selection: "-i 'test_(p2p_buf_matched|p2p_obj|cco_obj|msgzero|rma_nb|win|threads|dynproc).py'",
    tests: 272,
    bytes: 100 * KIB,
    seconds: 120,
};
const SMALL: Cut = Cut {
    selection: "-i 'test_(p2p_obj|rma_nb).py' -k TestP2PObjWorld -k TestRMAWorld.testPutGet",
    tests: 47,
    bytes: 10 * KIB,
    seconds: 120,
};
const WHOLE: Cut = Cut { selection: "", tests: 2000, bytes: 4 * MIB, seconds: 1800 };

fn passes(mpi: &Mpi, transport: Transport, cut: &Cut) {
    let sandbox = Sandbox::conda(mpi.name)
        .variable("MPI4PY_LIBMPI", prefix(mpi.name).join("lib").join(mpi.library))
        .variable("WHEELS", prefix("wheels"))
        .seconds(cut.seconds);
    let excluded: String = mpi.broken.iter().map(|test| format!(" -x '{test}'")).collect();
    // Once a test has failed on one rank, the other would wait for it until the deadline.
    let script = format!(
        "mpiexec -n 2 $WHEELS/bin/python $WHEELS/mpi4py/test/main.py \
         --verbose --failfast --no-builddir {}{excluded}",
        cut.selection
    );
    let run = sandbox.run(transport.carries(2, cut.bytes), &script);
    let counts =
        run.stderr.split("Ran ").filter_map(|rest| rest.split_once(" tests")?.0.parse().ok());
    assert_eq!(counts.filter(|&count: &usize| count >= cut.tests).count(), 2, "{run}");
}

tests! {
    open_mpi_on_shared_memory: passes(&OPEN_MPI, SharedMemory, &QUICK);
    open_mpi_on_tcp: passes(&OPEN_MPI, Tcp, &SMALL);
    mpich_on_shared_memory: passes(&MPICH, SharedMemory, &QUICK);
    mpich_on_tcp: passes(&MPICH, Tcp, &SMALL);
    full_open_mpi_on_shared_memory: passes(&OPEN_MPI, SharedMemory, &WHOLE);
    full_open_mpi_on_tcp: passes(&OPEN_MPI, Tcp, &QUICK);
    full_mpich_on_shared_memory: passes(&MPICH, SharedMemory, &WHOLE);
    full_mpich_on_tcp: passes(&MPICH, Tcp, &QUICK);
}
