//! Foreign calls that have nothing to do.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, Result};

use crate::rig::{Mode, test};
use crate::support::fails;
use crate::support::other::{GRAPHS, N, call};

/// Sets the bytes of the first `len` elements to 1. For none, CUDA captures nothing.
fn set(q: &mut Queue<'_>, x: &mut DeviceBuffer<u32>, len: usize) -> Result<NodeId> {
    // SAFETY: the call writes only the view.
    unsafe {
        q.foreign((x.view_mut(..len)?,), |raw, (x,)| {
            call!(cudaMemsetAsync(x.cast(), 1, 4 * len, raw))
        })
    }
}

#[test]
fn an_empty_batch_works_in_every_mode_and_in_a_conditional() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, yes) = (stream.zeroed(N)?, stream.upload(&[1u32])?);
        for mode in Mode::ALL {
            mode.run(&mut stream, |q| {
                set(q, &mut x, 0)?;
                rig.add(q, &mut x, 1)?;
                set(q, &mut x, 0)?;
                q.while_loop(&yes, Some(2), |q| set(q, &mut x, 0))?;
                rig.add(q, &mut x, 10)
            })?;
        }
        assert_eq!(stream.download(&x)?, [44; N]);
        Ok(())
    });
}

#[test]
fn a_manager_goes_from_full_batches_to_empty_ones_and_back() {
    test(|rig| {
        let (graphs, stream) = (GraphManager::<u8>::new(&rig.device)?, rig.stream());
        let mut x = stream.alloc(N)?;
        for len in [N, 0, 0, 2, 0, N] {
            graphs.run(&0, &stream, |q| {
                q.fill(&mut x, 0)?;
                set(q, &mut x, len)
            })?;
            let set = stream.download(&x)?.into_iter().filter(|&value| value != 0);
            assert_eq!(set.count(), len);
        }
        Ok(())
    });
}

#[test]
fn with_something_to_write_it_takes_the_callers_word() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, mut none) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(0)?);
        for mode in GRAPHS {
            let mut nothing = |options| {
                // SAFETY: the closure issues nothing.
                mode.run(&mut stream, |q| unsafe {
                    q.foreign_with(options, (&mut x, &mut none), |_, _| Ok(()))
                })
            };
            fails(
                nothing(ForeignOptions::new()),
                ErrorKind::Capture,
                "may_be_empty",
            );
            nothing(ForeignOptions::new().may_be_empty(true))?;
        }
        Ok(())
    });
}
