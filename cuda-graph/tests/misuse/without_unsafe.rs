use cuda_graph::prelude::*;

fn unseen_code(q: &mut Queue<'_>, device: &Device, kernel: &Kernel) {
    let _ = q.launch(kernel, LaunchConfig::new(1, 1), ());
    let _ = Module::load(device, "");
    let _ = Module::load_file(device, "");
}

fn raw_handles(device: &Device) {
    let _ = Stream::from_raw(std::ptr::null_mut());
    let _ = Stream::borrow_raw(std::ptr::null_mut());
    let _ = Graph::from_raw(device, std::ptr::null_mut(), ());
    let _ = Kernel::from_symbol(device, std::ptr::null());
    let _ = DeviceBuffer::<u8>::from_raw(device, std::ptr::null_mut(), 0, ());
}

fn main() {}
