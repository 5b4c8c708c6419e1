//! The parts of a kernel call that streams and nodes share.

use std::ffi::c_void;

use cuda_graph_sys::{self as sys, cudaLaunchAttributeID as Id};
use smallvec::SmallVec;

use super::Op;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::{Attributes, Kernel, LaunchConfig};
use crate::memory::{Arg, Region};

/// The longest pattern that the fill kernel takes by value.
pub(crate) const NEAR_PATTERN: usize = 64;

/// Launches with up to this many arguments need no heap.
const INLINE_ARGS: usize = 128;

/// Lends `call` the array of pointers to argument values that CUDA wants.
#[inline]
pub(super) fn with_pointers<T>(
    args: &[Arg<'_>],
    address: &impl Fn(&Region<'_>) -> usize,
    call: impl FnOnce(*mut *mut c_void) -> T,
) -> T {
    let mut addresses = SmallVec::<[usize; INLINE_ARGS]>::new();
    for arg in args {
        addresses.push(if let Arg::Direct(region, _) = arg {
            address(region)
        } else {
            0
        });
    }
    let mut pointers = SmallVec::<[*const c_void; INLINE_ARGS]>::new();
    for (arg, address) in args.iter().zip(&addresses) {
        match arg {
            Arg::Value(bytes) => pointers.push(bytes.as_ptr().cast()),
            Arg::Direct(..) => pointers.push(std::ptr::from_ref(address).cast()),
            Arg::Indirect(..) => {}
        }
    }
    call(pointers.as_mut_ptr().cast())
}

/// Lends `call` the launch that carries out a fill.
pub(super) fn with_fill_launch<T>(
    op: Op<'_>,
    kernel: &Kernel,
    address: &impl Fn(&Region<'_>) -> usize,
    call: impl FnOnce(&LaunchConfig, *mut *mut c_void) -> T,
) -> T {
    let target = op.region(0);
    let mut near = [0u8; NEAR_PATTERN];
    let (far, period) = match &op.args[1] {
        Arg::Value(pattern) => {
            near[..pattern.len()].copy_from_slice(pattern);
            (0, pattern.len())
        }
        _ => (address(op.region(1)), op.region(1).span.len()),
    };
    let words = [address(target), target.span.len(), far, period];
    let args = [
        Arg::value(&words[0]),
        Arg::value(&words[1]),
        Arg::value(&words[2]),
        Arg::value(&words[3]),
        Arg::value(&near),
    ];
    let most_threads = kernel.device().multiprocessors() as usize * 2048;
    let config = LaunchConfig::for_elements(target.span.len().div_ceil(16).min(most_threads));
    with_pointers(&args, address, |pointers| call(&config, pointers))
}

/// All but programmatic launch, which a graph states on its edges.
pub(super) fn launch_attributes(
    attributes: &Attributes,
    device: Device,
) -> Result<SmallVec<[sys::cudaLaunchAttribute; 4]>> {
    let mut list = SmallVec::new();
    let mut add = |id, set: &dyn Fn(&mut sys::cudaLaunchAttributeValue)| {
        let mut attribute = sys::cudaLaunchAttribute {
            id,
            ..Default::default()
        };
        set(&mut attribute.val);
        list.push(attribute);
    };
    if attributes.cooperative {
        add(Id::cudaLaunchAttributeCooperative, &|value| {
            value.cooperative = 1
        });
    }
    if let Some([x, y, z]) = attributes.cluster.map(|cluster| cluster.0) {
        add(Id::cudaLaunchAttributeClusterDimension, &|value| {
            (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (x, y, z)
        });
    }
    if let Some(priority) = attributes.priority {
        let level = priority.level(device)?;
        add(Id::cudaLaunchAttributePriority, &|value| {
            value.priority = level
        });
    }
    Ok(list)
}
