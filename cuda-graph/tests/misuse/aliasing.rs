use cuda_graph::{ArgList, prelude::*};

fn in_one_launch(q: &mut Queue<'_>, kernel: &Kernel, mut x: DeviceBuffer<u32>) {
    let one = LaunchConfig::new(1, 1);
    let _ = unsafe { q.launch(kernel, one, (&x, &mut x)) }; //~ E0502
}

fn in_a_list(mut x: DeviceBuffer<u32>) {
    let mut args = ArgList::new();
    args.push(&mut x);
    args.push(&x); //~ E0502
}

fn in_a_copy(q: &mut Queue<'_>, mut x: DeviceBuffer<u32>) {
    let front = x.view(..2).unwrap();
    let mut middle = x.view_mut(1..3).unwrap(); //~ E0502
    let _ = q.copy(&front, &mut middle);
}

fn in_a_host_function(q: &mut Queue<'_>, mut x: PinnedBuffer<u32>) {
    let _ = q.host((&mut x, &mut x), |_| ()); //~ E0499
}

fn by_rebinding(exec: &GraphExec, written: &DeviceBuffer<u32>, shared: &DeviceBuffer<u32>) {
    let _ = exec.rebind(written, &mut *shared); //~ E0596
}

fn main() {}
