use cuda_graph::prelude::*;

fn stream_used_in_a_session(mut stream: Stream) {
    let session = stream.begin_capture().unwrap();
    let _ = stream.synchronize();
    let _ = session.end();
}

fn stream_used_in_the_closure(mut stream: Stream) {
    let _ = stream.capture(|_| stream.synchronize());
}

fn stream_dropped_in_a_session(mut stream: Stream) {
    let session = stream.begin_capture().unwrap();
    drop(stream);
    let _ = session.end();
}

fn eager_queue_used_in_a_session(mut stream: Stream) {
    let mut eager = stream.queue();
    let _session = stream.begin_capture();
    let _ = eager.empty();
}

fn queue_used_after_the_end(mut session: CaptureSession<'_>) {
    let mut q = session.queue();
    let _ = session.end();
    let _ = q.empty();
}

fn main() {}
