//! The library's own kernels, from the `kernels` folder.

use once_cell::sync::OnceCell;

use super::{Kernel, Module};
use crate::device::{Device, PerDevice};
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) enum Builtin {
    Fill,
    SetCondition,
}

impl Builtin {
    /// Each is a module of its own, so that a device without conditionals can still fill.
    pub(crate) fn on(self, device: Device) -> Result<&'static Kernel> {
        static LOADED: PerDevice<[OnceCell<Kernel>; 2]> = PerDevice::new();
        let (ptx, name) = match self {
            Self::Fill => (include_str!("../../kernels/fill.ptx"), "cuda_graph_fill"),
            Self::SetCondition => (
                include_str!("../../kernels/condition.ptx"),
                "cuda_graph_set_condition",
            ),
        };
        let cell = &LOADED.get(device, |_| Default::default())[self as usize];
        if let Some(kernel) = cell.get() {
            return Ok(kernel);
        }
        // Loaded outside the cell, since a load may collect, and so run users' destructors.
        // SAFETY: the image is our own PTX.
        let kernel = unsafe { Module::load(&device, ptx) }?.kernel(name)?;
        Ok(cell.get_or_init(|| kernel))
    }
}
