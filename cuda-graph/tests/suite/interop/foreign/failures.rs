//! Closures that fail, panic, break the capture or call the library.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_graph::prelude::*;
use cuda_graph::sys::{self, cudaError_t, cudaStream_t};
use cuda_graph::{Error, ErrorKind, Result};

use crate::rig::{Mode, Rig, test};
use crate::support::other::{GRAPHS, N, Other, RawMemory, RawStream, call, hand_over};

/// Checks that the stream and foreign work can still be used, and that no error is pending.
fn check_recovered(rig: &Rig, stream: &mut Stream, mode: Mode) -> Result<()> {
    // SAFETY: takes no arguments.
    let pending = unsafe { sys::cudaGetLastError() };
    assert_eq!(pending, cudaError_t::cudaSuccess, "{mode:?}");
    let (other, mut x, one) = (
        Other::new(rig)?,
        stream.upload(&[2; N])?,
        stream.upload(&[1; N])?,
    );
    mode.run(stream, |q| other.mix(q, &mut x, &one, 10))?;
    assert_eq!(stream.download(&x)?, [21; N], "{mode:?}");
    Ok(())
}

/// The error, in each kind of graph, of a closure that issues good work and then calls `misstep`.
/// The step ignores errors, so it is the graph that must remember the first.
fn errors_of(
    rig: &Rig,
    misstep: impl Fn(cudaStream_t, *mut u32) -> Result<()>,
) -> Result<Vec<Error>> {
    let (other, mut stream, mut errors) = (Other::new(rig)?, rig.stream(), Vec::new());
    for mode in GRAPHS {
        let mut x = stream.zeroed(N)?;
        let result = mode.run(&mut stream, |q| {
            // SAFETY: the graph is never made, so nothing runs.
            let _ = unsafe {
                q.foreign((&mut x,), |raw, (x,)| {
                    other.raw_slow_fill(raw, x, 1).and(misstep(raw, x))
                })
            };
            let _ = rig.add(q, &mut x, 1);
            Ok(())
        });
        errors.push(result.unwrap_err());
        assert_eq!(stream.download(&x)?, [0; N], "{mode:?}");
        check_recovered(rig, &mut stream, mode)?;
    }
    Ok(errors)
}

#[test]
fn the_closures_own_error_fails_the_graph() {
    test(|rig| {
        for error in errors_of(rig, |_, _| Err(Error::other(std::fmt::Error)))? {
            assert!(error.downcast_ref::<std::fmt::Error>().is_some(), "{error}");
        }
        Ok(())
    });
}

#[test]
fn faults_a_checked_sync_is_named() {
    test(|rig| {
        // SAFETY: the stream is live.
        for error in errors_of(rig, |raw, _| unsafe { call!(cudaStreamSynchronize(raw)) })? {
            assert_eq!(
                (error.kind(), error.call()),
                (ErrorKind::Capture, Some("cudaStreamSynchronize"))
            );
        }
        Ok(())
    });
}

#[test]
fn faults_an_unchecked_sync_is_the_cause_given() {
    test(|rig| {
        // SAFETY: the stream is live.
        let sync = |raw, _| unsafe { call!(cudaStreamSynchronize(raw)) }.or(Ok(()));
        for error in errors_of(rig, sync)? {
            assert_eq!(
                error.code(),
                Some(cudaError_t::cudaErrorStreamCaptureUnsupported.0 as _),
                "{error}"
            );
            assert!(error.to_string().contains("synchronize"), "{error}");
        }
        Ok(())
    });
}

#[test]
fn faults_an_unchecked_bad_launch_is_the_cause_given() {
    test(|rig| {
        let other = Other::new(rig)?;
        // CUDA 12 and 13 differ.
        let causes = [
            cudaError_t::cudaErrorInvalidConfiguration,
            cudaError_t::cudaErrorInvalidValue,
        ];
        // SAFETY: the stream is live.
        for error in errors_of(rig, |raw, _| unsafe { other.bad_launch(raw) }.or(Ok(())))? {
            assert_eq!(error.kind(), ErrorKind::Capture, "{error}");
            assert!(
                causes
                    .iter()
                    .any(|cause| error.code() == Some(cause.0 as _)),
                "{error}"
            );
        }
        Ok(())
    });
}

