//! That the simulator catches each kind of misuse, under any schedule.

use std::ffi::c_void;
use std::ptr::null_mut;

use cuda_graph_sim::ViolationKind::{self, *};
use cuda_graph_sim::{Child, Config, register, reseed, take_violations};

use crate::nodes::*;
use crate::rig::*;

/// Each of `mistakes` must be caught, as one of `kinds`.
fn caught(kinds: &[ViolationKind], mistakes: &[fn(&Rig)]) {
    Child::simulated(Config::default().devices(2)).run(|| {
        for (index, mistake) in mistakes.iter().enumerate() {
            for seed in 0..8 {
                reseed(seed);
                mistake(&Rig::new());
                let found = take_violations();
                let as_expected = !found.is_empty()
                    && found
                        .iter()
                        .all(|violation| kinds.contains(&violation.kind));
                assert!(as_expected, "mistake {index}, seed {seed}: {found:?}");
                ok!(cudaDeviceSynchronize());
            }
        }
    });
}

fn pooled(stream: Stream) -> Words {
    let memory: *mut c_void = make!(cudaMallocAsync(_, 4, stream));
    memory.cast()
}

#[test]
fn use_after_free_is_caught() {
    caught(
        &[UseAfterFree],
        &[
            |rig| {
                let word = pooled(rig.s);
                let exec = rig.exec(rig.capture(|| add(word, 7, rig.s)));
                ok!(cudaFreeAsync(word.cast(), rig.s));
                pooled(rig.s);
                ok!(cudaGraphLaunch(exec, rig.s));
            },
            |rig| {
                let exec = rig.exec(rig.capture(|| copy(rig.pinned, rig.x, 1, rig.s)));
                ok!(cudaFree(rig.x.cast()));
                assert_eq!(rig.malloc(WORDS), rig.x);
                ok!(cudaGraphLaunch(exec, rig.s));
            },
            |rig| {
                let exec = rig.exec(rig.capture(|| add(rig.pinned, 1, rig.s)));
                ok!(cudaFreeHost(rig.pinned.cast()));
                assert_eq!(
                    make!(cudaHostAlloc(_, 4 * WORDS, 0)),
                    rig.pinned.cast::<c_void>()
                );
                ok!(cudaGraphLaunch(exec, rig.s));
            },
            |rig| {
                let exec = rig.exec(rig.capture(|| copy(rig.x, rig.pinned, 1, rig.s)));
                ok!(cudaFreeHost(rig.pinned.cast()));
                ok!(cudaGraphLaunch(exec, rig.s));
            },
            |rig| {
                let library = load(cuda_graph_sim::kernels::BASIC);
                let trap = || {
                    assert_eq!(
                        try_launch(kernel_in(library, c"trap_now"), 1, 1, &[], rig.s),
                        OK
                    )
                };
                let exec = rig.exec(rig.capture(trap));
                ok!(cudaLibraryUnload(library));
                ok!(cudaGraphLaunch(exec, rig.s));
            },
            |rig| {
                let exec =
                    rig.exec(rig.capture(|| ok!(cudaEventRecordWithFlags(rig.event, rig.s, 1))));
                ok!(cudaEventDestroy(rig.event));
                code!(cudaGraphLaunch(exec, rig.s));
            },
            |rig| {
                let graph = rig.capture(|| rig.add(1));
                let (exec, node) = (rig.exec(graph), nodes(graph)[0]);
                ok!(cudaGraphDestroy(graph));
                Params::add(rig.x, 2).set(exec, node);
            },
            |rig| {
                launch(
                    c"set_conditional",
                    &[condition(rig.graph(), 0), rig.x as u64],
                    rig.s,
                )
            },
        ],
    );
}

#[test]
fn out_of_bounds_is_caught() {
    caught(
        &[OutOfBounds],
        &[
            |rig| add(rig.at(WORDS), 1, rig.s),
            |rig| {
                launch(
                    c"add_scalar",
                    &[rig.pinned as u64, 1, WORDS as u64 + 1],
                    rig.s,
                )
            },
            |rig| {
                assert_eq!(
                    code!(cudaMemsetAsync(rig.at(1).cast(), 0, 4 * WORDS, rig.s)),
                    INVALID
                )
            },
            |rig| add(&mut 0, 1, rig.s),
            |rig| add(rig.x.wrapping_byte_add(1), 1, rig.s),
            |rig| {
                ok!(cudaSetDevice(1));
                add(rig.x, 1, cudaStreamPerThread);
                ok!(cudaSetDevice(0));
            },
        ],
    );
}

