//! Modules and launches, and that each twin computes what its kernel does.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;

use cuda_graph_sim::kernels::{Affine, BASIC, SM90};

use crate::nodes::*;
use crate::rig::*;

type Id = cudaLaunchAttributeID;

fn attribute(id: Id, fill: impl FnOnce(&mut cudaLaunchAttributeValue)) -> cudaLaunchAttribute {
    let mut attribute = cudaLaunchAttribute {
        id,
        ..Default::default()
    };
    fill(&mut attribute.val);
    attribute
}

fn sm90(rig: &Rig, name: &CStr) -> *mut c_void {
    let library = load(SM90);
    rig.defer(move || ok!(cudaLibraryUnload(library)));
    kernel_in(library, name)
}

#[test]
fn the_arithmetic_kernels_give_known_answers() {
    with_rig(|rig| {
        let address = |word| rig.at(word) as u64;
        upload(
            rig.x,
            &[2, u32::MAX, 10, 20, 1.5_f32.to_bits(), 4_f32.to_bits()],
            rig.s,
        );
        launch(c"mix", &[address(0), address(2), 3, 100, 2], rig.s);
        launch(
            c"axpy",
            &[address(4), address(5), 0.25_f32.to_bits().into(), 1],
            rig.s,
        );
        assert_eq!(rig.read(), [116, 117, 10, 20, 2.5_f32.to_bits()]);

        let table = [address(0), address(2)];
        upload(rig.at(8), bytemuck::cast_slice(&table), rig.s);
        launch(c"sum_indirect", &[address(4), address(8), 2, 2], rig.s);
        assert_eq!(download(rig.at(4), rig.s), [126, 137]);
    });
}

#[test]
fn a_struct_is_passed_by_value() {
    with_rig(|rig| {
        upload(rig.x, &[5, 0, 6, 0], rig.s);
        let (mut x, mut by) = (
            rig.x,
            Affine {
                offset: 1 << 32,
                scale: 3,
                n: 1,
            },
        );
        let mut arguments = [(&raw mut x).cast(), (&raw mut by).cast()];
        ok!(cudaLaunchKernel(
            kernel(c"affine"),
            dim(2),
            dim(2),
            arguments.as_mut_ptr(),
            0,
            rig.s
        ));
        assert_eq!(rig.read(), [15, 1, 6, 0]);
    });
}

#[test]
fn a_kernel_sees_its_launch_shape() {
    with_rig(|rig| {
        let (grid, block, x) = (
            dim3 { x: 1, y: 2, z: 3 },
            dim3 { x: 4, y: 5, z: 6 },
            [rig.x as u64],
        );
        ok!(cudaLaunchKernel(
            kernel(c"launch_shape"),
            grid,
            block,
            pointers(&x).as_mut_ptr(),
            256,
            rig.s
        ));
        assert_eq!(rig.read(), [1, 2, 3, 4, 5, 6, 256]);
    });
}

#[test]
fn faults_a_kernel_tells_its_name_and_parameters() {
    with_rig(|_| {
        let parameter = |index| {
            let (mut offset, mut size) = (0, 0);
            (
                code!(cudaFuncGetParamInfo(
                    kernel(c"affine"),
                    index,
                    &mut offset,
                    &mut size
                )),
                offset,
                size,
            )
        };
        assert_eq!([parameter(0), parameter(1)], [(OK, 0, 8), (OK, 8, 16)]);
        assert_eq!([parameter(2).0, code!(cudaGetLastError())], [INVALID; 2]);
        let name = make!(cudaFuncGetName(_, kernel(c"affine")));
        // SAFETY: the name is a C string, and its module stays loaded.
        assert_eq!(unsafe { CStr::from_ptr(name) }, c"affine");
    });
}

#[test]
fn faults_much_shared_memory_must_be_asked_for() {
    with_rig(|rig| {
        upload(rig.x, &[1, 2, 3], rig.s);
        let (reverse, arguments, bytes) = (kernel(c"reverse_shared"), [rig.x as u64, 3], 60 << 10);
        let run = || {
            code!(cudaLaunchKernel(
                reverse,
                dim(1),
                dim(2),
                pointers(&arguments).as_mut_ptr(),
                bytes,
                rig.s
            ))
        };
        assert_eq!(run(), INVALID);
        let most = cudaFuncAttribute::cudaFuncAttributeMaxDynamicSharedMemorySize;
        ok!(cudaFuncSetAttribute(reverse, most, bytes as i32));
        assert_eq!((run(), rig.read()), (OK, [3, 2, 1]));
    });
}

#[test]
fn faults_a_cooperative_grid_must_fit_the_device() {
    with_rig(|rig| {
        let add = kernel(c"add_scalar");
        let each: i32 = make!(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
            _,
            add,
            256,
            0
        ));
        let count: i32 = make!(cudaDeviceGetAttribute(
            _,
            cudaDeviceAttr::cudaDevAttrMultiProcessorCount,
            0
        ));
        let mut cooperative = attribute(Id::cudaLaunchAttributeCooperative, |value| {
            value.cooperative = 1
        });
        let mut config = cudaLaunchConfig_t {
            blockDim: dim(256),
            stream: rig.s,
            ..Default::default()
        };
        (config.attrs, config.numAttrs) = (&raw mut cooperative, 1);
        let codes = [0, 1].map(|extra| {
            config.gridDim = dim((each * count + extra) as u32);
            code!(cudaLaunchKernelExC(
                &config,
                add,
                pointers(&[rig.x as u64, 1, 1]).as_mut_ptr()
            ))
        });
        assert_eq!(
            (codes, rig.read()),
            ([OK, Code::cudaErrorCooperativeLaunchTooLarge], [1])
        );
    });
}

