//! One rank's cube of the box.

use std::hash::{DefaultHasher, Hasher};

use ucr::{Job, Match, Plain, Result, Sum};

/// Cells along an edge of the cube, without and with the layer of ghost cells around it.
const EDGE: usize = 48;
const PADDED: usize = EDGE + 2;
const STRIDES: [usize; 3] = [PADDED * PADDED, PADDED, 1];
pub const PARTICLES_PER_RANK: usize = 10_000;

/// A position in the unit cube, and a velocity.
type Particle = [[f64; 3]; 2];

/// Sums over the whole box.
#[derive(Clone, Copy, Debug)]
pub struct Totals {
    pub heat: f64,
    pub change: f64,
    pub particles: f64,
}

pub struct Domain<'a> {
    job: &'a Job,
    /// For each axis, the ranks below and above.
    neighbours: [[usize; 2]; 3],
    heat: Vec<f64>,
    particles: Vec<Particle>,
}

impl<'a> Domain<'a> {
    pub fn new(job: &'a Job) -> Self {
        let mut count = 0.0;
        let mut noise = || {
            count += 1.0;
            (f64::sin(count + job.rank() as f64 / 7.0) * 1e4).rem_euclid(1.0)
        };
        let heat = (0..PADDED.pow(3)).map(|_| noise()).collect();
        let particle = |_| [[(); 3].map(|()| noise()), [(); 3].map(|()| noise() - 0.5)];
        let particles = (0..PARTICLES_PER_RANK).map(particle).collect();
        Self { job, neighbours: neighbours(job.rank(), job.size()), heat, particles }
    }

    pub fn step(&mut self) -> Result<Totals> {
        for axis in 0..3 {
            self.exchange_faces(axis)?;
            self.drift(axis)?;
        }
        let old = self.heat.clone();
        let (mut heat, mut change) = (0.0, 0.0);
        for cell in (1..=EDGE).flat_map(|layer| face(0, layer)) {
            let around: f64 = STRIDES.iter().map(|step| old[cell - step] + old[cell + step]).sum();
            self.heat[cell] += (around - 6.0 * old[cell]) / 8.0;
            heat += self.heat[cell];
            change += (self.heat[cell] - old[cell]).abs();
        }
        let mut totals = [0.0; 3];
        self.job.allreduce(&[heat, change, self.particles.len() as f64], &mut totals, Sum)?;
        let [heat, change, particles] = totals;
        // Particles speed up with the global change, so its last bit shows in the digest.
        for [_, velocity] in &mut self.particles {
            *velocity = velocity.map(|speed| speed * (1.0 + change / heat / 100.0));
        }
        Ok(Totals { heat, change, particles })
    }

    /// A hash of every bit of every rank's state.
    pub fn digest(&self) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        let values = self.heat.iter().chain(self.particles.as_flattened().as_flattened());
        values.for_each(|value| hasher.write_u64(value.to_bits()));
        let mut digest = [0];
        self.job.allreduce(&[hasher.finish()], &mut digest, |a: u64, b: u64| a ^ b)?;
        Ok(digest[0])
    }

    fn exchange_faces(&mut self, axis: usize) -> Result<()> {
        for (side, inner, ghost) in [(0, 1, EDGE + 1), (1, EDGE, 0)] {
            let outgoing = face(axis, inner).map(|cell| self.heat[cell]).collect();
            for (cell, value) in face(axis, ghost).zip(self.shift(axis, side, outgoing)?) {
                self.heat[cell] = value;
            }
        }
        Ok(())
    }

    /// Moves the particles along `axis`. Nobody knows beforehand how many will cross a face.
    fn drift(&mut self, axis: usize) -> Result<()> {
        for [position, velocity] in &mut self.particles {
            position[axis] += velocity[axis];
        }
        for (side, entry) in [(0, 1.0), (1, -1.0)] {
            let leaves = |[at, _]: &mut Particle| [at[axis] < 0.0, at[axis] >= 1.0][side];
            let leaving = self.particles.extract_if(.., leaves).collect();
            for mut particle in self.shift(axis, side, leaving)? {
                particle[0][axis] += entry;
                self.particles.push(particle);
            }
        }
        Ok(())
    }

    /// Sends to the neighbour on one side, and returns what the opposite one sent.
    fn shift<T: Plain>(&self, axis: usize, side: usize, outgoing: Vec<T>) -> Result<Vec<T>> {
        let (job, ranks, tag) = (self.job, self.neighbours[axis], (2 * axis + side) as u64);
        let send = job.endpoint(ranks[side])?.isend(tag, outgoing);
        let source = job.endpoint(ranks[1 - side])?;
        let (_, incoming) = job.worker().recv_vec(Match::tag(tag).from(&source))?;
        send.wait().0?;
        Ok(incoming)
    }
}

/// The cells of one layer across `axis`, without the ghosts at its rim.
fn face(axis: usize, layer: usize) -> impl Iterator<Item = usize> {
    let [across, row, column] = [0, 1, 2].map(|turn| STRIDES[(axis + turn) % 3]);
    (1..=EDGE).flat_map(move |i| (1..=EDGE).map(move |j| layer * across + i * row + j * column))
}

/// Arranges the ranks in a periodic grid, as near to a cube as their number allows.
fn neighbours(rank: usize, size: usize) -> [[usize; 2]; 3] {
    let mut stride = 1;
    [3, 2, 1].map(|axes_left| {
        let rest = size / stride;
        let fits = |len: &usize| rest.is_multiple_of(*len) && len.pow(axes_left) >= rest;
        let len = (1..rest).find(fits).unwrap_or(rest);
        let place = rank / stride % len;
        let ranks = [len - 1, 1].map(|by| rank - place * stride + (place + by) % len * stride);
        stride *= len;
        ranks
    })
}
