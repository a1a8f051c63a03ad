//! Reads the reports of `ucr-run --traffic`, which show that a client's data went through ucr.

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    SharedMemory,
    Tcp,
}

impl Transport {
    /// At least `processes` report, and together they moved at least `bytes`, all on this transport.
    pub fn carries(self, processes: usize, bytes: u64) -> Traffic {
        Traffic { transport: self, processes, bytes }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub transport: Transport,
    processes: usize,
    bytes: u64,
}

impl Traffic {
    pub fn check(self, stderr: &str) -> Result<(), String> {
        // A report may follow an unfinished line of another process.
        let reports = stderr.lines().filter_map(|line| line.split_once(" sent bytes:"));
        let (sent, received): (Vec<_>, Vec<_>) =
            reports.map(|(_, report)| report.split_once("and received:").unwrap()).unzip();
        // A copy that the receiver makes by itself, as in a get, is in nobody's sent bytes.
        let moved = |lanes: &[&str]| -> u64 {
            lanes.iter().map(|lane| total(&sent, lane).max(total(&received, lane))).sum()
        };
        let (chosen, other) = match self.transport {
            Transport::SharedMemory => (moved(&["mm", "cma"]), moved(&["tcp"])),
            Transport::Tcp => (moved(&["tcp"]), moved(&["mm", "cma"])),
        };
        let processes = sent.len();
        if processes >= self.processes && chosen >= self.bytes && other == 0 {
            return Ok(());
        }
        Err(format!(
            "expected {self:?}, but {processes} processes moved {chosen} bytes on it, and {other} off it"
        ))
    }
}

/// The sum of one lane's counters, in lists such as `mm=1 cma=2`.
fn total(lists: &[&str], lane: &str) -> u64 {
    let words = lists.iter().flat_map(|list| list.split_whitespace());
    let counters = words.filter_map(|word| word.strip_prefix(lane)?.strip_prefix('='));
    counters.map(|bytes| bytes.parse::<u64>().unwrap()).sum()
}

#[test]
fn missing_reports_too_few_bytes_and_the_wrong_lane_are_refused() {
    let line = "..ucr: process 7 sent bytes: self=900 mm=10 cma=0 tcp=0 \
                and received: self=900 mm=10 cma=20 tcp=0\n";
    let report = line.repeat(2);
    assert!(Transport::SharedMemory.carries(2, 60).check(&report).is_ok());
    assert!(Transport::SharedMemory.carries(3, 60).check(&report).is_err());
    assert!(Transport::SharedMemory.carries(2, 61).check(&report).is_err());
    let mixed = report.replace("tcp=0", "tcp=5");
    assert!(Transport::SharedMemory.carries(2, 60).check(&mixed).is_err());
    assert!(Transport::Tcp.carries(2, 10).check(&mixed).is_err());
}
