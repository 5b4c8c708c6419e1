//! Streams and events: how issued work gets its dependencies.

use super::capture::Frontier;
use super::error::{Code, Result};
use super::handle::Handle;
use super::schedule::{Origin, Point, TICK_NS};
use super::work::Work;
use super::{Sim, thread};

/// With more tasks than this waiting, issuing work also runs some, which bounds memory.
const LONGEST_BACKLOG: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Legacy,
    PerThread,
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub device: usize,
    pub role: Role,
    pub priority: i32,
    pub tail: Option<Point>,
    pub capture: Option<Frontier>,
}

impl Stream {
    pub fn new(device: usize, role: Role, priority: i32) -> Self {
        Self {
            device,
            role,
            priority,
            tail: None,
            capture: None,
        }
    }

    /// Whether it and the legacy stream of `device` wait for each other.
    pub fn blocks_on(&self, device: usize) -> bool {
        self.device == device && matches!(self.role, Role::Blocking | Role::PerThread)
    }
}

pub struct Event {
    pub device: usize,
    pub timed: bool,
    pub mark: Mark,
}

/// What an event last recorded.
#[derive(Clone)]
pub enum Mark {
    Nothing,
    Work(Point),
    Captured(Frontier),
}

impl Sim {
    /// The stream that a handle means to this thread.
    pub fn resolve(&mut self, stream: Handle) -> Result<Handle> {
        let device = thread::DEVICE.get();
        Ok(match stream {
            0 | 1 => self.devices[device].legacy_stream,
            2 => *(self.devices[device].thread_streams.entry(thread::id()))
                .or_insert_with(|| self.streams.insert(Stream::new(device, Role::PerThread, 0))),
            _ => self.streams.get(stream).map(|_| stream)?,
        })
    }

    /// As `resolve`, for a call that ruins every blocking stream's capture if it names the legacy stream.
    pub fn resolve_unblocked(&mut self, stream: Handle) -> Result<Handle> {
        let stream = self.resolve(stream)?;
        let blockers = self.captures_blocking(stream);
        self.invalidate(&blockers, Code::cudaErrorStreamCaptureImplicit)?;
        Ok(stream)
    }

    /// As `resolve_unblocked`, for a call that gives the stream work or waits for it.
    pub fn usable(&mut self, stream: Handle) -> Result<Handle> {
        let stream = self.resolve_unblocked(stream)?;
        self.check_device(self.streams[stream].device)?;
        Ok(stream)
    }

    /// What the next work on `stream` has to wait for.
    pub fn predecessors(&self, stream: Handle) -> Vec<Point> {
        let this = &self.streams[stream];
        let mut after = Vec::from_iter(this.tail.clone());
        let device = &self.devices[this.device];
        if this.role == Role::Legacy {
            after.extend(
                self.streams
                    .values()
                    .filter(|s| s.blocks_on(this.device))
                    .filter_map(|s| s.tail.clone()),
            );
            after.extend(
                device
                    .orphans
                    .iter()
                    .filter(|s| s.blocks_on(this.device))
                    .filter_map(|s| s.tail.clone()),
            );
        } else if this.blocks_on(this.device) {
            after.extend(self.streams[device.legacy_stream].tail.clone());
        }
        after
    }

    pub fn origin(&mut self, stream: Handle) -> Origin {
        self.schedule.chains.host.time += TICK_NS;
        let host = self.schedule.chains.host.clone();
        Origin {
            device: self.streams[stream].device,
            stream,
            plan: None,
            priority: None,
            host,
        }
    }

    /// Adds a task to the schedule, and remembers it if it is a host function.
    pub fn add_task(&mut self, work: Work, origin: Origin, after: Vec<Point>) -> Point {
        let is_host = matches!(work, Work::Host(_));
        let point = self.schedule.add(work, origin, after);
        if is_host {
            if self.host_functions.len() == self.host_functions.capacity() {
                self.host_functions.retain(|point| point.passed().is_none());
            }
            self.host_functions.push(point.clone());
        }
        point
    }

    /// Appends work to a stream that is not capturing.
    pub fn enqueue(&mut self, stream: Handle, work: Work, also_after: Option<Point>) -> Point {
        let mut after = self.predecessors(stream);
        after.extend(also_after);
        let origin = self.origin(stream);
        let point = self.add_task(work, origin, after);
        self.set_tail(stream, point.clone());
        point
    }

    pub fn set_tail(&mut self, stream: Handle, point: Point) {
        if self.schedule.pending() > LONGEST_BACKLOG {
            self.schedule.demand(&point);
            self.drive();
        }
        self.streams[stream].tail = Some(point);
    }

    /// Gives work to a stream, or to the graph that it is capturing.
    pub fn submit(&mut self, stream: Handle, work: Work) -> Result {
        if self.capturing(stream)? {
            self.capture_node(stream, work.into(), false)
        } else {
            self.enqueue(stream, work, None);
            Ok(())
        }
    }

    /// The last work of every stream, destroyed ones included, on one device or on all.
    pub fn tails(&self, device: Option<usize>) -> Vec<Point> {
        let streams = self
            .streams
            .values()
            .chain(self.devices.iter().flat_map(|device| &device.orphans));
        streams
            .filter(|s| device.is_none_or(|device| device == s.device))
            .filter_map(|s| s.tail.clone())
            .collect()
    }

    /// Keeps a destroyed stream until the host knows that its work is over.
    pub fn orphan(&mut self, stream: Stream) {
        let (host, orphans) = (
            &self.schedule.chains.host,
            &mut self.devices[stream.device].orphans,
        );
        if orphans.len() == orphans.capacity() {
            let known = |tail: &Point| {
                tail.passed()
                    .is_some_and(|moment| host.follows(moment.stamp))
            };
            orphans.retain(|orphan| !orphan.tail.as_ref().is_none_or(known));
        }
        orphans.push(stream);
    }
}
