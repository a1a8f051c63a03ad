use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use super::*;
use crate::lane::{Lane, LaneSet};

fn with(name: &str, value: &str) -> Config {
    Config::default().set(name, value).unwrap()
}

fn from(variables: &[(&str, &str)]) -> Result<Config> {
    Config::from_variables(variables.iter().map(|(name, value)| (name.into(), value.into())))
}

fn setting(config: &Config, name: &str) -> Setting {
    config.settings().into_iter().find(|setting| setting.name == name).unwrap()
}

#[test]
fn lane_lists_take_aliases_negation_case_and_spaces() {
    use Lane::*;
    assert_eq!(Config::default().tls, LaneSet::ALL);
    for (text, lanes) in [
        ("tcp", &[Tcp][..]),
        (" SM , self,", &[Mm, Cma, Loopback]),
        ("shm ib", &[Mm, Cma, Rc, Ud]),
        ("^ ib,tcp", &[Loopback, Mm, Cma]),
    ] {
        assert_eq!(with("tls", text).tls, lanes.iter().copied().collect(), "{text}");
    }
}

#[test]
fn device_lists_name_interfaces_devices_and_ports() {
    assert!(Config::default().net_devices.is_all());
    for (text, listed) in [("eth0, mlx5_0:1,rxe0", true), ("^ETH0,mlx5_0:1,rxe0", false)] {
        let filter = with("NET_DEVICES", text).net_devices;
        assert!(!filter.is_all());
        assert_eq!([filter.allows("eth0"), filter.allows("eth01")], [listed, !listed]);
        assert_eq!([1, 2].map(|port| filter.allows_port("mlx5_0", port)), [listed, !listed]);
        assert_eq!(filter.allows_port("rxe0", 2), listed);
    }
    assert!(!with("NET_DEVICES", "^all").net_devices.allows("lo"));
}

#[test]
fn numbers_are_read_as_people_type_them() {
    for text in ["65536", "64k", "64KB", " 64 KiB ", "0.0625M"] {
        assert_eq!(with("RNDV_THRESH", text).rndv_thresh.intra, Some(65536), "{text}");
    }
    for (text, intra, inter) in [
        ("Inf", Some(usize::MAX), Some(usize::MAX)),
        ("AUTO", None, None),
        ("Intra : 1k", Some(1024), None),
        ("inter:auto, 2k", Some(2048), None),
        ("inter:1,intra:2", Some(2), Some(1)),
    ] {
        assert_eq!(with("RNDV_THRESH", text).rndv_thresh, Thresholds { intra, inter }, "{text}");
    }
    for text in ["90", "90s", "1.5m", "90000 MS"] {
        assert_eq!(with("PEER_TIMEOUT", text).peer_timeout, Duration::from_secs(90), "{text}");
    }
    assert_eq!(with("JOIN_TIMEOUT", "inf").join_timeout, Duration::MAX);
    assert_eq!(with("IB_PKEY", "0X800a").ib_pkey, Some(0x800a));
    assert_eq!(with("TCP_PORT_RANGE", "4000 - 4009").tcp_port_range, 4000..=4009);
    assert_eq!(with("TCP_PORT_RANGE", "4000").tcp_port_range, 4000..=4000);
    assert!(with("CMA_PTRACER", "Yes").cma_ptracer && !with("ADAPTIVE", "off").adaptive);
}

#[test]
fn lane_lists_take_the_transports_of_ucx_and_say_what_differs() {
    for (text, lanes, remark) in [
        ("rc_x,POSIX,knem", "mm,cma,rc", ""),
        ("sysv, ud_v, self", "self,mm,ud", ""),
        ("\\rc,\\tcp,ud:aux", "rc,tcp", ""),
        ("xpmem,ud_mlx5,rc_verbs", "mm,rc,ud", ""),
        ("dc_x", "rc,ud", "does not have dc_x"),
        ("tcp,cuda_copy", "tcp", "does not have cuda_copy"),
        ("^posix,sysv,rc_v,cuda,dc", "self,cma,ud,tcp", ""),
        ("^posix", "self,mm,cma,rc,ud,tcp", "keeps the lane mm"),
    ] {
        assert_eq!(setting(&with("TLS", text), "UCR_TLS").in_force, lanes, "{text}");
        let remarks = transports::choose(text).unwrap().remarks.concat();
        assert!(remarks.contains(remark) && remarks.is_empty() == remark.is_empty(), "{remarks}");
    }
}

