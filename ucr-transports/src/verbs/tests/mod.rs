//! Two fabrics in one process, on real Soft-RoCE devices. Their sockets are queues in memory.
//!
//! What other devices do differently is simulated by replacing single functions of libibverbs.

mod devices;
mod efa;
mod lanes;
mod networks;
mod peers;
pub mod ranking;

use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::*;
use super::library::Library;
use super::*;
use crate::frame::{Header, Sent};
use crate::reliable::Reader;

/// One side's view of one of the pair's sessions.
#[derive(Default)]
struct Peer {
    carriers: Vec<Option<Transport>>,
    refused: bool,
    lost: Option<Fault>,
    reader: Reader,
    sent: u64,
    received: u64,
    transferred: Vec<(u64, bool)>,
}

/// It stands for its first peer too. Both sides give a session the same index.
struct Side {
    fabric: Fabric,
    peers: Vec<Peer>,
}

impl std::ops::Deref for Side {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        &self.peers[0]
    }
}

struct Pair([Side; 2]);

fn settings(device: &'static str, transports: [bool; 2]) -> Settings {
    Settings {
        transports,
        ports: Box::new(move |name: &str, _| name == device),
        gid_index: None,
        pkey: None,
        traffic_class: None,
        service_level: 0,
        // A cut path is given up in half a second.
        timeout_exponent: 14,
        relaxed_ordering: true,
        max_rails: 2,
        cache_bytes: 0,
        fork_init: false,
        rc_max_peers: 64,
        peer_timeout: Duration::from_secs(1),
    }
}

fn only(transport: Transport) -> [bool; 2] {
    Transport::ALL.map(|each| each == transport)
}

fn payload(number: u64) -> Vec<u8> {
    let len = [0, 8, 200, 1000, 9000, 65_536][number as usize % 6];
    (0..len).map(|i| (i * 13 + number) as u8).collect()
}

fn start(command: &str) -> Child {
    let mut words = command.split(' ');
    Command::new(words.next().unwrap()).args(words).spawn().unwrap()
}

fn run(command: &str) {
    assert!(start(command).wait().unwrap().success());
}

/// Commands, with those that undo them even if the test fails.
struct Changed(&'static [&'static str]);

impl Changed {
    fn new(commands: &[&str], undo: &'static [&'static str]) -> Self {
        commands.iter().for_each(|command| run(command));
        Self(undo)
    }
}

impl Drop for Changed {
    fn drop(&mut self) {
        self.0.iter().for_each(|command| run(command));
    }
}

fn real() -> &'static Library {
    Library::get().unwrap()
}

fn altered(alter: impl FnOnce(&mut Library)) -> &'static Library {
    let mut library = *real();
    alter(&mut library);
    Box::leak(Box::new(library))
}

fn failing<T>(errno: i32) -> *mut T {
    // SAFETY: it is this thread's errno.
    unsafe { *libc::__errno_location() = errno };
    std::ptr::null_mut()
}

fn unsupported<T>() -> *mut T {
    failing(libc::EOPNOTSUPP)
}

fn adapters(library: &'static Library, settings: Settings) -> Arc<Adapters> {
    Adapters::with_library(Ok(library), settings, Arc::default())
}

fn wait_for(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done() {
        assert!(Instant::now() < deadline);
    }
}

impl Pair {
    fn new(transports: [bool; 2]) -> Self {
        Self::with(real(), transports, true, |_| {})
    }

    fn with(
        library: &'static Library,
        transports: [bool; 2],
        socket_carries: bool,
        adjust: fn(&mut Settings),
    ) -> Self {
        let adapters = ["rxe0", "rxe1"].map(|device| {
            let mut settings = settings(device, transports);
            adjust(&mut settings);
            adapters(library, settings)
        });
        Self::of(adapters, 1, socket_carries)
    }

    fn of(adapters: [Arc<Adapters>; 2], sessions: usize, socket_carries: bool) -> Self {
        let mut pair = Self(adapters.map(|it| Side { fabric: Fabric::new(it), peers: Vec::new() }));
        for index in 0..sessions {
            for (side, leads) in pair.0.iter_mut().zip([true, false]) {
                assert_eq!(side.fabric.attach(Role { leads, trusts: true, socket_carries }), index);
                side.peers.push(Peer::default());
            }
            pair.until(|side| side.peers[index].refused || !side.peers[index].carriers.is_empty());
        }
        pair
    }

