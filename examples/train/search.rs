//! What the ranks do together.

use ucr::{Located, Min, SharedGroup, SharedJob, SharedTransfer, Sum};

use super::network::{LAYERS, Network};

const RATES: [f32; 3] = [0.1, 0.3, 0.01];
const MOMENTUM: f32 = 0.9;
const STEPS: usize = 600;
const BATCH: usize = 64;
const TEST_SAMPLES: usize = 2000;

fn finish<B>(transfer: SharedTransfer<(), B>) -> ucr::Result<B> {
    let (result, buffer) = transfer.wait();
    result.map(|()| buffer)
}

/// This rank's share of `len` samples.
fn share(group: &SharedGroup, first: usize, len: usize) -> impl Iterator<Item = usize> {
    first + len * group.rank() / group.size()..first + len * (group.rank() + 1) / group.size()
}

/// Returns the network, which has the same bits on all of the team's ranks, and its mean loss.
fn train(team: &SharedGroup, rate: f32) -> ucr::Result<(Network, f32)> {
    let mut network = Network::new();
    let mut velocities = Vec::from_iter(network.0.iter().map(|layer| vec![0.0; layer.len()]));
    for step in 0..STEPS {
        let mut pass = network.forward(share(team, step * BATCH, BATCH));
        let start = |layer| (layer, team.allreduce_in_place(pass.backward(&network, layer), Sum));
        for (layer, sum) in Vec::from_iter((0..LAYERS).rev().map(start)) {
            let weights = network.0[layer].iter_mut().zip(&mut velocities[layer]);
            for ((weight, velocity), slope) in weights.zip(finish(sum)?) {
                *velocity = MOMENTUM * *velocity + slope / BATCH as f32;
                *weight -= rate * *velocity;
            }
        }
    }
    let loss = network.forward(share(team, 0, TEST_SAMPLES)).loss;
    Ok((network, finish(team.allreduce_in_place(vec![loss], Sum))?[0] / TEST_SAMPLES as f32))
}

/// Tells whether the best network has learnt its task.
pub fn search() -> ucr::Result<bool> {
    let job = SharedJob::from_env()?;
    // Teams are neighbouring ranks, which launchers put on the same host.
    let teams = RATES.len().min(job.size().div_ceil(2));
    let team_of = |rank| rank * teams / job.size();
    let team = job.split(team_of(job.rank()), job.rank()).wait()?;
    let (network, loss) = train(&team, RATES[team_of(job.rank())])?;

    let best = finish(job.allreduce_in_place(vec![Located::new(loss, job.rank())], Min))?[0];
    let copies = Vec::from_iter(network.0.into_iter().map(|it| job.broadcast(best.location(), it)));
    let network = Network(copies.into_iter().map(finish).collect::<ucr::Result<_>>()?);
    let correct = network.forward(share(&job, STEPS * BATCH, TEST_SAMPLES)).correct;
    let correct = finish(job.allreduce_in_place(vec![correct], Sum))?[0];
    if job.rank() == 0 {
        let (size, rate, loss) = (job.size(), RATES[team_of(best.location())], best.value());
        println!(
            "{size} ranks in {teams} teams: the best rate is {rate}, with a loss of {loss:.4}"
        );
        println!("{correct} of {TEST_SAMPLES} new points are put on the right arm");
    }
    Ok(correct >= TEST_SAMPLES * 95 / 100)
}
