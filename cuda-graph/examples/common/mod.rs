//! What the examples share: the choice between a GPU and the simulator, checks and timing.
//!
//! A program of your own needs none of this, and no `cpu.rs`: it starts with `Device::new(0)`.

#![allow(dead_code, reason = "no example uses all of it")]

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use cuda_graph::Device;
use cuda_graph_sim::is_simulated;

/// The result of an example, which fails if the library or a check does.
pub type Checked<T = ()> = Result<T, Box<dyn Error>>;

/// Runs an example on the first GPU, or else on the simulator, which also looks for races.
pub fn run(example: impl FnOnce(&Device) -> Checked) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    cuda_graph_sim::exclusive(|| {
        if is_simulated() {
            eprintln!("The simulator checks results at a tiny size. Timings need a GPU.");
        }
        if let Err(error) = (|| example(&Device::new(0)?))() {
            eprintln!("error: {error}");
            code = ExitCode::FAILURE;
        }
    });
    code
}

/// Chooses the size of a problem.
pub fn size<T>(on_gpu: T, on_simulator: T) -> T {
    if is_simulated() { on_simulator } else { on_gpu }
}

/// Fails with `complaint` unless `holds`.
pub fn ensure(holds: bool, complaint: &str) -> Checked {
    if holds { Ok(()) } else { Err(complaint.into()) }
}

/// Fails unless each value is within `tolerance` of the expected one. A NaN never is.
pub fn ensure_close<T: Copy + Into<f64>>(found: &[T], expected: &[T], tolerance: f64) -> Checked {
    ensure(found.len() == expected.len(), "the lengths differ")?;
    for (i, (&found, &expected)) in found.iter().zip(expected).enumerate() {
        let (found, expected): (f64, f64) = (found.into(), expected.into());
        if found.is_nan() || (found - expected).abs() > tolerance {
            return Err(format!("element {i} is {found}, but should be {expected}").into());
        }
    }
    Ok(())
}

/// How long some work took on a GPU. The simulator gives none.
pub type Time = Option<Duration>;

/// Times `work` until the device is idle: the median of five runs, after one to warm up.
/// The simulator runs it once.
pub fn time(device: &Device, mut work: impl FnMut() -> cuda_graph::Result<()>) -> Checked<Time> {
    let mut finish = || work().and_then(|()| device.synchronize());
    finish()?;
    if is_simulated() {
        return Ok(None);
    }
    let mut times = [Duration::ZERO; 5];
    for time in &mut times {
        let start = Instant::now();
        finish()?;
        *time = start.elapsed();
    }
    times.sort();
    Ok(Some(times[2]))
}

/// Prints a row for each way of doing the same work, with its speed against the first.
#[derive(Default)]
pub struct Table {
    baseline: Time,
}

impl Table {
    /// Prints one row.
    pub fn row(&mut self, way: &str, time: Time, remark: &str) {
        let timing = time.map_or_else(String::new, |time| {
            let speed = self.baseline.get_or_insert(time).div_duration_f64(time);
            format!("{:9.3} ms {speed:6.2}x  ", time.as_secs_f64() * 1e3)
        });
        println!("{way:<24}{timing}{remark}");
    }
}
