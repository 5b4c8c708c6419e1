use cuda_graph::prelude::*;

fn unseen_code(q: &mut Queue<'_>, device: &Device, kernel: &Kernel) {
    let _ = q.launch(kernel, LaunchConfig::new(1, 1), ()); //~ E0133
    let _ = Module::load(device, ""); //~ E0133
    let _ = Module::load_file(device, ""); //~ E0133
}

fn raw_handles(device: &Device) {
    let _ = Stream::from_raw(std::ptr::null_mut()); //~ E0133
    let _ = Stream::borrow_raw(std::ptr::null_mut()); //~ E0133
    let _ = Graph::from_raw(device, std::ptr::null_mut(), ()); //~ E0133
    let _ = Kernel::from_symbol(device, std::ptr::null()); //~ E0133
    let _ = DeviceBuffer::<u8>::from_raw(device, std::ptr::null_mut(), 0, ()); //~ E0133
}

fn main() {}
