//! The driver API's entry points, and its functions that read nodes and addresses back, and make kernel nodes.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use cuda_graph_sys as sys;
use cuda_graph_sys::driver::{
    self as types, CUDA_KERNEL_NODE_PARAMS_v2 as KernelParams, CUpointer_attribute as Attribute,
    CUresult,
};

use super::argument::{Argument, Out, array, pointer};
use super::graph::kernel_of;
use super::{context, exec, graph, launch, library, virtual_memory};
use crate::model::error::{Result, unmodelled};
use crate::model::memory::Source;
use crate::model::{Lock, thread};

/// # Safety
///
/// `name` is a C string.
pub unsafe fn entry_point(
    _: &mut Lock,
    name: *const c_char,
    out: Out<*mut c_void>,
    _version: u32,
    _flags: u64,
    _status: Out<cuda_graph_sys::cudaDriverEntryPointQueryResult>,
) -> Result {
    macro_rules! function {
        ($($function:ident)::+ as $type:ident) => {{
            let _checked: types::$type = Some($($function)::+);
            out.set($($function)::+ as *mut c_void)
        }};
    }
    // SAFETY: the caller's promise.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"cuCtxGetCurrent" => function!(context::current as PFN_cuCtxGetCurrent_v4000),
        b"cuCtxGetId" => function!(context::id as PFN_cuCtxGetId_v12000),
        b"cuCtxSetCurrent" => function!(context::set_current as PFN_cuCtxSetCurrent_v4000),
        b"cuDevicePrimaryCtxRetain" => {
            function!(context::retain_primary as PFN_cuDevicePrimaryCtxRetain_v7000)
        }
        b"cuStreamGetCtx" => function!(context::of_stream as PFN_cuStreamGetCtx_v9020),
        b"cuFuncGetAttribute" => function!(function_attribute as PFN_cuFuncGetAttribute_v2020),
        b"cuFuncSetAttribute" => function!(set_function_attribute as PFN_cuFuncSetAttribute_v9000),
        b"cuFuncGetName" => function!(function_name as PFN_cuFuncGetName_v12030),
        b"cuFuncGetParamInfo" => function!(parameter as PFN_cuFuncGetParamInfo_v12040),
        b"cuGraphAddKernelNode" => function!(add_kernel as PFN_cuGraphAddKernelNode_v12000),
        b"cuGraphExecKernelNodeSetParams" => {
            function!(set_kernel as PFN_cuGraphExecKernelNodeSetParams_v12000)
        }
        b"cuGraphKernelNodeGetParams" => {
            function!(kernel_params as PFN_cuGraphKernelNodeGetParams_v12000)
        }
        b"cuGraphLaunch" => function!(launch_graph as PFN_cuGraphLaunch_v10000),
        b"cuKernelGetFunction" => function!(function_of as PFN_cuKernelGetFunction_v12000),
        b"cuLaunchKernelEx" => function!(launch_kernel as PFN_cuLaunchKernelEx_v11060),
        b"cuPointerGetAttributes" => {
            function!(pointer_attributes as PFN_cuPointerGetAttributes_v7000)
        }
        b"cuDeviceGetAttribute" => {
            function!(virtual_memory::device_attribute as PFN_cuDeviceGetAttribute_v2000)
        }
        b"cuMemAddressFree" => {
            function!(virtual_memory::free_addresses as PFN_cuMemAddressFree_v10020)
        }
        b"cuMemAddressReserve" => {
            function!(virtual_memory::reserve as PFN_cuMemAddressReserve_v10020)
        }
        b"cuMemCreate" => function!(virtual_memory::create as PFN_cuMemCreate_v10020),
        b"cuMemGetAllocationGranularity" => {
            function!(virtual_memory::granularity as PFN_cuMemGetAllocationGranularity_v10020)
        }
        b"cuMemMap" => function!(virtual_memory::map as PFN_cuMemMap_v10020),
        b"cuMemRelease" => function!(virtual_memory::release as PFN_cuMemRelease_v10020),
        b"cuMemSetAccess" => function!(virtual_memory::set_access as PFN_cuMemSetAccess_v10020),
        b"cuMemUnmap" => function!(virtual_memory::unmap as PFN_cuMemUnmap_v10020),
        // The model keeps no log, as drivers before 575 do not.
        b"cuLogsCurrent" | b"cuLogsDumpToMemory" => out.set(ptr::null_mut()),
        name => unmodelled(String::from_utf8_lossy(name)),
    }
}

