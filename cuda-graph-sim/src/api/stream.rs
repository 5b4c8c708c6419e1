//! Streams, and host functions on them.

use std::sync::Arc;

use cuda_graph_sys::{cudaHostFn_t, cudaStream_t, cudaStreamCallback_t, cudaStreamNonBlocking};

use super::argument::Out;
use crate::model::error::{Code, INVALID, Result, ensure};
use crate::model::handle::Handle;
use crate::model::host::Job;
use crate::model::stream::{Role, Stream};
use crate::model::work::{Callback, HostFunction, Work};
use crate::model::{Lock, limits};

pub fn create(sim: &mut Lock, out: Out<cudaStream_t>, flags: u32, priority: i32) -> Result {
    ensure(flags <= cudaStreamNonBlocking, INVALID)?;
    let role = if flags == cudaStreamNonBlocking {
        Role::NonBlocking
    } else {
        Role::Blocking
    };
    let stream = Stream::new(
        sim.current_device()?,
        role,
        priority.clamp(limits::GREATEST_PRIORITY, 0),
    );
    out.set_pointer(sim.streams.insert(stream))
}

pub fn destroy(sim: &mut Lock, stream: Handle) -> Result {
    let device = sim.streams.get_to_release(stream)?.device;
    sim.check_device(device)?;
    if let Some(handle) = sim.capture_of(stream) {
        let capture = &mut sim.captures[handle];
        if capture.streams[0] == stream {
            sim.abandon_capture(handle);
        } else {
            capture.streams.retain(|&member| member != stream);
        }
    }
    let stream = sim.streams.remove(stream)?;
    sim.orphan(stream);
    Ok(())
}

/// The checks of a call that asks about a stream's progress.
fn observable(sim: &mut Lock, stream: Handle) -> Result<(Handle, usize)> {
    let stream = sim.usable(stream)?;
    sim.refuse_capture(stream)?;
    sim.forbidden_in_capture()?;
    Ok((stream, sim.streams[stream].device))
}

pub fn synchronize(sim: &mut Lock, stream: Handle) -> Result {
    let (stream, device) = observable(sim, stream)?;
    let points = sim.predecessors(stream);
    sim.wait(&points, device)
}

pub fn query(sim: &mut Lock, stream: Handle) -> Result {
    let (stream, device) = observable(sim, stream)?;
    sim.predecessors(stream)
        .iter()
        .try_for_each(|point| sim.query(point, device))
}

pub fn priority(sim: &mut Lock, stream: Handle, out: Out<i32>) -> Result {
    let stream = sim.resolve_unblocked(stream)?;
    out.set(sim.streams[stream].priority)
}

pub fn device(sim: &mut Lock, stream: Handle, out: Out<i32>) -> Result {
    let stream = sim.resolve_unblocked(stream)?;
    out.set(sim.streams[stream].device as i32)
}

pub fn flags(sim: &mut Lock, stream: Handle, out: Out<u32>) -> Result {
    let stream = sim.resolve_unblocked(stream)?;
    out.set(if sim.streams[stream].role == Role::NonBlocking {
        cudaStreamNonBlocking
    } else {
        0
    })
}

pub fn add_callback(
    sim: &mut Lock,
    named: Handle,
    function: cudaStreamCallback_t,
    data: usize,
    flags: u32,
) -> Result {
    ensure(flags == 0, Code::cudaErrorInvalidValue)?;
    let stream = sim.usable(named)?;
    sim.refuse_capture(stream)?;
    let callback = Callback::new(
        function.ok_or(INVALID)?,
        named,
        data,
        &sim.schedule.chains.host,
    );
    let point = sim.enqueue(stream, Work::Callback(Arc::new(callback)), None);
    sim.host.send(Job::Demand(point));
    Ok(())
}

pub fn launch_host_function(
    sim: &mut Lock,
    stream: Handle,
    function: cudaHostFn_t,
    data: usize,
) -> Result {
    let stream = sim.usable(stream)?;
    sim.submit(
        stream,
        Work::Host(HostFunction {
            function: function.ok_or(INVALID)?,
            data,
        }),
    )
}

/// No attribute can be set in the model, so each has its default.
pub fn attribute(
    sim: &mut Lock,
    stream: Handle,
    _: cuda_graph_sys::cudaLaunchAttributeID,
    out: Out<cuda_graph_sys::cudaLaunchAttributeValue>,
) -> Result {
    sim.usable(stream)?;
    out.set(Default::default())
}
