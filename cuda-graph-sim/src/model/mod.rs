//! The state of the simulated machine, and its rules. `api` translates C calls into these.

pub mod bytes;
pub mod capture;
mod clock;
pub mod error;
pub mod graph;
mod graph_addresses;
pub mod handle;
pub mod history;
pub mod host;
pub mod kernel;
pub mod limits;
mod lock;
pub mod mappings;
pub mod memory;
pub mod plan;
pub mod pool;
pub mod ptx;
mod random;
mod run;
pub mod schedule;
pub mod stream;
pub mod thread;
pub mod transfer;
pub mod twin;
pub mod update;
pub mod variable;
pub mod work;

use std::collections::BTreeMap;
use std::sync::Arc;

use capture::Capture;
use error::{Code, INVALID, Result};
use graph::Graph;
use handle::{Handle, Table};
use host::{HostThread, UserObject};
use kernel::Kernel;
pub use lock::Lock;
use mappings::Physical;
use memory::Memory;
use plan::Exec;
use pool::Pool;
use random::Random;
use schedule::{Point, Schedule};
use stream::{Event, Role, Stream};

use crate::{Config, Violation};

pub struct Device {
    /// The sticky error.
    pub fault: Option<Code>,
    /// Bytes taken by `cudaMalloc` and `cuMemCreate`.
    pub malloced: usize,
    pub default_pool: Handle,
    /// Where allocation nodes get their memory.
    pub graph_pool: Handle,
    legacy_stream: Handle,
    thread_streams: BTreeMap<u64, Handle>,
    /// Destroyed streams whose work may be unfinished.
    orphans: Vec<Stream>,
}

pub struct Sim {
    pub config: Config,
    pub devices: Vec<Device>,
    pub memory: Memory,
    pub schedule: Schedule,
    pub host: HostThread,
    pub violations: Vec<Violation>,

    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub captures: Table<Capture>,
    pub pools: Table<Pool>,
    pub physical: Table<Physical>,
    /// The bytes of all reserved ranges.
    pub reserved_addresses: usize,
    /// The kernels of each, or why it did not compile.
    pub libraries: Table<std::result::Result<kernel::Library, error::Code>>,
    pub kernels: Table<Kernel>,
    pub graphs: Table<Graph>,
    pub execs: Table<Exec>,
    /// The objects to which the program holds references, and how many.
    pub objects: Table<(Arc<UserObject>, u32)>,

    /// How many calls have been made.
    pub calls: u64,
    /// Whether a query leaves work unfinished, however often it is made.
    pub holding_back: bool,
    /// Host functions that may not have run.
    host_functions: Vec<Point>,
    /// How many threads are blocked in a call.
    waiters: usize,
}

impl Sim {
    fn new(config: Config, seed: u64) -> Self {
        let bad_handle = Code::cudaErrorInvalidResourceHandle;
        let mut streams = Table::new("stream", 0x51, bad_handle);
        let mut pools = Table::new("memory pool", 0x52, INVALID);
        let device = |ordinal| {
            let mut graph_pool = Pool::on(ordinal);
            graph_pool.release_threshold = usize::MAX;
            Device {
                fault: None,
                malloced: 0,
                default_pool: pools.insert(Pool::on(ordinal)),
                graph_pool: pools.insert(graph_pool),
                legacy_stream: streams.insert(Stream::new(ordinal, Role::Legacy, 0)),
                thread_streams: BTreeMap::new(),
                orphans: Vec::new(),
            }
        };
        Self {
            config,
            devices: (0..config.devices).map(device).collect(),
            memory: Memory::new(seed),
            schedule: Schedule::new(seed),
            host: HostThread::spawn(),
            violations: Vec::new(),
            streams,
            pools,
            events: Table::new("event", 0x53, bad_handle),
            captures: Table::new("capture", 0x54, INVALID),
            libraries: Table::new("module", 0x55, bad_handle),
            kernels: Table::new("kernel", 0x56, Code::cudaErrorInvalidDeviceFunction),
            graphs: Table::new("graph", 0x57, INVALID),
            execs: Table::new("exec", 0x58, INVALID),
            objects: Table::new("user object", 0x59, INVALID),
            physical: Table::new("physical allocation", 0x5a, INVALID),
            reserved_addresses: 0,
            calls: 0,
            holding_back: false,
            host_functions: Vec::new(),
            waiters: 0,
        }
    }

    pub fn reseed(&mut self, seed: u64) {
        (self.schedule.random, self.memory.junk) = (Random(seed), Random(seed));
    }

    /// Fails with the sticky error of `device`, if it has one.
    pub fn check_device(&self, device: usize) -> Result {
        self.devices[device]
            .fault
            .map_or(Ok(()), |code| Err(code.into()))
    }

    /// The thread's current device, unless that is lost.
    pub fn current_device(&self) -> Result<usize> {
        let device = thread::DEVICE.get();
        self.check_device(device).map(|()| device)
    }

    pub fn ordinal(&self, device: i32) -> Result<usize> {
        let device = usize::try_from(device)
            .ok()
            .filter(|&device| device < self.devices.len());
        Ok(device.ok_or(Code::cudaErrorInvalidDevice)?)
    }
}