/// A failed call of the driver's leaves the runtime's last error as it was.
pub(super) fn enter(name: &'static str, call: impl FnOnce(&mut Lock) -> Result) -> CUresult {
    let pending = thread::LAST_ERROR.get();
    let code = super::enter(name, call);
    thread::LAST_ERROR.set(pending);
    CUresult(code.0)
}

/// Gives the function and its arguments, whose array lasts until this thread's next such call.
///
/// # Safety
///
/// `params` is valid for writes.
unsafe extern "C" fn kernel_params(
    node: types::CUgraphNode,
    params: *mut KernelParams,
) -> CUresult {
    thread_local! {
        static ARGUMENTS: RefCell<Vec<*mut c_void>> = const { RefCell::new(Vec::new()) };
    }
    enter("cuGraphKernelNodeGetParams", |sim| {
        let launch = kernel_of(sim, node.addr())?;
        launch.function.check_loaded()?;
        let values = launch.arguments.iter();
        ARGUMENTS.set(
            values
                .map(|value| value.as_ptr().cast_mut().cast())
                .collect(),
        );
        let mut read = KernelParams {
            func: pointer(launch.kernel),
            sharedMemBytes: launch.geometry.shared as u32,
            kernelParams: ARGUMENTS.with_borrow_mut(Vec::as_mut_ptr),
            ..Default::default()
        };
        [read.gridDimX, read.gridDimY, read.gridDimZ] = launch.geometry.grid;
        [read.blockDimX, read.blockDimY, read.blockDimZ] = launch.geometry.block;
        // SAFETY: the caller's promise.
        unsafe { Out::receive(params) }.set(read)
    })
}

/// The same launch as the runtime's calls take it. The model has one kind of handle for both APIs.
fn for_runtime(params: &KernelParams) -> sys::cudaGraphNodeParams {
    let size = |x, y, z| sys::dim3 { x, y, z };
    let mut kernel = sys::cudaKernelNodeParamsV2::default();
    sys::compat::set_kernel_node_func(&mut kernel, params.func.cast());
    kernel.gridDim = size(params.gridDimX, params.gridDimY, params.gridDimZ);
    kernel.blockDim = size(params.blockDimX, params.blockDimY, params.blockDimZ);
    kernel.sharedMemBytes = params.sharedMemBytes;
    (kernel.kernelParams, kernel.extra) = (params.kernelParams, params.extra);
    let mut node = sys::cudaGraphNodeParams {
        type_: sys::cudaGraphNodeType::cudaGraphNodeTypeKernel,
        ..Default::default()
    };
    node.__bindgen_anon_1.kernel = kernel;
    node
}

/// # Safety
///
/// As for [`graph::add_node`]. `node` is valid for writes, and `params` for reads.
unsafe extern "C" fn add_kernel(
    node: *mut types::CUgraphNode,
    graph: types::CUgraph,
    after: *const types::CUgraphNode,
    count: usize,
    params: *const KernelParams,
) -> CUresult {
    // SAFETY: the caller's promise.
    enter("cuGraphAddKernelNode", |sim| unsafe {
        let (node, params) = (Out::receive(node), &mut for_runtime(&*params));
        graph::add_node(
            sim,
            node,
            graph.addr(),
            after,
            ptr::null(),
            count,
            Some(params),
        )
    })
}

/// # Safety
///
/// As for [`exec::set_node`]. `params` is valid for reads.
unsafe extern "C" fn set_kernel(
    exec: types::CUgraphExec,
    node: types::CUgraphNode,
    params: *const KernelParams,
) -> CUresult {
    // SAFETY: the caller's promise.
    enter("cudaGraphExecNodeSetParams", |sim| unsafe {
        exec::set_node(
            sim,
            exec.addr(),
            node.addr(),
            Some(&mut for_runtime(&*params)),
        )
    })
}

extern "C" fn launch_graph(exec: types::CUgraphExec, stream: types::CUstream) -> CUresult {
    enter("cudaGraphLaunch", |sim| {
        exec::launch(sim, exec.addr(), stream.addr())
    })
}

