use cuda_graph::{indirect, prelude::*};

fn aliases_an_argument(q: &mut Queue<'_>, kernel: &Kernel, mut x: DeviceBuffer<u32>) {
    let _ = unsafe { q.launch(kernel, LaunchConfig::new(1, 1), (&mut x, indirect(&x))) }; //~ E0502
}

fn main() {}
