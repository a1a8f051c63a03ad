//! Two fabrics in one process, on real Soft-RoCE devices. Their socket is a queue in memory.
//!
//! What Soft-RoCE always has is taken away by replacing single functions of libibverbs.

mod peers;

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use super::abi::*;
use super::library::Library;
use super::*;
use crate::frame::{Header, Sent};

struct Side {
    fabric: Fabric,
    peer: usize,
    carriers: Vec<Option<Transport>>,
    refused: bool,
    lost: Option<Fault>,
    sent: u64,
    received: u64,
    transferred: Vec<(u64, bool)>,
}

struct Pair([Side; 2]);

fn settings(device: &'static str, transports: [bool; 2]) -> Settings {
    let (ports, peer_timeout) =
        (Box::new(move |name: &str, _| name == device), Duration::from_secs(1));
    Settings {
        transports,
        ports,
        gid_index: None,
        pkey: None,
        fork_init: false,
        rc_max_peers: 8,
        peer_timeout,
    }
}

fn only(transport: Transport) -> [bool; 2] {
    Transport::ALL.map(|each| each == transport)
}

fn payload(number: u64) -> Vec<u8> {
    let len = [0, 8, 200, 1000, 9000, 70_000][number as usize % 6];
    (0..len).map(|i| (i * 13 + number) as u8).collect()
}

fn start(command: &str) -> Child {
    let mut words = command.split(' ');
    Command::new(words.next().unwrap()).args(words).spawn().unwrap()
}

fn run(command: &str) {
    assert!(start(command).wait().unwrap().success());
}

fn altered(alter: impl FnOnce(&mut Library)) -> &'static Library {
    let mut library = *Library::get().unwrap();
    alter(&mut library);
    Box::leak(Box::new(library))
}

fn unsupported<T>() -> *mut T {
    // SAFETY: it is this thread's errno.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    std::ptr::null_mut()
}

impl Pair {
    fn new(transports: [bool; 2]) -> Self {
        Self::with(Library::get().unwrap(), transports, true, |_| {})
    }

    fn with(
        library: &'static Library,
        transports: [bool; 2],
        socket_carries: bool,
        adjust: fn(&mut Settings),
    ) -> Self {
        let mut pair = Self([("rxe0", true), ("rxe1", false)].map(|(device, leads)| {
            let mut settings = settings(device, transports);
            adjust(&mut settings);
            let mut fabric = Fabric::with_library(Ok(library), settings);
            let peer = fabric.attach(Role { leads, trusts: true, socket_carries });
            let (carriers, transferred) = (Vec::new(), Vec::new());
            Side {
                fabric,
                peer,
                carriers,
                refused: false,
                lost: None,
                sent: 0,
                received: 0,
                transferred,
            }
        }));
        pair.until(|side| side.refused || !side.carriers.is_empty());
        pair
    }

    fn step(&mut self, index: usize) {
        let [side, other] = self.0.get_disjoint_mut([index, 1 - index]).unwrap();
        side.fabric.on_readable();
        while let Some((_, event)) = side.fabric.next_event() {
            match event {
                Event::Control => {
                    while let Some(message) = side.fabric.next_control(side.peer) {
                        other.fabric.on_control(other.peer, &message);
                    }
                }
                Event::Carrier(carrier) => side.carriers.push(carrier),
                Event::Moved => {}
                Event::Refused => side.refused = true,
                Event::Lost(fault) => side.lost = Some(fault),
                Event::Transferred(id, ending) => {
                    side.transferred.push((id, ending == Ending::Done))
                }
                Event::Violated(violation) => panic!("{violation:?}"),
                Event::Frames(frames) => {
                    for (header, bytes) in frames.iter() {
                        assert_eq!(header.word, side.received);
                        assert!(header.kind == 1 || bytes == payload(header.word));
                        side.received += 1;
                    }
                }
            }
        }
    }

    fn until(&mut self, mut done: impl FnMut(&mut Side) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !(done(&mut self.0[0]) & done(&mut self.0[1])) {
            assert!(Instant::now() < deadline, "{:?}", self.0.each_ref().map(Side::state));
            self.step(0);
            self.step(1);
        }
    }