/// # Safety
///
/// `function` is valid for writes.
unsafe extern "C" fn function_of(
    function: *mut types::CUfunction,
    kernel: types::CUkernel,
) -> CUresult {
    // SAFETY: the caller's promise.
    let function = unsafe { Out::receive(function) };
    enter("cuKernelGetFunction", |sim| {
        sim.kernels.get(kernel.addr())?;
        function.set(kernel.cast())
    })
}

/// # Safety
///
/// As for [`launch::extended`].
unsafe extern "C" fn launch_kernel(
    config: *const types::CUlaunchConfig,
    function: types::CUfunction,
    arguments: *mut *mut c_void,
    _extra: *mut *mut c_void,
) -> CUresult {
    // SAFETY: the caller's promise.
    enter("cuLaunchKernelEx", |sim| unsafe {
        let (config, size) = (&*config, |x, y, z| sys::dim3 { x, y, z });
        let same = sys::cudaLaunchConfig_t {
            gridDim: size(config.gridDimX, config.gridDimY, config.gridDimZ),
            blockDim: size(config.blockDimX, config.blockDimY, config.blockDimZ),
            dynamicSmemBytes: config.sharedMemBytes as usize,
            stream: config.hStream,
            attrs: config.attrs.cast(),
            numAttrs: config.numAttrs,
        };
        launch::extended(sim, Some(&same), function.addr(), arguments)
    })
}

/// # Safety
///
/// `value` is valid for writes.
unsafe extern "C" fn function_attribute(
    value: *mut i32,
    which: types::CUfunction_attribute,
    of: types::CUfunction,
) -> CUresult {
    // SAFETY: the caller's promise.
    let value = unsafe { Out::receive(value) };
    enter("cuFuncGetAttribute", |sim| {
        if which != types::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES {
            return unmodelled(which);
        }
        let allowance = sim.kernels.get(of.addr())?.allowances[sim.current_device()?];
        value.set(allowance.dynamic_shared as i32)
    })
}

/// The driver and the runtime give the same number to the same attribute.
extern "C" fn set_function_attribute(
    of: types::CUfunction,
    which: types::CUfunction_attribute,
    value: i32,
) -> CUresult {
    enter("cuFuncSetAttribute", |sim| {
        library::set_attribute(sim, of.addr(), sys::cudaFuncAttribute(which.0), value)
    })
}

/// # Safety
///
/// `name` is valid for writes.
unsafe extern "C" fn function_name(name: *mut *const c_char, of: types::CUfunction) -> CUresult {
    // SAFETY: the caller's promise.
    let name = unsafe { Argument::receive(name) };
    enter("cuFuncGetName", |sim| library::name(sim, name, of.addr()))
}

/// # Safety
///
/// The outputs are valid for writes.
unsafe extern "C" fn parameter(
    of: types::CUfunction,
    index: usize,
    offset: *mut usize,
    size: *mut usize,
) -> CUresult {
    // SAFETY: the caller's promise.
    let (offset, size) = unsafe { (Out::receive(offset), Out::receive(size)) };
    enter("cuFuncGetParamInfo", |sim| {
        library::parameter(sim, of.addr(), index, offset, size)
    })
}

/// # Safety
///
/// Both arrays hold `count` entries, and each output is valid for its attribute.
unsafe extern "C" fn pointer_attributes(
    count: u32,
    attributes: *mut Attribute,
    outputs: *mut *mut c_void,
    address: types::CUdeviceptr_v2,
) -> CUresult {
    enter("cuPointerGetAttributes", |sim| {
        let live = sim.memory.live_block(address as usize);
        let (start, len) = live.map_or((0, 0), |(start, block)| (start, block.len));
        let id = sim.memory.id_at(address as usize).unwrap_or(0);
        let is_plain = live.is_some_and(|(_, block)| block.source == Source::Malloc);
        // SAFETY: the caller's promise. One of these attributes is a boolean, and the others are 64 bits wide.
        unsafe {
            let outputs = array(outputs, count as usize)?;
            for (&attribute, output) in array(attributes, count as usize)?.iter().zip(outputs) {
                if attribute == Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE {
                    output.cast::<bool>().write(is_plain);
                    continue;
                }
                output.cast::<u64>().write(match attribute {
                    Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID => id,
                    Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => start as u64,
                    Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE => len as u64,
                    _ => return unmodelled(attribute),
                });
            }
        }
        Ok(())
    })
}
