//! Connecting, closing and connecting again, from both sides.

use std::time::Duration;
use std::{iter, thread};

use fastrand::Rng;
use ucr::{Address, Context, Endpoint, ErrorKind, Lane, Match, Request, Worker};
use ucr_testkit::{fork, usage};

use crate::common::using;
use crate::support::{MOMENT, Member, finish, kind};

/// One of two workers that a test drives on one thread.
struct Side {
    worker: Worker,
    other: Address,
    endpoints: Vec<Endpoint>,
    sends: Vec<Request<(), &'static str>>,
    closes: Vec<Request<()>>,
}

impl Side {
    fn pair(context: &Context) -> [Self; 2] {
        let mut workers = [(); 2].map(|()| context.worker().unwrap());
        // The greater id leads, so this makes a seed repeat its run.
        let id =
            |address: &Address| u64::from_le_bytes(address.to_bytes()[5..13].try_into().unwrap());
        workers.sort_by_key(|worker| id(worker.address()));
        [0, 1].map(|side| Self {
            worker: workers[side].clone(),
            other: workers[1 - side].address().clone(),
            endpoints: Vec::new(),
            sends: Vec::new(),
            closes: Vec::new(),
        })
    }

    fn connect(&self) -> Endpoint {
        self.worker.connect(&self.other).unwrap()
    }

    /// Takes one turn that is sure to look at the sockets.
    fn step(&self) {
        self.worker.arm().unwrap();
    }

    fn act(&mut self, random: &mut Rng) {
        let action = random.u8(..16);
        match (action, self.endpoints.last()) {
            (0..4, _) => self.endpoints.push(self.connect()),
            (4, _) => self.endpoints.push(self.worker.connect_lazily(&self.other).unwrap()),
            (5..8, Some(endpoint)) => self.sends.push(endpoint.isend(1, "noise")),
            (8..10, Some(endpoint)) => self.closes.push(endpoint.iclose()),
            (10, Some(endpoint)) => endpoint.abort().unwrap(),
            (11, Some(_)) => drop(self.endpoints.swap_remove(random.usize(..self.endpoints.len()))),
            (12, _) => drop(self.worker.progress().unwrap()),
            _ => self.step(),
        }
    }

    fn is_idle(&self) -> bool {
        self.sends.iter().all(Request::is_done) && self.closes.iter().all(Request::is_done)
    }

    fn drop_messages(&self) {
        while self.worker.peek(Match::any()).unwrap().is_some() {
            _ = self.worker.recv_vec::<u8>(Match::any());
        }
    }
}

fn progress_until(sides: &[Side; 2], mut done: impl FnMut() -> bool) {
    while !done() {
        sides.iter().for_each(|side| _ = side.worker.progress().unwrap());
    }
}

/// A live worker's endpoint may end only because one side has closed or aborted it.
#[track_caller]
fn assert_is_harmless<T>(result: ucr::Result<T>) -> bool {
    let error = result.err();
    let kind = error.as_ref().map(ucr::Error::kind);
    assert!(matches!(kind, None | Some(ErrorKind::Closed | ErrorKind::PeerLost)), "{error:?}");
    error.is_none()
}

/// Has both sides connect and talk. False if they have met a connection that was about to end.
fn talk(sides: &[Side; 2], lane: Lane) -> bool {
    sides.iter().for_each(Side::drop_messages);
    let endpoints = sides.each_ref().map(Side::connect);
    let sends = endpoints.each_ref().map(|endpoint| endpoint.isend(2, "hello"));
    let receives = [0, 1].map(|side| sides[side].worker.irecv_vec::<u8>(Match::tag(2)));
    let has_ended = || endpoints.iter().any(|endpoint| endpoint.status().is_err());
    progress_until(sides, || receives.iter().all(Request::is_done) || has_ended());
    if has_ended() {
        endpoints.iter().for_each(|endpoint| _ = assert_is_harmless(endpoint.status()));
        return false;
    }
    for (receive, endpoint) in iter::zip(receives, &endpoints) {
        assert_eq!(receive.wait().0.unwrap().source, endpoint.id(), "the pair is split");
        assert_eq!(endpoint.lanes().message, Some(lane));
    }
    finish(sends);
    true
}

