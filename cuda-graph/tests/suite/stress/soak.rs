//! Long runs leave memory and handle counts flat, with no call to `collect`.

use cuda_graph::Result;
use cuda_graph::prelude::*;
use cuda_graph_sim::{is_simulated, log_calls};

use self::Length::{Brief, Full};
use super::handles::{Balance, balance};
use super::report;
use crate::heap;
use crate::rig::{Rig, test};

/// A run is cut into this many rounds, of which the first fills the caches.
const ROUNDS: u32 = 10;

/// Runs that make objects wait for the device this often, which bounds what may be in flight. They
/// wait just before a round's last iteration, whose drops then release what came before.
const LAG: u32 = 10;

/// What may be in flight or cached at the end of one round and not of another. It does not depend on
/// the length of the run.
const HANDLE_SLACK: isize = 256;
const HEAP_SLACK: isize = 128 << 10;
const POOL_SLACK: usize = 32 << 10;

/// The process's resident bytes, and the bytes in use on the device by every process.
fn footprint(device: &Device) -> Result<[isize; 2]> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let kib = resident.map_or(0, |text| {
        text.trim_end_matches("kB").trim().parse().unwrap()
    });
    let memory = device.memory()?;
    Ok([kib << 10, (memory.total - memory.free) as isize])
}

#[derive(Clone, Copy)]
enum Length {
    Brief(u32),
    /// Also checks the device's memory, and so needs a GPU that no other process is using.
    Full(u32),
}

impl Length {
    fn count(self) -> u32 {
        let (Brief(count) | Full(count)) = self;
        count
    }
}

/// Calls `iteration` with each number below the length's count.
fn stays_flat(
    title: &str,
    stream: &Stream,
    length: Length,
    mut iteration: impl FnMut(u32) -> Result<()>,
) -> Result<()> {
    let (device, count) = (stream.device(), length.count());
    let pooled = || {
        device
            .pool()?
            .stats()
            .map(|pool| pool.in_use + pool.free_bytes)
    };
    let mut round = |number: u32| {
        let (result, log) = log_calls(|| {
            (number * count / ROUNDS..(number + 1) * count / ROUNDS)
                .try_for_each(&mut iteration)?;
            stream.synchronize()
        });
        result.map(|()| balance(&log, None))
    };
    round(0)?;
    let (pooled_before, mut handles, mut heap_growth) = (pooled()?, Balance::new(), 0);
    let mut footprints = vec![footprint(&device)?];
    for number in 1..ROUNDS {
        let (result, heap) = heap::measure(|| round(number));
        let kept = result?;
        for (kind, surplus) in &kept {
            *handles.entry(kind).or_default() += surplus;
        }
        heap_growth += heap.net_bytes + heap::measure(|| drop(kept)).1.net_bytes;
        footprints.push(footprint(&device)?);
    }
    let pool_growth = pooled()?.saturating_sub(pooled_before);
    // A leak grows in every round, while other tests and their processes come and go.
    let [resident, on_device] = [0, 1].map(|which| {
        let mut growth: Vec<_> = footprints
            .windows(2)
            .map(|pair| pair[1][which] - pair[0][which])
            .collect();
        growth.sort_unstable();
        growth[growth.len() / 4]
    });
    let mut figures = format!(
        "{count} {title}: heap {heap_growth:+} bytes, pool {pool_growth:+} bytes, handles {handles:?}"
    );
    // The simulator's own records are in the process's memory.
    let real = !is_simulated();
    if real {
        figures += &format!(
            "; growth by round, lower quartile: resident {resident:+} bytes, device {on_device:+} bytes"
        );
    }
    report(&figures);
    assert!(
        handles.values().all(|&surplus| surplus <= HANDLE_SLACK),
        "{figures}"
    );
    assert!(
        heap_growth <= HEAP_SLACK && pool_growth <= POOL_SLACK,
        "{figures}"
    );
    if real {
        assert!(resident <= 64 << 10, "{figures}");
        assert!(matches!(length, Brief(_)) || on_device <= 0, "{figures}");
    }
    Ok(())
}

