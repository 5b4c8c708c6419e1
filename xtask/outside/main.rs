//! A user's program, which `cargo xtask outside` builds outside the checkout.

fn main() {
    println!("{}", env!("BUILT"));
    match cuda_graph::Device::new(0) {
        Ok(device) => println!("Available: {}", device.name()),
        Err(error) => println!("{:?}: {error}", error.kind()),
    }
    println!("{}", cuda_graph::versions());
}
