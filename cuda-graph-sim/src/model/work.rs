//! The things that a stream or a graph can be asked to do.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use cuda_graph_sys::{cudaGraphConditionalNodeType, cudaStream_t};

use super::clock::Moment;
use super::error::Code;
use super::handle::Handle;
use super::history::{Actor, History, Mode};
use super::kernel::KernelLaunch;
use super::transfer::{Fill, Transfer};
use crate::Violation;

#[derive(Clone)]
pub enum Work {
    Nothing,
    Kernel(Arc<KernelLaunch>),
    Copy(Arc<Transfer>),
    Fill(Fill),
    Host(HostFunction),
    Callback(Arc<Callback>),
    Allocate(usize),
    Free(usize),
    /// The start of a launch, which gives conditions their default values.
    ResetConditions,
    Branch(Branch),
}

impl Work {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Nothing => "nothing",
            Self::Kernel(launch) => launch.function.entry.name,
            Self::Copy(_) => "memcpy",
            Self::Fill(_) => "memset",
            Self::Host(_) | Self::Callback(_) => "host function",
            Self::Allocate(_) => "allocation",
            Self::Free(_) => "free",
            Self::ResetConditions => "graph launch",
            Self::Branch(_) => "conditional node",
        }
    }
}

#[derive(Clone, Copy)]
pub struct HostFunction {
    pub function: unsafe extern "C" fn(*mut c_void),
    pub data: usize,
}

/// What `cudaStreamAddCallback` was given, and when.
pub struct Callback {
    pub function: unsafe extern "C" fn(cudaStream_t, Code, *mut c_void),
    pub stream: Handle,
    pub data: usize,
    added: Instant,
    added_logically: u64,
}

impl Callback {
    pub fn new(
        function: unsafe extern "C" fn(cudaStream_t, Code, *mut c_void),
        stream: Handle,
        data: usize,
        host: &Moment,
    ) -> Self {
        Self {
            function,
            stream,
            data,
            added: Instant::now(),
            added_logically: host.time,
        }
    }

    /// When the work before it would really be over, so that a future behind a slow kernel pends.
    pub fn due(&self, at: &Moment) -> Instant {
        self.added + std::time::Duration::from_nanos(at.time.saturating_sub(self.added_logically))
    }
}

/// A conditional node.
#[derive(Clone)]
pub struct Branch {
    pub kind: cudaGraphConditionalNodeType,
    pub condition: Arc<Condition>,
    pub bodies: Arc<[Handle]>,
}

impl Branch {
    /// The body that `value` selects.
    pub fn choose(&self, value: u32) -> Option<Handle> {
        let index = match self.kind {
            cudaGraphConditionalNodeType::cudaGraphCondTypeSwitch => value as usize,
            _ => usize::from(value == 0),
        };
        self.bodies.get(index).copied()
    }

    pub fn repeats(&self) -> bool {
        self.kind == cudaGraphConditionalNodeType::cudaGraphCondTypeWhile
    }
}

/// The variable behind a conditional handle. It is checked for races, as memory is.
pub struct Condition {
    pub default: Option<u32>,
    state: Mutex<(u32, History)>,
}

impl Condition {
    pub fn new(default: Option<u32>, junk: u32) -> Self {
        Self {
            default,
            state: Mutex::new((junk, History::default())),
        }
    }

    pub fn get(&self, by: Actor<'_>, races: &mut Vec<Violation>) -> u32 {
        self.access(Mode::Read, by, races).0
    }

    pub fn set(&self, value: u32, by: Actor<'_>, races: &mut Vec<Violation>) {
        self.access(Mode::Write, by, races).0 = value;
    }

    fn access(
        &self,
        mode: Mode,
        by: Actor<'_>,
        races: &mut Vec<Violation>,
    ) -> MutexGuard<'_, (u32, History)> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        races.extend(
            state
                .1
                .access(0..4, mode, by)
                .map(|race| race.within("a conditional handle")),
        );
        state
    }
}
