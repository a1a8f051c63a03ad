//! 8-byte latency between two workers that each have 1,000 idle endpoints, against two with none.
//!
//! Short rounds alternate, since the machine's speed changes more than the difference sought.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use ucr_core::{Address, Config, Context, Endpoint, Match, Result};

const IDLE_ENDPOINTS: usize = 1000;
const ROUNDS: usize = 101;
const TRIPS: u32 = 20_000;

/// Microseconds for half a round trip.
fn ping_pong(peer: &Endpoint, leads: bool) -> Result<f64> {
    let start = Instant::now();
    for leg in 0..2 * TRIPS {
        if (leg % 2 == 0) == leads {
            peer.send(0, &[0_u64])?;
        } else {
            peer.worker().recv(Match::tag(0).from(peer), &mut [0_u64])?;
        }
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * TRIPS))
}

/// Each round's latency without and with idle endpoints.
fn side(
    cpu: usize,
    leads: bool,
    tell: Sender<Address>,
    hear: Receiver<Address>,
) -> Result<Vec<[f64; 2]>> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    sched_setaffinity(None, &cpus).unwrap();
    let context = Context::with_config(Config::default().set("TLS", "mm")?)?;
    let (lone, crowded) = (context.worker()?, context.worker()?);
    let mut idle = Vec::new();
    for _ in 0..IDLE_ENDPOINTS {
        let other = context.worker()?;
        let connected = crowded.connect(other.address())?.connected();
        while !connected.is_done() {
            other.progress()?;
            crowded.progress()?;
        }
        connected.wait().0?;
        idle.push(other);
    }
    let meet = |worker: &ucr_core::Worker| {
        tell.send(worker.address().clone()).unwrap();
        let peer = worker.connect(&hear.recv().unwrap())?;
        ping_pong(&peer, leads).map(|_| peer)
    };
    let peers = [meet(&lone)?, meet(&crowded)?];
    (0..ROUNDS).map(|_| Ok([ping_pong(&peers[0], leads)?, ping_pong(&peers[1], leads)?])).collect()
}

fn main() -> Result<()> {
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors).unwrap();
    let allowed = sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let [first, second, ..] = cpus[..] else { panic!("this needs two CPUs") };
    let ((to_leader, from_follower), (to_follower, from_leader)) = (channel(), channel());
    let follower = std::thread::spawn(move || side(second, false, to_leader, from_leader));
    let mut rounds = side(first, true, to_follower, from_follower)?;
    follower.join().unwrap()?;
    let ratio = |[none, many]: &[f64; 2]| many / none;
    rounds.sort_by(|one, other| ratio(one).total_cmp(&ratio(other)));
    let [low, median, high] = [1, 2, 3].map(|quarter| rounds[ROUNDS * quarter / 4]);
    println!(
        "{:.3} us with none, {:.3} us with {IDLE_ENDPOINTS}: {:.2}x (quartiles {:.2}x and {:.2}x)",
        median[0],
        median[1],
        ratio(&median),
        ratio(&low),
        ratio(&high)
    );
    Ok(())
}
