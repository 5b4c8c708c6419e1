//! The parts of a kernel call that streams and nodes share.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use cuda_graph_sys::{self as sys, cudaLaunchAttributeID as Id};
use smallvec::SmallVec;

use super::{Arg, Op, ValueBytes};
use crate::device::Device;
use crate::error::Result;
use crate::kernel::{Attributes, Kernel, LaunchConfig};
use crate::memory::Region;
use crate::track::Span;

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
    /// A pointer to an argument, or the address that a buffer's pointer leads to.
    type Word = *const c_void;
    let mut inline = [MaybeUninit::<Word>::uninit(); 2 * INLINE_ARGS];
    let mut spilled;
    let words = match inline.get_mut(..2 * args.len()) {
        Some(words) => words,
        None => {
            spilled = vec![MaybeUninit::uninit(); 2 * args.len()];
            &mut spilled[..]
        }
    };
    let (pointers, addresses) = words.split_at_mut(args.len());
    let mut next = pointers.iter_mut();
    for (arg, place) in args.iter().zip(addresses) {
        let pointer = match arg {
            Arg::Value(bytes) => bytes.as_ptr().cast(),
            Arg::Direct(region, _) => {
                std::ptr::from_ref(place.write(address(region) as Word)).cast()
            }
            Arg::Indirect(..) | Arg::Implied(..) => continue,
            Arg::Field(..) => return with_pointers(&fill_in_fields(args, address), address, call),
        };
        next.next().map(|word| word.write(pointer));
    }
    call(pointers.as_mut_ptr().cast())
}

/// A copy of `args` with each field's address written into its value, and so with no fields left.
#[inline(never)]
fn fill_in_fields(args: &[Arg<'_>], address: &impl Fn(&Region<'_>) -> usize) -> Vec<Arg<'static>> {
    let fill_in = |group: &[Arg<'_>]| {
        let [Arg::Value(value), fields @ ..] = group else {
            let (region, _) = group[0].memory()?;
            let word = address(region).to_ne_bytes();
            return group[0]
                .size()
                .map(|_| Arg::Value(ValueBytes::copy_of(&word)));
        };
        let mut bytes: Box<[u8]> = (**value).into();
        for field in fields {
            if let Arg::Field(region, _, at) = field {
                let word = bytes[*at as usize..].first_chunk_mut();
                let word = word.expect("a field lies inside its value");
                *word = (usize::from_ne_bytes(*word).wrapping_add(address(region))).to_ne_bytes();
            }
        }
        Some(Arg::Value(ValueBytes::Heap(bytes)))
    };
    let groups = args.chunk_by(|_, next| matches!(next, Arg::Field(..)));
    groups.filter_map(fill_in).collect()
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

/// All but programmatic launch, which a graph states on its edges. `window` has the addresses of any L2 window.
pub(super) fn launch_attributes(
    attributes: &Attributes,
    device: Device,
    window: Span,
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
    let bytes = window.len().min(device.limits().l2_window_bytes);
    if let Some(hint) = attributes.l2_window.filter(|_| bytes > 0) {
        add(Id::cudaLaunchAttributeAccessPolicyWindow, &|value| {
            value.accessPolicyWindow = sys::cudaAccessPolicyWindow {
                base_ptr: window.start as *mut c_void,
                num_bytes: bytes,
                hitRatio: hint.hit_ratio(),
                hitProp: sys::cudaAccessProperty::cudaAccessPropertyPersisting,
                missProp: sys::cudaAccessProperty::cudaAccessPropertyStreaming,
            }
        });
    }
    Ok(list)
}
