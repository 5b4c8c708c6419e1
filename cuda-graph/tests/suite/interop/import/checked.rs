//! `ImportOptions::check_overlap`.

use std::sync::atomic::{AtomicU64, Ordering};

use cuda_graph::{ErrorKind, GraphOptions, ImportOptions};

use super::library::{LEN, arg, import_with};
use crate::rig::test;
use crate::support::graphs::{assert_fails, load};
use crate::support::other::{N, RawMemory};

fn checked() -> ImportOptions {
    ImportOptions::new().overlap(true).check_overlap(true)
}

#[test]
fn right_work_passes_and_its_memory_is_put_back() {
    test(|rig| {
        let (stream, state) = (rig.stream(), RawMemory::filled(1)?);
        let (x, mut out) = (stream.upload(&[2u32; LEN])?, stream.upload(&[9u32; LEN])?);
        let (mut seen, mut table) = (stream.zeroed::<u32>(N)?, stream.zeroed::<u32>(2)?);
        let buffers = (&mut out, &x, &mut seen, &mut table);
        let (graph, report) =
            import_with(rig, checked(), buffers, |library, (out, x, seen, table)| {
                library.two_branches(out, x)?;
                library.mix(state.ptr(), x, 10, N)?;
                library.copy(seen, state.ptr(), N)?;
                let temporary = library.alloc(LEN)?;
                library.store(table, temporary)?;
                library.free(temporary)
            })?;
        assert!(report.depth_after < report.nodes_after);
        assert_eq!(stream.download(&out)?, [9; LEN]);
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [15; LEN]);
        assert_eq!(stream.download(&seen)?, [12; N]);
        Ok(())
    });
}

#[test]
fn the_two_nodes_that_share_memory_through_a_table_are_named_wherever_they_stand() {
    const NODES: usize = 6;
    test(|rig| {
        let stream = rig.stream();
        let (mut data, mut out) = (stream.zeroed::<u32>(LEN)?, stream.zeroed::<u32>(LEN)?);
        let (table, mut rest) = (
            stream.upload(&[data.as_raw() as u64])?,
            stream.zeroed::<u32>(NODES)?,
        );
        for (writer, reader) in (0..NODES)
            .flat_map(|a| (0..NODES).map(move |b| (a, b)))
            .filter(|(a, b)| a != b)
        {
            let buffers = (&mut data, &table, &mut out, &mut rest);
            let imported = import_with(
                rig,
                checked(),
                buffers,
                |library, (data, table, out, rest)| {
                    (0..NODES).try_for_each(|node| match node {
                        _ if node == writer => library.blend(data, data, 0, LEN, 5),
                        _ if node == reader => library.follow(out, table.cast(), LEN),
                        _ => library.set(rest.wrapping_add(node), 1, 1),
                    })
                },
            );
            let mut pair = [(writer, "blend"), (reader, "sum_indirect")];
            pair.sort_unstable();
            let [first, second] =
                pair.map(|(node, name)| format!("node {node} of the capture (kernel {name:?})"));
            assert_fails(
                imported,
                ErrorKind::Check,
                &format!("if {second} runs before {first}"),
            );
            assert_eq!(stream.download(&data)?, [0; LEN]);
        }
        Ok(())
    });
}

#[test]
fn a_temporary_that_is_read_too_early_is_found() {
    test(|rig| {
        let stream = rig.stream();
        let (x, mut out) = (stream.upload(&[3u32; LEN])?, stream.zeroed::<u32>(LEN)?);
        let imported = import_with(rig, checked(), (&x, &mut out), |library, (x, out)| {
            let (table, stored) = (library.alloc(2)?, library.alloc(LEN)?);
            library.store(table, stored)?;
            library.copy(stored, x, LEN)?;
            library.follow(out, table, LEN)?;
            library.free(stored).and(library.free(table))
        });
        let pair = "node 4 of the capture (kernel \"sum_indirect\") runs before node 3 of the capture (a copy)";
        assert_fails(imported, ErrorKind::Check, pair);
        Ok(())
    });
}

#[test]
fn a_temporary_that_is_read_after_its_memory_was_reused_is_found_in_any_order() {
    test(|rig| {
        let stream = rig.stream();
        let (x, mut out) = (stream.upload(&[3u32; LEN])?, stream.zeroed::<u32>(2 * LEN)?);
        let options = checked().graph(GraphOptions::new().scratch_budget(0));
        let imported = import_with(rig, options, (&x, &mut out), |library, (x, out)| {
            let (table, stored) = (library.alloc(2)?, library.alloc(LEN)?);
            library.copy(stored, x, LEN)?;
            library.store(table, stored)?;
            let other = library.alloc(LEN)?;
            library.set(other, 9, LEN)?;
            library.mix(out.wrapping_add(LEN), other, 0, LEN)?;
            library.follow(out, table, LEN)?;
            library
                .free(other)
                .and(library.free(stored))
                .and(library.free(table))
        });
        assert_fails(
            imported,
            ErrorKind::Check,
            "first differ at node 7 of the capture (kernel \"sum_indirect\")",
        );
        Ok(())
    });
}

#[test]
fn work_that_would_pass_whatever_its_order_is_not_passed() {
    test(|rig| {
        let stream = rig.stream();
        let (x, mut out) = (stream.upload(&[1u32; LEN])?, stream.upload(&[7u32; LEN])?);
        let imported = import_with(rig, checked(), (&mut out, &x), |library, (out, x)| {
            library.two_branches(out, x)
        });
        assert_fails(
            imported,
            ErrorKind::Check,
            "inputs that it has not run on yet",
        );
        Ok(())
    });
}

#[test]
fn work_whose_results_differ_from_run_to_run_is_not_blamed_on_overlap() {
    const PTX: &str = ".version 7.0\n.target sm_75\n.address_size 64\n\
        .visible .entry read_clock(.param .u64 out) {\n.reg .u64 %rd<3>;\nld.param.u64 %rd1, [out];\n\
        mov.u64 %rd2, %clock64;\nst.u64 [%rd1], %rd2;\nret;\n}";
    static TICKS: AtomicU64 = AtomicU64::new(1);
    cuda_graph_sim::register("read_clock", |k| {
        k.set(k.arg(0), TICKS.fetch_add(1, Ordering::Relaxed))
    });
    test(|rig| {
        let (mut out, kernel) = (
            rig.stream().zeroed::<u64>(1)?,
            load(rig, PTX, "read_clock")?,
        );
        let imported = import_with(rig, checked(), (&mut out,), |library, (out,)| {
            library.launch(&kernel, 1, &[arg(&out)], &[])
        });
        assert_fails(
            imported,
            ErrorKind::Check,
            "two runs in the capture's own order",
        );
        Ok(())
    });
}
