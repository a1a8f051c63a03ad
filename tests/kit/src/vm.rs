//! For tests that run as root in `tools/rdma-vm`, and change its devices and links.

use std::fs;
use std::process::Command;

use crate::eventually;

/// Runs a script as root, and gives its output. It refuses to touch any machine but the VM.
pub fn shell(script: &str) -> String {
    assert!(fs::exists("/run/guest").unwrap(), "these tests run only in tools/rdma-vm");
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Undoes a change to the machine when dropped, so that a failed test spares the next.
pub struct Change(&'static str);

impl Change {
    /// Runs `script` now, and `undo` on drop.
    pub fn new(script: &str, undo: &'static str) -> Self {
        shell(script);
        Self(undo)
    }

    /// Takes down both ports, since they are the two ends of one veth.
    pub fn link_down() -> Self {
        Self::new("ip link set veth1 down", "ip link set veth1 up")
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        shell(self.0);
        let has_address = |device| {
            let gid = fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/gids/1"));
            let state = fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/state"));
            gid.is_ok_and(|gid| gid.contains(":ffff:")) && state.unwrap().contains("ACTIVE")
        };
        let exists = |device: &&str| fs::exists(format!("/sys/class/infiniband/{device}")).unwrap();
        let devices = ["rxe0", "rxe1", "rxe2", "rxe3"].into_iter().filter(exists);
        eventually("the ports to be up", || devices.clone().all(has_address));
    }
}

fn number(path: &str) -> u64 {
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// Packets that rxe1 has taken, by the device's own count. Each holds at most 1,024 bytes.
pub fn packets_received() -> u64 {
    device_counter("rxe1", "rcvd_pkts")
}

/// One of a Soft-RoCE device's own counters.
pub fn device_counter(device: &str, counter: &str) -> u64 {
    // The kernel keeps what it has read for 10 ms.
    fs::write(format!("/sys/class/infiniband/{device}/ports/1/hw_counters/lifespan"), "0").unwrap();
    number(&format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{counter}"))
}

/// Bytes on the interface that carries the ranks' sockets.
pub fn socket_bytes() -> u64 {
    number("/sys/class/net/lo/statistics/tx_bytes")
}
