//! Launch attributes as bytes, which unlike CUDA's union can be compared.

use std::mem;

use cuda_graph_sys::{
    cudaAccessPolicyWindow, cudaLaunchAttribute, cudaLaunchAttributeID as Id,
    cudaLaunchAttributeValue as Value,
};

use super::Attributes;

/// A launch attribute's name, and the bytes of its value.
pub(crate) type RawAttribute = (Id, [u8; size_of::<Value>()]);

pub(crate) fn as_attribute(&(id, bytes): &RawAttribute) -> cudaLaunchAttribute {
    cudaLaunchAttribute {
        id,
        // SAFETY: the value is a union of plain data, which any bytes are.
        val: unsafe { mem::transmute::<[u8; size_of::<Value>()], Value>(bytes) },
        ..Default::default()
    }
}

pub(crate) fn l2_window_attribute(window: cudaAccessPolicyWindow) -> RawAttribute {
    let mut bytes = [0; size_of::<Value>()];
    let fields: [&[u8]; 5] = [
        &window.base_ptr.addr().to_ne_bytes(),
        &window.num_bytes.to_ne_bytes(),
        &window.hitRatio.to_ne_bytes(),
        &window.hitProp.0.to_ne_bytes(),
        &window.missProp.0.to_ne_bytes(),
    ];
    let fields = fields.concat();
    bytes[..fields.len()].copy_from_slice(&fields);
    (Id::cudaLaunchAttributeAccessPolicyWindow, bytes)
}

pub(crate) fn has_priority(of_config: &Attributes, raw: &[RawAttribute]) -> bool {
    of_config.priority.is_some()
        || raw
            .iter()
            .any(|&(id, _)| id == Id::cudaLaunchAttributePriority)
}
