use cuda_graph::prelude::*;

fn mixed(stream: &Stream, ints: &mut DeviceBuffer<u32>, floats: &DeviceBuffer<f32>) {
    let mut q = stream.queue();
    let _ = q.copy::<f32>(floats, ints); //~ E0277
    let _ = q.fill::<f32>(ints, 1.0); //~ E0277
    let _ = q.upload::<u8>(&[0; 4], ints); //~ E0277
    let _ = stream.download::<u32>(floats); //~ E0277
}

fn not_plain_data(stream: &Stream) {
    let _ = stream.alloc::<bool>(1); //~ E0277
    let _ = PinnedBuffer::<String>::new(&stream.device(), 1); //~ E0599
}

fn main() {}
