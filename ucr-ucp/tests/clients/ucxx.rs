//! UCXX connects through listeners and addresses, and moves host memory, in each progress mode.
//!
//! Its own tests are in no package, so these run a program of ours.

use crate::sandbox::{Sandbox, prefix};
use crate::traffic::MIB;
use crate::traffic::Transport::{self, SharedMemory, Tcp};

fn echoes(sandbox: Sandbox, transport: Transport, progress: &str) {
    let script = "python $SOURCES/ucxx_echo.py server &
        python $SOURCES/ucxx_echo.py client
        wait $!";
    let sandbox = sandbox.variable("UCXPY_PROGRESS_MODE", progress);
    let run = sandbox.run(transport.carries(2, 24 * MIB), script);
    assert_eq!(run.stdout.matches("passed\n").count(), 2, "{run}");
}

fn without_its_ucx() -> Sandbox {
    let wheels = prefix("wheels");
    let ucx = format!("{}/lib/*/site-packages/libucx/lib", wheels.display());
    Sandbox::new(wheels, ucx)
}

/// As users have it: the import opens the wheel's UCX by its path, beside ucr.
fn beside_its_ucx() -> Sandbox {
    Sandbox::new(prefix("wheels"), String::new())
}

tests! {
    with_a_sleeping_thread: echoes(without_its_ucx(), SharedMemory, "thread");
    with_the_event_loop_asleep: echoes(without_its_ucx(), SharedMemory, "blocking");
    beside_the_ucx_of_its_wheel: echoes(beside_its_ucx(), SharedMemory, "thread");
    on_tcp: echoes(without_its_ucx(), Tcp, "thread");
    full_with_a_polling_thread: echoes(without_its_ucx(), SharedMemory, "thread-polling");
    full_with_the_event_loop_polling: echoes(without_its_ucx(), SharedMemory, "polling");
    full_on_tcp_with_the_event_loop_asleep: echoes(without_its_ucx(), Tcp, "blocking");
}
