//! The rc and ud lanes on a real kernel RDMA stack, with both workers on the test's thread.
//!
//! These tests change the machine's devices and links, so `.ci/verbs` runs them one at a time in
//! `tools/rdma-vm`.

mod rails;
mod registrations;

use std::time::{Duration, Instant};

use ucr::{Access, Config, Context, Endpoint, ErrorKind, Lane, Match, Request, Traffic, Worker};
use ucr_testkit::vm::{Change, device_counter, shell, socket_bytes};
use ucr_testkit::{DEADLINE, check, pattern, usage};

const LARGE: usize = 300_000;

struct Pair {
    workers: [Worker; 2],
    endpoint: Endpoint,
}

fn worker(device: &str, settings: &[(&str, &str)]) -> Worker {
    let config = Config::default().set("NET_DEVICES", device);
    let config = settings.iter().fold(config, |config, (name, value)| config?.set(name, value));
    Context::with_config(config.unwrap()).unwrap().worker().unwrap()
}

impl Pair {
    fn new(settings: &[(&str, &str)]) -> Self {
        Self::on(["rxe0:1,lo", "rxe1:1,lo"], settings)
    }

    fn on(devices: [&str; 2], settings: &[(&str, &str)]) -> Self {
        let settings = [settings, &[("CLOSE_TIMEOUT", "100ms")]].concat();
        let workers = devices.map(|device| worker(device, &settings));
        let pair = Self { endpoint: workers[0].connect(workers[1].address()).unwrap(), workers };
        pair.finish(pair.endpoint.connected()).0.unwrap();
        pair
    }

    fn until(&self, done: impl Fn() -> bool) {
        let deadline = Instant::now() + DEADLINE;
        while !done() {
            assert!(Instant::now() < deadline, "{}", self.endpoint.lanes());
            self.workers.iter().for_each(|worker| _ = worker.progress().unwrap());
        }
    }

    fn finish<T, B>(&self, request: Request<T, B>) -> (ucr::Result<T>, B) {
        self.until(|| request.is_done());
        request.wait()
    }

    fn until_on(&self, lane: Lane) {
        self.until(|| self.endpoint.lanes().message == Some(lane));
    }

    /// Sends a small and a large message, with `meanwhile` called while both are under way.
    fn deliver<T>(&self, seed: u64, meanwhile: impl FnOnce() -> T) -> T {
        let sends = [100, LARGE].map(|len| self.endpoint.isend(seed, pattern(seed, len)));
        let result = meanwhile();
        for (send, len) in sends.into_iter().zip([100, LARGE]) {
            let (received, bytes) = self.finish(self.workers[1].irecv_vec::<u8>(Match::any()));
            assert_eq!((received.unwrap().tag, bytes.len()), (seed, len));
            check(seed, &bytes);
            self.finish(send).0.unwrap();
        }
        result
    }

    fn zero_copy(&self) -> u64 {
        self.endpoint.lanes().traffic(Lane::Rc).zero_copy
    }

