//! The library's own kernels, from the `kernels` folder.

use once_cell::sync::OnceCell;

use super::{Kernel, Module};
use crate::device::{Device, PerDevice};
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) enum Builtin {
    Fill,
    FillRows,
    SetCondition,
    Idle,
    Relay,
    Watch,
}

impl Builtin {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fill => "cuda_graph_fill",
            Self::FillRows => "cuda_graph_fill_rows",
            Self::SetCondition => "cuda_graph_set_condition",
            Self::Idle => "cuda_graph_idle",
            Self::Relay => "cuda_graph_relay",
            Self::Watch => "cuda_graph_watch",
        }
    }

    /// Each is a module of its own, so that a device without conditionals can still fill.
    pub(crate) fn on(self, device: Device) -> Result<&'static Kernel> {
        static LOADED: PerDevice<[OnceCell<Kernel>; 6]> = PerDevice::new();
        let ptx = match self {
            Self::Fill => include_str!("../../kernels/fill.ptx"),
            Self::FillRows => include_str!("../../kernels/fill_rows.ptx"),
            Self::SetCondition => include_str!("../../kernels/condition.ptx"),
            Self::Idle => include_str!("../../kernels/idle.ptx"),
            Self::Relay => include_str!("../../kernels/relay.ptx"),
            Self::Watch => include_str!("../../kernels/watch.ptx"),
        };
        let cell = &LOADED.get(device, |_| Default::default())[self as usize];
        if let Some(kernel) = cell.get() {
            return Ok(kernel);
        }
        // Loaded outside the cell, since a load may collect, and so run users' destructors.
        // SAFETY: the image is our own PTX.
        let kernel = unsafe { Module::load(&device, ptx) }?.kernel(self.name())?;
        Ok(cell.get_or_init(|| kernel))
    }
}
