//! Several workers on one thread, over scripted lanes and in virtual time.
//!
//! A seed fixes the settings, the links, and the order of all that the programs, the workers and the
//! network do. Every run is held to the promises of `docs/guide.md`; none has a scenario of its own.
//!
//! `UCR_TEST_SEEDS` is the number of seeds to run, and `UCR_TEST_SEED` the first.

mod buffer;
mod endings;
mod messages;
mod one_sided;
mod outcomes;
mod scheduler;
mod script;
mod settling;
mod wiring;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use world::World;

/// Plays one seed to its end, and returns the trace.
fn run(seed: u64) -> Vec<String> {
    let mut world = World::new(seed);
    let played = catch_unwind(AssertUnwindSafe(|| {
        world.play();
        world.settle();
    }));
    if let Err(panic) = played {
        let cause = panic.downcast_ref::<String>().map(String::as_str);
        let cause = cause.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        eprintln!("{}", world.trace.join("\n"));
        panic!("seed {seed} fails: {cause}\nrepeat it with UCR_TEST_SEED={seed} UCR_TEST_SEEDS=1");
    }
    world.trace
}

#[test]
fn every_order_keeps_the_promises() {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().expect(name));
    let first: u64 = number("UCR_TEST_SEED", 1);
    (first..first + number("UCR_TEST_SEEDS", 2000)).for_each(|seed| drop(run(seed)));
}

#[test]
fn a_seed_fixes_the_trace() {
    for seed in 1..=100 {
        assert!(run(seed) == run(seed), "seed {seed} gives two traces");
    }
    assert!(run(1) != run(2));
}

/// A change to the engine or to the script could otherwise leave a check with nothing to look at.
#[test]
fn the_seeds_reach_every_kind_of_result() {
    let mut missing = vec![
        "newcomer",
        "gives #",
        "is left to the next receive",
        "ends: Err(Truncated",
        "ends: Err(Cancelled",
        "ends: Err(Rejected",
        "ends: Err(Access",
        "ends: Err(OutcomeUnknown",
        "retired: Closed",
        "retired: PeerLost",
        "retired: TimedOut",
        "retired: Unreachable",
    ];
    for trace in (1..=2000).map(run) {
        missing.retain(|event| !trace.iter().any(|line| line.contains(event)));
        if missing.is_empty() {
            return;
        }
    }
    panic!("no run has {missing:?}");
}
