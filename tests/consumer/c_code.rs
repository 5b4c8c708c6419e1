//! Graphs and streams crossing between C and Rust, with no cast: the handle types are shared.

use std::ptr;

use cuda_graph::{Device, Graph, Result, Stream};
use cuda_graph_consumer::{consumer_fill_graph, consumer_replay};
use cuda_graph_sys::{cudaError_t, cudaGraphDestroy};

#[test]
#[ignore = "needs a GPU"]
fn a_graph_built_in_c_is_launched_from_rust() -> Result<()> {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let mut words = stream.zeroed::<u32>(100)?;

    let mut raw = ptr::null_mut();
    // SAFETY: the graph writes only the 100 elements of `words`, and C hands it over to us.
    let graph = unsafe {
        let status = consumer_fill_graph(&mut raw, words.as_raw().cast(), 100, 0xC0DE);
        assert_eq!(status, cudaError_t::cudaSuccess);
        Graph::from_raw(&device, raw, (&mut words,))?
    };
    graph.instantiate()?.launch(&stream)?;

    assert_eq!(stream.download(&words)?, [0xC0DE; 100]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_given_to_c_keeps_its_buffers_alive() -> Result<()> {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let source = stream.upload(&[1_u32, 2, 3])?;
    let mut target = stream.zeroed::<u32>(3)?;
    let raw = Graph::record(&device, |q| q.copy(&source, &mut target))?.into_raw()?;

    // If the graph did not hold `source`, this buffer would take its memory.
    drop(source);
    let _successor = stream.upload(&[9_u32; 3])?;

    // SAFETY: the graph is ours and is destroyed once. It runs on the stream that its buffers were
    // last used on, which orders it with the library's work.
    unsafe {
        assert_eq!(
            consumer_replay(raw, stream.as_raw(), 2),
            cudaError_t::cudaSuccess
        );
        assert_eq!(cudaGraphDestroy(raw), cudaError_t::cudaSuccess);
    }
    assert_eq!(stream.download(&target)?, [1, 2, 3]);
    Ok(())
}
