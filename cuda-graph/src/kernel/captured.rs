//! [`CapturedLaunch`].

use std::mem;

use cuda_graph_sys::{
    cudaAccessPolicyWindow, cudaLaunchAttribute, cudaLaunchAttributeID as Id,
    cudaLaunchAttributeValue as Value,
};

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

/// What other code launched a kernel with that a [`LaunchConfig`](super::LaunchConfig) cannot say. An exec can
/// change none of it.
#[derive(Default, PartialEq, Eq)]
pub(crate) struct CapturedLaunch {
    /// Those that do not have their default value.
    pub(crate) attributes: Vec<RawAttribute>,
    /// The nodes, by their index in the plan, from which it has a programmatic edge.
    pub(crate) starts_early_after: Vec<u32>,
    /// Whether a programmatic edge leads from it to another node.
    pub(crate) lets_others_start_early: bool,
}

impl CapturedLaunch {
    pub(crate) fn raw(&self) -> impl Iterator<Item = cudaLaunchAttribute> {
        self.attributes.iter().map(as_attribute)
    }

    pub(crate) fn has_priority(&self) -> bool {
        (self.attributes.iter()).any(|&(id, _)| id == Id::cudaLaunchAttributePriority)
    }

    /// Whether its edges should be left as they are, with none added and none taken as implied.
    pub(crate) fn cares_when_it_starts(&self) -> bool {
        self.has_priority() || self.lets_others_start_early || !self.starts_early_after.is_empty()
    }
}
