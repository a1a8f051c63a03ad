//! Telling a link that is cut from one that is out for a while.
//!
//! The kernel keeps asking the other host: it resends data, probes a closed window, and probes an
//! idle connection. That host answers even for a process that is stopped or busy. An outage began
//! at the latest with the first unanswered packet, so it is known to have lasted for some time only
//! when a packet that left that much later is unanswered too.

use std::io;
use std::time::Duration;

use socket2::TcpKeepalive;

use super::clock;
use super::socket::{self, Socket};

/// Since Linux 6.15. Older kernels back off to [`LONGEST_BACKOFF`].
const TCP_RTO_MAX_MS: i32 = 44;
/// The default of `TCP_RTO_MAX_MS`, which is also its greatest value.
const LONGEST_BACKOFF: Duration = Duration::from_secs(120);
/// The greatest count of keepalive probes and of SYNs that the kernel accepts.
const MOST_PROBES: u32 = 127;
/// How long an answer may take beyond the round trip. After an outage the next hop's address may
/// have to be resolved, which is tried once a second.
const ANSWER_TIME: Duration = Duration::from_millis(1200);
/// How much longer the kernel is told to keep resending, which is about its default in all.
const KERNEL_PATIENCE: Duration = Duration::from_secs(900);

/// Has the kernel ask often enough to tell a cut soon after `timeout`, and not give up before.
pub fn keep_asking(socket: &Socket, timeout: Duration) -> io::Result<()> {
    socket::set_tcp_option(socket, libc::TCP_SYNCNT, MOST_PROBES);
    if timeout == Duration::MAX {
        return Ok(());
    }
    let seconds =
        |part: u32| (timeout / part).clamp(Duration::from_secs(1), Duration::from_secs(32767));
    let probes = TcpKeepalive::new().with_time(seconds(10)).with_interval(seconds(30));
    socket.set_tcp_keepalive(&probes.with_retries(MOST_PROBES))?;
    // The kernel gives up after 15 probes of a closed window (`tcp_retries2`), of which the first
    // come in quick succession. So these cannot be as frequent.
    limit_backoff(socket, seconds(6));
    Ok(())
}

/// Call before closing a TCP socket. The kernel gives up the unsent bytes of a closed socket once
/// its probes have backed off to the limit, which [`keep_asking`] has lowered to seconds.
pub fn prepare_to_close(socket: &Socket) {
    limit_backoff(socket, LONGEST_BACKOFF);
    _ = socket.set_tcp_user_timeout(None);
}

fn limit_backoff(socket: &Socket, longest: Duration) {
    socket::set_tcp_option(socket, TCP_RTO_MAX_MS, longest.min(LONGEST_BACKOFF).as_millis() as u32);
}

/// What the kernel knows of a connection at one moment.
#[derive(Clone, Copy, Debug)]
struct Sample {
    /// The resends and probes since the last answer.
    unanswered: u16,
    heard_ago: Duration,
    round_trip: Duration,
}

/// How far the silence on one socket has got. The times are those of the coarse clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Silence {
    /// When a packet was first seen to be unanswered.
    since: Option<Duration>,
    stage: Stage,
    /// The kernel's own limit on resending is lifted.
    is_prolonged: bool,
}

#[derive(Clone, Copy, Debug, Default)]
enum Stage {
    #[default]
    Counting,
    /// The period was over at this time, with this many packets unanswered.
    Over(Duration, u16),
    /// A later packet had left by this time.
    AskedAgain(Duration),
}

impl Silence {
    /// Whether the link is known to have been out for `period`, counted from the call that first
    /// found a packet unanswered. With zero: whether any packet is unanswered.
    pub fn has_lasted(&mut self, socket: &Socket, period: Duration) -> bool {
        let Some(info) = socket::tcp_info(socket) else { return false };
        let heard_ago = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        let sample = Sample {
            unanswered: u16::from(info.tcpi_retransmits) + u16::from(info.tcpi_probes),
            heard_ago: Duration::from_millis(heard_ago.into()),
            round_trip: Duration::from_micros(info.tcpi_rtt.into()),
        };
        let now = clock::coarse();
        let has_lasted = self.observe(now, sample, period);
        // TCP_USER_TIMEOUT overrides `tcp_retries2`. It is set only while data is being resent, since
        // it would also end the connection to a live peer that keeps its window closed.
        // One lost packet is no reason, since the next look, which clears it, may be long in coming.
        let is_resending = info.tcpi_retransmits > 1;
        if std::mem::replace(&mut self.is_prolonged, is_resending) || is_resending {
            let patience = now - self.since.unwrap_or(now) + KERNEL_PATIENCE;
            _ = socket.set_tcp_user_timeout(is_resending.then_some(patience));
        }
        has_lasted
    }

    fn observe(&mut self, now: Duration, sample: Sample, period: Duration) -> bool {
        let Sample { unanswered, heard_ago, round_trip } = sample;
        if unanswered == 0 || self.since.is_none_or(|since| heard_ago < now - since) {
            (self.since, self.stage) = ((unanswered > 0).then_some(now), Stage::Counting);
        }
        let Some(since) = self.since else { return false };
        match self.stage {
            _ if period.is_zero() => return true,
            Stage::Counting if now - since >= period => self.stage = Stage::Over(now, unanswered),
            // A kernel whose own queue drops the packets does not count them all.
            Stage::Over(at, count) if count != unanswered || now - at > LONGEST_BACKOFF => {
                self.stage = Stage::AskedAgain(now);
            }
            Stage::AskedAgain(at) => return now - at >= ANSWER_TIME + 2 * round_trip,
            _ => {}
        }
        false
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::ops::Range;

    use super::*;

    const STEP_MS: u64 = 100;

    /// When an outage is taken for a cut, if the kernel probes after `idle` milliseconds without an
    /// answer, and then at gaps that double up to `longest`.
    fn verdict(timeout: u64, outage: Range<u64>, (idle, longest): (u64, u64)) -> Option<u64> {
        let (mut silence, mut heard, mut unanswered) = (Silence::default(), 0, 0);
        let (mut due, mut gap) = (idle, idle);
        (0..outage.start + 4 * timeout + 300_000).step_by(STEP_MS as usize).find(|&now| {
            if now >= due && outage.contains(&now) {
                (unanswered, gap) = (unanswered + 1, longest.min(2 * gap));
                due = now + gap;
            } else if now >= due {
                (heard, unanswered, gap, due) = (now, 0, idle, now + idle);
            }
            let [now, heard_ago, period] = [now, now - heard, timeout].map(Duration::from_millis);
            let sample = Sample { unanswered, heard_ago, round_trip: Duration::ZERO };
            silence.observe(now, sample, period)
        })
    }

    #[test]
    fn only_an_outage_of_the_whole_timeout_is_a_cut() {
        for timeout in [500, 2000, 30_000, 600_000] {
            for probing in [(1000, 1000), (3000, 1000), (200, 5000), (200, 120_000)] {
                for start in (5000..9000).step_by(700) {
                    assert_eq!(verdict(timeout, start..start + timeout - 1, probing), None);
                    let late =
                        verdict(timeout, start..u64::MAX, probing).unwrap() - start - timeout;
                    assert!(late <= probing.0 + probing.1 + 1200 + 2 * STEP_MS, "{late}");
                }
            }
        }
    }
}
