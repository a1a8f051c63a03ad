//! An OpenSHMEM program that checks itself, on Open MPI's OSHMEM.
//!
//! On TCP, UCX itself hangs at the first fence of a new context.

use crate::sandbox::Sandbox;
use crate::traffic::MIB;
use crate::traffic::Transport::{self, SharedMemory, Tcp};

fn passes(transport: Transport, processes: usize) {
    let sandbox = Sandbox::conda("ompi");
    sandbox.run_without_ucr(
        "cc -O1 -Wall -Werror $SOURCES/oshmem.c -o program -I$PREFIX/include -L$PREFIX/lib \
         -loshmem -lmpi -Wl,-rpath,$PREFIX/lib,--allow-shlib-undefined",
    );
    let reach = if transport == SharedMemory { "mapped" } else { "remote" };
    // Each process puts 1 MiB into the heap, and as much into static data.
    let traffic = transport.carries(processes, processes as u64 * 2 * MIB);
    let run = sandbox.run(traffic, &format!("oshrun -n {processes} ./program {reach}"));
    assert!(run.stdout.ends_with("all passed\n"), "{run}");
}

tests! {
    on_shared_memory: passes(SharedMemory, 2);
    on_tcp: passes(Tcp, 2);
    full_on_shared_memory: passes(SharedMemory, 5);
    full_on_tcp: passes(Tcp, 4);
}
