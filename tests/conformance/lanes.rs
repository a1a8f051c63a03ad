//! Runs one test on each lane.

use std::cell::Cell;

use ucr::Lane;
use ucr_testkit::Ranks;

use crate::support::{Pair, carried};

thread_local! {
    /// Whether the test on this thread is an `on_adaptive` one.
    static ADAPTIVE: Cell<bool> = const { Cell::new(false) };
}

/// Makes seven tests of each named `fn(&Pair, Lane)`, or `fn(&Side, Lane)` after `shared =>`.
///
/// After `but_rc =>` there is no `on_rc`.
///
/// On the self lane one process plays both parts, so a test is a list of steps under
/// `if pair.sends()` and `if pair.receives()`, none of which blocks on a later one.
macro_rules! on_every_lane {
    ($($test:ident),+ $(,)?) => {$(
        lane_tests!($test, |lane| $crate::lanes::run(lane, super::$test), on_self Loopback);
    )+};
    (shared => $($test:ident),+ $(,)?) => {$(
        lane_tests!($test, |lane| $crate::threads::Side::run(lane, super::$test), on_self Loopback);
    )+};
    (but_rc => $($test:ident),+ $(,)?) => {$(
        lane_tests!(but_rc $test, |lane| $crate::lanes::run(lane, super::$test), on_self Loopback);
    )+};
}

/// Makes six tests of each named `fn(Lane)`, which starts its own [`ranks`]: all but `on_self`.
macro_rules! between_processes {
    ($($test:ident),+ $(,)?) => {$(lane_tests!($test, super::$test);)+};
}

macro_rules! lane_tests {
    ($test:ident, $run:expr $(, $name:ident $lane:ident)?) => {
        lane_tests!(
            but_rc $test, $run $(, $name $lane)?, on_rc Rc #[ignore = "needs a verbs device"]
        );
    };
    (but_rc $test:ident, $run:expr $(, $name:ident $lane:ident $(#[$attribute:meta])?)*) => {
        mod $test {
            $(lane_tests!(@ $run, $name $lane $(#[$attribute])?);)*
            lane_tests!(@ $run, on_mm Mm);
            lane_tests!(@ $run, on_cma Cma);
            lane_tests!(@ $run, on_tcp Tcp);
            lane_tests!(@ $run, on_ud Ud #[ignore = "needs a verbs device"]);

            #[test]
            fn on_adaptive() {
                $crate::lanes::adaptively($run);
            }
        }
    };
    (@ $run:expr, $name:ident $lane:ident $(#[$attribute:meta])?) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            let run: fn(ucr::Lane) = $run;
            run(ucr::Lane::$lane);
        }
    };
}

/// Runs `test` on cma with the default `UCR_ADAPTIVE`, which may pick the shared-memory copy instead.
pub fn adaptively(test: fn(Lane)) {
    ADAPTIVE.set(true);
    test(Lane::Cma);
    ADAPTIVE.set(false);
}

/// `size` ranks that reach one another by `lane`.
pub fn ranks(lane: Lane, size: usize) -> Ranks {
    let tls = match lane {
        Lane::Loopback => "self,mm".into(),
        Lane::Cma => "self,mm,cma".into(),
        _ => format!("self,{lane}"),
    };
    // Yama's default scope lets siblings use cma only if they opt in.
    let mut ranks = Ranks::new(size).env("UCR_CMA_PTRACER", "y").env("UCR_TLS", &tls);
    // Only cma has a rival to choose from, so the other lanes are strict under the default too.
    if lane == Lane::Cma && !ADAPTIVE.get() {
        ranks = ranks.env("UCR_ADAPTIVE", "n");
    }
    if matches!(lane, Lane::Rc | Lane::Ud) {
        let devices = std::env::var("UCR_TEST_DEVICES").unwrap_or("all".into());
        for (rank, devices) in devices.split_whitespace().cycle().take(size).enumerate() {
            ranks = ranks.env_of(rank, "UCR_NET_DEVICES", devices);
        }
    }
    ranks
}

/// The lane that carries small messages when `lane` is under test.
pub fn message_lane(lane: Lane) -> Lane {
    if lane == Lane::Cma { Lane::Mm } else { lane }
}

/// Runs `test` on a connected pair, then checks that no other lane carried anything.
pub fn run(lane: Lane, test: fn(&Pair, Lane)) {
    ranks(lane, if lane == Lane::Loopback { 1 } else { 2 }).run(|rank| {
        let pair = Pair::join(rank);
        let (lanes, message) = (pair.peer.lanes(), message_lane(lane));
        assert_eq!(lanes.message, Some(message), "{lanes}");
        test(&pair, lane);
        pair.sync();
        for other in [Lane::Loopback, Lane::Mm, Lane::Cma, Lane::Rc, Lane::Ud, Lane::Tcp] {
            if other != lane && other != message {
                assert_eq!(carried(&pair.peer, other), 0, "{other} carried bytes");
            }
            assert_eq!(pair.peer.lanes().traffic(other).fallbacks, 0, "{other} fell back");
        }
    });
}

/// The bytes that `lane` has carried. In an `on_adaptive` test, those of mm count for cma too.
pub fn carried_for(pair: &Pair, lane: Lane) -> usize {
    let rival = (lane == Lane::Cma && ADAPTIVE.get()).then_some(Lane::Mm);
    [lane].into_iter().chain(rival).map(|lane| carried(&pair.peer, lane)).sum()
}

/// Asserts that `lane` has carried at least `len` bytes.
#[track_caller]
pub fn assert_carried(pair: &Pair, lane: Lane, len: usize) {
    assert!(carried_for(pair, lane) >= len, "{len} bytes expected:\n{}", pair.peer.lanes());
}

/// `count`, or a fiftieth of it on the lanes that are tested on an emulated CPU.
pub fn scaled(lane: Lane, count: usize) -> usize {
    if matches!(lane, Lane::Rc | Lane::Ud) { count / 50 } else { count }
}
