use cuda_graph::prelude::*;

fn borrows_a_local(q: &mut Queue<'_>) {
    let local = 0;
    let borrowed = &local; //~ E0597
    let _ = q.host((), move |()| assert_eq!(*borrowed, 0));
}

fn keeps_its_slice(q: &mut Queue<'_>, pinned: &PinnedBuffer<u8>) {
    let mut kept: Vec<&'static [u8]> = Vec::new();
    let _ = q.host((pinned,), move |(slice,)| kept.push(slice)); //~ E0521
}

fn main() {}
