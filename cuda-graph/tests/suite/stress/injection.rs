//! Fails the first CUDA call of a workload, then the second, and so on to the last.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use cuda_graph::prelude::*;
use cuda_graph::sys::cudaError_t;
use cuda_graph::{Error, ErrorKind, Result};
use cuda_graph_sim::{Child, Config, Fault, is_simulated, live, log_calls, take_violations};

use super::handles::{Balance, balance};
use super::report;
use super::trial::{Trial, assert_no_error_waits};
use super::workloads::{self, Workload};
use crate::rig::{Rig, release_all, test};

/// The library answers the first by emptying its caches and trying again, and passes on the second.
const TRANSIENT: [cudaError_t; 2] = [
    cudaError_t::cudaErrorMemoryAllocation,
    cudaError_t::cudaErrorUnknown,
];

/// A sticky fault loses a device for good, so each fault point takes a simulated device of its own.
const DEVICES: usize = 1000;

/// About how many points of a workload are tried on a GPU, for each error.
const GPU_SAMPLE: usize = 8;

/// Calls `point` with 0, 1, 2 and so on until it says that its fault struck no call. A failed point
/// does not stop the sweep, so that one run shows them all.
fn sweep(title: &str, mut point: impl FnMut(usize) -> Option<&'static str>) -> String {
    let (mut points, mut functions, mut failed) = (0, BTreeSet::new(), Vec::new());
    while failed.len() < 10 {
        match catch_unwind(AssertUnwindSafe(|| point(points))) {
            Ok(Some(struck)) => drop(functions.insert(struck)),
            Ok(None) => break,
            Err(_) => failed.push(points),
        }
        points += 1;
    }
    assert!(failed.is_empty(), "{title}: points {failed:?} failed");
    assert!(points > 0, "{title}: no fault struck");
    format!(
        "{title}: {points} fault points in {} functions",
        functions.len()
    )
}

/// Runs a sweep on a simulated machine of many devices, and passes on its report.
fn on_many_devices(config: Config, sweep: impl FnOnce() -> String) {
    let child = Child::simulated(config.devices(DEVICES)).timeout(Duration::from_secs(600));
    child.inspect(
        || report(&sweep()),
        |output| {
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{}: {said}", output.status);
            report(said.trim_end());
        },
    );
}

fn unused_device(ordinal: usize) -> Device {
    let device = Device::new(ordinal).expect("raise DEVICES");
    device.make_current().unwrap();
    device
}

fn names(error: &Error, call: &str) -> bool {
    error.call() == Some(call) && error.to_string().contains(call)
}

/// Runs `work` with one passing fault. Returns the call that it struck, and the objects left over.
fn survive(
    device: &Device,
    fault: Fault,
    work: impl FnOnce(&Trial) -> Result<()>,
) -> (Option<&'static str>, Balance) {
    let trial = Trial::default();
    let (struck, log) = log_calls(|| {
        let (result, struck) = fault.during(|| {
            work(&trial)?;
            trial.step(|| release_all(device))
        });
        assert_no_error_waits();
        result.unwrap_or_else(|error| panic!("{struck:?} failed, then the retry: {error:?}"));
        release_all(device).unwrap();
        struck
    });
    let errors = trial.errors.take();
    assert!(errors.len() <= 1, "{struck:?} failed once: {errors:?}");
    for error in errors {
        assert!(
            struck.is_some_and(|call| names(&error, call)),
            "{struck:?} failed: {error:?}"
        );
    }
    let violations = take_violations();
    assert!(violations.is_empty(), "{struck:?} failed: {violations:?}");
    assert_eq!(device.pool().unwrap().stats().unwrap().in_use, 0);
    (struck, balance(&log, struck))
}

fn transient(name: &str, workload: Workload) {
    test(|rig| {
        // Without a fault it must work too, and this makes what the library keeps for good.
        let (result, calls) = cuda_graph_sim::count_calls(|| workload(&Trial::default(), rig));
        result?;
        release_all(&rig.device)?;
        let stride = if is_simulated() {
            1
        } else {
            calls.div_ceil(2 * GPU_SAMPLE)
        };
        for (turn, code) in TRANSIENT.into_iter().enumerate() {
            report(&sweep(&format!("{name}, error {}", code.0), |point| {
                let fault = Fault::nth(point * stride + turn * stride / 2).code(code);
                let before = live();
                let (struck, mut left) = survive(&rig.device, fault, |trial| workload(trial, rig));
                // An import's allocations are nodes of graphs that never run, so they need no free.
                left.retain(|&kind, _| (name, kind) != ("import", "device blocks"));
                assert_eq!(left, Balance::new(), "{struck:?} failed, and these leaked");
                assert_eq!(live(), before, "{struck:?} failed, and something leaked");
                struck
            }));
        }
        Ok(())
    });
}

