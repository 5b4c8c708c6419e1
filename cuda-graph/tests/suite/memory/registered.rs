//! The program's own memory, pinned in place.

use std::sync::Arc;

use cuda_graph::ErrorKind::{Busy, Cuda, InvalidArgument};
use cuda_graph::prelude::*;
use cuda_graph::{Rejected, Result, sys};
use cuda_graph_sim::Fault;

use crate::rig::{Mode, Rig, test};
use crate::support::*;

fn register<O: AsMut<[u32]> + Send + 'static>(rig: &Rig, owner: O) -> Result<PinnedBuffer<u32>> {
    PinnedBuffer::register(&rig.device, owner).map_err(Rejected::into_error)
}

fn read_only(rig: &Rig, owner: &Arc<[u32]>) -> Result<PinnedBuffer<u32>> {
    PinnedBuffer::register_read_only(&rig.device, owner.clone()).map_err(Rejected::into_error)
}

#[test]
fn a_vec_is_used_where_it_lies_in_every_mode_and_comes_back_after_its_work() {
    test(|rig| {
        for mode in Mode::ALL {
            let (mut stream, values) = (rig.stream(), vec![1u32, 2, 3]);
            let address = values.as_ptr();
            let (mut x, mut on_device) = (register(rig, values)?, stream.zeroed(3)?);
            assert_eq!(x.as_raw().cast_const(), address);
            x.write()?[0] = 5;
            mode.run(&mut stream, |q| {
                q.copy(&x, &mut on_device)?;
                rig.add(q, &mut on_device, 10)?;
                q.copy(&on_device, &mut x)?;
                q.host((&mut x,), |(x,)| x.reverse())?;
                rig.slow_fill(q, &mut x.view_mut(1..2)?, 0, SLOW)
            })?;
            let values: Vec<u32> = x.unregister().map_err(Rejected::into_error)?;
            assert_eq!(
                (values.as_ptr(), &values[..]),
                (address, &[13, 0, 15][..]),
                "{mode:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn an_owner_that_holds_its_elements_itself_or_has_none_comes_back_too() {
    test(|rig| {
        let (stream, mut x) = (rig.stream(), register(rig, [1u32; 2])?);
        rig.add(&mut stream.queue(), &mut x, 1)?;
        assert_eq!(x.unregister::<[u32; 2]>().unwrap(), [2; 2]);
        let empty = register(rig, Vec::new())?;
        assert_eq!(stream.download(&empty)?, [0u32; 0]);
        assert_eq!(empty.unregister::<Vec<u32>>().unwrap(), [0u32; 0]);
        Ok(())
    });
}

#[test]
fn a_refused_unregistering_gives_the_buffer_back() {
    test(|rig| {
        let (stream, mut x) = (rig.stream(), register(rig, vec![1])?);
        let graph = Graph::record(&rig.device, |q| rig.add(q, &mut x, 1))?;
        let rejected = x.unregister::<Box<[u32]>>().unwrap_err();
        assert!(
            rejected.error().kind() == InvalidArgument
                && rejected.to_string().contains("Box<[u32]>")
        );
        let rejected = rejected.into_inner().unregister::<Vec<u32>>().unwrap_err();
        assert_eq!(rejected.error().kind(), Busy);
        run_once(&graph, &stream)?;
        drop(graph);
        assert_eq!(rejected.into_inner().unregister::<Vec<u32>>().unwrap(), [2]);
        let plain = PinnedBuffer::<u32>::new(&rig.device, 1)?;
        invalid(
            plain.unregister::<Vec<u32>>().map_err(Rejected::into_error),
            "not registered",
        );
        Ok(())
    });
}

#[test]
fn a_graph_keeps_the_owner_which_goes_at_the_collection_after() {
    test(|rig| {
        let (stream, values) = (rig.stream(), Arc::<[u32]>::from([4, 5]));
        let (x, mut out) = (read_only(rig, &values)?, stream.zeroed(2)?);
        let exec = Graph::record(&rig.device, |q| q.copy(&x, &mut out))?.instantiate()?;
        drop(x);
        rig.device.collect()?;
        exec.launch(&stream)?;
        drop(exec);
        assert_eq!(
            (stream.download(&out)?, Arc::strong_count(&values)),
            (vec![4, 5], 2)
        );
        rig.device.collect()?;
        assert_eq!(Arc::strong_count(&values), 1);
        Ok(())
    });
}

#[test]
fn nothing_can_write_what_was_registered_as_read_only() {
    test(|rig| {
        let (mut stream, values) = (rig.stream(), Arc::<[u32]>::from([4, 5]));
        let (mut x, mut other) = (
            read_only(rig, &values)?.named("column"),
            PinnedBuffer::new(&rig.device, 2)?,
        );
        let cause = "the pinned buffer \"column\" was registered as read-only";
        invalid(x.write(), cause);
        invalid(x.try_write(), cause);
        for mode in Mode::ALL {
            invalid(mode.run(&mut stream, |q| rig.add(q, &mut x, 1)), cause);
            invalid(mode.run(&mut stream, |q| q.upload(&[0, 0], &mut x)), cause);
            invalid(
                mode.run(&mut stream, |q| q.host((&mut x,), |(x,)| x.fill(0))),
                cause,
            );
            mode.run(&mut stream, |q| rig.mix(q, &mut other, &x, 1, 0))?;
            assert_eq!(*x.read()?, [4, 5]);
        }
        assert_eq!(*other.read()?, [16, 20]);
        let (graph, fill) =
            Graph::record_with(&rig.device, Default::default(), |q| q.fill(&mut other, 0))?;
        let exec = graph.instantiate()?;
        invalid(
            exec.set_fill(fill, &mut x, 0)
                .and_then(|()| exec.launch(&stream)),
            cause,
        );
        stream.synchronize()?;
        assert_eq!(*values, [4, 5]);
        Ok(())
    });
}

#[test]
fn the_same_bytes_can_be_pinned_again_only_once_the_first_buffer_is_dropped() {
    test(|rig| {
        let values = Arc::<[u32]>::from([1; 100]);
        let first = read_only(rig, &values)?;
        let rejected =
            PinnedBuffer::<u32>::register_read_only(&rig.device, values.clone()).unwrap_err();
        assert!(
            rejected.to_string().contains("pinned already"),
            "{rejected}"
        );
        assert!(Arc::ptr_eq(&rejected.into_inner(), &values));
        drop(first);
        assert_eq!(rig.stream().download(&read_only(rig, &values)?)?, [1; 100]);
        assert_no_pending_error();
        Ok(())
    });
}

#[test]
fn pages_that_the_system_refuses_are_tried_as_read_only_if_that_will_do() {
    test(|rig| {
        let refusal =
            Fault::named("cudaHostRegister").code(sys::cudaError_t::cudaErrorInvalidValue);
        fails(
            refusal.during(|| register(rig, vec![1])).0,
            Cuda,
            "map a file as read-only",
        );
        let (x, struck) = refusal.during(|| read_only(rig, &Arc::from([3; 1 << 16])));
        assert_eq!(
            (rig.stream().download(&x?.view(..1)?)?, struck.is_some()),
            (vec![3], true)
        );
        Ok(())
    });
}

#[cfg(unix)]
#[test]
fn a_mapped_file_is_copied_as_the_numbers_that_it_holds() {
    test(|rig| {
        let (stream, numbers) = (rig.stream(), Vec::from_iter((0..5000).map(|n| n as f32)));
        let mut file = tempfile::tempfile().unwrap();
        std::io::Write::write_all(&mut file, bytemuck::cast_slice(&numbers)).unwrap();
        // SAFETY: the file has no name, so nothing else can change it.
        let mapped = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        let (bytes, mut on_device) = (
            PinnedBuffer::register_read_only(&rig.device, mapped).unwrap(),
            stream.alloc(5000)?,
        );
        run_once(
            &Graph::record(&rig.device, |q| {
                q.copy(&bytes.as_view().cast::<f32>()?, &mut on_device)
            })?,
            &stream,
        )?;
        assert_eq!(stream.download(&on_device)?, numbers);
        assert_eq!(bytes.unregister::<memmap2::Mmap>().unwrap().len(), 20_000);
        Ok(())
    });
}

#[test]
fn a_patch_that_would_write_read_only_memory_is_refused() {
    test(|rig| {
        let stream = rig.stream();
        let mut fixed = PinnedBuffer::register_read_only(&rig.device, vec![0u32; 4]).unwrap();
        let (source, mut target) = (stream.zeroed::<u32>(4)?, PinnedBuffer::new(&rig.device, 4)?);
        let (graph, copy) = Graph::record_with(&rig.device, Default::default(), |q| {
            q.copy(&source, &mut target)
        })?;
        let exec = graph.instantiate()?;
        exec.launch(&stream)?;
        let patched = exec.set_copy(copy, &source, &mut fixed).is_ok();
        assert_eq!((patched, exec.launch(&stream).is_ok()), (false, true));
        Ok(())
    });
}
