//! The runtime's functions, on top of the model. Each has the contract of the C function that
//! [`install`] pairs it with.

mod argument;
mod capture;
mod context;
mod copy;
mod device;
mod driver;
mod errors;
mod event;
mod exec;
mod graph;
mod inspect;
mod launch;
mod library;
mod memory;
mod node;
mod object;
mod pool;
mod sharing;
mod stream;
mod virtual_memory;

use argument::Argument;
pub use context::devices_with_a_context;
use cuda_graph_sys::CUDART_VERSION;
use cuda_graph_sys::intercept::{self, compat_slots, slots};

use crate::model::error::{Code, Result, ensure};
use crate::model::{Lock, thread};
use crate::{Violation, ViolationKind};

/// What every call does around its own work.
fn enter(name: &'static str, call: impl FnOnce(&mut Lock) -> Result) -> Code {
    let was_inside = INSIDE.replace(true);
    let code = run(name, call);
    INSIDE.set(was_inside);
    code
}

thread_local! {
    static INSIDE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether this thread is inside a simulated call, so that a counting allocator can leave out the
/// simulator's own allocations.
pub fn in_simulated_call() -> bool {
    INSIDE.get()
}

fn run(name: &'static str, call: impl FnOnce(&mut Lock) -> Result) -> Code {
    let mut sim = Lock::take();
    sim.calls += 1;
    let result = ensure(!thread::IN_CALLBACK.get(), Code::cudaErrorNotPermitted)
        .and(ensure(
            sim.config.driver / 1000 >= CUDART_VERSION / 1000,
            Code::cudaErrorInsufficientDriver,
        ))
        .and(ensure(sim.config.devices > 0, Code::cudaErrorNoDevice))
        .and_then(|()| call(&mut sim).inspect(|()| context::bind_for(name)));
    let Err(failure) = result else {
        return Code::cudaSuccess;
    };
    sim.violations
        .extend(failure.violation.map(|violation| violation.within(name)));
    if failure.code != Code::cudaErrorNotReady {
        thread::LAST_ERROR.set(failure.code);
    }
    failure.code
}

fn on_unmodelled(name: &'static str) {
    Lock::take().violations.push(Violation::new(
        ViolationKind::Unmodelled,
        format!("{name} is not modelled"),
    ));
}

/// Fills slots. A line names the C function's parameters, then gives the call to the model.
macro_rules! route {
    ($slots:ident: $($name:ident($($parameter:ident),*) => $model:path $([$($fixed:expr),*])?;)*) => {$(
        $slots::$name.set(|$($parameter),*| {
            #[allow(unused_unsafe)]
            // SAFETY: the caller upholds the C function's contract, which is the model's too.
            enter(stringify!($name), |sim| unsafe { $model(sim, $(Argument::receive($parameter),)* $($($fixed),*)?) })
        });
    )*};
}

/// Sends every call of the process to the simulator.
pub fn install() {
    // These work without a driver.
    slots::cudaGetErrorName.set(|code| errors::describe(code).0.as_ptr());
    slots::cudaGetErrorString.set(|code| errors::describe(code).1.as_ptr());
    slots::cudaGetLastError.set(|| thread::LAST_ERROR.replace(Code::cudaSuccess));
    slots::cudaPeekAtLastError.set(|| thread::LAST_ERROR.get());
    slots::cudaDriverGetVersion.set(device::driver_version);
    slots::cudaRuntimeGetVersion.set(device::runtime_version);

    route! { compat_slots:
        cudaGetDeviceProperties(out, device) => device::properties;
        cudaStreamGetCaptureInfo(stream, status, id, graph, nodes, data, count) => capture::info;
        cudaStreamUpdateCaptureDependencies(stream, nodes, data, count, flags) => capture::update_dependencies;
        cudaEventElapsedTime(out, start, end) => event::elapsed;
        cudaMemAdvise(address, len, advice, location) => memory::advise;
        cudaMemPrefetchAsync(address, len, location, flags, stream) => memory::prefetch;
        cudaGraphAddNode(out, graph, after, data, count, params) => graph::add_node;
        cudaGraphAddDependencies(graph, from, to, data, count) => graph::add_edges;
        cudaGraphGetEdges(graph, from, to, data, count) => inspect::edges;
        cudaGraphNodeGetDependencies(node, out, data, count) => inspect::dependencies;
    }
    route! { slots:
        cudaGetDeviceCount(out) => device::count;
        cudaGetDevice(out) => device::current;
        cudaSetDevice(device) => device::set_current;
        cudaDeviceGetAttribute(out, attribute, device) => device::attribute;
        cudaDeviceGetStreamPriorityRange(least, greatest) => device::priority_range;
        cudaDeviceCanAccessPeer(out, device, peer) => device::can_access;
        cudaDeviceSynchronize() => device::synchronize;
        cudaGetDriverEntryPointByVersion(name, out, version, flags, status) => driver::entry_point;

        cudaStreamCreate(out) => stream::create[0, 0];
        cudaStreamCreateWithFlags(out, flags) => stream::create[0];
        cudaStreamCreateWithPriority(out, flags, priority) => stream::create;
        cudaStreamDestroy(stream) => stream::destroy;
        cudaStreamSynchronize(stream) => stream::synchronize;
        cudaStreamQuery(stream) => stream::query;
        cudaStreamGetPriority(stream, out) => stream::priority;
        cudaStreamGetDevice(stream, out) => stream::device;
        cudaStreamGetAttribute(stream, attribute, out) => stream::attribute;
        cudaStreamGetFlags(stream, out) => stream::flags;
        cudaStreamAddCallback(stream, function, data, flags) => stream::add_callback;
        cudaLaunchHostFunc(stream, function, data) => stream::launch_host_function;

        cudaThreadExchangeStreamCaptureMode(mode) => capture::exchange_mode;
        cudaStreamBeginCapture(stream, mode) => capture::begin;
        cudaStreamBeginCaptureToGraph(stream, graph, after, data, count, mode) => capture::begin_to_graph;
        cudaStreamEndCapture(stream, out) => capture::end;
        cudaStreamIsCapturing(stream, out) => capture::status;

        cudaEventCreate(out) => event::create[0];
        cudaEventCreateWithFlags(out, flags) => event::create;
        cudaEventDestroy(event) => event::destroy;
        cudaEventRecord(event, stream) => event::record[0];
        cudaEventRecordWithFlags(event, stream, flags) => event::record;
        cudaStreamWaitEvent(stream, event, flags) => event::wait;
        cudaEventQuery(event) => event::query;
        cudaEventSynchronize(event) => event::synchronize;

        cudaMalloc(out, len) => memory::malloc;
        cudaFree(address) => memory::free;
        cudaMallocHost(out, len) => memory::host_alloc[0];
        cudaHostAlloc(out, len, flags) => memory::host_alloc;
        cudaFreeHost(address) => memory::free_host;
        cudaMallocManaged(out, len, flags) => memory::malloc_managed;
        cudaHostRegister(address, len, flags) => memory::register;
        cudaHostUnregister(address) => memory::unregister;
        cudaMallocAsync(out, len, stream) => memory::malloc_async;
        cudaMallocFromPoolAsync(out, len, pool, stream) => memory::malloc_from_pool;
        cudaFreeAsync(address, stream) => memory::free_async;
        cudaMemGetInfo(free, total) => memory::info;
        cudaPointerGetAttributes(out, address) => memory::pointer_attributes;

        cudaMemPoolCreate(out, properties) => pool::create;
        cudaMemPoolDestroy(pool) => pool::destroy;
        cudaMemPoolSetAttribute(pool, attribute, value) => pool::set_attribute;
        cudaMemPoolGetAttribute(pool, attribute, out) => pool::attribute;
        cudaMemPoolSetAccess(pool, list, count) => pool::set_access;
        cudaMemPoolTrimTo(pool, keep) => pool::trim;
        cudaMemPoolExportToShareableHandle(out, pool, kind, flags) => sharing::export_pool;
        cudaMemPoolImportFromShareableHandle(out, descriptor, kind, flags) => sharing::import_pool;
        cudaMemPoolExportPointer(out, address) => sharing::export_pointer;
        cudaMemPoolImportPointer(out, pool, data) => sharing::import_pointer;
        cudaDeviceGetDefaultMemPool(out, device) => pool::default;
        cudaDeviceGetGraphMemAttribute(device, attribute, out) => pool::graph_attribute;
        cudaDeviceGraphMemTrim(device) => pool::trim_graph_memory;

        cudaMemcpy(to, from, len, kind) => copy::blocking;
        cudaMemcpyAsync(to, from, len, kind, stream) => copy::linear;
        cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, width, height, kind, stream) => copy::pitched;
        cudaMemcpyPeerAsync(to, to_device, from, from_device, len, stream) => copy::peer;
        cudaMemset2DAsync(to, pitch, value, width, height, stream) => copy::fill_rows;
        cudaMemsetAsync(to, value, len, stream) => copy::fill;

        cudaLibraryLoadData(out, image, options, values, count, settings, setting_values, setting_count) => library::load;
        cudaLibraryUnload(library) => library::unload;
        cudaLibraryGetKernel(out, library, name) => library::kernel;
        cudaLibraryGetKernelCount(out, library) => library::kernel_count;
        cudaLibraryEnumerateKernels(out, room, library) => library::kernels;
        cudaLibraryGetGlobal(out, size, library, name) => library::variable;
        cudaFuncGetName(out, kernel) => library::name;
        cudaFuncGetParamInfo(kernel, index, offset, size) => library::parameter;
        cudaFuncGetAttributes(out, kernel) => library::attributes;
        cudaFuncSetAttribute(kernel, attribute, value) => library::set_attribute;
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(out, kernel, threads, shared) => library::occupancy;
        cudaLaunchKernel(kernel, grid, block, arguments, shared, stream) => launch::plain;
        cudaLaunchKernelExC(config, kernel, arguments) => launch::extended;

        cudaGraphCreate(out, flags) => graph::create;
        cudaGraphClone(out, graph) => graph::clone;
        cudaGraphDestroy(graph) => graph::destroy;
        cudaGraphConditionalHandleCreate(out, graph, default, flags) => graph::create_condition;
        cudaGraphKernelNodeSetAttribute(node, attribute, value) => graph::set_kernel_attribute;
        cudaGraphKernelNodeGetAttribute(node, attribute, out) => inspect::kernel_attribute;
        cudaGraphKernelNodeGetParams(node, out) => inspect::kernel_params;
        cudaGraphGetNodes(graph, out, count) => inspect::nodes;
        cudaGraphNodeGetType(node, out) => inspect::node_type;
        cudaGraphMemcpyNodeGetParams(node, out) => inspect::copy;
        cudaGraphMemsetNodeGetParams(node, out) => inspect::fill;
        cudaGraphMemAllocNodeGetParams(node, out) => inspect::allocation;
        cudaGraphMemFreeNodeGetParams(node, out) => inspect::freed_address;
        cudaGraphChildGraphNodeGetGraph(node, out) => inspect::child;

        cudaGraphInstantiate(out, graph, flags) => exec::instantiate;
        cudaGraphInstantiateWithFlags(out, graph, flags) => exec::instantiate;
        cudaGraphInstantiateWithParams(out, graph, params) => exec::instantiate_with;
        cudaGraphExecDestroy(exec) => exec::destroy;
        cudaGraphLaunch(exec, stream) => exec::launch;
        cudaGraphUpload(exec, stream) => exec::upload;
        cudaGraphExecUpdate(exec, graph, out) => exec::update;
        cudaGraphExecNodeSetParams(exec, node, params) => exec::set_node;
        cudaGraphNodeSetEnabled(exec, node, enabled) => exec::set_enabled;

        cudaUserObjectCreate(out, data, destructor, count, flags) => object::create;
        cudaUserObjectRelease(object, count) => object::release;
        cudaGraphRetainUserObject(graph, object, count, flags) => object::retain_in_graph;
    }
    intercept::set_exclusive(on_unmodelled);
}