    fn step(&mut self, index: usize) {
        self.0[index].fabric.on_readable();
        self.take_events(index, true);
    }

    fn take_events(&mut self, index: usize, uses_socket: bool) {
        let [side, other] = self.0.get_disjoint_mut([index, 1 - index]).unwrap();
        while let Some((index, event)) = side.fabric.next_event() {
            let peer = &mut side.peers[index];
            match event {
                Event::Control if uses_socket => {
                    while let Some(message) = side.fabric.next_control(index) {
                        other.fabric.on_control(index, &message);
                    }
                }
                Event::Carrier(carrier) => peer.carriers.push(carrier),
                Event::Control | Event::Moved | Event::Rails(_) => {}
                Event::Refused => peer.refused = true,
                Event::Lost(fault) => peer.lost = Some(fault),
                Event::Transferred(id, ending) => {
                    peer.transferred.push((id, ending == Ending::Done))
                }
                Event::Violated(violation) => panic!("{violation:?}"),
                Event::Bytes(bytes) => {
                    peer.reader.push(bytes);
                    while let Some((header, bytes)) = peer.reader.peek().unwrap() {
                        assert_eq!(header.word, peer.received);
                        assert!(header.kind == 1 || bytes == payload(header.word));
                        let len = bytes.len();
                        peer.reader.release(len);
                        peer.received += 1;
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

    /// Waits until both sides have a link of this transport, and sends frames over it.
    fn exchange_on(&mut self, transport: Transport) {
        self.until(|side| side.carriers.last() == Some(&Some(transport)));
        self.exchange_more();
    }

    /// # Safety
    /// `local` stays valid until the transfer has ended.
    unsafe fn begin_transfer(
        &mut self,
        direction: Direction,
        remote: RemoteMemory,
        local: &mut [u8],
    ) {
        let pieces = [Piece { local: local.as_mut_ptr(), remote: 0, len: local.len() }].into();
        let transfer = Transfer { id: 7, direction, parts: vec![Part { remote, pieces }] };
        // SAFETY: passed on to the caller.
        unsafe { self.0[0].fabric.transfer(0, transfer) }.unwrap();
    }

    fn transfer(&mut self, direction: Direction, remote: RemoteMemory, local: &mut [u8]) -> bool {
        // SAFETY: `local` stays borrowed until the transfer has ended.
        unsafe { self.begin_transfer(direction, remote, local) };
        wait_for(|| {
            (0..2).for_each(|index| self.step(index));
            !self.0[0].transferred.is_empty()
        });
        self.0[0].peers[0].transferred.pop() == Some((7, true))
    }

    /// Makes a window of the second side's.
    fn expose(&mut self, memory: &mut [u8]) -> Result<(Registration, RemoteMemory), Fault> {
        let ((session, shared), start) = (self.0[1].fabric.session(0), memory.as_mut_ptr());
        let bytes = start.expose_provenance()..start.addr() + memory.len();
        let both = [Direction::Read, Direction::Write];
        // SAFETY: each test drops the registration before its memory.
        let (memory, made) =
            unsafe { session.expose(bytes, &both, [].into_iter(), shared) }?.unwrap();
        Ok((made.unwrap(), memory))
    }
}

impl Side {
    fn send(&mut self, header: Header, payload: &[u8]) -> bool {
        self.send_to(0, header, payload)
    }

    fn send_to(&mut self, peer: usize, header: Header, payload: &[u8]) -> bool {
        let sent = self.fabric.try_send(peer, header, &[], payload) != Sent::Full;
        self.peers[peer].sent += u64::from(sent);
        sent
    }

    /// Sends a packet for each credit, and one more that has to wait. Returns how many have left.
    fn use_credits(&mut self, peer: usize) -> u64 {
        let mut count = 0;
        loop {
            assert!(self.send_to(peer, Header::new(1, self.peers[peer].sent), &[0; 900]));
            self.fabric.poll();
            if self.fabric.has_unsent(peer) {
                return count;
            }
            count += 1;
        }
    }

    fn cause(&self, transport: Transport) -> Option<Cause> {
        self.fabric.fault(0, transport).map(|fault| fault.cause)
    }

    fn routes(&mut self) -> Vec<Route> {
        self.fabric.session(0).0.routes()
    }

    fn state(&self) -> String {
        let faults = Transport::ALL.map(|transport| self.fabric.fault(0, transport));
        format!("{:?}, sent {}, received {}, {faults:?}", self.carriers, self.sent, self.received)
    }
}