#[test]
fn device_lists_take_ranges_and_wildcards() {
    let allowed = |text| {
        let filter = with("NET_DEVICES", text).net_devices;
        let names = ["eth0", "eth1", "eth2", "eth10", "enP1s0"].into_iter();
        Vec::from_iter(names.filter(|name| filter.allows(name))).join(" ")
    };
    assert_eq!(allowed("^eth[0-1]"), "eth2 eth10 enP1s0");
    assert_eq!(allowed("ETH[2-10]"), "eth2 eth10");
    assert_eq!(allowed("eth?"), "eth0 eth1 eth2");
    assert_eq!(allowed("eth[02], enP*"), "eth0 eth2 enP1s0");
    let ports = with("NET_DEVICES", "mlx5_[9-10]:2").net_devices;
    assert_eq!([1, 2].map(|port| ports.allows_port("mlx5_10", port)), [false, true]);
    assert_eq!(with("NET_DEVICES", "l*").take_device_warning(), None);
    assert!(with("NET_DEVICES", "^absent*").take_device_warning().unwrap().contains("absent*"));
}

#[test]
fn values_are_read_as_ucx_spells_them() {
    for (text, level) in [("FATAL", "off"), ("diag", "warn"), ("Req", "trace"), ("poll", "trace")] {
        assert_eq!(with("LOG_LEVEL", text).log_level().to_string(), level);
    }
    for text in ["-1", "INF", "18446744073709551615", "intra:1k,inter:-1,intra:inf,"] {
        assert_eq!(with("RNDV_THRESH", text).rendezvous_thresholds(), [Some(usize::MAX); 2]);
    }
    for text in ["30000000.00us", "3e1", "+30 seconds", "3E4ms"] {
        assert_eq!(with("JOIN_TIMEOUT", text).join_timeout, Duration::from_secs(30), "{text}");
    }
    assert!(with("IB_FORK_INIT", "TRY").ib_fork_init);
    assert!(with("IB_RELAXED_ORDERING", "maybe").ib_relaxed_ordering);
    assert_eq!(with("RC_MAX_PEERS", "1").set("RC_MAX_PEERS", "Auto").unwrap().rc_max_peers, 256);
    assert_eq!(with("REGISTRATION_CACHE", "off").registration_cache, 0);
    assert_eq!(with("TOKEN", "auto").token.as_deref(), Some("auto"));
}

#[test]
fn the_collective_timeout_is_off_however_that_is_said() {
    for text in ["", "off", " OFF", "0", "0s", "n", "never", "inf"] {
        assert_eq!(with("COLLECTIVE_TIMEOUT", text).collective_timeout, Duration::MAX, "{text}");
    }
    assert_eq!(with("COLLECTIVE_TIMEOUT", "1").collective_timeout, Duration::from_secs(1));
}

