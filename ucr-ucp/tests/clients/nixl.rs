//! NIXL's UCX backend moves host memory between two agents, with notifications.

use crate::sandbox::{Sandbox, prefix};
use crate::traffic::MIB;
use crate::traffic::Transport::{self, SharedMemory, Tcp};

fn transfers(transport: Transport, progress: &str) {
    let wheels = prefix("wheels");
    // The backend does not load without the wheel's libraries, which have names of their own. Only
    // their plug-ins can be hidden, so it is the counters that show who carried the data.
    let plugins = format!("{}/lib/*/site-packages/nixl_cu12.libs/ucx", wheels.display());
    let script = format!(
        "python $SOURCES/nixl_agents.py target {progress} &
        python $SOURCES/nixl_agents.py initiator {progress}
        wait $!"
    );
    // On the real UCX, the wheel's InfiniBand plug-ins crash at exit.
    let sandbox = Sandbox::new(wheels, plugins).variable("UCX_MODULES", "cma");
    let run = sandbox.run(transport.carries(2, 8 * MIB), &script);
    assert_eq!(run.stdout.matches("passed\n").count(), 2, "{run}");
}

tests! {
    on_shared_memory: transfers(SharedMemory, "thread");
    on_shared_memory_without_a_progress_thread: transfers(SharedMemory, "poll");
    on_tcp: transfers(Tcp, "thread");
    full_on_tcp_without_a_progress_thread: transfers(Tcp, "poll");
    full_with_a_pool_of_workers: transfers(SharedMemory, "pool");
}
