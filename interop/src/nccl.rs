//! Just enough of NCCL for the examples: joining the ranks, and three collectives as foreign work.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};
use std::{env, fs, ptr, thread};

use anyhow::{Context, bail, ensure};
use cuda_graph::prelude::*;
use cuda_graph::sys::cudaStream_t;
use cuda_graph::{ForeignOptions, Result};
use libloading::Library;

use crate::{call, need_gpu, open};

const FLOAT32: c_int = 7;
const SUM: c_int = 0;

type Comm = *mut c_void;

#[repr(C)]
struct UniqueId([u8; 128]);

/// What the ranks do together.
#[derive(Clone, Copy, Debug)]
pub enum Collective {
    /// Each gets the sum of all.
    AllReduce,
    /// Each gets all, in the order of the ranks.
    AllGather,
    /// Each sends to the next rank, and receives from the one before.
    PassOn,
}

/// This process's place among the ranks.
pub struct Rank {
    /// Its number.
    pub index: usize,
    /// How many ranks there are.
    pub count: usize,
    /// Its GPU.
    pub device: Device,
    /// How often NCCL has been called, eagerly or in a capture.
    pub calls: Cell<u32>,
    nccl: &'static Library,
    comm: Comm,
}

impl Rank {
    /// Joins the others as the command line says: `RANK RANKS FILE`, or nothing to be alone. `FILE` is a new path
    /// that all can reach, through which rank 0 passes NCCL's id. A rank takes GPU number `RANK` modulo those
    /// that it sees.
    pub fn join() -> anyhow::Result<Self> {
        let (index, count, file) = match &env::args().skip(1).collect::<Vec<_>>()[..] {
            [] => (0, 1, None),
            [rank, ranks, file] => (
                rank.parse::<u16>().context("RANK is not a number")?,
                ranks.parse::<u16>().context("RANKS is not a number")?,
                Some(file.clone()),
            ),
            _ => bail!("the arguments are RANK RANKS FILE, or none"),
        };
        ensure!(index < count, "RANK must be less than RANKS");
        need_gpu()?;
        let device = Device::new(usize::from(index) % cuda_graph::devices().len())?;
        device.make_current()?;
        let nccl = open("libnccl.so.2")?;
        Ok(Self {
            comm: connect(nccl, index, count, file.as_deref())?,
            index: index.into(),
            count: count.into(),
            device,
            calls: Cell::new(0),
            nccl,
        })
    }

    /// Issues a collective. A manager captures it once, and `may_capture` says in which steps that may be.
    ///
    /// # Safety
    /// Every graph that holds it is dropped before [`leave`](Self::leave).
    pub unsafe fn issue(
        &self,
        q: &mut Queue<'_>,
        collective: Collective,
        (mine, result): (&DeviceBuffer<f32>, &mut DeviceBuffer<f32>),
        may_capture: bool,
    ) -> Result<NodeId> {
        let (len, parts) = (
            mine.len(),
            if matches!(collective, Collective::AllGather) {
                self.count
            } else {
                1
            },
        );
        assert_eq!(result.len(), parts * len);
        let options = ForeignOptions::new()
            .key(collective as u64)
            .may_capture(may_capture);
        // SAFETY: NCCL reads `mine` and writes `result`, which have the lengths that it needs.
        unsafe {
            q.foreign_with(options, (mine, result), |stream, (mine, result)| {
                self.calls.set(self.calls.get() + 1);
                self.call(collective, mine, result, len, stream)
            })
        }
    }

    /// # Safety
    /// The pointers suit the collective for `len` elements from each rank.
    unsafe fn call(
        &self,
        collective: Collective,
        mine: *const f32,
        result: *mut f32,
        len: usize,
        stream: cudaStream_t,
    ) -> Result<()> {
        let nccl = self.nccl;
        let after = |steps: usize| ((self.index + steps) % self.count) as c_int;
        // SAFETY: the caller's promise. The arguments have the types of nccl.h.
        unsafe {
            match collective {
                Collective::AllReduce => call!(
                    nccl,
                    ncclAllReduce(mine, result, len, FLOAT32, SUM, self.comm, stream)
                ),
                Collective::AllGather => call!(
                    nccl,
                    ncclAllGather(mine, result, len, FLOAT32, self.comm, stream)
                ),
                Collective::PassOn => {
                    call!(nccl, ncclGroupStart())?;
                    let sent = call!(
                        nccl,
                        ncclSend(mine, len, FLOAT32, after(1), self.comm, stream)
                    );
                    let received = call!(
                        nccl,
                        ncclRecv(
                            result,
                            len,
                            FLOAT32,
                            after(self.count - 1),
                            self.comm,
                            stream
                        )
                    );
                    sent.and(received).and(call!(nccl, ncclGroupEnd()))
                }
            }
        }
    }

    /// Ends its communicator. NCCL waits for the graphs that captured it, so they must have been dropped.
    pub fn leave(self) -> anyhow::Result<()> {
        self.device.synchronize()?;
        self.device.collect()?;
        // SAFETY: nothing uses the communicator any more.
        Ok(unsafe { call!(self.nccl, ncclCommDestroy(self.comm)) }?)
    }
}

/// Joins the communicator, whose id rank 0 passes to the others through `file`.
fn connect(nccl: &Library, rank: u16, ranks: u16, file: Option<&str>) -> anyhow::Result<Comm> {
    let (mut id, mut comm) = (UniqueId([0; 128]), ptr::null_mut::<c_void>());
    match file {
        Some(file) if rank > 0 => id = wait_for_id(file)?,
        // SAFETY: the output is a valid place.
        _ => unsafe { call!(nccl, ncclGetUniqueId(&mut id)) }?,
    }
    let written = file.filter(|_| rank == 0);
    if let Some(file) = written {
        fs::write(file, id.0).with_context(|| format!("cannot write {file}"))?;
    }
    // SAFETY: the output is a valid place.
    unsafe {
        call!(
            nccl,
            ncclCommInitRank(&mut comm, c_int::from(ranks), id, c_int::from(rank))
        )
    }?;
    // Every rank has read it by now.
    written.map(fs::remove_file).transpose()?;
    Ok(comm)
}

fn wait_for_id(file: &str) -> anyhow::Result<UniqueId> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(60) {
        if let Ok(Ok(id)) = fs::read(file).map(<[u8; 128]>::try_from) {
            return Ok(UniqueId(id));
        }
        thread::sleep(Duration::from_millis(50));
    }
    bail!("rank 0 did not write {file} within a minute")
}
