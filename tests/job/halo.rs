//! The halo example gives the same bits whichever lanes carry it.

#[path = "../../examples/halo/domain.rs"]
mod domain;

use domain::{Domain, PARTICLES_PER_RANK};
use ucr::{Context, Job, Lane};
use ucr_testkit::{CMA_CALLS, Ranks, Verdict, deny};

const STEPS: usize = 4;

/// Returns the digest, and the lanes' bytes to the first neighbour when half and all was done.
fn simulate(job: &Job, halfway: impl FnOnce()) -> (u64, [[u64; 3]; 2]) {
    let mut domain = Domain::new(job);
    let mut half = || {
        let totals: Vec<_> = (0..STEPS / 2).map(|_| domain.step().unwrap()).collect();
        assert!((totals[0].heat / totals[1].heat - 1.0).abs() < 1e-9, "heat is conserved");
        assert!(totals[1].change < totals[0].change, "it evens out");
        assert_eq!(totals[1].particles, (job.size() * PARTICLES_PER_RANK) as f64);
        let lanes = job.endpoint(job.rank() ^ 1).unwrap().lanes();
        [Lane::Cma, Lane::Mm, Lane::Tcp].map(|lane| lanes.traffic(lane).received)
    };
    let first = half();
    job.barrier().unwrap();
    halfway();
    job.barrier().unwrap();
    let traffic = [first, half()];
    (domain.digest().unwrap(), traffic)
}

#[test]
fn the_result_is_the_same_with_cma_allowed_revoked_and_denied_and_over_tcp() {
    let ranks = Ranks::new(8).job().env("UCR_ADAPTIVE", "n").env("UCR_CMA_PTRACER", "y");
    // A face has about 20 KiB, which would otherwise be sent whole.
    let ranks = ranks.env("UCR_RNDV_THRESH", "8k");
    ranks.run(|_| {
        let join = |lanes| {
            let config = ucr::Config::from_env().unwrap().set("TLS", lanes).unwrap();
            Job::join(&Context::with_config(config).unwrap().worker().unwrap()).unwrap()
        };
        let (digest, [[before, ..], [after, ..]]) = simulate(&join("sm"), || {});
        assert!(0 < before && before < after);

        let revoke = || deny(CMA_CALLS, Verdict::Errno(1));
        let (revoked, [[before, ..], [after, ..]]) = simulate(&join("sm"), revoke);
        assert!(0 < before && before == after);

        let (denied, [_, [cma, mm, _]]) = simulate(&join("sm"), || {});
        assert!(cma == 0 && mm > 0);

        let (over_tcp, [_, [cma, mm, tcp]]) = simulate(&join("tcp"), || {});
        assert!(cma + mm == 0 && tcp > 0);
        assert_eq!([revoked, denied, over_tcp], [digest; 3]);
    });
}
