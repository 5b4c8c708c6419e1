//! Copies and fills on a stream.

use std::sync::Arc;

use cuda_graph_sys::cudaMemcpyKind as Direction;

use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure};
use crate::model::handle::Handle;
use crate::model::memory::Space;
use crate::model::transfer::{Fill, Shape, Transfer};
use crate::model::work::Work;

/// A side that is said to be on the device must at least be memory that the device can reach.
pub fn check_direction(copy: &Transfer, direction: Direction) -> Result {
    let (from_device, to_device) = match direction {
        Direction::cudaMemcpyDefault | Direction::cudaMemcpyHostToHost => (false, false),
        Direction::cudaMemcpyHostToDevice => (false, true),
        Direction::cudaMemcpyDeviceToHost => (true, false),
        Direction::cudaMemcpyDeviceToDevice => (true, true),
        _ => return Err(Code::cudaErrorInvalidMemcpyDirection.into()),
    };
    let wrong = |said_device, space| said_device && space == Space::Pageable;
    ensure(
        !wrong(from_device, copy.from.space) && !wrong(to_device, copy.to.space),
        INVALID,
    )
}

/// # Safety
///
/// A pageable side is valid during the call or, in a capture, during every launch.
#[allow(clippy::too_many_arguments)]
pub unsafe fn pitched(
    sim: &mut Lock,
    to: usize,
    to_pitch: usize,
    from: usize,
    from_pitch: usize,
    width: usize,
    height: usize,
    direction: Direction,
    stream: Handle,
) -> Result {
    let stream = sim.usable(stream)?;
    let shape = Shape { width, height };
    if shape.is_empty() {
        return Ok(());
    }
    // SAFETY: outside a capture, a pageable side is staged or waited for before this returns.
    let mut copy =
        unsafe { Transfer::new(&sim.memory, (to, to_pitch), (from, from_pitch), shape) }?;
    check_direction(&copy, direction)?;
    if sim.capturing(stream)? {
        return sim.submit(stream, Work::Copy(Arc::new(copy)));
    }
    copy.check_was_mapped()?;
    let blocks = match (copy.from.space, copy.to.space) {
        (Space::Pageable, Space::Device(_)) => {
            copy.stage();
            false
        }
        (Space::Device(_) | Space::Pinned, Space::Device(_))
        | (Space::Device(_), Space::Pinned) => false,
        _ => true,
    };
    let point = sim.enqueue(stream, Work::Copy(Arc::new(copy)), None);
    let device = sim.streams[stream].device;
    if blocks {
        sim.wait(&[point], device)
    } else {
        Ok(())
    }
}

/// # Safety
///
/// As for [`pitched`].
pub unsafe fn linear(
    sim: &mut Lock,
    to: usize,
    from: usize,
    len: usize,
    way: Direction,
    stream: Handle,
) -> Result {
    // SAFETY: the caller's promise.
    unsafe { pitched(sim, to, len, from, len, len, 1, way, stream) }
}

/// # Safety
///
/// As for [`pitched`].
pub unsafe fn blocking(
    sim: &mut Lock,
    to: usize,
    from: usize,
    len: usize,
    direction: Direction,
) -> Result {
    sim.forbidden_in_capture()?;
    // SAFETY: the caller's promise.
    unsafe { linear(sim, to, from, len, direction, 0) }?;
    super::stream::synchronize(sim, 0)
}

pub fn peer(
    sim: &mut Lock,
    to: usize,
    to_device: i32,
    from: usize,
    from_device: i32,
    len: usize,
    stream: Handle,
) -> Result {
    for (address, device) in [(to, to_device), (from, from_device)] {
        let named = Space::Device(sim.ordinal(device)?);
        ensure(
            len == 0 || sim.memory.space(address, len)? == named,
            INVALID,
        )?;
    }
    // SAFETY: neither side is pageable.
    unsafe {
        linear(
            sim,
            to,
            from,
            len,
            Direction::cudaMemcpyDeviceToDevice,
            stream,
        )
    }
}

pub fn fill(sim: &mut Lock, to: usize, value: i32, len: usize, stream: Handle) -> Result {
    fill_rows(sim, to, len, value, len, 1, stream)
}

pub fn fill_rows(
    sim: &mut Lock,
    to: usize,
    pitch: usize,
    value: i32,
    width: usize,
    height: usize,
    stream: Handle,
) -> Result {
    let (stream, shape) = (sim.usable(stream)?, Shape { width, height });
    if shape.is_empty() {
        return Ok(());
    }
    let fill = Fill::new(&sim.memory, (to, pitch), shape, value as u32, 1)?;
    // A capture takes a fill of unmapped addresses, and instantiating it then fails.
    ensure(
        sim.capturing(stream)? || !fill.to.lacks_memory(&sim.memory),
        INVALID,
    )?;
    sim.submit(stream, Work::Fill(fill))
}