    /// What a lane has done for each side.
    fn traffic(&self, lane: Lane) -> [Traffic; 2] {
        self.workers.each_ref().map(|it| it.context().traffic().unwrap()[lane as usize].1)
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_port_that_returns_is_promoted_and_does_rdma_again() {
    let pair = Pair::new(&[("TLS", "rc,ud,tcp")]);
    let window = pair.workers[1].window(LARGE, Access::all()).unwrap();
    let remote = pair.finish(pair.endpoint.iopen(&window.key())).0.unwrap();
    let put_and_get = |seed| {
        pair.finish(remote.iput(0, pattern(seed, LARGE))).0.unwrap();
        check(seed, &pair.finish(remote.iget(0, vec![0u8; LARGE])).1);
    };
    let down = pair.deliver(1, Change::link_down);
    pair.until_on(Lane::Tcp);
    put_and_get(1);
    pair.deliver(2, || drop(down));
    pair.until_on(Lane::Rc);
    let before = pair.zero_copy();
    pair.deliver(3, || ());
    assert_eq!(pair.zero_copy() - before, LARGE as u64);
    put_and_get(3);
    put_and_get(4);
    assert!(pair.zero_copy() - before >= 3 * LARGE as u64);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_put_that_landed_before_its_link_failed_does_not_overwrite_a_newer_write() {
    let pair = Pair::new(&[("TLS", "rc,tcp"), ("IB_TIMEOUT", "14")]);
    let window = pair.workers[1].window(8, Access::all()).unwrap();
    let remote = pair.finish(pair.endpoint.iopen(&window.key())).0.unwrap();
    let word = || window.atomic(0, ucr::Atomic::Add(0_u64)).unwrap();
    remote.put(0, &[1_u64]).unwrap();
    // The put gets through, and its acknowledgement does not.
    let _one_way = Change::new(
        "tc qdisc replace dev veth1 root netem loss 100%",
        "tc qdisc del dev veth1 root",
    );
    let put = remote.iput(0, vec![2_u64]);
    ucr_testkit::eventually("the put to land", || word() == 2);
    window.write(0, &[3_u64]).unwrap();
    assert_eq!(pair.finish(put).0.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(word(), 3);
    pair.finish(remote.iput(0, vec![4_u64])).0.unwrap();
    assert_eq!((word(), pair.endpoint.lanes().message), (4, Some(Lane::Tcp)));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn without_another_lane_a_dead_port_is_an_error_that_names_it() {
    let pair = Pair::new(&[("TLS", "rc"), ("PEER_TIMEOUT", "2s")]);
    let (_down, before) = (Change::link_down(), socket_bytes());
    let _receive = pair.workers[1].irecv_vec::<u8>(Match::any());
    let error = pair.finish(pair.endpoint.isend(0, pattern(0, LARGE))).0.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    assert!(error.to_string().contains("the port is down"), "{error}");
    assert!(socket_bytes() - before < 50_000);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rdma_needs_no_progress_at_the_owner_and_a_revoked_key_is_only_an_error() {
    let pair = Pair::new(&[("TLS", "rc")]);
    let window = pair.workers[1].expose(pattern(1, LARGE), Access::all()).unwrap();
    let remote = pair.finish(pair.endpoint.iopen(&window.key())).0.unwrap();
    let mut bytes = vec![0u8; LARGE];
    remote.get(0, &mut bytes).unwrap();
    check(1, &bytes);
    remote.put(0, &pattern(2, LARGE)).unwrap();
    let memory = window.revoke();
    let stale = pair.finish(remote.iput(0, pattern(3, 100))).0;
    assert_eq!(stale.unwrap_err().kind(), ErrorKind::Access);
    check(2, &memory);
    pair.deliver(4, || ());
}

fn cut() -> Change {
    Change::new("tc qdisc replace dev veth0 root netem loss 100%", "tc qdisc del dev veth0 root")
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rc_rides_out_a_stall_of_two_seconds() {
    let pair = Pair::new(&[("TLS", "rc,tcp")]);
    let (before, stall) = (device_counter("rxe0", "retry_exceeded_err"), cut());
    pair.deliver(1, || {
        let end = Instant::now() + Duration::from_secs(2);
        pair.until(|| Instant::now() > end);
        drop(stall);
    });
    assert_eq!(pair.traffic(Lane::Rc)[0].fallbacks + pair.traffic(Lane::Tcp)[0].sent, 0);
    assert_eq!(device_counter("rxe0", "retry_exceeded_err"), before);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_path_that_fails_its_first_trials_takes_over_from_tcp_later_and_keeps_the_order() {
    let outage = cut();
    let pair = Pair::new(&[("TLS", "rc,tcp"), ("IB_GID_INDEX", "1")]);
    let lanes = pair.endpoint.lanes();
    assert_eq!((lanes.message, &*lanes.routes[0].device), (Some(Lane::Tcp), "lo"));
    pair.deliver(0, || drop(outage));
    // Messages are under way in both directions while the lane changes.
    let endpoints =
        [pair.endpoint.clone(), pair.workers[1].connect(pair.workers[0].address()).unwrap()];
    while pair.endpoint.lanes().traffic(Lane::Rc).received == 0 {
        let send = |it: &Endpoint, tag| it.isend(tag, pattern(tag, 3000 * tag as usize));
        let sends: Vec<_> =
            endpoints.iter().flat_map(|it| (0..8).map(|tag| send(it, tag))).collect();
        for (worker, tag) in pair.workers.iter().flat_map(|it| (0..8).map(move |tag| (it, tag))) {
            let (received, bytes) = pair.finish(worker.irecv_vec::<u8>(Match::any()));
            assert_eq!(received.unwrap().tag, tag);
            check(tag, &bytes);
        }
        sends.into_iter().for_each(|send| pair.finish(send).0.unwrap());
    }
    pair.deliver(1, || ());
    assert_eq!(pair.zero_copy(), LARGE as u64);
    assert_eq!(pair.endpoint.lanes().routes[0].to_string(), "rc through rxe0:1 to rxe1:1");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_message_that_does_not_go_by_rdma_is_copied_once_on_each_side() {
    for (lane, lens) in [(Lane::Rc, [8192, 12_000, 60_000]), (Lane::Ud, [900, 12_000, LARGE])] {
        let pair = Pair::new(&[("TLS", lane.name())]);
        for len in lens {
            let before = pair.traffic(lane);
            let receive = pair.workers[1].irecv(Match::any(), Vec::<u8>::with_capacity(len));
            pair.finish(pair.endpoint.isend(1, pattern(1, len))).0.unwrap();
            check(1, &pair.finish(receive).1);
            for (before, after) in before.into_iter().zip(pair.traffic(lane)) {
                let copied = (after.copied - before.copied) as usize;
                assert!((len..len + 400).contains(&copied), "{lane}: {copied} bytes for {len}");
            }
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn peers_beyond_the_limit_share_ud() {
    let pair = Pair::new(&[("TLS", "ib"), ("RC_MAX_PEERS", "1")]);
    assert_eq!(pair.endpoint.lanes().message, Some(Lane::Rc));
    let others = [(); 3].map(|()| {
        let other = worker("rxe1:1,lo", &[("TLS", "ib"), ("CLOSE_TIMEOUT", "100ms")]);
        let endpoint = pair.workers[0].connect(other.address()).unwrap();
        Pair { workers: [pair.workers[0].clone(), other], endpoint }
    });
    for (seed, other) in (0..).zip(&others) {
        other.deliver(seed, || ());
        assert_eq!(other.endpoint.lanes().message, Some(Lane::Ud));
    }
    assert_eq!(shell("rdma resource show qp link rxe0/1 type UD | wc -l").trim(), "1");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn an_idle_worker_sleeps_and_a_forked_child_leaves_its_queues_alone() {
    for lane in ["rc", "ud"] {
        let pair = Pair::new(&[("TLS", lane)]);
        pair.deliver(1, || ());
        let (before, wait) = (usage::cpu_time(), Duration::from_secs(2));
        pair.workers[0].progress_until(Some(Instant::now() + wait), || false).unwrap_err();
        assert!(usage::cpu_time() - before < wait / 10);
        // SAFETY: the child only drops what it inherited, and exits.
        unsafe {
            let (child, mut status) = (libc::fork(), 1);
            if child == 0 {
                drop(pair);
                libc::_exit(0);
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        pair.deliver(2, || ());
        assert_eq!(pair.endpoint.lanes().traffic(lane.parse().unwrap()).fallbacks, 0);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_worker_whose_last_peer_has_gone_sleeps_through_its_devices_events() {
    let Pair { workers: [worker, other], endpoint } = Pair::new(&[("TLS", "rc")]);
    drop((other, endpoint));
    let sleep = |time| worker.progress_until(Some(Instant::now() + time), || false).unwrap_err();
    sleep(Duration::from_millis(300));
    let _event = Change::new(
        "ip address add 203.0.113.1/24 dev veth0",
        "ip address del 203.0.113.1/24 dev veth0",
    );
    let (before, wait) = (usage::cpu_time(), Duration::from_secs(1));
    sleep(wait);
    assert!(usage::cpu_time() - before < wait / 3);
}
