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
fn a_bad_value_names_the_variable_the_fault_and_what_is_accepted() {
    for (name, value, fault) in [
        ("UCR_TLS", "mm,tpc", "\"tpc\" is not a lane"),
        ("UCR_TLS", "mm,^tcp", "only stand first"),
        ("UCR_TLS", "^all", "no lane"),
        ("UCR_NET_DEVICES", "^", "empty"),
        ("UCR_TCP_ADVERTISE", "node1:80", "not an IP address"),
        ("UCR_TCP_ADVERTISE", "0.0.0.0:80", "no peer can dial"),
        ("UCR_RNDV_THRESH", "64q", "not a unit"),
        ("UCR_RNDV_THRESH", "near:1k", "neither intra nor inter"),
        ("UCR_RNDV_THRESH", "64,000", "two sizes"),
        ("UCR_RNDV_THRESH", "-1", "number from 0"),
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
