//! An NCCL all-reduce between two kernels of our own, in every mode, on any number of ranks.
//!
//! `nccl` runs one rank. For more, start `nccl RANK RANKS FILE` once for each GPU, where `FILE` is
//! a new path that all ranks can reach. A rank takes GPU number `RANK` modulo those that it sees.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};
use std::{env, fs, ptr, thread};

use anyhow::{Context, bail, ensure};
use cuda_graph::prelude::*;
use cuda_graph::sys::cudaStream_t;
use cuda_graph::{Error, ForeignOptions, Result};
use cuda_graph_interop::{Affine, Mode, check, need_gpu, open};
use libloading::Library;

const LEN: usize = 1024;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

type Comm = *mut c_void;
type AllReduce =
    unsafe extern "C" fn(*const f32, *mut f32, usize, c_int, c_int, Comm, cudaStream_t) -> c_int;

#[repr(C)]
struct UniqueId([u8; 128]);

fn main() -> anyhow::Result<()> {
    let (rank, ranks, file) = match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => (0, 1, None),
        [rank, ranks, file] => (
            rank.parse::<u16>().context("RANK is not a number")?,
            ranks.parse::<u16>().context("RANKS is not a number")?,
            Some(file.clone()),
        ),
        _ => bail!("usage: nccl [RANK RANKS FILE]"),
    };
    ensure!(rank < ranks, "RANK must be less than RANKS");
    need_gpu()?;
    let device = Device::new(usize::from(rank) % cuda_graph::devices().len().max(1))?;
    device.make_current()?;
    let nccl = open("libnccl.so.2")?;
    let comm = connect(nccl, rank, ranks, file.as_deref())?;
    // SAFETY: the signatures are those of nccl.h.
    let (all_reduce, destroy): (AllReduce, unsafe extern "C" fn(Comm) -> c_int) =
        unsafe { (*nccl.get("ncclAllReduce")?, *nccl.get("ncclCommDestroy")?) };

    run(&device, comm, all_reduce, rank, ranks)?;

    // NCCL waits for the graphs that captured a communicator, so they go first.
    device.synchronize()?;
    device.collect()?;
    // SAFETY: nothing uses the communicator any more.
    Ok(Error::check_status("ncclCommDestroy", unsafe {
        destroy(comm)
    })?)
}

fn run(
    device: &Device,
    comm: Comm,
    all_reduce: AllReduce,
    rank: u16,
    ranks: u16,
) -> anyhow::Result<()> {
    let (mut stream, graphs) = (Stream::new(device)?, GraphManager::new(device)?);
    let affine = Affine::load(device)?;
    let input = stream.upload(&(0..LEN).map(|i| (i % 100) as f32).collect::<Vec<_>>())?;
    let mut output = stream.zeroed(LEN)?;

    // Eager comes first, so that NCCL sets up its connections outside a capture.
    for (round, mode) in (1u8..).zip(Mode::ALL.into_iter().chain([Mode::Managed; 3])) {
        let a = f32::from(round);
        mode.run(&graphs, &mut stream, |q| -> Result<NodeId> {
            let (mut mine, mut sum) = (q.scratch(LEN)?, q.scratch(LEN)?);
            affine.launch(q, &mut mine, &input, (a, rank.into()))?;
            // With a constant key the manager captures the collective once, and patches around it.
            let options = ForeignOptions::new().key(0);
            // SAFETY: NCCL reads `mine` and writes `sum`, and the communicator outlives the graphs.
            unsafe {
                q.foreign_with(options, (&mine, &mut sum), |stream, (mine, sum)| {
                    Error::check_status(
                        "ncclAllReduce",
                        all_reduce(mine, sum, LEN, FLOAT32, SUM, comm, stream),
                    )
                })?;
            }
            affine.launch(q, &mut output, &sum, (2.0, 1.0))
        })?;
        let sum = |i: usize| {
            (0..ranks)
                .map(|rank| a * (i % 100) as f32 + f32::from(rank))
                .sum::<f32>()
        };
        let what = format!("rank {rank} of {ranks}, round {round}: {mode:?}");
        check(
            &what,
            &stream.download(&output)?,
            (0..LEN).map(|i| 2.0 * sum(i) + 1.0),
        )?;
    }
    Ok(())
}

/// Joins the communicator, whose id rank 0 passes to the others through `file`.
fn connect(nccl: &Library, rank: u16, ranks: u16, file: Option<&str>) -> anyhow::Result<Comm> {
    type GetId = unsafe extern "C" fn(&mut UniqueId) -> c_int;
    type Init = unsafe extern "C" fn(&mut Comm, c_int, UniqueId, c_int) -> c_int;
    // SAFETY: the signatures are those of nccl.h.
    let (get_id, init): (GetId, Init) = unsafe {
        (
            *nccl.get("ncclGetUniqueId")?,
            *nccl.get("ncclCommInitRank")?,
        )
    };
    let (mut id, mut comm) = (UniqueId([0; 128]), ptr::null_mut());
    match file {
        Some(file) if rank > 0 => id = wait_for_id(file)?,
        // SAFETY: the output is a valid place.
        _ => Error::check_status("ncclGetUniqueId", unsafe { get_id(&mut id) })?,
    }
    let written = file.filter(|_| rank == 0);
    if let Some(file) = written {
        fs::write(file, id.0).with_context(|| format!("cannot write {file}"))?;
    }
    // SAFETY: the output is a valid place.
    Error::check_status("ncclCommInitRank", unsafe {
        init(&mut comm, ranks.into(), id, rank.into())
    })?;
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
