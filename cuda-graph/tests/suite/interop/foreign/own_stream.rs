//! Code that is bound to a stream, and ignores the one that it is given.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, ImportOptions, Result, sys};

use crate::rig::{Mode, Rig, test};
use crate::support::graphs::assert_fails;
use crate::support::other::{GRAPHS, N, Other, RawStream};

/// Runs `body` with a stream of each kind that code can be bound to.
fn with_each_kind(rig: &Rig, mut body: impl FnMut(&Stream) -> Result<()>) -> Result<()> {
    let raw = RawStream::new()?;
    // SAFETY: `raw` outlives the borrow.
    let borrowed = unsafe { Stream::borrow_raw(raw.0) }?;
    let kinds = [
        &rig.stream(),
        &*borrowed,
        &*Stream::per_thread(&rig.device)?,
    ];
    kinds.into_iter().try_for_each(&mut body)
}

/// `x = 10 * (x + 1) + 1`, and then `x += 100`. The middle step is issued on `own`.
fn step(
    rig: &Rig,
    q: &mut Queue<'_>,
    (options, own): (ForeignOptions, sys::cudaStream_t),
    x: &mut DeviceBuffer<u32>,
) -> Result<NodeId> {
    let (other, mut ones) = (Other::new(rig)?, q.scratch::<u32>(N)?);
    q.fill(&mut ones, 1)?;
    rig.add(q, x, 1)?;
    // SAFETY: the kernel touches only the two buffers.
    unsafe {
        q.foreign_with(options, (&mut *x, &ones), |given, (x, ones)| {
            assert_eq!(given, own);
            other.raw_mix(own, x, ones, 10)
        })
    }?;
    rig.add(q, x, 100)
}

#[test]
fn its_work_takes_its_place_in_every_mode() {
    test(|rig| {
        with_each_kind(rig, |own| {
            let mut stream = rig.stream();
            for mode in Mode::ALL {
                let (mut x, options) = (own.upload(&[2; N])?, ForeignOptions::new().stream(own));
                mode.run(&mut stream, |q| {
                    step(rig, q, (options, own.as_raw()), &mut x)
                })?;
                assert_eq!(own.download(&x)?, [131; N], "{mode:?}");
            }
            Ok(())
        })
    });
}

#[test]
fn it_may_be_the_stream_that_the_step_runs_on() {
    test(|rig| {
        let mut stream = rig.stream();
        let bound = (ForeignOptions::new().stream(&stream), stream.as_raw());
        for mode in Mode::ALL {
            let mut x = stream.upload(&[2; N])?;
            mode.run(&mut stream, |q| step(rig, q, bound.clone(), &mut x))?;
            assert_eq!(stream.download(&x)?, [131; N], "{mode:?}");
        }
        let (graphs, mut x) = (GraphManager::<u8>::new(&rig.device)?, stream.zeroed(N)?);
        for _ in 0..3 {
            graphs.run(&0, &stream, |q| step(rig, q, bound.clone(), &mut x))?;
        }
        assert_eq!(stream.download(&x)?, [12321; N]);
        Ok(())
    });
}

#[test]
fn it_is_imported_and_runs_on_any_stream() {
    test(|rig| {
        let (other, stream) = (Other::new(rig)?, rig.stream());
        with_each_kind(rig, |own| {
            let (mut x, ones) = (own.upload(&[2; N])?, own.upload(&[1; N])?);
            let options = ImportOptions::new().stream(own);
            // SAFETY: the kernel touches only the two buffers.
            let (graph, _) = unsafe {
                Graph::import(&rig.device, options, (&mut x, &ones), |_, (x, ones)| {
                    other.raw_mix(own.as_raw(), x, ones, 10)
                })
            }?;
            assert_eq!(own.download(&x)?, [2; N]);
            graph.instantiate()?.launch(&stream)?;
            assert_eq!(own.download(&x)?, [21; N]);
            Ok(())
        })
    });
}

#[test]
fn a_stream_that_cannot_serve_is_refused_before_the_closure_runs() {
    test(|rig| {
        let (mut stream, mut captured) = (rig.stream(), rig.stream());
        // SAFETY: stream 0 is always live.
        let legacy = unsafe { Stream::borrow_raw(sys::cudaStreamLegacy) }?;
        let on = |stream: &Stream| ForeignOptions::new().stream(stream);
        let refusals = [
            (
                on(&rig.stream()),
                ErrorKind::InvalidArgument,
                "no longer exists",
            ),
            (on(&captured), ErrorKind::InvalidArgument, "being captured"),
            (on(&legacy), ErrorKind::Capture, "cannot capture stream 0"),
        ];
        let _session = captured.begin_capture()?;
        for mode in Mode::ALL {
            for (options, kind, words) in refusals.clone() {
                // SAFETY: the closure issues nothing.
                let refused = mode.run(&mut stream, |q| unsafe {
                    q.foreign_with(options, (), |_, ()| panic!("it ran"))
                });
                assert_fails(refused, kind, words);
            }
        }
        Ok(())
    });
}

#[test]
fn work_that_captures_nothing_is_told_of_the_option() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in GRAPHS {
            // SAFETY: the closure issues nothing.
            let refused = mode.run(&mut stream, |q| unsafe { q.foreign((), |_, ()| Ok(())) });
            assert_fails(refused, ErrorKind::Capture, "ForeignOptions::stream");
        }
        // SAFETY: as above.
        let refused =
            unsafe { Graph::import(&rig.device, ImportOptions::new(), (), |_, ()| Ok(())) };
        assert_fails(refused, ErrorKind::Capture, "ImportOptions::stream");
        Ok(())
    });
}
