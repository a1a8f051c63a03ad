//! The report of `ucr-run --traffic`: how many bytes each lane has carried for this process.

use std::collections::BTreeMap;
use std::io::Write;

use parking_lot::Mutex;
use ucr::{Context, Lane};

use crate::boundary::guard;

/// `ucr-run` sets it. It does not start with `UCR_`, since the engine warns of names it does not know.
const VARIABLE: &str = "LIBUCR_TRAFFIC";

/// `None` unless the report has been asked for.
static TALLY: Mutex<Option<Tally>> = Mutex::new(None);

struct Tally {
    /// A forked child starts its own.
    process: u32,
    /// The contexts that have not been cleaned up, by the address of their handle.
    live: BTreeMap<usize, Context>,
    /// The bytes that the others have sent and received.
    lanes: Vec<(Lane, [u64; 2])>,
}

impl Tally {
    fn add(&mut self, context: &Context) {
        for (index, (lane, traffic)) in context.traffic().into_iter().flatten().enumerate() {
            self.lanes.resize(self.lanes.len().max(index + 1), (lane, [0; 2]));
            let [sent, received] = &mut self.lanes[index].1;
            (*sent, *received) = (*sent + traffic.sent, *received + traffic.received);
        }
    }
}

pub fn enrol(handle: usize, context: &Context) {
    if std::env::var_os(VARIABLE).is_none_or(|value| value != "y") {
        return;
    }
    let (tally, process) = (&mut *TALLY.lock(), std::process::id());
    if tally.is_none() {
        // SAFETY: the C library runs it before it unloads this one.
        unsafe { libc::atexit(print) };
    }
    tally.take_if(|tally| tally.process != process);
    let fresh = || Tally { process, live: BTreeMap::new(), lanes: Vec::new() };
    tally.get_or_insert_with(fresh).live.insert(handle, context.clone());
}

pub fn strike_off(handle: usize) {
    if let Some(tally) = &mut *TALLY.lock()
        && let Some(context) = tally.live.remove(&handle)
    {
        tally.add(&context);
    }
}

extern "C" fn print() {
    guard(|| {
        // In a forked child the lock may belong to a thread that is not there.
        let tally = TALLY.try_lock_for(std::time::Duration::from_secs(1));
        let Some(mut tally) =
            tally.and_then(|mut it| it.take_if(|it| it.process == std::process::id()))
        else {
            return Ok(());
        };
        std::mem::take(&mut tally.live).values().for_each(|context| tally.add(context));
        let list = |way: usize| -> String {
            tally.lanes.iter().map(|(lane, bytes)| format!(" {lane}={}", bytes[way])).collect()
        };
        let (process, sent, received) = (tally.process, list(0), list(1));
        // One write keeps the lines of several ranks apart.
        let line = format!("ucr: process {process} sent bytes:{sent} and received:{received}\n");
        _ = std::io::stderr().write_all(line.as_bytes());
        Ok(())
    });
}