    /// Sends frames both ways until each side has received `total`.
    fn exchange(&mut self, total: u64) {
        self.until(|side| {
            while side.sent < total && side.send(Header::new(0, side.sent), &payload(side.sent)) {}
            side.received == total
        });
    }

    fn exchange_more(&mut self) {
        self.exchange(self.0[0].sent.max(self.0[1].sent) + 30);
    }

    fn transfer(&mut self, direction: Direction, remote: RemoteMemory, local: &mut [u8]) -> bool {
        let pieces = [Piece { local: local.as_mut_ptr(), remote: 0, len: local.len() }].into();
        let side = &mut self.0[0];
        // SAFETY: `local` stays borrowed until the transfer has ended.
        let _ = unsafe {
            side.fabric.transfer(side.peer, Transfer { id: 7, direction, remote, pieces })
        };
        while self.0[0].transferred.is_empty() {
            self.step(0);
            self.step(1);
        }
        self.0[0].transferred.pop() == Some((7, true))
    }

    fn expose(&mut self, memory: &mut [u8]) -> Result<(Registration, RemoteMemory), Fault> {
        let (side, start) = (&mut self.0[1], memory.as_mut_ptr());
        // SAFETY: each test drops the registration before its memory.
        unsafe {
            side.fabric.expose(side.peer, start, memory.len(), &[Direction::Read, Direction::Write])
        }
        .map(Option::unwrap)
    }
}

impl Side {
    fn send(&mut self, header: Header, payload: &[u8]) -> bool {
        let sent = self.fabric.try_send(self.peer, header, &[], payload) != Sent::Full;
        self.sent += u64::from(sent);
        sent
    }

    fn cause(&self, transport: Transport) -> Option<Cause> {
        self.fabric.fault(self.peer, transport).map(|fault| fault.cause)
    }

