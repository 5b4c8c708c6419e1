//! What the simulator runs in place of the kernels. The reference is reference.py.

use cuda_graph_sim::{Launch, register};

pub fn register_twins() {
    register("embed", embed);
    register("rms_norm", rms_norm);
    register("linear", linear);
    register("attend", attend);
    register("swiglu", swiglu);
    register("argmax", argmax);
}

/// The `N` arguments from `first` on.
fn sizes<const N: usize>(k: &Launch<'_>, first: usize) -> [usize; N] {
    std::array::from_fn(|i| k.arg::<u32>(first + i) as usize)
}

/// Row `index` of the matrix that is argument `arg`.
fn row(k: &Launch<'_>, arg: usize, index: usize, width: usize) -> Vec<f32> {
    k.read(k.arg::<u64>(arg) + (4 * index * width) as u64, width)
}

/// Sets the start of the first argument.
fn output(k: &Launch<'_>, values: impl Iterator<Item = f32>) {
    let values: Vec<f32> = values.collect();
    k.write(k.arg(0), values.len()).copy_from_slice(&values);
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn embed(k: &Launch<'_>) {
    let [vocabulary, width, position] = sizes(k, 4);
    let place = row(k, 3, position, width);
    let tokens = k.read::<u32>(k.arg(1), k.grid()[0]);
    let words = tokens
        .iter()
        .flat_map(|&token| row(k, 2, (token as usize).min(vocabulary - 1), width));
    output(k, words.zip(place.iter().cycle()).map(|(a, b)| a + b));
}

fn rms_norm(k: &Launch<'_>) {
    let [width] = sizes(k, 3);
    let gain = row(k, 2, 0, width);
    let normed = |sequence| {
        let x = row(k, 1, sequence, width);
        let scale = (dot(&x, &x) / width as f32 + 1e-5).sqrt().recip();
        x.into_iter().zip(&gain).map(move |(x, g)| x * scale * g)
    };
    output(k, (0..k.grid()[0] as usize).flat_map(normed));
}

fn linear(k: &Launch<'_>) {
    let [batch, inputs, outputs, add] = sizes(k, 3);
    let (x, weights) = (row(k, 1, 0, batch * inputs), row(k, 2, 0, outputs * inputs));
    let products = x
        .chunks(inputs)
        .flat_map(|x| weights.chunks(inputs).map(|weights| dot(x, weights)));
    for (out, product) in k
        .write::<f32>(k.arg(0), batch * outputs)
        .iter_mut()
        .zip(products)
    {
        *out = if add == 0 { product } else { *out + product };
    }
}

fn attend(k: &Launch<'_>) {
    let [size, stride, position] = sizes(k, 3);
    let [heads, batch, _] = k.grid().map(|n| n as usize);
    let mut cache = k.write::<f32>(k.arg(1), (position + 1) * stride);
    let mut out = Vec::new();
    for i in 0..batch * heads {
        let [query, key, value] =
            [0, 1, 2].map(|part| row(k, 2, (i / heads * 3 + part) * heads + i % heads, size));
        let [keys, values] = [0, 1].map(|part| ((i / heads * 2 + part) * heads + i % heads) * size);
        cache[position * stride + keys..][..size].copy_from_slice(&key);
        cache[position * stride + values..][..size].copy_from_slice(&value);

        let score = |key| dot(&query, key) / (size as f32).sqrt();
        let scores: Vec<f32> = cache[keys..].chunks(stride).map(score).collect();
        let highest = scores.iter().copied().fold(f32::MIN, f32::max);
        let shares: Vec<f32> = scores.iter().map(|score| (score - highest).exp()).collect();
        let total: f32 = shares.iter().sum();
        out.extend((0..size).map(|d| {
            let terms = shares.iter().zip(cache[values..].chunks(stride));
            terms.map(|(share, value)| share * value[d]).sum::<f32>() / total
        }));
    }
    output(k, out.into_iter());
}

fn swiglu(k: &Launch<'_>) {
    let [width, n] = sizes(k, 2);
    let both = row(k, 1, 0, 2 * n);
    let pairs = both
        .chunks(2 * width)
        .flat_map(|row| row.iter().zip(&row[width..]));
    output(k, pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up));
}

fn argmax(k: &Launch<'_>) {
    let [vocabulary] = sizes(k, 2);
    for (sequence, token) in k.write::<u32>(k.arg(0), k.grid()[0]).iter_mut().enumerate() {
        let logits = row(k, 1, sequence, vocabulary);
        let better = |best: usize, i: usize| if logits[i] > logits[best] { i } else { best };
        *token = (0..vocabulary).fold(0, better) as u32;
    }
}
