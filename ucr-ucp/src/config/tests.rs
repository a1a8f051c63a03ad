//! What each spelling of a setting becomes.

use super::*;

/// `line` holds assignments as a job script writes them.
fn settings(line: &str) -> Parsed<Settings> {
    let mut settings = Settings { native: Config::default(), given: BTreeMap::new() };
    for assignment in line.split_whitespace() {
        let (variable, text) = assignment.split_once('=').unwrap();
        match variable.strip_prefix("UCX_") {
            Some(name) => settings.assign(name, text, assignment.into())?,
            None => settings.native = settings.native.set(variable, text).unwrap(),
        }
    }
    Ok(settings)
}

fn translated(line: &str) -> (Config, Vec<String>) {
    translate::to_engine(&settings(line).unwrap()).unwrap()
}

#[track_caller]
fn assert_becomes(line: &str, twin: &str, expected: &str) {
    let value = native_value(&translated(line).0, twin);
    assert_eq!(value.as_deref().unwrap_or("default"), expected, "{line}");
}

#[test]
fn transports_become_the_lanes_that_do_their_work() {
    for (list, lanes) in [
        ("all", "default"),
        ("", "default"),
        ("^all", "default"),
        ("sm,self", "self,mm,cma"),
        ("shm,tcp,", "mm,cma,tcp"),
        ("mm", "mm"),
        ("posix,knem", "mm,cma"),
        ("sysv,cuda_copy", "mm"),
        ("xpmem", "mm"),
        ("rc_x,ud:aux", "rc"),
        ("\\rc_verbs,\\sm", "rc"),
        ("ud_x", "ud"),
        ("dc", "rc,ud"),
        ("ib", "rc,ud"),
        ("^tcp", "self,mm,cma,rc,ud"),
        ("^ib,cma", "self,mm,tcp"),
        ("^rc", "self,mm,cma,ud,tcp"),
        ("^sm", "self,rc,ud,tcp"),
        ("^posix,sysv", "self,cma,rc,ud,tcp"),
        ("^posix,xpmem,knem,dc,rc_mlx5,ud:aux,cuda", "default"),
    ] {
        assert_becomes(&format!("UCX_TLS={list}"), "TLS", lanes);
    }
    assert_becomes("UCX_TLS=sm,tcp UCX_SHM_DEVICES=^memory", "TLS", "tcp");
    assert_becomes("UCX_SHM_DEVICES=memory", "TLS", "default");
    assert_becomes("UCX_TLS=rc", "RC_MAX_PEERS", "inf");
    assert!(translate::to_engine(&settings("UCX_TLS=cuda").unwrap()).is_err());
}

#[test]
fn values_reach_their_twins() {
    for (line, twin, value) in [
        ("UCX_NET_DEVICES=^mlx5_[1-3]:1,lo", "NET_DEVICES", "^mlx5_[1-3]:1,lo"),
        ("UCX_RNDV_THRESH=16Kb", "RNDV_THRESH", "intra:16384,inter:16384"),
        ("UCX_RNDV_THRESH=-1", "RNDV_THRESH", "intra:inf,inter:inf"),
        ("UCX_RNDV_THRESH=1,inter:2k", "RNDV_THRESH", "intra:1,inter:2048"),
        ("UCX_RNDV_THRESH=inter:1m", "RNDV_THRESH", "intra:32769,inter:1048576"),
        ("", "RNDV_THRESH", "intra:32769,inter:auto"),
        ("UCX_TCP_PORT_RANGE=4000-4100", "TCP_PORT_RANGE", "4000-4100"),
        ("UCX_IB_GID_INDEX=1", "IB_GID_INDEX", "1"),
        ("UCX_IB_PKEY=0x8001", "IB_PKEY", "0x8001"),
        ("UCX_IB_TRAFFIC_CLASS=160", "IB_TRAFFIC_CLASS", "160"),
        ("UCX_IB_SL=3", "IB_SL", "3"),
        ("UCX_IB_PCI_RELAXED_ORDERING=OFF", "IB_RELAXED_ORDERING", "n"),
        ("UCX_TLS=all", "REGISTRATION_CACHE", "1G"),
        ("UCX_RCACHE_MAX_SIZE=inf", "REGISTRATION_CACHE", "inf"),
        ("UCX_RCACHE_MAX_SIZE=4G UCX_RCACHE_ENABLE=no", "REGISTRATION_CACHE", "0"),
        ("UCX_IB_FORK_INIT=off", "IB_FORK_INIT", "n"),
        ("UCX_IB_FORK_INIT=maybe", "IB_FORK_INIT", "default"),
        ("UCX_UD_TIMEOUT=1.5m", "PEER_TIMEOUT", "90.000000000s"),
        ("", "SERVICE_THREAD", "y"),
    ] {
        assert_becomes(line, twin, value);
    }
}

#[test]
fn values_that_the_engine_cannot_express_become_the_nearest() {
    for (line, name, value) in [
        ("UCX_MAX_RNDV_RAILS=16", "UCR_MAX_RAILS", "8"),
        ("UCX_MAX_RNDV_LANES=inf", "UCR_MAX_RAILS", "8"),
        ("UCX_RC_TIMEOUT=4", "UCR_IB_TIMEOUT", "20"),
    ] {
        let setting = translated(line).0.settings().into_iter().find(|it| it.name == name);
        assert_eq!(setting.unwrap().in_force, value, "{line}");
    }
}