#[test]
fn faults_an_earlier_bad_launch_neither_hides_one_nor_counts_as_one() {
    test(|rig| {
        let (other, mut stream, side) = (Other::new(rig)?, rig.stream(), RawStream::new()?);
        let mut x = stream.zeroed(N)?;
        for bad in [true, false] {
            // SAFETY: the stream is live.
            unsafe { other.bad_launch(side.0) }.unwrap_err();
            // SAFETY: the graph is never launched.
            let captured = stream.capture(|q| unsafe {
                q.foreign((&mut x,), |raw, (x,)| {
                    other.raw_slow_fill(raw, x, 1)?;
                    let _ = bad.then(|| other.bad_launch(raw));
                    Ok(())
                })
            });
            assert_eq!(captured.is_err(), bad);
            // SAFETY: takes no arguments.
            let _ = unsafe { sys::cudaGetLastError() };
        }
        Ok(())
    });
}

#[test]
fn faults_a_fork_that_is_not_joined_is_named_and_released() {
    test(|rig| {
        let (other, side) = (Other::new(rig)?, RawStream::new()?);
        // SAFETY: both streams are live, and the work never runs.
        let fork =
            |raw, x| unsafe { hand_over(raw, side.0).and(other.raw_slow_fill(side.0, x, 2)) };
        for error in errors_of(rig, fork)? {
            assert_eq!(
                error.code(),
                Some(cudaError_t::cudaErrorStreamCaptureUnjoined.0 as _),
                "{error}"
            );
        }
        // SAFETY: the stream is live.
        unsafe { call!(cudaStreamSynchronize(side.0)) }
    });
}

#[test]
fn faults_a_session_knows_when_raw_calls_have_broken_it() {
    test(|rig| {
        let mut stream = rig.stream();
        let session = stream.begin_capture()?;
        assert!(session.is_capturing());
        // SAFETY: the stream is live.
        let cause = unsafe { call!(cudaStreamSynchronize(session.as_raw())) }.unwrap_err();
        assert!(!session.is_capturing());
        assert_eq!(session.end().unwrap_err().code(), cause.code());
        check_recovered(rig, &mut stream, Mode::Captured)
    });
}

#[test]
fn capturing_nothing_is_an_error() {
    test(|rig| {
        let (side, mut stream) = (RawStream::new()?, rig.stream());
        let mut x = stream.zeroed(N)?;
        for mode in GRAPHS {
            for (first, forks) in [(true, false), (false, false), (false, true)] {
                let result = mode.run(&mut stream, |q| {
                    (!first).then(|| rig.add(q, &mut x, 1)).transpose()?;
                    // SAFETY: the closure issues no work, and joins what it forks.
                    unsafe {
                        q.foreign((&mut x,), |raw, _| match forks {
                            true => hand_over(raw, side.0).and(hand_over(side.0, raw)),
                            false => Ok(()),
                        })
                    }
                });
                assert!(
                    result.unwrap_err().to_string().contains("captured nothing"),
                    "{mode:?}"
                );
            }
            check_recovered(rig, &mut stream, mode)?;
        }
        Ok(())
    });
}

#[test]
fn eager_work_issued_before_an_error_or_a_panic_is_still_ordered() {
    test(|rig| {
        let (other, stream, second) = (Other::new(rig)?, rig.stream(), rig.stream());
        for panics in [false, true] {
            let mut x = stream.zeroed(N)?;
            // SAFETY: the kernel writes only `x`.
            let result = catch_unwind(AssertUnwindSafe(|| unsafe {
                stream.queue().foreign((&mut x,), |raw, (x,)| {
                    other.raw_slow_fill(raw, x, 5)?;
                    assert!(!panics, "on purpose");
                    Err(Error::other("on purpose"))
                })
            }));
            assert_eq!(
                result.ok().map(|result| result.is_err()),
                (!panics).then_some(true)
            );
            other.mix(&mut second.queue(), &mut x, &second.upload(&[1; N])?, 10)?;
            assert_eq!(second.download(&x)?, [51; N]);
        }
        Ok(())
    });
}

#[test]
fn a_panic_ends_the_capture_wherever_it_is_caught() {
    test(|rig| {
        let mut stream = rig.stream();
        // SAFETY: the closure issues nothing.
        let panics = |q: &mut Queue<'_>| unsafe { q.foreign((), |_, ()| panic!("on purpose")) };
        for mode in GRAPHS {
            assert!(catch_unwind(AssertUnwindSafe(|| mode.run(&mut stream, panics))).is_err());
            check_recovered(rig, &mut stream, mode)?;
            let caught_inside = mode.run(&mut stream, |q| {
                Ok(catch_unwind(AssertUnwindSafe(|| panics(q))))
            });
            assert!(
                caught_inside.unwrap_err().to_string().contains("panicked"),
                "{mode:?}"
            );
            check_recovered(rig, &mut stream, mode)?;
        }
        Ok(())
    });
}

