//! That the harness fails what it should.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::exit;
use std::ptr::null_mut;
use std::time::Duration;

use cuda_graph_sim::{Child, Config, Fault, count_calls, leak_checked, log_calls};

use crate::rig::*;

fn simulated() -> Child {
    Child::simulated(Config::default())
}

fn fails_with(words: &str, body: impl FnOnce()) {
    simulated().inspect(body, |output| {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && stderr.contains(words),
            "{stderr}"
        );
    });
}

#[test]
fn a_violation_in_work_that_nobody_waited_for_fails_the_test() {
    fails_with("OutOfBounds: `add_scalar` on stream", || {
        let rig = Rig::new();
        add(rig.at(WORDS), 1, rig.s);
    });
}

#[test]
fn a_leak_fails_the_test() {
    fails_with("events: 1", || {
        leak_checked(|| ok!(cudaEventCreate(&mut null_mut())))
    });
    fails_with("device_bytes: 12", || {
        leak_checked(|| ok!(cudaMalloc(&mut null_mut(), 12)))
    });
    fails_with("captures: 1", || {
        leak_checked(|| ok!(cudaStreamBeginCapture(cudaStreamPerThread, LOCAL)))
    });
}

#[test]
#[should_panic = "the child process failed"]
fn a_child_that_leaves_early_fails_even_with_success() {
    simulated().run(|| exit(0));
}

#[test]
#[should_panic = "did not finish"]
fn a_child_that_hangs_is_killed() {
    simulated()
        .timeout(Duration::from_millis(300))
        .run(|| std::thread::sleep(PATIENCE));
}

#[test]
#[should_panic = "did not run the body"]
fn a_child_that_never_reaches_its_body_fails() {
    let stranger = std::thread::Builder::new().name("no_such_test".into());
    std::panic::resume_unwind(
        stranger
            .spawn(|| simulated().run(|| {}))
            .unwrap()
            .join()
            .unwrap_err(),
    );
}

#[test]
fn calls_are_counted_and_logged_on_every_thread() {
    with_rig(|rig| {
        let work = || {
            ok!(cudaEventRecord(rig.event, rig.s));
            on_another_thread(&|| ok!(cudaEventSynchronize(rig.event)));
        };
        let (((), count), log) = log_calls(|| count_calls(work));
        assert_eq!(
            (count, log),
            (2, vec!["cudaEventRecord", "cudaEventSynchronize"])
        );
    });
}

#[test]
fn a_fault_strikes_the_call_that_it_names() {
    with_rig(|rig| {
        let work = || {
            ok!(cudaThreadExchangeStreamCaptureMode(&mut GLOBAL.clone()));
            let record = || code!(cudaEventRecord(rig.event, rig.s));
            [record(), code!(cudaStreamSynchronize(rig.s)), record()]
        };
        let (odd, lost) = (cudaError(12345), Code::cudaErrorLaunchFailure);
        assert_eq!(
            Fault::nth(1).code(odd).during(work),
            ([OK, odd, OK], Some("cudaStreamSynchronize"))
        );
        assert_eq!(Fault::nth(1).sticky().during(work).0, [OK, lost, lost]);
        assert_eq!(
            Fault::named("cudaEventRecord")
                .skip(1)
                .code(odd)
                .during(work)
                .0,
            [OK, OK, odd]
        );
        assert_eq!(Fault::nth(3).during(work), ([OK; 3], None));

        assert!(
            catch_unwind(AssertUnwindSafe(
                || Fault::nth(0).during(|| panic!("on purpose"))
            ))
            .is_err()
        );
        assert_eq!(work(), [OK; 3]);
    });
}