#[test]
fn every_twin_has_a_counterpart_in_the_engine() {
    for known in known::all().filter(|it| matches!(it.effect, known::Effect::Twin)) {
        assert!(known.twin().is_some(), "{}", known.name);
    }
}

#[test]
fn the_engine_leaves_standard_error_to_the_log_of_this_library() {
    assert_becomes("UCR_LOG_LEVEL=info", "LOG_LEVEL", "off");
}

#[test]
fn a_native_setting_outranks_its_twin() {
    assert_becomes("UCR_SERVICE_THREAD=n", "SERVICE_THREAD", "n");
    let line = "UCR_TLS=tcp UCX_TLS=cuda UCR_NET_DEVICES=lo UCX_NET_DEVICES=absent0";
    assert_becomes(line, "TLS", "tcp");
    assert_becomes(line, "NET_DEVICES", "lo");
    assert_eq!(translated(line).1, [""; 0]);
}

#[test]
fn a_chosen_threshold_also_limits_buffering() {
    for (line, bytes) in [
        ("", 256 << 10),
        ("UCX_RNDV_SEND_NBR_THRESH=1M UCX_RNDV_THRESH=auto", 1 << 20),
        ("UCX_RNDV_SEND_NBR_THRESH=1M UCX_RNDV_THRESH=0", 0),
        ("UCX_RNDV_THRESH=intra:1k", 256 << 10),
        ("UCX_RNDV_THRESH=intra:1k UCX_TLS=sm", 0),
        ("UCX_RNDV_THRESH=auto UCR_RNDV_THRESH=1.5KiB", 0),
        ("UCX_RNDV_THRESH=1k UCR_RNDV_THRESH=Auto", 256 << 10),
    ] {
        assert_eq!(settings(line).unwrap().buffered_below(), bytes, "{line}");
    }
}

#[test]
fn a_wish_that_holds_gets_no_warning() {
    let line = "UCX_MEMTYPE_CACHE=n UCX_HANDLE_ERRORS=none UCX_ERROR_SIGNALS= UCX_MEM_EVENTS=no \
        UCX_POSIX_USE_PROC_LINK=n UCX_SEG_SIZE=8192 UCX_CUDA_COPY_MAX_REG_RATIO=1.0 UCX_TLS=^cuda \
        UCX_NET_DEVICES=lo UCX_IB_SL=auto UCX_LOG_LEVEL=diag UCX_IB_FORK_INIT=y";
    assert_eq!(translated(line).1, [""; 0]);
    for known in known::all() {
        let line = format!("UCX_{}={}", known.name, known.default);
        assert_eq!(translated(&line).1, [""; 0], "{line}");
    }
}

#[test]
fn any_other_gets_one_that_names_it() {
    for (line, silencer) in [
        ("UCX_HANDLE_ERRORS=bt", "UCX_WARN_UNUSED_ENV_VARS"),
        ("UCX_SEG_SIZE=2M", "UCX_WARN_UNUSED_ENV_VARS"),
        ("UCX_IB_HOP_LIMIT=3", "UCX_WARN_UNUSED_ENV_VARS"),
        ("UCX_TSL=tcp", "UCX_WARN_UNUSED_ENV_VARS"),
        ("UCX_TLS=dc,cuda,tpc,sm", "UCX_WARN_INVALID_CONFIG"),
        ("UCX_NET_DEVICES=absent0,lo,absent1:1", "UCX_WARN_INVALID_CONFIG"),
    ] {
        let warnings = translated(line).1;
        assert!(matches!(&warnings[..], [only] if only.starts_with(line)), "{warnings:?}");
        assert_eq!(translated(&format!("{line} {silencer}=n")).1, [""; 0]);
    }
}

#[test]
fn a_missing_device_is_reported_by_the_translation_or_by_the_engine() {
    for (line, reports) in [
        ("UCX_NET_DEVICES=absent0", [1, 0]),
        ("UCX_NET_DEVICES=absent0 UCX_WARN_INVALID_CONFIG=n", [0, 0]),
        ("UCX_NET_DEVICES=absent0 UCR_NET_DEVICES=absent1", [0, 1]),
    ] {
        let (mut config, warnings) = translated(line);
        assert_eq!(
            [warnings.len(), config.take_device_warning().iter().count()],
            reports,
            "{line}"
        );
    }
}

#[test]
fn a_bad_value_is_an_error_that_names_it() {
    for line in [
        "UCX_RNDV_THRESH=lots",
        "UCX_RNDV_THRESH=near:1k",
        "UCX_SEG_SIZE=8é",
        "UCX_LOG_LEVEL=loud",
        "UCX_UD_TIMEOUT=-1s",
        "UCX_NET_DEVICES=eth[0-4000000000]",
    ] {
        assert!(settings(line).is_err_and(|error| error.starts_with(line)), "{line}");
    }
}
