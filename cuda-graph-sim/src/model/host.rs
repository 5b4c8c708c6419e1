//! The one thread that runs host functions, callbacks and the destructors of user objects.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::clock::Moment;
use super::error::Code;
use super::schedule::Point;
use super::work::{HostFunction, Work};
use super::{Lock, thread};

/// A program that is silent for this long may be waiting for a host function, as it can on a GPU.
const PATIENCE: Duration = Duration::from_millis(200);

static UNFINISHED_JOBS: AtomicUsize = AtomicUsize::new(0);
static USER_OBJECTS: AtomicUsize = AtomicUsize::new(0);

pub enum Job {
    /// Run the host function or callback of a started task.
    Run(usize, Moment),
    /// Bring about a point that no call may ever wait for.
    Demand(Point),
    Destroy(HostFunction),
}

#[derive(Clone)]
pub struct HostThread(Sender<(Instant, Job)>);

impl HostThread {
    pub fn spawn() -> Self {
        let (sender, receiver) = mpsc::channel();
        let builder = std::thread::Builder::new().name("cuda-graph-sim".into());
        builder
            .spawn(move || serve(&receiver))
            .expect("cannot start the simulator's thread");
        Self(sender)
    }

    pub fn send(&self, job: Job) {
        self.send_at(Instant::now(), job);
    }

    pub fn send_at(&self, due: Instant, job: Job) {
        UNFINISHED_JOBS.fetch_add(1, Ordering::SeqCst);
        self.0
            .send((due, job))
            .expect("the simulator's thread never ends");
    }

    pub fn is_idle(&self) -> bool {
        UNFINISHED_JOBS.load(Ordering::SeqCst) == 0
    }
}

fn serve(receiver: &Receiver<(Instant, Job)>) {
    thread::IN_CALLBACK.set(true);
    let mut early = Vec::<(Instant, Job)>::new();
    let mut calls_seen = 0;
    loop {
        let now = Instant::now();
        let soonest = (0..early.len()).min_by_key(|&index| early[index].0);
        match soonest {
            Some(index) if early[index].0 <= now => perform(early.swap_remove(index).1),
            _ => {
                match receiver.recv_timeout(soonest.map_or(PATIENCE, |index| early[index].0 - now))
                {
                    Ok(job) => early.push(job),
                    Err(RecvTimeoutError::Timeout) if soonest.is_none() => {
                        prompt_if_silent(&mut calls_seen)
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        }
    }
}

fn prompt_if_silent(calls_seen: &mut u64) {
    let mut sim = Lock::take();
    if std::mem::replace(calls_seen, sim.calls) == sim.calls {
        for point in &std::mem::take(&mut sim.host_functions) {
            sim.schedule.demand(point);
        }
        sim.drive();
    }
}

fn perform(job: Job) {
    let mut sim = Lock::take();
    match job {
        Job::Demand(point) => sim.schedule.demand(&point),
        Job::Destroy(destructor) => {
            sim.unlocked(|| call(destructor));
            USER_OBJECTS.fetch_sub(1, Ordering::SeqCst);
        }
        Job::Run(slot, moment) => {
            // The function can tell any thread that its stream has come this far.
            sim.schedule.chains.host_step(Some(&moment));
            let task = sim.schedule.task(slot);
            let (work, device) = (task.work.clone(), task.origin.device);
            match (work, sim.devices[device].fault) {
                (Work::Host(function), None) => sim.unlocked(|| call(function)),
                (Work::Callback(callback), fault) => sim.unlocked(|| {
                    let stream = ptr::without_provenance_mut(callback.stream);
                    let data = ptr::with_exposed_provenance_mut(callback.data);
                    // SAFETY: whoever added the callback promised that it can be called so, once.
                    unsafe { (callback.function)(stream, fault.unwrap_or(Code::cudaSuccess), data) }
                }),
                _ => {}
            }
            sim.schedule.finish(slot, moment);
        }
    }
    sim.drive();
    UNFINISHED_JOBS.fetch_sub(1, Ordering::SeqCst);
}

fn call(host: HostFunction) {
    // SAFETY: whoever gave CUDA the function promised that it can be called with this pointer.
    unsafe { (host.function)(ptr::with_exposed_provenance_mut(host.data)) }
}

/// Shared by the program and by the graphs, execs and launches that retain it.
pub struct UserObject {
    destructor: HostFunction,
    host: HostThread,
}

impl UserObject {
    pub fn new(destructor: HostFunction, host: HostThread) -> Self {
        USER_OBJECTS.fetch_add(1, Ordering::SeqCst);
        Self { destructor, host }
    }

    /// How many have yet to be destroyed.
    pub fn count() -> usize {
        USER_OBJECTS.load(Ordering::SeqCst)
    }
}

impl Drop for UserObject {
    fn drop(&mut self) {
        self.host.send(Job::Destroy(self.destructor));
    }
}
