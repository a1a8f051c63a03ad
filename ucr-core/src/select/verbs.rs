//! The verbs transports in the library's terms: their settings, and their faults as refusals.

use ucr_transports::sys::foreign::is_program_static;
use ucr_transports::verbs::{self, Fault, Settings, Transport};

use crate::config::Config;
use crate::lane::{Cause, Lane, Refusal};

pub fn lane(transport: Transport) -> Lane {
    match transport {
        Transport::Rc => Lane::Rc,
        Transport::Ud => Lane::Ud,
    }
}

pub fn settings(config: &Config) -> Settings {
    let filter = config.net_devices.clone();
    Settings {
        transports: Transport::ALL.map(|transport| config.tls.contains(lane(transport))),
        ports: Box::new(move |device, port| filter.allows_port(device, port)),
        gid_index: config.ib_gid_index,
        pkey: config.ib_pkey,
        traffic_class: config.ib_traffic_class,
        service_level: config.ib_sl.unwrap_or(0),
        timeout_exponent: config.ib_timeout,
        relaxed_ordering: config.ib_relaxed_ordering,
        max_rails: config.max_rails,
        cache_bytes: config.registration_cache,
        fork_init: config.ib_fork_init,
        rc_max_peers: config.rc_max_peers,
        peer_timeout: config.peer_timeout,
    }
}

pub fn refusal(transport: Transport, fault: &Fault) -> Refusal {
    use verbs::Cause as Found;
    let (cause, remedy) = match fault.cause {
        Found::Disabled => (Cause::Disabled, "Allow it in that setting."),
        Found::TooManyPeers => (Cause::Disabled, "Raise UCR_RC_MAX_PEERS."),
        Found::ForkUnsafe => (
            Cause::Disabled,
            "Set UCR_IB_FORK_INIT=y, or use Linux 5.12 and rdma-core 35 or later.",
        ),
        Found::NoLibrary if is_program_static() => {
            (Cause::NoLibrary, "Build it without +crt-static.")
        }
        Found::NoLibrary => (
            Cause::NoLibrary,
            "Install rdma-core (libibverbs1 on Debian), inside the container if there is one.",
        ),
        Found::NoProvider => (
            Cause::NoProvider,
            "Install the provider that matches libibverbs (ibverbs-providers on Debian), and check /etc/libibverbs.d.",
        ),
        Found::NoKernelSupport => (
            Cause::NoKernelSupport,
            "If the host has an RDMA device, load its driver and ib_uverbs.",
        ),
        Found::NoDevice => {
            (Cause::NoDevice, "If the host has one, load its driver and check `rdma link`.")
        }
        Found::NoDeviceNode => {
            (Cause::NoDeviceNode, "Give the container /dev/infiniband, as with --device or --bind.")
        }
        Found::PermissionDenied => (
            Cause::PermissionDenied,
            "Give this user read and write access to /dev/infiniband, in the container's device rules too.",
        ),
        Found::PortDown => (
            Cause::PortDown,
            "Check the cable, and the subnet manager or the interface and its IP address.",
        ),
        Found::MemlockLimit => (
            Cause::MemlockLimit,
            "Raise it with `ulimit -l unlimited`, or --ulimit memlock=-1 for a container.",
        ),
        Found::Unsupported => (
            Cause::Unsupported,
            "This lane needs another kind of device, such as InfiniBand or RoCE.",
        ),
        Found::NoPath => (
            Cause::TrialFailed,
            "Compare `ucr-info -d` on both hosts, and check UCR_IB_GID_INDEX and UCR_IB_PKEY.",
        ),
        Found::NoCache => (
            Cause::PermissionDenied,
            "Until then, memory other than a Buf is registered for each message.",
        ),
        Found::Failed | Found::Postponed => (
            Cause::TrialFailed,
            "Check the route and the MTU between the ports, or choose them with UCR_NET_DEVICES and UCR_IB_GID_INDEX.",
        ),
    };
    Refusal::new(lane(transport), cause, &fault.reason, remedy)
}
