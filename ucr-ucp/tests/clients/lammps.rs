//! LAMMPS prints the same digits on ucr as on Open MPI's own shared memory.

use crate::sandbox::Sandbox;
use crate::traffic::Transport::{self, SharedMemory, Tcp};

/// The table of temperature, energies and pressure, without the timings around it.
fn table(output: &str) -> Vec<&str> {
    let lines = output.lines().skip_while(|line| !line.trim_start().starts_with("Step"));
    lines.skip(1).take_while(|line| !line.starts_with("Loop time")).collect()
}

fn melts_alike(transport: Transport, cells: u64, steps: u64) {
    let sandbox = Sandbox::conda("lammps").seconds(300);
    let melt = format!(
        "mpirun -n 4 lmp -in $SOURCES/melt.in -log none -var cells {cells} -var steps {steps}"
    );
    let own = sandbox.run_without_ucr(&format!("OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm {melt}"));
    assert_eq!(table(&own.stdout).len(), 6, "{own}");
    // At each step, the ranks exchange at least the positions of two layers of atoms.
    let bytes = steps * 4 * cells * cells * size_of::<[f64; 3]>() as u64;
    let run = sandbox.run(transport.carries(4, bytes), &melt);
    assert_eq!(table(&run.stdout), table(&own.stdout));
}

tests! {
    on_shared_memory: melts_alike(SharedMemory, 10, 250);
    on_tcp: melts_alike(Tcp, 8, 100);
    full_on_shared_memory: melts_alike(SharedMemory, 24, 500);
    full_on_tcp: melts_alike(Tcp, 24, 250);
}
