//! The stencil on the CPU: the reference, and what the simulator runs in place of the kernel.

/// A cold plate with a hot patch.
pub fn hot_patch(side: usize) -> Vec<f32> {
    let is_hot = |i| i % side < side / 2 && i / side < side / 4;
    (0..side * side).map(|i| f32::from(is_hot(i))).collect()
}

/// The plate after `steps` steps.
pub fn diffuse(start: &[f32], rate: f32, steps: usize) -> Vec<f32> {
    let side = start.len().isqrt();
    (0..steps).fold(start.to_vec(), |now, _| {
        let at = |x, y| now[y % side * side + x % side];
        let cell = |i| {
            let (x, y) = (i % side + side, i / side + side);
            let around = at(x + 1, y) + at(x - 1, y) + at(x, y + 1) + at(x, y - 1);
            at(x, y) + rate * (around - 4.0 * at(x, y))
        };
        (0..now.len()).map(cell).collect()
    })
}

pub fn register_twins() {
    cuda_graph_sim::register("diffuse", |k| {
        let cells = k.arg::<u32>(3).pow(2);
        let next = diffuse(&k.read(k.arg(1), cells), k.arg(2), 1);
        k.write(k.arg(0), cells).copy_from_slice(&next);
    });
}
