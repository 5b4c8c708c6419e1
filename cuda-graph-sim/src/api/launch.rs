//! Kernel launches on a stream.

use std::ffi::c_void;
use std::sync::Arc;

use cuda_graph_sys::{
    cudaLaunchAttribute, cudaLaunchAttributeID as Id, cudaLaunchAttributeValue, cudaLaunchConfig_t,
};

use super::argument::{array, extent};
use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure, unmodelled};
use crate::model::handle::Handle;
use crate::model::kernel::{Attributes, Geometry, KernelLaunch};
use crate::model::work::Work;

/// Copies a launch's arguments and checks it, for the current device.
///
/// # Safety
///
/// `arguments` is null, or has a pointer to a value for each of the kernel's parameters.
pub unsafe fn prepare(
    sim: &Lock,
    kernel: Handle,
    geometry: Geometry,
    attributes: Attributes,
    arguments: *mut *mut c_void,
) -> Result<Work> {
    let function = sim.kernels.get(kernel)?.function.clone();
    let parameters = &function.entry.parameters;
    let mut values = Vec::new();
    // SAFETY: the caller's promise.
    let given = unsafe { array(arguments, parameters.len()) }?;
    for (bytes, &value) in parameters.iter().zip(given) {
        // SAFETY: the caller's promise. Padding in the value is only ever copied.
        values.push(unsafe { array(value.cast::<u8>(), bytes.len()) }?.into());
    }
    let (device, arguments) = (sim.current_device()?, values.into());
    let launch = KernelLaunch {
        kernel,
        function,
        device,
        geometry,
        attributes,
        arguments,
        last_id: sim.memory.last_id(),
    };
    sim.check_launch(&launch)?;
    Ok(Work::Kernel(Arc::new(launch)))
}

/// # Safety
///
/// The member of `value` that `id` names is initialised.
pub unsafe fn apply(
    attributes: &mut Attributes,
    id: Id,
    value: &cudaLaunchAttributeValue,
) -> Result {
    // SAFETY: each arm reads the member that `id` names.
    unsafe {
        match id {
            // The model has no cache.
            Id::cudaLaunchAttributeIgnore | Id::cudaLaunchAttributeAccessPolicyWindow => {}
            Id::cudaLaunchAttributeCooperative => attributes.cooperative = value.cooperative != 0,
            Id::cudaLaunchAttributePriority => attributes.priority = value.priority,
            Id::cudaLaunchAttributeClusterDimension => {
                let cluster = [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z];
                attributes.cluster = (cluster != [0; 3]).then_some(cluster);
            }
            Id::cudaLaunchAttributeMemSyncDomain => attributes.sync_domain = value.memSyncDomain.0,
            _ => return unmodelled(id),
        }
    }
    Ok(())
}

/// # Safety
///
/// As for [`prepare`], and for [`apply`] of each of `options`.
unsafe fn launch(
    sim: &mut Lock,
    kernel: Handle,
    geometry: Geometry,
    options: &[cudaLaunchAttribute],
    arguments: *mut *mut c_void,
    stream: Handle,
) -> Result {
    let stream = sim.usable(stream)?;
    let capturing = sim.capturing(stream)?;
    let mut attributes = Attributes {
        priority: sim.streams[stream].priority,
        ..Attributes::default()
    };
    let mut programmatic = false;
    for option in options {
        if option.id == Id::cudaLaunchAttributeProgrammaticStreamSerialization {
            // SAFETY: the caller's promise.
            programmatic = unsafe { option.val.programmaticStreamSerializationAllowed } != 0;
        } else {
            // SAFETY: the caller's promise.
            unsafe { apply(&mut attributes, option.id, &option.val) }?;
        }
    }
    let prepared = ensure(
        sim.streams[stream].device == sim.current_device()?,
        Code::cudaErrorInvalidResourceHandle,
    )
    // SAFETY: the caller's promise.
    .and_then(|()| unsafe { prepare(sim, kernel, geometry, attributes, arguments) });
    match prepared {
        Ok(work) if capturing => sim.capture_node(stream, work.into(), programmatic),
        Ok(work) => sim.submit(stream, work),
        // CUDA 12's runtime refuses a bad shape by itself, so the driver's capture goes on.
        Err(failure) if failure.code == Code::cudaErrorInvalidConfiguration => Err(failure),
        Err(failure) => {
            sim.capture_of(stream)
                .inspect(|&capture| sim.captures[capture].invalidated = true);
            Err(failure)
        }
    }
}

/// # Safety
///
/// As for [`prepare`].
pub unsafe fn plain(
    sim: &mut Lock,
    kernel: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    arguments: *mut *mut c_void,
    shared: usize,
    stream: Handle,
) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        launch(
            sim,
            kernel,
            Geometry {
                grid,
                block,
                shared,
            },
            &[],
            arguments,
            stream,
        )
    }
}

/// # Safety
///
/// As for [`prepare`]. `config` has as many valid attributes as it says.
pub unsafe fn extended(
    sim: &mut Lock,
    config: Option<&cudaLaunchConfig_t>,
    kernel: Handle,
    arguments: *mut *mut c_void,
) -> Result {
    let config = config.ok_or(INVALID)?;
    let geometry = Geometry {
        grid: extent(config.gridDim),
        block: extent(config.blockDim),
        shared: config.dynamicSmemBytes,
    };
    // SAFETY: the caller's promise.
    unsafe {
        let options = array(config.attrs, config.numAttrs as usize)?;
        launch(
            sim,
            kernel,
            geometry,
            options,
            arguments,
            config.stream.addr(),
        )
    }
}