#[test]
fn the_closure_can_use_the_library_on_other_data() {
    test(|rig| {
        let (other, mut stream, second) = (Other::new(rig)?, rig.stream(), rig.stream());
        for mode in Mode::ALL {
            let (mut x, (doomed, _)) = (stream.zeroed(N)?, RawMemory::buffer(&rig.device)?);
            // SAFETY: the kernel writes only `x`.
            mode.run(&mut stream, |q| unsafe {
                q.foreign((&mut x,), |raw, (x,)| {
                    let mut y = second.upload(&[3; N])?;
                    Graph::record(&rig.device, |q| rig.add(q, &mut y, 1))?
                        .instantiate()?
                        .launch(&second)?;
                    let value = second.download(&y)?[0];
                    drop((y, doomed));
                    rig.device.collect()?;
                    other.raw_slow_fill(raw, x, value)
                })
            })?;
            assert_eq!(stream.download(&x)?, [4; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn foreign_work_inside_eager_foreign_work_is_refused_rather_than_stuck() {
    test(|rig| {
        let (other, mut stream, second) = (Other::new(rig)?, rig.stream(), rig.stream());
        let mut x = stream.zeroed(N)?;
        let exec = Graph::record(&rig.device, |q| other.slow_fill(q, &mut x, 1))?.instantiate()?;
        // SAFETY: the closure issues nothing of its own.
        unsafe {
            stream.queue().foreign((), |_, ()| {
                let nested = other.slow_fill(&mut second.queue(), &mut x, 2);
                assert_eq!(nested.unwrap_err().kind(), ErrorKind::Busy);
                assert_eq!(exec.launch(&second).unwrap_err().kind(), ErrorKind::Busy);
                Ok(())
            })?;
        }
        assert_eq!(stream.download(&x)?, [0; N]);
        check_recovered(rig, &mut stream, Mode::Eager)
    });
}

#[test]
fn another_recordings_scratch_is_refused_before_the_closure_runs() {
    test(|rig| {
        let (mut stream, mut second) = (rig.stream(), rig.stream());
        let mut session = second.begin_capture()?;
        let scratch = session.queue().scratch::<u32>(N)?;
        for mode in Mode::ALL {
            // SAFETY: the closure issues nothing.
            let refused = mode.run(&mut stream, |q| unsafe {
                q.foreign((&scratch,), |_, _| panic!("it ran"))
            });
            assert_eq!(
                refused.unwrap_err().kind(),
                ErrorKind::InvalidArgument,
                "{mode:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn faults_a_bad_launch_is_explained_whether_or_not_it_is_checked() {
    test(|rig| {
        let other = Other::new(rig)?;
        for is_checked in [true, false] {
            // SAFETY: the stream is live.
            let launch = |raw, _| match unsafe { other.bad_launch(raw) } {
                Err(error) if is_checked => Err(error),
                _ => Ok(()),
            };
            for error in errors_of(rig, launch)? {
                let text = error.to_string();
                assert!(text.contains("1,024 threads"), "{text}");
                assert!(!text.contains("allocated before"), "{text}");
            }
        }
        Ok(())
    });
}

#[test]
fn capturing_stream_0_is_refused_by_name() {
    test(|rig| {
        for raw in [std::ptr::null_mut(), sys::cudaStreamLegacy] {
            // SAFETY: stream 0 is always live.
            let mut stream = unsafe { Stream::borrow_raw(raw) }?;
            let mut x = stream.zeroed::<u32>(N)?;
            let error = stream.capture(|q| rig.add(q, &mut x, 1)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Capture);
            assert!(
                error.to_string().contains("cannot capture stream 0"),
                "{error}"
            );
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU: the simulator keeps no log"]
fn faults_the_drivers_log_names_a_bad_launch_whose_error_was_lost() {
    test(|rig| {
        let other = Other::new(rig)?;
        let launch = |raw, _| {
            // SAFETY: the stream is live.
            let _ = unsafe { (other.bad_launch(raw), sys::cudaGetLastError()) };
            Err(Error::other("a library's status"))
        };
        // CUDA 12's runtime refuses the launch before the driver sees it.
        let is_logged = cuda_graph::versions().runtime >= Some((13, 0));
        for error in errors_of(rig, launch)? {
            assert_eq!(
                error.to_string().contains("(4096,1,1)"),
                is_logged,
                "{error}"
            );
        }
        Ok(())
    });
}
