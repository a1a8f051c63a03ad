//! Helpers for several modules.

use std::fs;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::Mutex;

use socket2::Socket;
use tracing::{Event, Level, Metadata, field, span};
use ucr::{Cause, Endpoint, Lane};
use ucr_testkit::Ranks;

/// Values of `UCR_TLS` that put large messages on each lane between two local processes.
pub const LOCAL_LANES: [(&str, Lane); 3] =
    [("mm", Lane::Mm), ("sm", Lane::Cma), ("tcp", Lane::Tcp)];

/// Ranks that send every large message by cma while that is allowed, under Yama's default too.
pub fn preferring_cma(size: usize) -> Ranks {
    Ranks::new(size).env("UCR_ADAPTIVE", "n").env("UCR_CMA_PTRACER", "y")
}

/// Ranks limited to the lanes `tls`.
pub fn using(tls: &str, size: usize) -> Ranks {
    preferring_cma(size).env("UCR_TLS", tls)
}

/// Why `lane` is not used with `peer`. The refusal must come with a reason and a remedy.
#[track_caller]
pub fn cause(peer: &Endpoint, lane: Lane) -> Cause {
    let lanes = peer.lanes();
    let refusal = lanes.refusals.iter().find(|refusal| refusal.lane == lane);
    let refusal = refusal.unwrap_or_else(|| panic!("{lane} is not refused:\n{lanes}"));
    assert!(!refusal.reason.is_empty() && !refusal.remedy.is_empty());
    refusal.cause
}

/// Collects this process's warnings and errors.
pub struct Warnings;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

impl Warnings {
    pub fn collect() -> Self {
        tracing::subscriber::set_global_default(Self).unwrap();
        Self
    }

    pub fn so_far(&self) -> Vec<String> {
        WARNINGS.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn assert_none(&self) {
        assert_eq!(self.so_far(), [""; 0]);
    }
}

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |_: &field::Field, value: &dyn std::fmt::Debug| {
            text += &format!("{value:?} ")
        });
        WARNINGS.lock().unwrap().push(text);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// The sockets that this process has open, lent behind their owners' backs.
pub fn own_sockets() -> Vec<ManuallyDrop<Socket>> {
    let entries = fs::read_dir("/proc/self/fd").unwrap().map(Result::unwrap);
    let sockets = entries.filter(|entry| {
        fs::read_link(entry.path()).is_ok_and(|to| to.to_string_lossy().starts_with("socket:"))
    });
    let numbers = sockets.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap());
    // SAFETY: the descriptors are open, and are never closed through these values.
    numbers.map(|number| ManuallyDrop::new(unsafe { Socket::from_raw_fd(number) })).collect()
}

/// Where this process's workers listen.
pub fn own_listeners() -> Vec<socket2::SockAddr> {
    let listeners = own_sockets().into_iter().filter(|socket| socket.is_listener().unwrap());
    let is_for_ucr_info = |address: &socket2::SockAddr| {
        address.as_abstract_namespace().is_some_and(|name| name.starts_with(b"ucr-info-"))
    };
    listeners.map(|it| it.local_addr().unwrap()).filter(|it| !is_for_ucr_info(it)).collect()
}

/// This process's established TCP connections.
pub fn own_tcp_connections() -> Vec<ManuallyDrop<Socket>> {
    let is_tcp = |socket: &Socket| socket.peer_addr().is_ok_and(|peer| peer.as_socket().is_some());
    own_sockets().into_iter().filter(|socket| is_tcp(socket)).collect()
}

/// The address ranges at which this process has mapped a memfd with this name.
pub fn mappings(name: &str) -> Vec<std::ops::Range<usize>> {
    let range = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        bounds.next().unwrap()..bounds.next().unwrap()
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(name)).map(range).collect()
}
