//! Better kernels for single launches that stay the same from call to call.
//!
//! candle gives each row of a norm or a softmax one warp, and a decoder's step has a single row. So those kernels take a
//! third of such a step.

use cuda_graph::{Arena, Device, Kernel, LaunchConfig, Stream};
use lru::LruCache;
use rustc_hash::FxBuildHasher;

use super::{Plan, Wishes};
use crate::frozen::Ends;
use crate::program::{
    Access, Address, KernelCall, KnownKernel, Memory, Place, Pointer, Program, Step, StepKind,
    WORD, parameters, word_at,
};

/// A launch must come in so many calls in a row to be worth a kernel.
const CALLS_TO_COMPILE: u64 = 8;

const MOST_REMEMBERED: usize = 256;

/// A launch without its addresses: the kernel, its configuration, and its arguments with a 1 for each pointer that
/// is not null.
type Key = (usize, LaunchConfig, [u8; MOST_BYTES]);

/// Enough for the arguments of a layer norm.
const MOST_BYTES: usize = 48;

enum State {
    Counting { first_call: u64, last_call: u64 },
    Compiling(Box<Plan>),
    Replaced(Single),
    Left,
}

/// A launch to issue in place of another.
pub(crate) struct Single {
    pub(crate) kernel: Kernel,
    pub(crate) config: LaunchConfig,
    /// For each of the kernel's parameters, where that address lies among the arguments of the launch that it replaces.
    pub(crate) sources: Vec<usize>,
}

/// The launches of norms and softmax that have come lately, and how far each is from being replaced.
pub(crate) struct Singles {
    known: LruCache<Key, State, FxBuildHasher>,
    device: Device,
    call: u64,
}

/// What to do with a launch.
pub(crate) enum Advice<'a> {
    Keep,
    Replace(&'a Single),
    /// Issue all earlier work, call [`Singles::try_out`], and then issue the launch.
    TryOut,
}

impl Singles {
    pub(crate) fn new(device: Device) -> Self {
        Self {
            known: LruCache::unbounded_with_hasher(FxBuildHasher),
            device,
            call: 0,
        }
    }

    pub(crate) fn begin_call(&mut self) {
        self.call += 1;
    }

    /// Forgets every kernel.
    pub(crate) fn clear(&mut self) {
        self.known.clear();
    }

    /// `arguments` are those of a norm or a softmax, end to end.
    pub(crate) fn advise(
        &mut self,
        kernel: &Kernel,
        known: KnownKernel,
        config: LaunchConfig,
        arguments: &[u8],
    ) -> Advice<'_> {
        let call = self.call;
        if self.known.len() > MOST_REMEMBERED {
            self.known.pop_lru();
        }
        let key = key_of(kernel, known, config, arguments);
        let state = self.known.get_or_insert_mut(key, || State::Counting {
            first_call: call,
            last_call: call,
        });
        if let State::Counting {
            first_call,
            last_call,
        } = state
        {
            if call > *last_call + 1 {
                *first_call = call;
            }
            *last_call = call;
            if call - *first_call >= CALLS_TO_COMPILE {
                let wishes = Wishes {
                    starts_early: false,
                    small_products: false,
                };
                let plan = program_of(kernel, known, config, arguments)
                    .map(|program| Plan::new(program, self.device, wishes));
                *state = plan.map_or(State::Left, |plan| State::Compiling(Box::new(plan)));
            }
        }
        if let State::Compiling(plan) = state
            && plan.is_settled()
        {
            *state = single_of(plan).map_or(State::Left, State::Replaced);
        }
        match state {
            State::Replaced(single) => Advice::Replace(single),
            State::Compiling(plan) if !plan.is_compiling() => Advice::TryOut,
            _ => Advice::Keep,
        }
    }

    /// Runs a launch for which [`advise`](Self::advise) has just said so, beside its replacement, and waits for both.
    ///
    /// # Safety
    /// The program has asked for this launch, and all its earlier work has been issued.
    pub(crate) unsafe fn try_out(&mut self, arguments: &[u8], stream: &Stream) {
        // `advise` has just made this launch the most recently used.
        let Some((_, state)) = self.known.iter_mut().next() else {
            return;
        };
        if let State::Compiling(plan) = state {
            let inputs = Vec::from_iter(
                (0..arguments.len() / WORD).map(|word| word_at(arguments, word * WORD)),
            );
            let ends = Ends {
                inputs,
                outputs: Vec::new(),
            };
            // A fault of the launch's own shows again when the caller issues it.
            // SAFETY: the caller's promise.
            let _ = (self.device.pool())
                .and_then(|pool| unsafe { plan.run_and_compare(&ends, &Arena::new(pool), stream) });
            *state = single_of(plan).map_or(State::Left, State::Replaced);
        }
    }
}

impl Drop for Singles {
    fn drop(&mut self) {
        self.clear();
        super::cancel_unneeded();
    }
}

/// Where each pointer lies among a kernel's arguments, and how the kernel uses it.
fn pointers_of(kernel: &Kernel, known: KnownKernel) -> impl Iterator<Item = (usize, Access)> {
    parameters(kernel)
        .zip(known.accesses())
        .filter_map(|(bytes, access)| Some((bytes.start, access?)))
}

fn key_of(kernel: &Kernel, known: KnownKernel, config: LaunchConfig, arguments: &[u8]) -> Key {
    let mut bytes = [0; MOST_BYTES];
    bytes[..arguments.len()].copy_from_slice(arguments);
    for (at, _) in pointers_of(kernel, known) {
        let is_set = Address::from(word_at(arguments, at) != 0);
        bytes[at..][..WORD].copy_from_slice(&is_set.to_ne_bytes());
    }
    (kernel.as_raw() as usize, config, bytes)
}

/// A program of this launch alone. The pointer in each word of its arguments is the input with that number.
fn program_of(
    kernel: &Kernel,
    known: KnownKernel,
    config: LaunchConfig,
    arguments: &[u8],
) -> Option<Program> {
    let pointers = pointers_of(kernel, known).filter(|&(at, _)| word_at(arguments, at) != 0);
    let pointers = Vec::from_iter(pointers.map(|(at, access)| Pointer {
        at,
        place: Place::start_of(Memory::Input(at / WORD)),
        access,
    }));
    // The number of columns follows the pointers.
    let columns =
        u32::from_ne_bytes(*arguments[WORD * pointers_of(kernel, known).count()..].first_chunk()?);
    let bytes =
        config.grid_dim().get()[0] as usize * columns as usize * known.types?[1].size_in_bytes();
    let mut program = Program::default();
    program
        .sizes
        .extend(pointers.iter().map(|pointer| (pointer.place.memory, bytes)));
    let call = KernelCall::of(kernel.clone(), config, arguments.to_vec(), pointers);
    program.steps.push(Step::of(StepKind::Known(known), call));
    Some(program)
}

fn single_of(plan: &Plan) -> Option<Single> {
    let new = plan
        .items
        .first()?
        .replacement
        .as_ref()
        .filter(|new| new.is_approved())?;
    let source = |pointer: &Pointer| match pointer.place.memory {
        Memory::Input(word) => word * WORD,
        _ => unreachable!("its program has only inputs"),
    };
    Some(Single {
        kernel: new.generated.kernel()?.clone(),
        config: new.config,
        sources: new.pointers.iter().map(source).collect(),
    })
}