#[test]
fn any_order_of_connecting_and_closing_leaves_one_connection() {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (first, count): (u64, u64) = (number("UCR_TEST_SEED", 0), number("UCR_TEST_SEEDS", 350));
    for (tls, lane) in [("mm,tcp", Lane::Mm), ("tcp", Lane::Tcp)] {
        // No timeout comes to the rescue.
        using(tls, 1).confine(0, "netns").env("UCR_CLOSE_TIMEOUT", "inf").run(|_| {
            let context = Context::new().unwrap();
            for seed in first..first + count {
                println!("seed {seed}");
                let (mut sides, mut random) = (Side::pair(&context), Rng::with_seed(seed));
                for _ in 0..random.usize(5..80) {
                    sides[random.usize(..2)].act(&mut random);
                }
                progress_until(&sides, || sides.iter().all(Side::is_idle));
                for side in &mut sides {
                    side.sends.drain(..).for_each(|send| _ = assert_is_harmless(send.wait().0));
                    side.closes.drain(..).for_each(|close| _ = assert_is_harmless(close.wait().0));
                }
                // These turns let each side hear of the other's last closes and aborts.
                (0..40).for_each(|turn| sides[turn % 2].step());
                while !talk(&sides, lane) {}
                let is_open = |endpoint: &&Endpoint| endpoint.status().is_ok();
                for side in &sides {
                    let latest = side.connect().id();
                    assert!(side.endpoints.iter().filter(is_open).all(|it| it.id() == latest));
                }
                sides.iter().for_each(|side| side.connect().abort().unwrap());
            }
        });
    }
}

fn fork_a_helper() {
    fork(|| {
        loop {
            thread::park()
        }
    });
}

#[test]
fn a_dead_worker_is_unreachable_while_a_forked_child_holds_its_sockets() {
    // On TCP the kernel cannot tell, and only there may the timeout be needed.
    let ways = [("mm,tcp", "inf"), ("tcp", "200ms")];
    for ((tls, timeout), steps) in ways.into_iter().flat_map(|way| [0, 1, 2].map(|n| (way, n))) {
        using(tls, 2).env("UCR_CONNECT_TIMEOUT", timeout).run(|rank| {
            let member = Member::join(rank);
            let connect = || member.worker.connect(&member.addresses[1]).unwrap();
            let early = (rank.index() == 0 && steps > 0).then(connect);
            rank.barrier();
            if rank.index() == 1 {
                // This answers the hello.
                (steps == 2).then(|| member.worker.arm());
                fork_a_helper();
                rank.kill(1);
            }
            rank.await_exit(1);
            let error = early.unwrap_or_else(connect).connected().wait().0.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unreachable);
            let cause = if tls == "tcp" { "UCR_CONNECT_TIMEOUT" } else { "process has ended" };
            assert!(error.to_string().contains(cause), "{error}");
        });
    }
}

#[test]
fn a_dropped_worker_is_unreachable_while_a_forked_child_holds_its_sockets() {
    for (tls, is_greeted) in [("mm", false), ("mm", true), ("tcp", false), ("tcp", true)] {
        using(tls, 1).confine(0, "netns").run(|_| {
            let [dialer, dropped] = Side::pair(&Context::new().unwrap());
            let early = dialer.connect();
            is_greeted.then(|| dropped.step());
            fork_a_helper();
            drop(dropped);
            assert_eq!(kind(early.connected().wait().0), ErrorKind::Unreachable);
            assert_eq!(kind(dialer.connect().connected().wait().0), ErrorKind::Unreachable);
        });
    }
}

#[test]
fn a_local_peer_that_is_stopped_is_waited_for_beyond_the_connect_timeout() {
    using("mm", 2).env("UCR_CONNECT_TIMEOUT", "50ms").run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 0 {
            rank.stop(1);
            let connected = member.worker.connect(&member.addresses[1]).unwrap().connected();
            member.linger(10 * MOMENT);
            rank.resume(1);
            finish([connected]);
        }
        member.sync();
    });
}

#[test]
fn peers_that_come_and_go_leave_nothing_behind() {
    for tls in ["mm", "tcp"] {
        using(tls, 1).confine(0, "netns").env("UCR_CLOSE_TIMEOUT", "0").run(|_| {
            let context = Context::new().unwrap();
            let server = context.worker().unwrap();
            server.arm().unwrap();
            let (descriptors, mut resident) = (usage::descriptors(), 0);
            for round in 0..2000 {
                resident = if round == 500 { usage::resident() } else { resident };
                let client = context.worker().unwrap();
                let endpoint = client.connect(server.address()).unwrap();
                // Each leaves at another step of the handshake, or after it.
                (0..round % 9).for_each(|turn| _ = [&server, &client][turn % 2].arm().unwrap());
                (round % 2 == 0).then(|| endpoint.abort().unwrap());
                drop((endpoint, client));
                server.arm().unwrap();
            }
            while usage::descriptors() > descriptors {
                server.progress().unwrap();
                thread::sleep(Duration::from_millis(1));
            }
            let grown = usage::resident().saturating_sub(resident);
            assert!(grown < 256 << 10, "{grown}");
        });
    }
}
