//! The library's own kernels, from the `kernels` folder.

use std::cell::Cell;

use once_cell::sync::OnceCell;

use super::{Kernel, Module};
use crate::device::{Device, PerDevice};
use crate::error::Result;
use crate::runtime::{ThreadFlag, check_mode, retry_once};

thread_local! {
    static LOADING_ALL: Cell<bool> = const { Cell::new(false) };
}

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

    /// The kernel on `device`. Each is a module of its own, so that a device without conditionals can still fill.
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

impl Device {
    /// Loads the library's own kernels, if this is the first call for the device.
    ///
    /// CUDA waits for all running kernels before it loads code. So this is done when the device gets its first
    /// stream or module, before the library can have issued any work. A kernel that cannot be loaded, as where the
    /// driver may not compile PTX, is tried again by the operation that needs it, which reports the error.
    pub(crate) fn load_builtins(self) {
        static DONE: PerDevice<OnceCell<()>> = PerDevice::new();
        // Each of these loads calls this function again.
        if LOADING_ALL.get() {
            return;
        }
        DONE.get(self, |_| OnceCell::new()).get_or_init(|| {
            let _loading = ThreadFlag::raise(&LOADING_ALL);
            for (builtin, may_be_needed) in [
                (Builtin::Fill, true),
                (Builtin::FillRows, true),
                (Builtin::SetCondition, true),
                (Builtin::Idle, true),
                (Builtin::Relay, self.compute_capability() >= (9, 0)),
                (Builtin::Watch, check_mode()),
            ] {
                if may_be_needed {
                    let _ = retry_once(|| builtin.on(self).map(drop));
                }
            }
        });
    }
}
