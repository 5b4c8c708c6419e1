use cuda_graph::prelude::*;

fn stream_used_in_a_session(mut stream: Stream) {
    let session = stream.begin_capture().unwrap();
    let _ = stream.synchronize(); //~ E0502
    let _ = session.end();
}

fn stream_used_in_the_closure(mut stream: Stream) {
    let _ = stream.capture(|_| stream.synchronize()); //~ E0502
}

fn stream_dropped_in_a_session(mut stream: Stream) {
    let session = stream.begin_capture().unwrap();
    drop(stream); //~ E0505
    let _ = session.end();
}

fn eager_queue_used_in_a_session(mut stream: Stream) {
    let mut eager = stream.queue();
    let _session = stream.begin_capture(); //~ E0502
    let _ = eager.empty();
}

fn queue_used_after_the_end(mut session: CaptureSession<'_>) {
    let mut q = session.queue();
    let _ = session.end(); //~ E0505
    let _ = q.empty();
}

fn borrowed_stream_swapped_out(mut borrowed: cuda_graph::BorrowedStream<'_>, own: Stream) -> Stream {
    std::mem::replace(&mut *borrowed, own) //~ E0596
}

fn owner_dropped_before_its_borrowed_stream(owner: String, lend: fn(&String) -> cuda_graph::BorrowedStream<'_>) {
    let _borrowed = lend(&owner);
    drop(owner); //~ E0505
}

fn main() {}
