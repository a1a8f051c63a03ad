//! Every setting, declared once: its field, name, default, grammar and help.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use super::grammar::{self as g, Parsed, Thresholds};
use super::{DeviceFilter, Origin, transports};
use crate::lane::LaneSet;

pub(super) struct Declared {
    pub name: &'static str,
    pub default: &'static str,
    pub accepts: &'static str,
    pub help: &'static str,
    pub apply: fn(&mut Config, &str) -> Parsed<()>,
}

impl Declared {
    /// What may be printed in place of `value`.
    pub fn shown<'a>(&self, value: &'a str) -> &'a str {
        if self.name == "UCR_TOKEN" { "<hidden>" } else { value }
    }
}

macro_rules! settings {
    ($($(#[$meta:meta])* $field:ident: $type:ty = $parse:expr,
        $name:literal = $default:literal, $accepts:expr, $help:literal;)*) => {
        /// The library's settings. [`Default`] ignores the environment.
        ///
        /// ```
        /// # use ucr_core as ucr;
        /// let config = ucr::Config::from_env()?.set("TLS", "^tcp")?.set("PEER_TIMEOUT", "5s")?;
        /// let lanes = config.settings().into_iter().find(|setting| setting.name == "UCR_TLS");
        /// assert_eq!(lanes.map(|setting| setting.origin), Some(ucr::Origin::Builder));
        /// # Ok::<(), ucr::Error>(())
        /// ```
        #[derive(Clone)]
        pub struct Config {
            $($(#[$meta])* #[doc = $help] pub(crate) $field: $type,)*
            /// The printable text of each value that was set, by index into `DECLARED`.
            pub(super) given: BTreeMap<usize, (String, Origin)>,
            pub(super) warnings: Vec<String>,
            /// The names of the `UCX_*` variables that nobody has been told of yet.
            pub(super) ucx_variables: Vec<String>,
        }

        impl Default for Config {
            fn default() -> Self {
                Self {
                    $($field: $parse($default).expect("defaults are constants that parse"),)*
                    given: BTreeMap::new(),
                    warnings: Vec::new(),
                    ucx_variables: Vec::new(),
                }
            }
        }

        pub(super) const DECLARED: &[Declared] = &[$(Declared {
            name: $name,
            default: $default,
            accepts: $accepts,
            help: $help,
            apply: |config, text| $parse(text).map(|value| config.$field = value),
        }),*];
    };
}

const TIME: &str = "a time such as 500ms, 30s, 10m or 1h, or inf";
const SWITCH: &str = "y or n";

settings! {
    tls: LaneSet = transports::lanes,
    "UCR_TLS" = "all",
    "all, or a comma list of self, mm, cma, rc, ud, tcp, sm or shm (mm and cma) and ib (rc and \
     ud), or of UCX's transports; a leading ^ means all but these",
    "The lanes that may be used.";

    net_devices: DeviceFilter = DeviceFilter::parse,
    "UCR_NET_DEVICES" = "all",
    "all, or a comma list such as eth0,mlx5_0:1 or eth*,mlx5_[0-3]; a leading ^ means all but these",
    "The network interfaces and RDMA ports that may be used.";

    tcp_port_range: RangeInclusive<u16> = g::ports,
    "UCR_TCP_PORT_RANGE" = "0",
    "a port or a range such as 40000-40099; 0 means any",
    "The ports on which workers listen for TCP peers. Each worker takes one.";

    tcp_advertise: Vec<SocketAddr> = g::advertised,
    "UCR_TCP_ADVERTISE" = "",
    "up to 8 IP addresses, each with or without a port, such as 192.0.2.7 or 192.0.2.7:8000",
    "Outside addresses that are forwarded to this host. Workers advertise them before the host's \
     own. A port given here maps to the first port of `UCR_TCP_PORT_RANGE`, the next port to the \
     second, and so on.";

    socket_dir: Option<PathBuf> = g::text,
    "UCR_SOCKET_DIR" = "",
    "a directory",
    "A directory that processes in different network namespaces all see, through which they \
     set up shared memory.";

    rndv_thresh: Thresholds = g::thresholds,
    "UCR_RNDV_THRESH" = "auto",
    "a size such as 8192, 64k or 1M, inf, or auto; or two, as in intra:32k,inter:auto",
    "A message of this size or more waits at the sender for its matching receive. `intra:` is for \
     shared memory, and `inter:` for the network lanes.";

    adaptive: bool = g::switch,
    "UCR_ADAPTIVE" = "y",
    SWITCH,
    "Time both cma and the shared-memory copy for large messages, and use the faster. With n, cma \
     is used wherever it works.";

    eager_limit: usize = g::at_least(256 << 10, g::size),
    "UCR_EAGER_LIMIT" = "16M",
    "a size of at least 256k, or inf",
    "How many bytes of unmatched messages a receiver buffers for one sender. Further payloads \
     wait at the sender.";

    unexpected_limit: usize = g::at_least(64, g::size),
    "UCR_UNEXPECTED_LIMIT" = "262144",
    "a number of at least 64, or inf",
    "How many unmatched messages one sender can announce to a receiver while their payloads wait \
     at the sender. Further sends queue at the sender.";

    held_limit: usize = g::at_least(1 << 20, g::size),
    "UCR_HELD_LIMIT" = "256M",
    "a size of at least 1M, or inf",
    "How many bytes of unmatched messages a worker buffers for all senders together, including \
     senders that have disconnected.";

    service_thread: bool = g::switch,
    "UCR_SERVICE_THREAD" = "n",
    SWITCH,
    "Give each context a thread that answers peers while a worker's own thread is computing.";

    inspect: bool = g::switch,
    "UCR_INSPECT" = "y",
    SWITCH,
    "Keep one sleeping thread and one socket in the process, by which `ucr-info -p` asks it what its \
     workers are doing.";

    peer_timeout: Duration = g::time,
    "UCR_PEER_TIMEOUT" = "30s",
    TIME,
    "How long a network link may be silently cut before the peer counts as lost.";

    connect_timeout: Duration = g::time,
    "UCR_CONNECT_TIMEOUT" = "10m",
    TIME,
    "How long a TCP peer may take to answer the handshake, over all its addresses together.";

    callback_timeout: Option<Duration> = g::auto(g::time),
    "UCR_CALLBACK_TIMEOUT" = "auto",
    "a time such as 0, 30s or 10m, inf, or auto",
    "How long to wait for an unreachable peer on another host to connect to this side instead. \
     `auto` is 10s for a rank of a job and 5s for any other peer, but no more than \
     `UCR_CONNECT_TIMEOUT`.";

    close_timeout: Duration = g::time,
    "UCR_CLOSE_TIMEOUT" = "5s",
    TIME,
    "How long closing an endpoint or dropping a worker waits for messages to arrive.";

    join_timeout: Duration = g::time,
    "UCR_JOIN_TIMEOUT" = "5m",
    TIME,
    "How long a rank waits for all the others to join the job.";

    collective_timeout: Duration = g::time_or_off,
    "UCR_COLLECTIVE_TIMEOUT" = "off",
    "a time such as 500ms, 30s, 10m or 1h; off, 0 and inf mean no limit",
    "How long a collective may wait for one message. It then fails, and names the ranks that it waits for.";

    cma_ptracer: bool = g::switch,
    "UCR_CMA_PTRACER" = "n",
    SWITCH,
    "Let every process of this user trace this one. That allows cma under Yama's ptrace_scope 1, \
     but removes Yama's protection from the whole process.";

    log_level: LevelFilter = g::log_level,
    "UCR_LOG_LEVEL" = "warn",
    "off, error, warn, info, debug or trace, or one of UCX's levels",
    "How much ucr logs to standard error.";

    ib_gid_index: Option<u32> = g::auto(g::number),
    "UCR_IB_GID_INDEX" = "auto",
    "an index into the port's GID table, or auto",
    "The GID that RDMA ports use.";

    ib_pkey: Option<u16> = g::auto(g::number),
    "UCR_IB_PKEY" = "auto",
    "a 16-bit key such as 0x8001, or auto",
    "The partition key that InfiniBand ports use.";

    ib_traffic_class: Option<u8> = g::auto(g::number),
    "UCR_IB_TRAFFIC_CLASS" = "auto",
    "a number from 0 to 255, or auto",
    "The traffic class of RDMA packets; on RoCE v2 it is four times the DSCP, plus the ECN bits. \
     On RoCE v2, `auto` is the class configured for the port, or 106 if there is none. Elsewhere \
     it is 0.";

    ib_sl: Option<u8> = g::auto(g::within(0..=15)),
    "UCR_IB_SL" = "auto",
    "a number from 0 to 15, or auto",
    "The service level of RDMA packets, which on RoCE is their Ethernet priority. `auto` is 0.";

    ib_timeout: u8 = g::retry_exponent,
    "UCR_IB_TIMEOUT" = "18",
    "an exponent from 1 to 31, or a time with its unit, such as 500ms",
    "A device sends an rc packet again after 4.096 µs times 2 to this power, and gives the path \
     up after seven tries.";

    ib_relaxed_ordering: bool = g::switch_or_try,
    "UCR_IB_RELAXED_ORDERING" = "y",
    SWITCH,
    "Let devices reorder the PCI writes of a message. Writes to one-sided windows always stay in \
     order.";

    max_rails: u8 = g::rails,
    "UCR_MAX_RAILS" = "2",
    "a number, of which 1 to 8 are used",
    "The most pairs of RDMA ports over which one large message is split.";

    registration_cache: usize = g::size_or_off,
    "UCR_REGISTRATION_CACHE" = "0",
    "a size such as 512M or 1G, or inf; 0 turns it off",
    "How much of the application's memory may stay registered with RDMA devices between \
     messages. `ucr-run` makes it 1G.";

    ib_fork_init: bool = g::switch_or_try,
    "UCR_IB_FORK_INIT" = "n",
    "y, n, or try, which is y without a warning if the call fails",
    "Call ibv_fork_init, which affects every user of libibverbs in the process.";

    rc_max_peers: usize = g::size,
    "UCR_RC_MAX_PEERS" = "256",
    "a number, or inf",
    "The most peers that a worker reaches by rc. Further peers get ud.";

    rank: Option<usize> = g::optional(g::number),
    "UCR_RANK" = "",
    "a number from 0",
    "This process's rank, in a job that no launcher started.";

    size: Option<usize> = g::optional(g::at_least(1, g::number)),
    "UCR_SIZE" = "",
    "a number from 1",
    "The number of ranks in such a job, or under a launcher that does not tell it.";

    root: Option<String> = g::text,
    "UCR_ROOT" = "",
    "host:port",
    "Where rank 0 listens and the other ranks meet it.";

    token: Option<String> = g::text,
    "UCR_TOKEN" = "",
    "any text",
    "The secret that the ranks of a job share, in place of ~/.ucr-secret. It is never printed.";
}