#[test]
fn a_value_that_is_capped_or_rounded_is_reported_with_the_one_in_force() {
    assert!(Config::default().settings().iter().all(|it| it.reason.is_none()));
    for (variables, name, in_force) in [
        ("UCR_MAX_RAILS=16", "UCR_MAX_RAILS", Some("8")),
        ("UCR_MAX_RAILS=0", "UCR_MAX_RAILS", Some("1")),
        ("UCR_MAX_RAILS=8", "UCR_MAX_RAILS", None),
        ("UCR_IB_TIMEOUT=4s", "UCR_IB_TIMEOUT", Some("20")),
        ("UCR_IB_TIMEOUT=inf", "UCR_IB_TIMEOUT", Some("31")),
        ("UCR_IB_TIMEOUT=0xe", "UCR_IB_TIMEOUT", None),
        ("UCR_HELD_LIMIT=1536k", "UCR_EAGER_LIMIT", Some("1536k")),
        ("UCR_RNDV_THRESH=inf", "UCR_RNDV_THRESH", Some("16M")),
        ("UCR_RNDV_THRESH=inter:1G", "UCR_RNDV_THRESH", Some("intra:auto,inter:16M")),
        ("UCR_RNDV_THRESH=1G UCR_EAGER_LIMIT=inf", "UCR_RNDV_THRESH", Some("256M")),
        ("UCR_RNDV_THRESH=1M", "UCR_RNDV_THRESH", None),
        ("UCR_TLS=^ud", "UCR_RC_MAX_PEERS", Some("inf")),
        ("UCR_TLS=sm", "UCR_TLS", None),
    ] {
        let pairs = Vec::from_iter(variables.split(' ').filter_map(|it| it.split_once('=')));
        let found = setting(&from(&pairs).unwrap(), name);
        assert_eq!(found.in_force, in_force.unwrap_or(&found.value), "{variables}");
        assert_eq!(found.reason.is_some(), in_force.is_some(), "{variables}");
    }
}

#[test]
fn the_variables_of_ucx_get_advice_unless_their_counterparts_are_set() {
    let advice = |variables| from(variables).unwrap().take_ucx_warning();
    let both = advice(&[("UCX_TLS", "tcp"), ("UCX_MAX_RNDV_RAILS", "1")]).unwrap();
    assert!(both.contains("UCR_TLS instead of UCX_TLS"), "{both}");
    assert!(both.contains("UCR_MAX_RAILS instead of UCX_MAX_RNDV_RAILS"), "{both}");
    assert_eq!(advice(&[("UCX_TLS", "tcp"), ("UCR_TLS", "mm")]), None);
    assert_eq!(advice(&[("UCX_TLS", " "), ("UCX_ROOT", "/opt"), ("UCX_MEMTYPE_CACHE", "n")]), None);
    let mut built = from(&[("UCX_TLS", "tcp")]).unwrap().set("TLS", "mm").unwrap();
    assert_eq!(built.take_ucx_warning(), None);
}

