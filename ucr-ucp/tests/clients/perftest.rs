//! Every UCP test of `ucx_perftest` runs on host memory, with each option that applies to it.

use crate::sandbox::Sandbox;
use crate::traffic::Transport::{self, SharedMemory, Tcp};

/// Few, since a round trip between spinning processes on one processor takes two time slices.
const ITERATIONS: u64 = 20;

/// Thread modes, error handlers, the wake-up feature, and ways to register memory.
/// UCX itself has no atomics with `-e`.
const FOR_ALL: [&str; 7] = ["-M serialized", "-M multi", "-M multi -T 2", "-e", "-I", "-z", "-B"];

struct Family {
    /// In bytes. The quick cut takes the first and the last.
    sizes: &'static [u64],
    /// The quick cut takes these, and the full one [`FOR_ALL`] too.
    options: &'static [&'static str],
}

/// Eager in one piece, eager in several, and by rendezvous.
const SIZES: &[u64] = &[8, 20_000, 1 << 20];

const TAG: Family =
    Family { sizes: SIZES, options: &["-D iov,iov", "-D iov,contig", "-C", "-U", "-I -E sleep"] };
const STREAM: Family =
    Family { sizes: SIZES, options: &["-D iov,iov", "-r recv_data", "-I -E sleep"] };
const ACTIVE: Family =
    Family { sizes: SIZES, options: &["-D iov,contig", "-H 8", "-H 1000", "-y", "-I -E sleep"] };
// With `-E sleep` these would hang, as on UCX: the target sleeps, and a put is no event for it.
const RMA: Family = Family { sizes: SIZES, options: &["-O 16"] };
const ATOMIC: Family = Family { sizes: &[4, 8], options: &["-O 16"] };

fn run(sandbox: &Sandbox, transport: Transport, test: &str, size: u64, options: &str) {
    // A list of sizes gives the pieces of a scattered message.
    let pieces = if options.contains("iov") { format!("3,{}", size - 3) } else { size.to_string() };
    let script = format!(
        "ucx_perftest >/dev/null &
        until ss --no-header --listening --tcp | grep --quiet .; do kill -0 $!; sleep 0.01; done
        ucx_perftest 127.0.0.1 -f -v -w 2 -n {ITERATIONS} -t {test} -s {pieces} {options}
        wait $!"
    );
    let run = sandbox.run(transport.carries(2, ITERATIONS * size), &script);
    // Each row of results starts with the iterations that were done, over all threads.
    let done =
        run.stdout.lines().rev().find_map(|row| {
            row.split([',', ' ']).find(|cell| !cell.is_empty())?.parse::<u64>().ok()
        });
    assert!(done >= Some(ITERATIONS), "{script}\n{run}");
}

fn quick(test: &str, family: &Family) {
    let sandbox = Sandbox::conda("ompi").seconds(20);
    let (small, large) = (family.sizes[0], family.sizes[family.sizes.len() - 1]);
    run(&sandbox, SharedMemory, test, small, "");
    run(&sandbox, SharedMemory, test, large, "-M multi");
    for options in family.options {
        run(&sandbox, SharedMemory, test, family.sizes[1], options);
    }
    run(&sandbox, Tcp, test, large, "");
}

fn full(test: &str, family: &Family) {
    let sandbox = Sandbox::conda("ompi").seconds(20);
    for transport in [SharedMemory, Tcp] {
        for &size in family.sizes {
            for options in [""].iter().chain(family.options).chain(&FOR_ALL) {
                run(&sandbox, transport, test, size, options);
            }
        }
    }
}

macro_rules! perftests {
    ($($family:ident: $($test:ident),*;)*) => {$($(
        mod $test {
            tests! {
                quick_cut: super::quick(stringify!($test), &super::$family);
                full_matrix: super::full(stringify!($test), &super::$family);
            }
        }
    )*)*};
}

perftests! {
    TAG: tag_lat, tag_bw, tag_sync_lat, tag_sync_bw;
    STREAM: stream_lat, stream_bw;
    ACTIVE: ucp_am_lat, ucp_am_bw;
    RMA: ucp_put_lat, ucp_put_bw, ucp_get;
    ATOMIC: ucp_add, ucp_fadd, ucp_swap, ucp_cswap;
}
