//! The kernel on the CPU: the reference, and what the simulator runs in its place.

pub fn scramble(values: &[u32], rounds: u32) -> Vec<u32> {
    let round = |x: u32, _| (x ^ (x >> 15)).wrapping_mul(0x2c1b_3c6d).wrapping_add(1);
    values.iter().map(|&x| (0..rounds).fold(x, round)).collect()
}

pub fn register_twins() {
    cuda_graph_sim::register("scramble", |k| {
        let n: u32 = k.arg(3);
        let out = scramble(&k.read(k.arg(1), n), k.arg(2));
        k.write(k.arg(0), n).copy_from_slice(&out);
    });
}