#[test]
fn double_free_is_caught() {
    fn twice(release: impl Fn() -> Code) {
        assert!(release() == OK && release() != OK);
    }
    caught(
        &[DoubleFree],
        &[
            |rig| twice(|| code!(cudaFree(rig.x.cast()))),
            |rig| twice(|| code!(cudaFreeAsync(rig.x.cast(), rig.s))),
            |rig| twice(|| code!(cudaFreeHost(rig.pinned.cast()))),
            |rig| twice(|| code!(cudaStreamDestroy(rig.s))),
            |rig| twice(|| code!(cudaEventDestroy(rig.event))),
            |rig| {
                let graph = rig.graph();
                twice(|| code!(cudaGraphDestroy(graph)));
            },
        ],
    );
}

#[test]
fn a_race_is_caught_however_it_falls_out() {
    caught(
        &[Race],
        &[
            |rig| {
                [rig.s, rig.t]
                    .into_iter()
                    .for_each(|stream| add(rig.x, 1, stream))
            },
            |rig| {
                copy(rig.pinned, rig.x, 8, rig.t);
                add(rig.at(7), 1, rig.s);
                ok!(cudaStreamSynchronize(rig.t));
            },
            |rig| {
                rig.order(rig.t, rig.s);
                add(rig.x, 1, rig.t);
                rig.add(1);
            },
            |rig| {
                copy(rig.at(1), rig.x, 1, rig.t);
                copy(rig.at(2), rig.x, 1, rig.s);
                rig.add(1);
            },
            |rig| {
                let graph = rig.capture(|| rig.add(1));
                Params::fill(rig.x, 0, 1, 1).add_to(graph, &[]);
                ok!(cudaGraphLaunch(rig.exec(graph), rig.s));
            },
            |rig| {
                let graph = rig.graph();
                let handle = condition(graph, 0);
                Params::kernel(c"set_conditional", &[handle, rig.x as u64]).add_to(graph, &[]);
                branch::<1>(
                    graph,
                    &[],
                    cudaGraphConditionalNodeType::cudaGraphCondTypeIf,
                    handle,
                );
                ok!(cudaGraphLaunch(rig.exec(graph), rig.s));
            },
            |rig| add(pooled(rig.t), 1, rig.s),
        ],
    );
}

#[test]
fn a_free_that_is_not_ordered_after_a_use_is_caught() {
    caught(
        &[Race, UseAfterFree],
        &[|rig| {
            let word = pooled(rig.s);
            rig.order(rig.s, rig.t);
            add(word, 1, rig.t);
            ok!(cudaFreeAsync(word.cast(), rig.s));
        }],
    );
}

#[test]
fn shared_reads_neighbouring_writes_and_host_waits_are_no_race() {
    Child::simulated(Config::default()).run(|| {
        let rig = Rig::new();
        rig.add(1);
        ok!(cudaStreamSynchronize(rig.s));
        copy(rig.at(1), rig.x, 1, rig.s);
        copy(rig.at(2), rig.x, 1, rig.t);
        callback(rig.t).recv().unwrap();
        add(rig.at(2), 1, rig.s);
        assert_eq!(rig.read(), [1, 1, 2]);
    });
}

#[test]
fn what_is_not_modelled_is_caught() {
    caught(
        &[Unmodelled],
        &[
            |_| {
                assert_eq!(
                    code!(cudaMallocPitch(&mut null_mut(), &mut 0, 4, 1)),
                    Code::cudaErrorNotSupported
                )
            },
            |rig| {
                let library = load(".version 8.0\n.target sm_75\n.entry stranger() { ret; }");
                assert_eq!(
                    try_launch(kernel_in(library, c"stranger"), 1, 1, &[], rig.s),
                    OK
                );
            },
        ],
    );
}

#[test]
fn what_a_real_driver_gets_wrong_is_caught() {
    caught(
        &[DriverFault],
        &[
            |rig| {
                let graph = rig.capture(|| rig.add(1));
                assert_ne!(
                    code!(cudaGraphNodeSetEnabled(rig.exec(graph), nodes(graph)[0], 0)),
                    OK
                );
            },
            |rig| {
                let (graph, type_) = (
                    rig.graph(),
                    cudaGraphConditionalNodeType::cudaGraphCondTypeWhile,
                );
                let [body] = branch(graph, &[], type_, condition(graph, 0));
                Params::add(rig.x, 1).add_to(body, &[]);
                assert_ne!(try_instantiate(graph), OK);
            },
            |rig| {
                let (graph, type_) = (
                    rig.graph(),
                    cudaGraphConditionalNodeType::cudaGraphCondTypeIf,
                );
                branch::<1>(graph, &[], type_, condition(graph, 0));
                let exec = make!(cudaGraphInstantiate(_, graph, 0));
                ok!(cudaGraphLaunch(exec, rig.s));
                ok!(cudaGraphExecDestroy(exec));
            },
        ],
    );
}

#[test]
fn a_twin_that_misreads_its_kernel_is_caught() {
    caught(
        &[TwinPanicked],
        &[|rig| {
            register("add_scalar", |k| k.set(k.arg(0), k.arg::<u64>(1)));
            rig.add(1);
        }],
    );
}
