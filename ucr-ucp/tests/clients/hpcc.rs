//! The HPC Challenge suite verifies its results, on Debian's Open MPI 4.1.
//!
//! That MPI was built against UCX 1.13, and opens it from a plug-in.

use crate::sandbox::{Sandbox, prefix};
use crate::traffic::MIB;
use crate::traffic::Transport::{self, SharedMemory, Tcp};

/// `Success` covers HPL and PTRANS. RandomAccess would pass with up to 1% of its updates lost.
const VERDICTS: [&str; 4] =
    ["Success=1", "PTRANS_residual=0", "MPIRandomAccess_Errors=0", "MPIRandomAccess_LCG_Errors=0"];

/// `order` is that of HPL's matrix, from which the other parts take their sizes.
fn verifies(transport: Transport, order: u32) {
    let prefix = prefix("hpcc");
    let libraries = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let ucx = format!("{libraries}/libuc[pstm].so.0 {libraries}/ucx");
    // The packages' scripts, which did not run, would have linked BLAS and mpirun into place.
    let sandbox = Sandbox::new(prefix.clone(), ucx)
        .variable("OVERLAY", prefix)
        .variable("LD_LIBRARY_PATH", format!("{libraries}/blas"))
        .seconds(300);
    let script = format!(
        "sed 's/^.* Ns$/{order} Ns/' /usr/share/doc/hpcc/examples/_hpccinf.txt >hpccinf.txt
        mpirun.openmpi --mca plm isolated -n 4 hpcc
        cat hpccoutf.txt"
    );
    let run = sandbox.run(transport.carries(4, 100 * MIB), &script);
    for verdict in VERDICTS.into_iter().chain([&*format!("HPL_N={order}")]) {
        assert!(run.stdout.lines().any(|line| line == verdict), "no {verdict}: {run}");
    }
    let error = run.stdout.lines().find_map(|line| line.strip_prefix("MPIFFT_maxErr="));
    assert!(error.is_some_and(|error| error.parse::<f64>().unwrap() < 1e-12), "{run}");
}

tests! {
    on_shared_memory: verifies(SharedMemory, 256);
    full_on_shared_memory: verifies(SharedMemory, 2000);
    full_on_tcp: verifies(Tcp, 1000);
}