/// Runs `workload` while every call from the one numbered `index` on fails.
fn lose_device(device: &Device, index: usize, workload: Workload) -> Option<&'static str> {
    let (rig, trial) = (Rig::new(device).unwrap(), Trial::default());
    let ((result, later), struck) = Fault::nth(index).sticky().during(|| {
        let result = workload(&trial, &rig);
        drop(rig);
        (
            result,
            Stream::new(device).and_then(|_| release_all(device)),
        )
    });
    assert!(
        trial.errors.borrow().is_empty(),
        "{struck:?} failed: {:?}",
        trial.errors
    );
    assert!(
        result.is_ok() || later.is_err(),
        "{struck:?} failed, and was forgotten"
    );
    let errors: Vec<_> = [result, later]
        .into_iter()
        .filter_map(Result::err)
        .collect();
    let lost = errors
        .iter()
        .all(|error| error.kind() == ErrorKind::DeviceLost);
    // A release has nobody to tell, so it is a later call that reports the loss.
    let named = errors.first().zip(struck).is_none_or(|(first, call)| {
        names(first, call)
            || [
                "Destroy",
                "Free",
                "Unload",
                "Unregister",
                "Unmap",
                "Release",
            ]
            .iter()
            .any(|verb| call.contains(verb))
    });
    assert!(lost && named, "{struck:?} failed: {errors:?}");
    // The simulator now runs what was still pending, so it shows whatever was released too soon.
    let violations = take_violations();
    assert!(violations.is_empty(), "{struck:?} failed: {violations:?}");
    struck
}

fn sticky(name: &str, workload: Workload) {
    on_many_devices(Config::default(), || {
        sweep(&format!("{name}, sticky"), |point| {
            lose_device(&unused_device(point), point, workload)
        })
    });
}

macro_rules! sweeps {
    ($($workload:ident),*) => {$(
        mod $workload {
            #[test]
            fn faults_transient_at_every_call() {
                super::transient(stringify!($workload), super::workloads::$workload);
            }

            #[test]
            fn faults_sticky_at_every_call() {
                super::sticky(stringify!($workload), super::workloads::$workload);
            }
        }
    )*};
}

sweeps!(
    streams,
    memory,
    pages,
    tight,
    shapes,
    host_memory,
    guards,
    kernels,
    eager,
    captured,
    recorded,
    conditionals,
    setters,
    updates,
    timing,
    managed,
    keyed,
    foreign,
    allocations,
    import,
    raw_graphs
);

/// Sweeps the calls that a device makes only once. A run may keep only what one with no fault does.
fn on_first_use(title: &str, config: Config) {
    on_many_devices(config, || {
        let spare = unused_device(0);
        let mut ordinals = 1..;
        let mut run = |fault| {
            let device = Device::new(ordinals.next().unwrap()).expect("raise DEVICES");
            // The other device stays current, so every call has to switch and switch back.
            let outcome = survive(&device, fault, |trial| workloads::first_use(trial, &device));
            assert_eq!(Device::current().unwrap(), spare, "{:?} failed", outcome.0);
            outcome
        };
        let (_, kept) = run(Fault::nth(usize::MAX));
        sweep(title, |point| {
            let (struck, left) = run(Fault::nth(point).code(TRANSIENT[1]));
            assert_eq!(left, kept, "{struck:?} failed, and something leaked");
            struck
        })
    });
}

#[test]
fn faults_at_every_call_of_a_devices_first_use() {
    on_first_use("first use", Config::default());
}

#[test]
fn faults_at_every_call_on_a_device_without_pools() {
    on_first_use("no pools", Config::default().without_memory_pools());
}

#[test]
fn faults_at_every_call_of_a_copy_between_devices() {
    on_many_devices(Config::default(), || {
        let (from, to) = (unused_device(0), unused_device(1));
        let copy = |trial: &Trial| workloads::between_devices(trial, &from, &to);
        copy(&Trial::default()).unwrap();
        sweep("two devices", |point| {
            survive(&to, Fault::nth(point).code(TRANSIENT[1]), copy).0
        })
    });
}

#[cfg(unix)]
#[test]
fn faults_at_every_call_of_sharing_a_pool() {
    on_many_devices(Config::default(), || {
        let rig = Rig::new(&unused_device(0)).unwrap();
        let share = |trial: &Trial| workloads::sharing(trial, &rig);
        survive(&rig.device, Fault::nth(usize::MAX), share);
        sweep("sharing", |point| {
            let before = live();
            let (struck, _) = survive(&rig.device, Fault::nth(point).code(TRANSIENT[1]), share);
            assert_eq!(live(), before, "{struck:?} failed, and something leaked");
            struck
        })
    });
}

#[test]
fn faults_while_finding_devices_are_not_remembered() {
    Child::simulated(Config::default().devices(2)).run(|| {
        report(&sweep("discovery", |point| {
            let (found, struck) = Fault::nth(point).during(cuda_graph::availability);
            assert_eq!(found.err().and_then(|error| error.call()), struck);
            struck
        }));
        assert_eq!(cuda_graph::devices().len(), 2);
    });
}

#[test]
fn faults_sticky_with_work_in_flight_on_this_back_end() {
    let samples: [(Workload, usize); 2] = [(workloads::setters, 60), (workloads::managed, 40)];
    for (workload, index) in samples {
        Child::new().run(|| {
            assert!(lose_device(&Device::new(0).unwrap(), index, workload).is_some());
        });
    }
}