#[test]
fn sm90_an_update_never_removes_a_cluster_size_and_changes_one_only_before_a_launch() {
    with_rig(|rig| {
        let measure = sm90(rig, c"cluster_size");
        let clustered = |size| {
            let cluster = attribute(Id::cudaLaunchAttributeClusterDimension, |value| {
                (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (size, 1, 1);
            });
            rig.capture(|| match size {
                0 => assert_eq!(try_launch(measure, 8, 1, &[rig.x as u64], rig.s), OK),
                _ => assert_eq!(launch_with(measure, cluster, &[rig.x as u64], rig.s), OK),
            })
        };
        for (from, to) in [(2, 4), (0, 4), (4, 0)] {
            let (fresh, launched) = (rig.exec(clustered(from)), rig.exec(clustered(from)));
            assert_eq!(rig.run(launched), [from.max(1)]);
            for (exec, size) in [(fresh, 4), (launched, from.max(1))] {
                assert_eq!(
                    (update(exec, clustered(to)), rig.run(exec)),
                    (Ok(()), [size]),
                    "from {from} to {to}"
                );
            }
        }
    });
}

#[test]
fn sm90_a_programmatic_launch_is_captured_as_a_programmatic_edge() {
    with_rig(|rig| {
        let add = sm90(rig, c"programmatic_add");
        let early = attribute(
            Id::cudaLaunchAttributeProgrammaticStreamSerialization,
            |value| {
                value.programmaticStreamSerializationAllowed = 1;
            },
        );
        let graph = rig.capture(|| {
            assert_eq!(try_launch(add, 1, 1, &[rig.x as u64, 1, 1], rig.s), OK);
            assert_eq!(launch_with(add, early, &[rig.x as u64, 2, 1], rig.s), OK);
        });
        assert_eq!(
            edges(graph),
            [(
                0,
                1,
                cudaGraphDependencyType::cudaGraphDependencyTypeProgrammatic.0 as u8
            )]
        );
        assert_eq!(rig.run(rig.exec(graph)), [3]);
    });
}

#[test]
fn a_module_loads_inside_a_capture_and_its_unloading_waits() {
    with_rig(|rig| {
        let mut library = null_mut();
        let graph = capture(rig.s, || {
            library = load(BASIC);
            assert_eq!(
                try_launch(
                    kernel_in(library, c"slow_fill"),
                    1,
                    1,
                    &[rig.x as u64, 1, 1, 0],
                    rig.s
                ),
                OK
            );
        });
        ok!(cudaGraphDestroy(graph));
        assert_eq!(
            try_launch(
                kernel_in(library, c"slow_fill"),
                1,
                1,
                &[rig.pinned as u64, 5, 1, 20],
                rig.s
            ),
            OK
        );
        ok!(cudaLibraryUnload(library));
        assert_eq!(rig.peek(), 5);
    });
}

#[test]
fn faults_truncated_ptx_loads_and_is_refused_with_a_log_at_the_first_lookup() {
    with_rig(|_| {
        let ptx = CString::new(&BASIC[..BASIC.find("ret;").unwrap()]).unwrap();
        let mut log = [0_u8; 1024];
        let mut options = [
            cudaJitOption::cudaJitErrorLogBuffer,
            cudaJitOption::cudaJitErrorLogBufferSizeBytes,
        ];
        let mut values = [log.as_mut_ptr().cast(), log.len() as *mut c_void];
        let (mut library, options, values) =
            (null_mut(), options.as_mut_ptr(), values.as_mut_ptr());
        ok!(cudaLibraryLoadData(
            &mut library,
            ptx.as_ptr().cast(),
            options,
            values,
            2,
            null_mut(),
            null_mut(),
            0
        ));
        let code = code!(cudaLibraryGetKernel(
            &mut null_mut(),
            library,
            c"absent".as_ptr()
        ));
        ok!(cudaLibraryUnload(library));
        assert_eq!(code, Code::cudaErrorInvalidPtx);
        assert_ne!(log[0], 0);
    });
}

#[test]
fn ptx_must_be_ascii_even_in_its_comments() {
    with_rig(|_| {
        for (comment, expected) in [
            ("cafe", Code::cudaErrorSymbolNotFound),
            ("café", Code::cudaErrorInvalidPtx),
        ] {
            let ptx = format!(
                "// {comment}\n.version 7.0\n.target sm_75\n.address_size 64\n.entry idle() {{ ret; }}\n"
            );
            let library = load(&ptx);
            let code = code!(cudaLibraryGetKernel(
                &mut null_mut(),
                library,
                c"absent".as_ptr()
            ));
            ok!(cudaLibraryUnload(library));
            assert_eq!(code, expected);
        }
    });
}
