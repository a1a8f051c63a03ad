//! What counts towards a timeout, and what does not.

use std::thread;
use std::time::Duration;

use ucr::{ErrorKind, Match};
use ucr_testkit::{Rank, Ranks, pattern};

use crate::common::using;
use crate::support::{LARGE, MOMENT, Member, Pair, SMALL, finish, kind};

const TIMEOUT: &str = "1s";
const STOPPED_FOR: Duration = Duration::from_millis(1200);

/// Rank 1's part: stops rank 0 for longer than the timeout, once that has said that it waits.
fn suspend_the_other(rank: &Rank) {
    rank.hear(0);
    thread::sleep(MOMENT);
    rank.stop(0);
    thread::sleep(STOPPED_FOR);
    rank.resume(0);
    // It looks at its timeouts before this side does anything.
    thread::sleep(2 * MOMENT);
}

fn assert_a_stop_loses_no_message(end: fn(Pair)) {
    using("mm", 2).env("UCR_CLOSE_TIMEOUT", TIMEOUT).run(|rank| {
        let pair = Pair::join(rank);
        if pair.sends() {
            drop(pair.offer(1, LARGE));
            rank.tell(1, &[]);
            return end(pair);
        }
        suspend_the_other(rank);
        pair.expect(1, LARGE);
        finish([pair.peer.closed()]);
    });
}

#[test]
fn a_stop_does_not_count_towards_the_timeout_of_a_close() {
    assert_a_stop_loses_no_message(|pair| pair.peer.close().unwrap());
}

#[test]
fn a_stop_does_not_count_towards_the_timeout_of_a_workers_drop() {
    assert_a_stop_loses_no_message(|pair| drop(pair));
}

#[test]
fn a_stop_does_not_count_towards_the_timeouts_of_a_handshake() {
    let ranks =
        using("tcp", 2).env("UCR_CONNECT_TIMEOUT", TIMEOUT).env("UCR_PEER_TIMEOUT", TIMEOUT);
    ranks.run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 0 {
            let peer = member.worker.connect(&member.addresses[1]).unwrap();
            rank.tell(1, &[]);
            finish([peer.connected()]);
        } else {
            suspend_the_other(rank);
        }
        member.sync();
    });
}

/// Makes the packets of host 1 vanish, with no word to either side, and lets them pass again.
pub const CUT: &str = "tc qdisc add dev eth0 root pfifo limit 0";
pub const MEND: &str = "tc qdisc del dev eth0 root";

/// Hosts that know each other's link addresses, and whose kernels soon give up resending.
fn two_hosts(peer_timeout: &str) -> Ranks {
    let script = |own: u8| {
        format!(
            "ip link set eth0 address 02:00:00:00:00:0{own}; ip -6 address flush dev eth0
             ip neighbour replace 192.0.2.{0} lladdr 02:00:00:00:00:0{0} dev eth0 nud permanent
             echo 1 >/proc/sys/net/ipv4/tcp_syn_retries",
            3 - own
        )
    };
    let ranks = Ranks::new(2).hosts(&[0, 1]).prepare(0, &script(1)).prepare(1, &script(2));
    ranks.env("UCR_PEER_TIMEOUT", peer_timeout)
}

/// Has the link out for nearly the whole timeout, and returns when a wrong verdict would have come.
fn go_through_an_outage(member: &Member, meanwhile: impl FnOnce()) {
    member.rank.shell(1, CUT);
    meanwhile();
    member.linger(Duration::from_millis(2700));
    member.rank.shell(1, MEND);
    member.linger(Duration::from_millis(1500));
}

/// The sender has sent `before` messages when the link goes out, and sends `during` more.
fn assert_outlives_an_outage(ranks: Ranks, before: u64, during: u64) {
    ranks.env_of(1, "UCR_PEER_TIMEOUT", "inf").run(|rank| {
        let pair = Pair::join(rank);
        rank.barrier();
        if pair.sends() {
            let send = |tag| drop(pair.offer(tag, 8000));
            (0..before).for_each(send);
            // The outage begins shortly before the next probe.
            pair.linger(Duration::from_millis(900));
            go_through_an_outage(&pair, || (before..before + during).for_each(send));
            rank.tell(1, &[]);
        } else {
            rank.hear(0);
            (0..before + during).for_each(|tag| pair.expect(tag, 8000));
        }
        pair.exchange(&pair.peer);
        pair.sync();
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn an_idle_connection_outlives_a_short_outage() {
    assert_outlives_an_outage(two_hosts("3s"), 0, 0);
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_connection_with_data_in_flight_outlives_a_short_outage() {
    // This kernel would give up within two seconds, as a usual one does within a long timeout.
    let impatient = "echo 2 >/proc/sys/net/ipv4/tcp_retries2";
    assert_outlives_an_outage(two_hosts("3s").prepare(0, impatient), 0, 1);
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_connection_with_a_closed_window_outlives_a_short_outage() {
    assert_outlives_an_outage(two_hosts("3s"), 1500, 0);
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_dial_outlives_a_short_outage_and_reports_a_lasting_one() {
    for is_mended in [true, false] {
        two_hosts(if is_mended { "3s" } else { "500ms" }).run(|rank| {
            let member = Member::join(rank);
            if rank.index() == 0 {
                let send = || member.worker.connect(&member.addresses[1]).unwrap().isend(1, "hi");
                if is_mended {
                    let mut sent = None;
                    go_through_an_outage(&member, || sent = Some(send()));
                    finish(sent);
                } else {
                    rank.shell(1, CUT);
                    let error = send().wait().0.unwrap_err();
                    assert!(error.to_string().contains("UCR_PEER_TIMEOUT"), "{error}");
                }
                return rank.tell(1, &[]);
            }
            while rank.try_hear(0).is_none() {
                member.linger(MOMENT);
            }
        });
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn an_outage_does_not_count_while_the_process_is_stopped() {
    two_hosts("2s").env_of(1, "UCR_PEER_TIMEOUT", "inf").run(|rank| {
        let pair = Pair::join(rank);
        rank.barrier();
        if pair.sends() {
            rank.shell(1, CUT);
            pair.peer.send(1, &pattern(1, SMALL)).unwrap();
            rank.tell(1, &[]);
            let answer = pair.worker.recv_vec::<u8>(Match::any().from(&pair.peer));
            return assert_eq!(kind(answer), ErrorKind::Closed);
        }
        rank.hear(0);
        thread::sleep(Duration::from_millis(800));
        rank.stop(0);
        thread::sleep(Duration::from_secs(4));
        rank.resume(0);
        thread::sleep(Duration::from_millis(300));
        rank.shell(1, MEND);
        pair.expect(1, SMALL);
        pair.peer.close().unwrap();
    });
}
