//! Options for making graphs, execs and managers.

use std::sync::{Mutex, PoisonError};

use cuda_graph::{ExecOptions, GraphOptions, ImportOptions, ManagerOptions};

use crate::arena::cgr_arena;
use crate::handle::{create, destroy, get};
use crate::status::{Failure, Result, boundary, cgr_status};

/// Choices for the calls that make a graph, an exec or a manager. Each call copies those that concern it, and
/// takes null for the defaults.
pub struct cgr_options(Mutex<Choices>);

/// One of those choices. A switch is on if its value is not 0, and off by default.
pub type cgr_option = i32;
/// For graphs and managers, a switch: add no edge that the reads and writes do not need, even for speed or memory.
pub const CGR_OPTION_EXACT: cgr_option = 1;
/// For graphs and managers: the bytes of scratch above which work is ordered so that it can share memory.
pub const CGR_OPTION_SCRATCH_BUDGET: cgr_option = 2;
/// For imports, a switch: order the graph's launches by its declared buffers alone, and not with all foreign work.
pub const CGR_OPTION_UNORDERED: cgr_option = 3;
/// For execs and managers, a switch: time every launch on the device.
pub const CGR_OPTION_TIMED: cgr_option = 4;
/// For execs and managers, a switch: before each launch, free what foreign work left allocated in the last one.
pub const CGR_OPTION_AUTO_FREE: cgr_option = 5;
/// For execs and managers, a switch: before each launch, check that no memory that foreign work uses was freed.
pub const CGR_OPTION_CHECK_ALLOCATIONS: cgr_option = 6;
/// For imports, a switch: two operations wait for each other only if their arguments point into the same memory.
/// The caller vouches that no kernels share data in another way, such as a texture or a table of pointers.
pub const CGR_OPTION_OVERLAP: cgr_option = 7;

#[derive(Clone, Default)]
pub(crate) struct Choices {
    pub(crate) graph: GraphOptions,
    pub(crate) import: ImportOptions,
    pub(crate) exec: ExecOptions,
    pub(crate) manager: ManagerOptions,
}

impl Choices {
    /// # Safety
    /// As for [`get`].
    pub(crate) unsafe fn of(options: *const cgr_options) -> Result<Self> {
        if options.is_null() {
            return Ok(Self::default());
        }
        // SAFETY: the caller's promise.
        let options = unsafe { get(options) }?;
        let choices = options.0.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(choices.clone())
    }
}

impl cgr_options {
    fn change(&self, change: impl FnOnce(&mut Choices) -> Result) -> Result {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Makes options that hold the defaults.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_options_create(out: *mut *mut cgr_options) -> cgr_status {
    // SAFETY: the contract.
    unsafe { create(out, || Ok(cgr_options(Mutex::default()))) }
}

/// Sets one choice.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_options_set(
    options: *const cgr_options,
    option: cgr_option,
    value: usize,
) -> cgr_status {
    let on = value != 0;
    let set = |choices: &mut Choices| {
        let Choices {
            graph,
            import,
            exec,
            manager,
        } = choices.clone();
        match option {
            CGR_OPTION_EXACT => {
                (choices.graph, choices.manager) = (graph.exact(on), manager.exact(on))
            }
            CGR_OPTION_SCRATCH_BUDGET => {
                choices.graph = graph.scratch_budget(value);
                choices.manager = manager.scratch_budget(value);
            }
            CGR_OPTION_UNORDERED => choices.import = import.unordered(on),
            CGR_OPTION_OVERLAP => choices.import = import.overlap(on),
            CGR_OPTION_TIMED => choices.exec = exec.timed(on),
            CGR_OPTION_AUTO_FREE => choices.exec = exec.auto_free(on),
            CGR_OPTION_CHECK_ALLOCATIONS => choices.exec = exec.check_allocations(on),
            _ => return Err(Failure::invalid(format!("there is no option {option}"))),
        }
        Ok(())
    };
    // SAFETY: the contract.
    boundary(|| unsafe { get(options) }?.change(set))
}

/// For graphs and managers: keep scratch in this arena, and not in one of their own.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_options_set_arena(
    options: *const cgr_options,
    arena: *const cgr_arena,
) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        let (options, arena) = unsafe { (get(options)?, get(arena)?) };
        options.change(|choices| {
            choices.graph = choices.graph.clone().arena(&arena.0);
            choices.manager = choices.manager.clone().arena(&arena.0);
            Ok(())
        })
    })
}

/// Destroys the handle.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_options_destroy(options: *mut cgr_options) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(options) }
}
