//! The kernels on the CPU: the reference, and what the simulator runs in their place.

/// The edges of a square image, and how often each shade occurs.
pub fn analyse(image: &[u8]) -> (Vec<u8>, Vec<u32>) {
    let edges = strongest(&gradient(image, 1), &gradient(image, image.len().isqrt()));
    let mut counts = vec![0; 256];
    histogram(&mut counts, image);
    (edges, counts)
}

fn gradient(image: &[u8], stride: usize) -> Vec<u8> {
    let further = image.iter().cycle().skip(stride);
    image
        .iter()
        .zip(further)
        .map(|(a, &b)| a.abs_diff(b))
        .collect()
}

fn strongest(a: &[u8], b: &[u8]) -> Vec<u8> {
    a.iter().zip(b).map(|(&a, &b)| a.max(b)).collect()
}

fn histogram(counts: &mut [u32], image: &[u8]) {
    image
        .iter()
        .for_each(|&shade| counts[usize::from(shade)] += 1);
}

pub fn register_twins() {
    cuda_graph_sim::register("gradient", |k| {
        let n: u32 = k.arg(3);
        let out = gradient(&k.read(k.arg(1), n), k.arg::<u32>(2) as usize);
        k.write(k.arg(0), n).copy_from_slice(&out);
    });
    cuda_graph_sim::register("strongest", |k| {
        let n: u32 = k.arg(3);
        let out = strongest(&k.read(k.arg(1), n), &k.read(k.arg(2), n));
        k.write(k.arg(0), n).copy_from_slice(&out);
    });
    cuda_graph_sim::register("histogram", |k| {
        let image = k.read(k.arg(1), k.arg::<u32>(2));
        histogram(&mut k.write(k.arg(0), 256), &image);
    });
}
