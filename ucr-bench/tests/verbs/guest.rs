//! The virtual machine, and the programs that run in it.

use std::fs;
use std::process::Command;

use serde_json::Value;
use ucr_testkit::{Finished, Group, Ranks, eventually};

pub const BENCH: &str = env!("CARGO_BIN_EXE_ucr-bench");
pub const INFO: &str = env!("CARGO_BIN_EXE_ucr-info");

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
            gid.is_ok_and(|gid| gid.contains("ffff:c000")) && state.unwrap().contains("ACTIVE")
        };
        eventually("the ports to be up", || has_address("rxe0") && has_address("rxe1"));
    }
}

fn number(path: &str) -> u64 {
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// Packets that rxe1 has taken, by the device's own count. Each holds at most 1,024 bytes.
pub fn packets_received() -> u64 {
    number("/sys/class/infiniband/rxe1/ports/1/hw_counters/rcvd_pkts")
}

/// Bytes on the interface that carries the ranks' sockets.
pub fn socket_bytes() -> u64 {
    number("/sys/class/net/lo/statistics/tx_bytes")
}

/// Starts `ucr-bench` as two ranks, the first on rxe0 and the second on rxe1.
pub fn start_bench(lanes: &str, arguments: &str) -> Group {
    let ranks = Ranks::new(2).job().env("UCR_TLS", lanes);
    let ranks = ranks.env_of(0, "UCR_NET_DEVICES", "rxe0:1,lo");
    ranks.env_of(1, "UCR_NET_DEVICES", "rxe1:1,lo").spawn(|_| {
        let mut command = Command::new(BENCH);
        command.args(arguments.split(' ')).args(["--format", "json"]);
        command
    })
}

/// The report of a benchmark in which every byte was checked and right.
pub fn validated(json: &str) -> Value {
    let report: Value = serde_json::from_str(json).unwrap();
    let results = report["results"].as_array().unwrap();
    assert!(!results.is_empty() && results.iter().all(|row| row["validated"] == true), "{json}");
    report
}

/// Waits for [`start_bench`], and gives the report and how rank 0 ended.
pub fn finish_bench(group: Group) -> (Value, Finished) {
    let first = group.finish().swap_remove(0);
    (validated(&first.stdout), first)
}

/// One of rank 0's counters for a lane.
pub fn traffic(report: &Value, lane: &str, counter: &str) -> u64 {
    report["traffic"][lane][counter].as_u64().unwrap()
}
