//! `CUDA_GRAPH_CHECK=1`, and the warnings without it. The variable is read once, so each test has a
//! process of its own.

use std::ptr;

use cuda_graph::{ErrorKind, ExecOptions, Result};
use cuda_graph_sim::Child;

use super::other::{
    BYTES, GRAPHS, N, Other, RawMemory, add_weights, allocate, call, upload_pageable,
};
use crate::basics::support::{assert_usable, fails, in_child, keep_warnings};
use crate::rig::{Mode, Rig, release_all};

fn checking(body: impl FnOnce(&Rig) -> Result<()>) {
    in_child(Child::new().env("CUDA_GRAPH_CHECK", "1"), body);
}

#[test]
fn right_programs_run_as_ever() {
    checking(|rig| {
        let (other, mut stream, weights) = (Other::new(rig)?, rig.stream(), RawMemory::filled(1)?);
        let mut x = stream.zeroed(N)?;
        for mode in Mode::ALL {
            mode.run(&mut stream, |q| {
                rig.add(q, &mut x, 10)?;
                add_weights(&other, q, &mut x, weights.ptr())
            })?;
        }
        Mode::Captured.run(&mut stream, |q| allocate(q, 4096, true))?;
        assert_eq!(stream.download(&x)?, [44; N]);
        Ok(())
    });
}

#[test]
fn a_pageable_copy_fails_the_call_that_made_it() {
    checking(|rig| {
        let mut stream = rig.stream();
        let (mut x, values) = (stream.zeroed(N)?, [1; N]);
        for mode in GRAPHS {
            let graph = mode.run(&mut stream, |q| {
                fails(
                    upload_pageable(q, &mut x, &values),
                    ErrorKind::Check,
                    "pageable",
                );
                Ok(())
            });
            fails(graph, ErrorKind::Check, "PinnedBuffer");
        }
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn work_on_stream_0_fails_its_call_whether_or_not_the_closure_notices() {
    checking(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let mut x = stream.zeroed::<u32>(N)?;
        for (mode, notices) in GRAPHS
            .into_iter()
            .flat_map(|mode| [(mode, true), (mode, false)])
        {
            // SAFETY: both calls write only `x`, and check mode refuses the second.
            let graph = mode.run(&mut stream, |q| unsafe {
                q.foreign((&mut x,), |raw, (x,)| {
                    other.raw_slow_fill(raw, x, 1)?;
                    let stray = call!(cudaMemsetAsync(x.cast(), 1, BYTES, ptr::null_mut()));
                    if notices { stray } else { Ok(()) }
                })
            });
            fails(graph, ErrorKind::Capture, "stream 0");
        }
        assert_eq!(stream.download(&x)?, [0; N]);
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn a_launch_is_refused_once_a_model_or_an_undeclared_buffer_is_dropped() {
    checking(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let (mut x, buffer, model) = (stream.zeroed(N)?, stream.zeroed(N)?, RawMemory::filled(1)?);
        let mut execs = Vec::new();
        for weights in [model.ptr(), buffer.as_raw()] {
            execs.push(
                stream
                    .capture(|q| add_weights(&other, q, &mut x, weights))?
                    .instantiate()?,
            );
        }
        stream.synchronize()?;
        drop((model, buffer));
        rig.device.collect()?;
        for exec in execs {
            fails(exec.launch(&stream), ErrorKind::Check, "1 freed allocation");
        }
        Ok(())
    });
}

#[test]
fn an_undeclared_node_fails_the_capture() {
    checking(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let x = stream.zeroed::<u32>(N)?;
        let session = stream.begin_capture()?;
        // SAFETY: the graph is never launched.
        unsafe { other.raw_slow_fill(session.as_raw(), x.as_raw(), 1) }?;
        fails(
            session.end(),
            ErrorKind::Check,
            "1 node that no call declared",
        );
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn an_allocation_that_outlives_its_graph_needs_a_named_owner() {
    checking(|rig| {
        let mut stream = rig.stream();
        let graph = stream.capture(|q| allocate(q, 4096, false))?;
        let options = ExecOptions::new().auto_free(true);
        fails(
            graph.instantiate_with(options.clone()),
            ErrorKind::Check,
            "caller_frees",
        );
        graph
            .instantiate_with(options.caller_frees(false))?
            .launch(&stream)?;
        release_all(&rig.device)
    });
}

#[test]
fn without_it_a_pageable_copy_works_and_is_logged_once() {
    in_child(Child::new().env("CUDA_GRAPH_CHECK", "0"), |rig| {
        let warnings = keep_warnings();
        let mut stream = rig.stream();
        let mut x = stream.zeroed(N)?;
        for (mode, value) in GRAPHS.into_iter().zip(1..) {
            let values = [value; N];
            mode.run(&mut stream, |q| upload_pageable(q, &mut x, &values))?;
            assert_eq!(stream.download(&x)?, values);
        }
        let warnings = warnings.lock().unwrap();
        assert!(
            matches!(&warnings[..], [only] if only.contains("pageable")),
            "{warnings:?}"
        );
        Ok(())
    });
}