#[test]
fn a_bad_value_names_the_variable_the_fault_and_what_is_accepted() {
    for (name, value, fault) in [
        ("UCR_TLS", "mm,tpc", "\"tpc\" is not a lane"),
        ("UCR_TLS", "mm,^tcp", "only stand first"),
        ("UCR_TLS", "^all", "no lane"),
        ("UCR_TLS", "cuda_copy,ud:aux", "no lane"),
        ("UCR_TLS", "mm,tpc:aux", "\"tpc:aux\" is not a lane"),
        ("UCR_NET_DEVICES", "eth[3-1]", "backwards"),
        ("UCR_NET_DEVICES", "eth[0-99999999999]", "too long"),
        ("UCR_IB_TIMEOUT", "32", "out of range"),
        ("UCR_COLLECTIVE_TIMEOUT", "on", "number from 0"),
        ("UCR_PEER_TIMEOUT", "nan", "number from 0"),
        ("UCR_NET_DEVICES", "^", "empty"),
        ("UCR_TCP_ADVERTISE", "node1:80", "not an IP address"),
        ("UCR_TCP_ADVERTISE", "0.0.0.0:80", "no peer can dial"),
        ("UCR_RNDV_THRESH", "64q", "not a unit"),
        ("UCR_RNDV_THRESH", "near:1k", "neither intra nor inter"),
        ("UCR_RNDV_THRESH", "64,000", "two sizes"),
        ("UCR_RNDV_THRESH", "-2", "number from 0"),
        ("UCR_RNDV_THRESH", "1.5", "whole number"),
        ("UCR_RNDV_THRESH", "99999999T", "too large"),
        ("UCR_EAGER_LIMIT", "255k", "too small"),
        ("UCR_PEER_TIMEOUT", "3 weeks", "not a unit"),
        ("UCR_TCP_PORT_RANGE", "9-8", "backwards"),
        ("UCR_TCP_PORT_RANGE", "1-65536", "too large"),
        ("UCR_SIZE", "0", "too small"),
        ("UCR_ADAPTIVE", "maybe", "neither"),
        ("UCR_LOG_LEVEL", "loud", "no such level"),
    ] {
        let error = from(&[(name, value)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        for part in [name, value, fault, setting(&Config::default(), name).accepts] {
            assert!(error.to_string().contains(part), "{error} lacks {part}");
        }
    }
}

#[test]
fn a_mistyped_name_gets_a_suggestion() {
    for (typed, meant) in [
        ("UCR_TSL", "UCR_TLS"),
        ("ucr_tls", "UCR_TLS"),
        ("UCR_NET_DEVICE", "UCR_NET_DEVICES"),
        ("UCR_RNDV_THRESHOLD", "UCR_RNDV_THRESH"),
        ("UCR_PORT_RANGE", "UCR_TCP_PORT_RANGE"),
    ] {
        let expected = format!("{typed} is not a setting; did you mean {meant}?");
        assert_eq!(from(&[(typed, "x")]).unwrap().warnings(), [expected]);
    }
    assert!(from(&[("UCR_BANANA", "1")]).unwrap().warnings()[0].contains("ucr-info -c"));
    assert!(Config::default().set("tsl", "mm").unwrap_err().to_string().contains("UCR_TLS?"));
    let others = from(&[("UCR_PEERS", "/x"), ("UCR_TEST_ROLE", "1"), ("UCX_TLS", "x")]).unwrap();
    assert!(others.warnings().is_empty());
}

#[test]
fn the_variables_of_a_kubernetes_service_are_no_mistyped_settings() {
    let endings = "PORT PORT_80_TCP PORT_53_UDP_ADDR SERVICE_PORT SERVICE_PORT_HTTP SERVICE_HOST";
    for service in ["UCR", "UCR_TCP", "UCR_MY_JOB"] {
        let injected = endings.split(' ').map(|ending| format!("{service}_{ending}"));
        let names = injected.chain(["UCR_PORT_RANGE", "UCR_ROOT_PORT"].map(String::from));
        let config = Config::from_variables(names.map(|it| (it.into(), "x".into()))).unwrap();
        let warned = Vec::from_iter(config.warnings().iter().flat_map(|it| it.split(' ').next()));
        assert_eq!(warned, ["UCR_PORT_RANGE", "UCR_ROOT_PORT"]);
    }
    assert_eq!(from(&[("UCR_PORT", "7000")]).unwrap().warnings().len(), 1);
}

#[test]
fn each_value_knows_its_origin_and_an_empty_one_is_the_default() {
    let config = from(&[("UCR_TLS", "mm"), ("UCR_RANK", "3"), ("UCR_SIZE", " ")]).unwrap();
    let config = config.set("ucr_tls", "tcp").unwrap();
    let origins = ["UCR_TLS", "UCR_RANK", "UCR_SIZE"].map(|name| setting(&config, name).origin);
    assert_eq!(origins, [Origin::Builder, Origin::Environment, Origin::Default]);
    assert_eq!((config.rank, config.size), (Some(3), None));
    assert_eq!(config.set("TLS", "").unwrap().tls, LaneSet::ALL);
}

#[test]
fn the_token_is_never_printed() {
    let config = with("TOKEN", "sesame");
    assert_eq!(config.token.as_deref(), Some("sesame"));
    let not_utf8 = ("UCR_TOKEN".into(), OsString::from_vec(b"sesame\xff".to_vec()));
    let error = Config::from_variables([not_utf8].into_iter()).unwrap_err();
    assert!(!format!("{config:?} {:?} {error}", config.settings()).contains("sesame"));
}
