use cuda_graph::prelude::*;

fn outlives_its_buffer(pinned: PinnedBuffer<u8>) -> u8 {
    let guard = pinned.read().unwrap();
    drop(pinned); //~ E0505
    guard[0]
}

fn slice_outlives_its_guard(pinned: &PinnedBuffer<u8>) -> u8 {
    let guard = pinned.read().unwrap();
    let slice: &[u8] = &guard;
    drop(guard); //~ E0505
    slice[0]
}

fn reads_while_writing(mut pinned: PinnedBuffer<u8>) {
    let _writer = pinned.write();
    let _reader = pinned.read(); //~ E0502
}

fn writes_while_a_read_is_pending(mut pinned: PinnedBuffer<u8>) {
    let _pending = pinned.read_async();
    let _writer = pinned.try_write(); //~ E0502
}

fn issues_a_write_under_it(q: &mut Queue<'_>, mut pinned: PinnedBuffer<u8>) {
    let _guard = pinned.read();
    let _ = q.fill(&mut pinned, 0); //~ E0502
}

fn main() {}
