//! By default an import is right even for uses of memory that no argument shows.

use cuda_graph::prelude::*;
use cuda_graph::sys::cudaLaunchAttributeID as Id;
use cuda_graph::{GraphOptions, ImportOptions};
use cuda_graph_sim::kernels::SM90;

use super::library::{LEN, Library, arg, attribute, import, import_with};
use crate::rig::test;
use crate::support::graphs::{edges_of, load, raw_edges};
use crate::support::other::{N, RawStream, hand_over};

#[test]
fn a_kernel_follows_the_writer_of_memory_that_it_reaches_through_a_table() {
    test(|rig| {
        let stream = rig.stream();
        let (mut data, mut out) = (stream.zeroed::<u32>(LEN)?, stream.zeroed::<u32>(LEN)?);
        let table = stream.upload(&[data.as_raw() as u64])?;
        let (graph, _) = import(
            rig,
            (&mut data, &table, &mut out),
            |library, (data, table, out)| {
                library.blend(data, data, 0, LEN, 5)?;
                library.follow(out, table.cast(), LEN)
            },
        )?;
        assert_eq!(edges_of(&graph), [(0, 1)]);
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [5; LEN]);
        Ok(())
    });
}

#[test]
fn a_temporary_whose_address_a_kernel_stored_lasts_until_its_free() {
    test(|rig| {
        let stream = rig.stream();
        let (x, mut out) = (stream.upload(&[3u32; LEN])?, stream.zeroed::<u32>(LEN)?);
        let (graph, report) = import(rig, (&x, &mut out), |library, (x, out)| {
            for _ in 0..10 {
                let (table, stored) = (library.alloc(2)?, library.alloc(LEN)?);
                library.copy(stored, x, LEN)?;
                library.store(table, stored)?;
                // No later argument points at `stored`, so this one could be given its memory.
                let other = library.alloc(LEN)?;
                library.set(other, 9, LEN)?;
                library.free(other)?;
                library.follow(out, table, LEN)?;
                library.free(stored).and(library.free(table))?;
            }
            Ok(())
        })?;
        assert_eq!(report.scratch_bytes, report.peak_live_bytes);
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [3; LEN]);
        Ok(())
    });
}

#[test]
fn a_buffer_whose_address_a_kernel_stored_is_rebound() {
    test(|rig| {
        let stream = rig.stream();
        let (x, mut out) = (stream.upload(&[3u32; LEN])?, stream.zeroed::<u32>(LEN)?);
        let (graph, _) = import(rig, (&x, &mut out), |library, (x, out)| {
            let table = library.alloc(2)?;
            library.store(table, x)?;
            library.follow(out, table, LEN)?;
            library.free(table)
        })?;
        let exec = graph.instantiate()?;
        exec.rebind_input(&x, &stream.upload(&[4; LEN])?)?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [4; LEN]);
        Ok(())
    });
}

#[test]
fn a_launch_uses_all_of_a_buffer_that_its_nodes_show_little_or_nothing_of() {
    test(|rig| {
        let stream = rig.stream();
        let (mut data, mut out) = (stream.zeroed::<u32>(LEN)?, stream.zeroed::<u32>(N)?);
        let table = stream.upload(&[data.as_raw().wrapping_add(N) as u64])?;
        for fills_a_part in [false, true] {
            let (graph, _) = import(
                rig,
                (&mut data, &table, &mut out),
                |library, (data, table, out)| {
                    if fills_a_part {
                        library.set(data, 0, 1)?;
                    }
                    library.follow(out, table.cast(), N)
                },
            )?;
            let parent = Graph::record(&rig.device, |q| {
                q.child(&graph)?;
                q.fill(&mut data.view_mut(N..)?, 1)
            })?;
            assert_eq!(edges_of(&parent), [(0, 1)]);
        }
        Ok(())
    });
}

#[test]
fn the_codes_own_branches_stay_apart_and_each_in_order() {
    test(|rig| {
        let (stream, side) = (rig.stream(), RawStream::new()?);
        let x = stream.zeroed::<u32>(LEN)?;
        let (graph, _) = import(rig, (&x,), |library, (x,)| {
            let step = |library: Library<'_>| {
                let temporary = library.alloc(LEN)?;
                library.blend(temporary, x, 0, LEN, 0)?;
                library.free(temporary)
            };
            step(library)?;
            // SAFETY: both streams are live.
            unsafe { hand_over(library.stream, side.0) }?;
            for library in [library, library.on(side.0)].repeat(2) {
                step(library)?;
            }
            // SAFETY: as above.
            unsafe { hand_over(side.0, library.stream) }?;
            step(library)
        })?;
        assert_eq!(
            edges_of(&graph),
            [(0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 5)]
        );
        Ok(())
    });
}

#[test]
fn sm90_a_chain_keeps_its_programmatic_edges_and_what_a_running_kernel_may_use() {
    test(|rig| {
        let (side, kernel) = (RawStream::new()?, load(rig, SM90, "programmatic_add")?);
        let early = [attribute(
            Id::cudaLaunchAttributeProgrammaticStreamSerialization,
            |value| value.programmaticStreamSerializationAllowed = 1,
        )];
        let options = ImportOptions::new().graph(GraphOptions::new().scratch_budget(0));
        let (graph, report) = import_with(rig, options, (), |library, ()| {
            let add = |x: *mut u32, attributes: &[_]| {
                library.launch(
                    &kernel,
                    1,
                    &[arg(&x), arg(&1u32), arg(&(N as u32))],
                    attributes,
                )
            };
            let [stored, second, third] = [(); 3].map(|()| library.alloc(LEN).unwrap());
            add(stored, &[])?;
            add(second, &[])?;
            // SAFETY: both streams are live.
            unsafe { hand_over(library.stream, side.0) }?;
            library.on(side.0).free(stored)?;
            // The kernel before it may still be using `stored`.
            add(third, &early)?;
            // SAFETY: as above.
            unsafe { hand_over(side.0, library.stream) }?;
            library.free(second).and(library.free(third))
        })?;
        assert_eq!(raw_edges(&graph)?, [(0, 1, false), (1, 2, true)]);
        assert_eq!(report.scratch_bytes, 3 * 512);
        Ok(())
    });
}
