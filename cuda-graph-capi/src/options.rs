//! Options for making graphs, execs and managers.

use std::sync::{Arc, Mutex, PoisonError};

use cuda_graph::{CaptureMode, ExecOptions, GraphOptions, ImportOptions};

use crate::arena::cgr_arena;
use crate::handle::{Tagged, create, destroy, get};
use crate::status::{Failure, Result, boundary, cgr_status};
use crate::stream::cgr_stream;

/// Choices for the calls that make a graph, an exec or a manager. Each call copies those that concern it, and
/// takes null for the defaults.
pub struct cgr_options(Mutex<Choices>);

/// One of those choices. A switch is on if its value is not 0, and off by default unless it says otherwise.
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
/// If the work leaves any, `CGR_OPTION_CALLER_FREES` must be set too.
pub const CGR_OPTION_AUTO_FREE: cgr_option = 5;
/// For execs and managers, a switch that is on by default: before each launch, check that no memory was freed that
/// foreign work uses, or that was wrapped with no destructor.
pub const CGR_OPTION_CHECK_ALLOCATIONS: cgr_option = 6;
/// For imports, a switch: two operations wait for each other only if their arguments point into the same memory.
/// The caller vouches that no kernels share data in another way, such as a texture or a table of pointers.
pub const CGR_OPTION_OVERLAP: cgr_option = 7;
/// For execs and managers: who frees what the very last launch leaves allocated. It is you if the value is not 0, and
/// otherwise the exec. There is no default.
pub const CGR_OPTION_CALLER_FREES: cgr_option = 8;
/// For graphs and managers, a switch: let captured code call `cudaMalloc` and `cudaFree`. They take effect at once, so
/// what the graph uses must stay allocated.
pub const CGR_OPTION_RELAXED_CAPTURE: cgr_option = 9;
/// For graphs and managers, a switch: do not refuse work on stream 0 while your code is being captured. Such work is
/// missing from every replay. Set this if other threads use stream 0, and capture only non-blocking streams.
pub const CGR_OPTION_ALLOW_DEFAULT_STREAM: cgr_option = 10;
/// For graphs, a switch: let a step use its buffers at once, which then comes before all of the graph's work.
pub const CGR_OPTION_ALLOW_EAGER_WORK: cgr_option = 11;
/// For imports, a switch: the caller vouches that the work is the same on every call, with no counter, seed or number
/// computed from an address among its arguments. Bytes that differ between the captures are then kept as padding.
/// Thrust, cuDNN, CuPy and PyTorch need this.
pub const CGR_OPTION_SAME_WORK: cgr_option = 12;
/// For imports with `CGR_OPTION_OVERLAP`, a switch: run the work in its own order and in the most different one that
/// the overlap allows, and give `CGR_CHECK_FAILED` if the results differ. The memory is then put back as it was. It
/// must be ready as for a launch, hold inputs that the work has not run on yet, and be used by nothing else meanwhile.
pub const CGR_OPTION_CHECK_OVERLAP: cgr_option = 13;

#[derive(Clone, Default)]
pub(crate) struct Choices {
    pub(crate) graph: GraphOptions,
    pub(crate) import: ImportOptions,
    pub(crate) exec: ExecOptions,
    /// Keeps the stream that `import` names.
    stream: Option<Arc<Tagged<cgr_stream>>>,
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
            ..
        } = choices.clone();
        match option {
            CGR_OPTION_EXACT => choices.graph = graph.exact(on),
            CGR_OPTION_SCRATCH_BUDGET => choices.graph = graph.scratch_budget(value),
            CGR_OPTION_RELAXED_CAPTURE if on => {
                choices.graph = graph.capture_mode(CaptureMode::Relaxed)
            }
            CGR_OPTION_RELAXED_CAPTURE => {
                choices.graph = graph.capture_mode(CaptureMode::default())
            }
            CGR_OPTION_ALLOW_DEFAULT_STREAM => choices.graph = graph.allow_default_stream(on),
            CGR_OPTION_ALLOW_EAGER_WORK => choices.graph = graph.allow_eager_work(on),
            CGR_OPTION_CALLER_FREES => choices.exec = exec.caller_frees(on),
            CGR_OPTION_UNORDERED => choices.import = import.unordered(on),
            CGR_OPTION_OVERLAP => choices.import = import.overlap(on),
            CGR_OPTION_CHECK_OVERLAP => choices.import = import.check_overlap(on),
            CGR_OPTION_SAME_WORK => choices.import = import.same_work(on),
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
            Ok(())
        })
    })
}

/// For imports: capture the work on this stream, for code that is bound to one, as `cgr_next_stream` describes.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_options_set_stream(
    options: *const cgr_options,
    stream: *const cgr_stream,
) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        let (options, stream) = unsafe { (get(options)?, get(stream)?) };
        options.change(|choices| {
            let import = choices.import.clone();
            choices.import = stream.shared(|own| Ok::<_, Failure>(import.stream(own)))?;
            choices.stream = Some(stream);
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