fn replays(rig: &Rig, length: Length) -> Result<()> {
    let count = length.count();
    let (stream, reader) = (rig.stream(), rig.stream());
    let mut x = stream.zeroed(1)?;
    let exec = Graph::record(&rig.device, |q| rig.add(q, &mut x, 1))?.instantiate()?;
    stays_flat("replays", &stream, length, |i| {
        exec.launch(&stream)?;
        // Another stream reads for the last part of each round, and the launches before are steady.
        match (i % 100, i % (count / ROUNDS) + 500 >= count / ROUNDS) {
            (99, true) => assert_eq!(reader.download(&x)?, [i + 1]),
            (99, false) => stream.synchronize()?,
            _ => {}
        }
        Ok(())
    })
}

/// Half of the patches are made by hand, and half by a manager, with a new buffer or snapshot each.
fn patches(rig: &Rig, length: Length) -> Result<()> {
    let count = length.count();
    let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
    let (mut total, mut input) = (stream.zeroed(1)?, stream.zeroed(1)?);
    let exec =
        Graph::record(&rig.device, |q| rig.mix(q, &mut total, &input, 1, 0))?.instantiate()?;
    stays_flat("patches", &stream, length, |i| {
        if i % 2 == 0 {
            let next = stream.upload(&[i])?;
            exec.rebind_input(&input, &next)?;
            input = next;
            exec.launch(&stream)?;
        } else {
            graphs.run(&0, &stream, |q| {
                let mut temporary = q.scratch(1)?;
                q.upload(&[i], &mut temporary)?;
                rig.mix(q, &mut total, &temporary, 1, 0)
            })?;
        }
        if i % LAG == LAG - 2 {
            stream.synchronize()
        } else {
            Ok(())
        }
    })?;
    assert_eq!(
        stream.download(&total)?,
        [(0..count).fold(0, u32::wrapping_add)]
    );
    Ok(())
}

fn cycles(rig: &Rig, length: Length) -> Result<()> {
    let count = length.count();
    let stream = rig.stream();
    let mut total = PinnedBuffer::<u32>::new(&rig.device, 1)?;
    stays_flat("cycles", &stream, length, |i| {
        let mut own = rig.stream();
        let input = own.upload(&[i])?;
        let work = |q: &mut Queue<'_>| {
            let mut temporary = q.scratch(1)?;
            q.upload(&[1], &mut temporary)?;
            rig.mix(q, &mut temporary, &input, 1, 0)?;
            rig.mix(q, &mut total, &temporary, 1, 0)?;
            q.host((&mut total,), |(total,): (&mut [u32],)| total[0] += 1)
        };
        let graph = if i % 2 == 0 {
            own.capture(work)
        } else {
            Graph::record(&rig.device, work)
        }?;
        graph.instantiate()?.launch(&stream)?;
        if i % LAG == LAG - 2 {
            stream.synchronize()
        } else {
            Ok(())
        }
    })?;
    assert_eq!(*total.read()?, [(0..count).map(|i| i + 2).sum::<u32>()]);
    Ok(())
}

#[test]
fn soak_briefly_with_replays() {
    test(|rig| replays(rig, Brief(10_000)));
}

#[test]
fn soak_briefly_with_patches() {
    test(|rig| patches(rig, Brief(3_000)));
}

#[test]
fn soak_briefly_with_cycles_of_build_launch_and_drop() {
    test(|rig| cycles(rig, Brief(2_000)));
}

#[test]
#[ignore = "needs a GPU of its own"]
fn soak_with_a_million_replays() {
    test(|rig| replays(rig, Full(1_000_000)));
}

#[test]
#[ignore = "needs a GPU of its own"]
fn soak_with_a_hundred_thousand_patches() {
    test(|rig| patches(rig, Full(100_000)));
}

#[test]
#[ignore = "needs a GPU of its own"]
fn soak_with_ten_thousand_cycles_of_build_launch_and_drop() {
    test(|rig| cycles(rig, Full(10_000)));
}
