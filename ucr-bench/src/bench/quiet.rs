//! `quiet_latency`: how long a busy worker takes to see a message from a peer that was quiet.
//!
//! Rank 0 keeps rank 1 busy with acknowledged windows. It also owns the quiet peers, and has each
//! in turn send the time, in the middle of a window.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use ucr::{Address, Endpoint, Match};

use super::run::{Partner, Run, Timing};
use super::{lane, tags};
use crate::exit::{Code, Failure, Result};

const BUSY: u64 = tags::QUIET_TEST;
/// Ends a window, and is answered with the number of quiet messages seen.
const WINDOW_END: u64 = tags::QUIET_TEST + 1;
const QUIET: u64 = tags::QUIET_TEST + 2;
/// Asks rank 1 for an exchange with its local peers.
const EXCHANGE: u64 = tags::QUIET_TEST + 3;
const STOP: u64 = tags::QUIET_TEST + 4;
const ANY_KIND: Match = Match::masked(tags::QUIET_TEST, u64::MAX << 8);

/// After this many, a pair has connected and its ring has all its pages, which no sample should include.
const FIRST_MESSAGES: usize = 200;
/// The least busy time before a sample, so that the receiver has settled on the busy peer.
const SETTLE: Duration = Duration::from_micros(100);
/// A quiet peer whose message takes this long may have queued it, and is progressed.
const OVERDUE: Duration = Duration::from_millis(1);

pub fn measure(run: &Run, partner: &Partner, size: usize) -> Result<Timing> {
    let mut address = run.worker().address().to_bytes();
    let mut len = [address.len() as u64];
    run.job.broadcast(1, &mut len)?;
    address.resize(len[0] as usize, 0);
    run.job.broadcast(1, &mut address)?;
    let (warmup, timed) = run.options.iterations(size);
    if partner.we_lead {
        let quiet = connect(run, &Address::from_bytes(&address)?)?;
        send(run, &partner.endpoint, &quiet, warmup.saturating_add(timed))?;
        return Ok(Timing { iterations: timed, ..Timing::default() });
    }
    let delays = receive(run, &partner.endpoint)?.split_off(warmup as usize);
    Ok(Timing::new(timed, delays.iter().sum(), delays))
}

/// Unlike an `Instant`, this can be sent to another process of the host.
fn now() -> Duration {
    let time = clock_gettime(ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn connect(run: &Run, receiver: &Address) -> Result<Vec<Endpoint>> {
    let lane = run.options.quiet_lane();
    let context = lane::context_for(lane, run.worker().context())?;
    let connect_one = |_| {
        let endpoint = context.worker()?.connect(receiver)?;
        (0..FIRST_MESSAGES).try_for_each(|_| endpoint.send(BUSY, &[0_u64]))?;
        endpoint.flush()?;
        lane::require(lane, &endpoint).map(|()| endpoint)
    };
    let peers: Result<_> = (0..run.options.quiet_peers()).map(connect_one).collect();
    peers.map_err(|failure| failure.within(format_args!("cannot add a peer on {}", lane.name())))
}

fn send(run: &Run, busy: &Endpoint, quiet: &[Endpoint], samples: u64) -> Result<()> {
    let window = |midway| send_window(busy, run.options.window_size, midway);
    let busy_until = |time| -> ucr::Result<()> {
        while now() < time {
            window(None)?;
        }
        Ok(())
    };
    // With this much between any two samples, every peer is quiet for the whole time.
    let gap = run.options.quiet_time() / quiet.len() as u32;
    busy_until(now() + run.options.quiet_time())?;
    for (sample, peer) in (0..samples).zip(quiet.iter().cycle()) {
        if run.options.company.local_peers > 0 {
            busy.send(EXCHANGE, &[0_u64])?;
            window(None)?;
        }
        // The wait varies, so that samples do not fall in step with a period of the receiver's.
        busy_until(now() + SETTLE + SETTLE * (sample % 101) as u32 / 101)?;
        let (mut seen, sent) = (window(Some(peer))?, now());
        while seen <= sample {
            if now() - sent > OVERDUE {
                peer.worker().progress()?;
                peer.status()?;
            }
            seen = window(None)?;
        }
        busy_until(now() + gap)?;
    }
    quiet.iter().try_for_each(|peer| lane::require(run.options.quiet_lane(), peer))?;
    Ok(busy.send(STOP, &[0_u64])?)
}

/// Returns how many quiet messages the receiver had seen by the end of the window.
fn send_window(busy: &Endpoint, len: usize, midway: Option<&Endpoint>) -> ucr::Result<u64> {
    for index in 0..len {
        if let Some(quiet) = midway.filter(|_| index == len / 2) {
            quiet.send(QUIET, &[now().as_nanos() as u64])?;
        }
        busy.send(if index + 1 == len { WINDOW_END } else { BUSY }, &[0_u64])?;
    }
    let mut seen = [0];
    busy.worker().recv(Match::tag(tags::ACKNOWLEDGEMENT).from(busy), &mut seen)?;
    Ok(seen[0])
}

/// Returns the seconds that each quiet message took.
fn receive(run: &Run, busy: &Endpoint) -> Result<Vec<f64>> {
    let (mut delays, mut word) = (Vec::new(), [0_u64]);
    loop {
        match run.worker().recv(ANY_KIND, &mut word)?.tag {
            QUIET => {
                let delay = now().checked_sub(Duration::from_nanos(word[0]));
                let apart = || Failure::new(Code::Failed, "the ranks do not share a clock");
                delays.push(delay.ok_or_else(apart)?.as_secs_f64());
            }
            WINDOW_END => busy.send(tags::ACKNOWLEDGEMENT, &[delays.len() as u64])?,
            EXCHANGE => run.exchange_with_company()?,
            STOP => return Ok(delays),
            _ => {}
        }
    }
}
