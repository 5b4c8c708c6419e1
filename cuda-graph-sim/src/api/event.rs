//! Events.

use cuda_graph_sys::{
    cudaEvent_t, cudaEventBlockingSync, cudaEventDisableTiming, cudaEventRecordExternal,
    cudaEventWaitExternal,
};

use super::argument::Out;
use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure, unmodelled};
use crate::model::graph::Kind;
use crate::model::handle::Handle;
use crate::model::schedule::Point;
use crate::model::stream::{Event, Mark};
use crate::model::work::Work;

pub fn create(sim: &mut Lock, out: Out<cudaEvent_t>, flags: u32) -> Result {
    if flags & !(cudaEventBlockingSync | cudaEventDisableTiming) != 0 {
        return unmodelled(("event flags", flags));
    }
    let timed = flags & cudaEventDisableTiming == 0;
    let event = Event {
        device: sim.current_device()?,
        timed,
        mark: Mark::Nothing,
    };
    out.set_pointer(sim.events.insert(event))
}

pub fn destroy(sim: &mut Lock, event: Handle) -> Result {
    sim.check_device(sim.events.get_to_release(event)?.device)?;
    sim.events.remove(event).map(drop)
}

pub fn record(sim: &mut Lock, event: Handle, stream: Handle, flags: u32) -> Result {
    let stream = sim.usable(stream)?;
    ensure(
        sim.events.get(event)?.device == sim.streams[stream].device,
        Code::cudaErrorInvalidResourceHandle,
    )?;
    sim.events[event].mark = match (sim.capturing(stream)?, flags == cudaEventRecordExternal) {
        (true, true) => return sim.capture_node(stream, Kind::Record(event), false),
        (true, false) => Mark::Captured(sim.frontier(stream)?.clone()),
        (false, true) => return Err(Code::cudaErrorIllegalState.into()),
        (false, false) => Mark::Work(sim.enqueue(stream, Work::Nothing, None)),
    };
    Ok(())
}

pub fn wait(sim: &mut Lock, stream: Handle, event: Handle, flags: u32) -> Result {
    let stream = sim.usable(stream)?;
    let capturing = sim.capturing(stream)?;
    match sim.events.get(event)?.mark.clone() {
        _ if flags == cudaEventWaitExternal => sim.capture_node(stream, Kind::Wait(event), false),
        Mark::Nothing => Ok(()),
        Mark::Captured(frontier) => sim.join_capture(stream, &frontier),
        Mark::Work(_) if capturing => {
            let capture = sim.capture_of(stream);
            sim.invalidate(capture.as_slice(), Code::cudaErrorStreamCaptureIsolation)
        }
        Mark::Work(point) => {
            sim.enqueue(stream, Work::Nothing, Some(point));
            Ok(())
        }
    }
}

/// The checks of a call that asks about an event's progress. Gives its point and its device.
fn observable(sim: &mut Lock, event: Handle) -> Result<(Option<Point>, usize)> {
    let &Event {
        device, ref mark, ..
    } = sim.events.get(event)?;
    sim.check_device(device)?;
    let point = match mark {
        Mark::Nothing => None,
        Mark::Work(point) => Some(point.clone()),
        Mark::Captured(frontier) => {
            let capture = frontier.capture;
            ensure(sim.captures.contains(capture), INVALID)?;
            sim.captures[capture].invalidated = true;
            return Err(Code::cudaErrorCapturedEvent.into());
        }
    };
    sim.forbidden_in_capture()?;
    Ok((point, device))
}

pub fn query(sim: &mut Lock, event: Handle) -> Result {
    let (point, device) = observable(sim, event)?;
    point.map_or(Ok(()), |point| sim.query(&point, device))
}

pub fn synchronize(sim: &mut Lock, event: Handle) -> Result {
    let (point, device) = observable(sim, event)?;
    sim.wait(point.as_slice(), device)
}

pub fn elapsed(sim: &mut Lock, out: Out<f32>, start: Handle, end: Handle) -> Result {
    let unusable = Code::cudaErrorInvalidResourceHandle;
    let (first, second) = (sim.events.get(start)?, sim.events.get(end)?);
    ensure(
        first.timed && second.timed && first.device == second.device,
        unusable,
    )?;
    let ((Some(start), device), (Some(end), _)) = (observable(sim, start)?, observable(sim, end)?)
    else {
        return Err(unusable.into());
    };
    let mut time = |point: Point| {
        sim.query(&point, device)
            .map(|()| point.passed().map_or(0, |at| at.time) as f64)
    };
    out.set(((time(end)? - time(start)?) / 1e6) as f32)
}
