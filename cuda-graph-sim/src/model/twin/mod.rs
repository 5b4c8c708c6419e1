//! Kernels on the simulator: Rust functions, found by the kernel's name.

mod builtin;
mod launch;
mod ready_made;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

pub use launch::{Launch, Written};

use crate::model::history::Actor;
use crate::model::kernel::KernelLaunch;
use crate::model::memory::Memory;
use crate::model::schedule::Origin;
use crate::{Violation, ViolationKind};

type Twin = Arc<dyn Fn(&Launch<'_>) + Send + Sync>;

/// A kernel's name and its twin.
pub(crate) type Pair = (&'static str, fn(&Launch<'_>));

static TWINS: LazyLock<RwLock<HashMap<String, Twin>>> = LazyLock::new(|| {
    let known = builtin::TWINS.iter().chain(ready_made::TWINS);
    RwLock::new(
        known
            .map(|&(name, twin)| (name.to_owned(), Arc::new(twin) as Twin))
            .collect(),
    )
});

/// Registers `twin` as the Rust function that the simulator runs in place of every kernel called
/// `name`. It replaces any earlier twin of that name.
///
/// A twin runs once for a launch and does the work of the whole grid. It runs under the simulator's
/// lock, so it must not call CUDA or wait for another thread. On a GPU it is never called.
pub fn register(name: &str, twin: impl Fn(&Launch<'_>) + Send + Sync + 'static) {
    TWINS
        .write()
        .unwrap_or_else(PoisonError::into_inner)
        .insert(name.to_owned(), Arc::new(twin));
}

/// How a twin ended. It leaves early by unwinding with this as the payload.
pub(crate) enum Ending {
    Returned { nanoseconds: u64 },
    Trapped,
    Broke(Violation),
}

pub(crate) fn run(
    kernel: &KernelLaunch,
    origin: &Origin,
    by: Actor<'_>,
    memory: &mut Memory,
    races: &mut Vec<Violation>,
) -> Ending {
    if let Err(violation) = kernel.function.check_loaded() {
        return Ending::Broke(violation);
    }
    let twin = TWINS
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .get(kernel.function.entry.name)
        .cloned();
    let Some(twin) = twin else {
        return Ending::Broke(Violation::new(
            ViolationKind::Unmodelled,
            "no twin is registered for this kernel",
        ));
    };
    let launch = Launch {
        kernel,
        origin,
        by,
        state: RefCell::new((memory, races)),
        nanoseconds: Cell::new(0),
    };
    let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| twin(&launch))) else {
        return Ending::Returned {
            nanoseconds: launch.nanoseconds.get(),
        };
    };
    payload
        .downcast()
        .map(|ending| *ending)
        .unwrap_or_else(|payload| {
            let text = payload
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(payload.downcast_ref::<&str>().copied());
            Ending::Broke(Violation::new(
                ViolationKind::TwinPanicked,
                text.unwrap_or("the twin panicked"),
            ))
        })
}
