//! A small neural network that tells the two arms of a spiral apart. It knows nothing of ranks.

use std::f32::consts::PI;

/// The inputs, two hidden layers, and the output.
const WIDTHS: [usize; 4] = [2, 48, 48, 1];
pub const LAYERS: usize = WIDTHS.len() - 1;

/// A number between -1 and 1 that depends only on `seed`.
fn noise(seed: usize) -> f32 {
    let hash = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

/// A point, and the arm that it lies on as -1 or 1.
fn sample(index: usize) -> (Vec<f32>, f32) {
    let (radius, arm) = (1.1 + noise(index), [-1.0, 1.0][index % 2]);
    let (sine, cosine) = (radius * PI).sin_cos();
    (vec![arm * radius * cosine, arm * radius * sine], arm)
}

/// Each layer has a row for each of its neurons: the weights, and then the bias.
pub struct Network(pub Vec<Vec<f32>>);

impl Network {
    pub fn new() -> Self {
        let layer = |layer: usize| {
            let (inputs, neurons) = (WIDTHS[layer], WIDTHS[layer + 1]);
            let scale = (3.0 / inputs as f32).sqrt();
            (0..neurons * (inputs + 1)).map(|at| scale * noise((layer + 1) << 24 | at)).collect()
        };
        Self((0..LAYERS).map(layer).collect())
    }

    /// Runs the samples with these numbers through the network.
    pub fn forward(&self, samples: impl Iterator<Item = usize>) -> Pass {
        let mut pass = Pass::default();
        for (point, arm) in samples.map(sample) {
            let mut values = vec![point];
            for (layer, weights) in self.0.iter().enumerate() {
                let inputs = || values[layer].iter().chain(&[1.0]);
                let neuron =
                    |row: &[f32]| row.iter().zip(inputs()).map(|(a, b)| a * b).sum::<f32>().tanh();
                let outputs = weights.chunks(WIDTHS[layer] + 1).map(neuron).collect();
                values.push(outputs);
            }
            let error = values[LAYERS][0] - arm;
            pass.loss += error * error;
            pass.correct += usize::from(error.abs() < 1.0);
            pass.samples.push((values, vec![error]));
        }
        pass
    }
}

#[derive(Default)]
pub struct Pass {
    pub loss: f32,
    pub correct: usize,
    /// For each sample, every layer's values, and the errors of the layer that is next to go back through.
    samples: Vec<(Vec<Vec<f32>>, Vec<f32>)>,
}

impl Pass {
    /// The gradient of a layer's weights, summed over the samples. Start with the last layer.
    pub fn backward(&mut self, network: &Network, layer: usize) -> Vec<f32> {
        let (weights, row_len) = (&network.0[layer], WIDTHS[layer] + 1);
        let mut gradient = vec![0.0; weights.len()];
        for (values, errors) in &mut self.samples {
            let mut earlier = vec![0.0; WIDTHS[layer]];
            let rows = gradient.chunks_mut(row_len).zip(weights.chunks(row_len));
            for ((slopes, row), (error, output)) in rows.zip(errors.iter().zip(&values[layer + 1]))
            {
                let delta = error * (1.0 - output * output);
                let inputs = values[layer].iter().chain(&[1.0]);
                slopes.iter_mut().zip(inputs).for_each(|(slope, input)| *slope += delta * input);
                earlier.iter_mut().zip(row).for_each(|(error, weight)| *error += delta * weight);
            }
            *errors = earlier;
        }
        gradient
    }
}