    fn state(&self) -> String {
        let faults = Transport::ALL.map(|transport| self.fabric.fault(self.peer, transport));
        format!("{:?}, sent {}, received {}, {faults:?}", self.carriers, self.sent, self.received)
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn frames_of_every_size_arrive_on_each_transport() {
    for transport in Transport::ALL {
        let mut pair = Pair::new(only(transport));
        pair.exchange(120);
        pair.until(|side| side.fabric.flush(side.peer));
        assert!(pair.0.iter().all(|side| side.carriers == [Some(transport)]));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_small_message_costs_one_request_and_few_completions() {
    for (transport, per_completion) in [(Transport::Rc, 16), (Transport::Ud, 32)] {
        let mut pair = Pair::new(only(transport));
        let before = pair.0[0].fabric.counters();
        for round in 1..=640 {
            pair.0
                .iter_mut()
                .for_each(|side| assert!(side.send(Header::new(1, side.sent), &[0; 8])));
            pair.until(|side| side.received == round);
        }
        let after = pair.0[0].fabric.counters();
        let requests = after.work_requests - before.work_requests;
        let (doorbells, signalled) =
            (after.doorbells - before.doorbells, after.signalled - before.signalled);
        println!(
            "{transport:?}, 640 messages: {requests} requests, {doorbells} doorbells, {signalled} signalled"
        );
        // On ud, a slow machine adds acknowledgements and retransmissions.
        assert!(requests >= 640 && (transport == Transport::Ud || requests <= 645));
        assert!(doorbells <= requests && signalled <= requests / per_completion + 5);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_large_frame_takes_one_post() {
    let side = &mut Pair::new(only(Transport::Rc)).0[0];
    let before = side.fabric.counters();
    side.send(Header::new(1, 0), &[0; 64 << 10]);
    let after = side.fabric.counters();
    assert_eq!(
        (after.work_requests - before.work_requests, after.doorbells - before.doorbells),
        (9, 1)
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rc_flushes_without_the_peers_software() {
    let mut pair = Pair::new(only(Transport::Rc));
    let (side, deadline) = (&mut pair.0[0], Instant::now() + Duration::from_secs(60));
    side.send(Header::new(1, 0), b"x");
    while !side.fabric.flush(side.peer) {
        assert!(Instant::now() < deadline);
        side.fabric.poll();
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rdma_is_split_at_the_devices_limit_and_a_dead_key_only_fails_its_transfer() {
    let mut pair = Pair::new(only(Transport::Rc));
    let mut exposed: Vec<u8> = (0..9 << 20).map(|i| (i % 251) as u8).collect();
    let (registration, remote) = pair.expose(&mut exposed).unwrap();
    for len in [1, 20_000, exposed.len()] {
        let mut local = vec![0; len];
        assert!(pair.transfer(Direction::Read, remote, &mut local));
        assert!(local == exposed[..len]);
        local.reverse();
        assert!(pair.transfer(Direction::Write, remote, &mut local));
        assert!(local == exposed[..len]);
    }
    // Another thread ends the registration while the fabrics are in use.
    let dropping = std::thread::spawn(move || drop(registration));
    pair.until(|_| dropping.is_finished());
    assert!(!pair.transfer(Direction::Read, remote, &mut [0; 8]));
    pair.until(|side| side.carriers == [Some(Transport::Rc), None, Some(Transport::Rc)]);
    pair.exchange(12);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn the_stream_outlives_a_port_that_flaps_and_a_device_that_is_replaced() {
    for (transport, socket_carries) in
        [(Transport::Rc, true), (Transport::Ud, true), (Transport::Rc, false)]
    {
        let patient = |settings: &mut Settings| settings.peer_timeout = Duration::MAX;
        let mut pair =
            Pair::with(Library::get().unwrap(), only(transport), socket_carries, patient);
        for (harm, mend) in [
            ("ip link set veth1 down", "ip link set veth1 up"),
            ("rdma link delete rxe1", "rdma link add rxe1 type rxe netdev veth1"),
        ] {
            // Deleting a Soft-RoCE device blocks until its users have closed it.
            let mut harm = start(harm);
            pair.until(|side| {
                side.send(Header::new(0, side.sent), &payload(side.sent));
                side.carriers.last() == Some(&None)
            });
            if socket_carries {
                pair.exchange_more();
            }
            pair.until(|_| harm.try_wait().unwrap().is_some_and(|status| status.success()));
            run(mend);
            pair.until(|side| side.carriers.last() == Some(&Some(transport)));
            pair.exchange_more();
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn without_any_lane_both_sides_lose_the_peer_and_name_the_port() {
    let mut pair = Pair::with(Library::get().unwrap(), [true; 2], false, |_| {});
    run("ip link set veth1 down");
    pair.until(|side| side.lost.is_some());
    run("ip link set veth1 up");
    assert!(pair.0.iter().all(|side| side.lost.as_ref().unwrap().cause == Cause::PortDown));
    while survey(&settings("rxe1", [true; 2])).iter().all(|report| report.offer.is_none()) {}
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_silently_cut_path_fails_over_and_fails_its_trial() {
    let mut running = Transport::ALL.map(|transport| Pair::new(only(transport)));
    run("tc qdisc replace dev veth0 root netem loss 100%");
    for side in &Pair::new(only(Transport::Rc)).0 {
        assert!(side.refused && side.cause(Transport::Rc) == Some(Cause::Failed));
    }
    for pair in &mut running {
        pair.exchange(30);
        assert!(pair.0.iter().all(|side| side.carriers[1].is_none()));
    }
    run("tc qdisc delete dev veth0 root");
    for pair in &mut running {
        pair.until(|side| side.carriers.last() != Some(&None));
        pair.exchange_more();
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_peer_that_does_not_run_keeps_its_link() {
    let mut pair = Pair::new(only(Transport::Ud));
    let (side, end) = (&mut pair.0[0], Instant::now() + Duration::from_secs(5));
    side.send(Header::new(0, 0), &payload(0));
    while Instant::now() < end {
        side.fabric.poll();
    }
    pair.exchange(12);
    assert_eq!(pair.0[0].carriers, [Some(Transport::Ud)]);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn different_mtus_meet_at_the_smaller() {
    run("ip link set veth0 mtu 4200");
    for transport in Transport::ALL {
        let mut pair = Pair::new(only(transport));
        assert!(
            survey(&settings("rxe0", [true; 2]))[0]
                .properties
                .contains(&("MTU".into(), "4096".into()))
        );
        pair.exchange(24);
        assert_eq!(pair.0[1].carriers, [Some(transport)]);
    }
    run("ip link set veth0 mtu 1500");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn overrides_choose_the_gid_or_say_what_is_missing() {
    let library = Library::get().unwrap();
    let mut pair =
        Pair::with(library, [true; 2], true, |s| (s.gid_index, s.pkey) = (Some(1), Some(0x7fff)));
    pair.exchange(6);
    for adjust in [(|s| s.gid_index = Some(9)) as fn(&mut Settings), |s| s.pkey = Some(0x12)] {
        let pair = Pair::with(library, [true; 2], true, adjust);
        assert!(pair.0[0].refused && pair.0[0].cause(Transport::Rc) == Some(Cause::NoPath));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn peers_beyond_the_limit_get_ud() {
    let pair = Pair::with(Library::get().unwrap(), [true; 2], true, |s| s.rc_max_peers = 0);
    assert_eq!(pair.0[1].carriers, [Some(Transport::Ud)]);
    assert_eq!(pair.0[1].cause(Transport::Rc), Some(Cause::TooManyPeers));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rc_works_without_a_shared_receive_queue_or_inline_data() {
    unsafe extern "C" fn no_srq(_: *mut ibv_pd, _: *mut ibv_srq_init_attr) -> *mut ibv_srq {
        unsupported()
    }
    unsafe extern "C" fn no_inline(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            let create = Library::get().unwrap().ibv_create_qp;
            if (*wanted).cap.max_inline_data > 0 { unsupported() } else { create(pd, wanted) }
        }
    }
    let library = altered(|l| (l.ibv_create_srq, l.ibv_create_qp) = (no_srq, no_inline));
    let mut pair = Pair::with(library, [true; 2], true, |_| {});
    pair.exchange(120);
    assert_eq!(pair.0[0].carriers, [Some(Transport::Rc)]);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_device_that_cannot_make_an_rc_pair_offers_only_ud() {
    unsafe extern "C" fn no_rc(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            let create = Library::get().unwrap().ibv_create_qp;
            if (*wanted).qp_type == IBV_QPT_RC { unsupported() } else { create(pd, wanted) }
        }
    }
    let mut pair = Pair::with(altered(|l| l.ibv_create_qp = no_rc), [true; 2], true, |_| {});
    pair.exchange(12);
    assert_eq!(pair.0[0].carriers, [Some(Transport::Ud)]);
    assert_eq!(pair.0[0].cause(Transport::Rc), Some(Cause::Unsupported));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn where_fork_would_break_nothing_calls_fork_init_or_registers_the_applications_memory() {
    extern "C" fn status<const STATUS: u32>() -> u32 {
        STATUS
    }
    extern "C" fn forbidden() -> i32 {
        panic!("ibv_fork_init was called")
    }
    for status in [status::<IBV_FORK_DISABLED>, status::<IBV_FORK_ENABLED>] {
        let library = altered(|library| {
            library.ibv_is_fork_initialized = Some(status);
            library.ibv_fork_init = forbidden;
        });
        let mut pair = Pair::with(library, [true; 2], true, |_| {});
        pair.exchange(12);
        assert_eq!(
            pair.expose(&mut [0; 8]).err().map(|fault| fault.cause),
            Some(Cause::ForkUnsafe)
        );
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn on_other_devices_a_large_read_takes_one_post_and_one_completion() {
    unsafe extern "C" fn disguise(device: *mut ibv_context, to: *mut ibv_device_attr) -> i32 {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            let result = (Library::get().unwrap().ibv_query_device)(device, to);
            (*to).vendor_part_id = 1;
            result
        }
    }
    let mut local = vec![0_u8; 9 << 20];
    let library = altered(|library| library.ibv_query_device = disguise);
    let mut pair = Pair::with(library, only(Transport::Rc), true, |_| {});
    // Only the posting is counted, so the read may fail for lying outside these bytes.
    let mut exposed = [0; 8];
    let (_registration, remote) = pair.expose(&mut exposed).unwrap();
    let before = pair.0[0].fabric.counters();
    let pieces = [Piece { local: local.as_mut_ptr(), remote: 0, len: local.len() }].into();
    let (side, direction) = (&mut pair.0[0], Direction::Read);
    // SAFETY: `local` outlives the fabric.
    unsafe { side.fabric.transfer(side.peer, Transfer { id: 0, direction, remote, pieces }) }
        .unwrap();
    let after = side.fabric.counters();
    assert_eq!(after.work_requests - before.work_requests, 9);
    assert_eq!((after.doorbells - before.doorbells, after.signalled - before.signalled), (1, 1));
}
