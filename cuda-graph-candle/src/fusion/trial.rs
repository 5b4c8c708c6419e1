//! Trying each generated kernel once, beside the kernels that it would replace.
//!
//! The bits depend on what the driver's compiler makes of candle's kernels, which may differ from one driver, GPU or
//! release to the next. So a call runs candle's own kernels, and each new generated one writes into copies, which are
//! compared on the GPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cuda_graph::{Arena, Kernel, LaunchConfig, Result, Stream};
use rustc_hash::{FxHashMap, FxHashSet};

use super::compiler::{Batch, Generated};
use super::plan::{Plan, Replacement};
use crate::frozen::{Ends, Frozen};
use crate::program::{Access, KernelCall, Memory, Place, Pointer, Program, Step, StepKind, WORD};

const THREADS: u32 = 256;

/// Copies `from` to `to` if it has no flag. Otherwise it sets the flag if the two differ.
const COPY_OR_COMPARE: &str = "(u8* to, const u8* from, u8* flag, unsigned long long bytes) {
    for (unsigned long long at = blockIdx.x * blockDim.x + threadIdx.x; at < bytes; at += gridDim.x * blockDim.x) {
        if (!flag) to[at] = from[at];
        else if (to[at] != from[at]) *flag = 1;
    }
}
";

pub(super) fn helper(batch: &mut Batch) -> Option<Arc<Generated>> {
    batch.add("copy_or_compare", THREADS, COPY_OR_COMPARE)
}

/// A launch of the `helper`. With no `flag` it fills `copy` from `real`, and with one it compares the two.
fn copy_or_compare(
    helper: &Kernel,
    copy: Memory,
    real: Memory,
    bytes: usize,
    flag: Option<Place>,
) -> Step {
    let pointer = |word: usize, place, access| Pointer {
        at: word * WORD,
        place,
        access,
    };
    let mut pointers = vec![
        pointer(0, Place::start_of(copy), Access::Write),
        pointer(1, Place::start_of(real), Access::Read),
    ];
    pointers.extend(flag.map(|flag| pointer(2, flag, Access::Write)));
    let blocks = bytes.div_ceil(THREADS as usize).min(1 << 12) as u32;
    let config = LaunchConfig::new(blocks, THREADS);
    let arguments = [0, 0, 0, bytes as u64].map(u64::to_ne_bytes).concat();
    let call = KernelCall::of(helper.clone(), config, arguments, pointers);
    Step::of(StepKind::Generated, call)
}

impl Plan {
    /// The first use of each kernel that has been compiled and has no verdict yet, with its position among the items.
    pub(super) fn untried(&self) -> impl Iterator<Item = (usize, &Replacement)> {
        let mut seen = FxHashSet::default();
        let items = self.items.iter().enumerate();
        items
            .filter_map(|(at, item)| Some((at, item.replacement.as_ref()?)))
            .filter(move |(_, Replacement { generated, .. })| {
                generated.kernel().is_some()
                    && generated.verdict.get().is_none()
                    && seen.insert(Arc::as_ptr(generated))
            })
    }

    /// Does one call's work with candle's own kernels, waits for it, and gives each untried kernel its verdict.
    ///
    /// Gives `false` if it has run nothing, because there was nothing to try or no room to try it.
    ///
    /// # Safety
    /// As for [`Frozen::launch`].
    pub(crate) unsafe fn run_and_compare(
        &self,
        ends: &Ends,
        arena: &Arena,
        stream: &Stream,
    ) -> Result<bool> {
        let untried = Vec::from_iter(self.untried().filter(|(_, new)| !new.is_product));
        let helper = self.helper.as_ref().and_then(|helper| helper.kernel());
        let Some(helper) = helper.filter(|_| !untried.is_empty()) else {
            return Ok(false);
        };
        let program = self.with_comparisons(&untried, helper, Memory::Output(ends.outputs.len()));
        let (Ok(mut frozen), Ok(flags)) = (
            Frozen::build(&program, arena, true),
            stream.zeroed::<u8>(untried.len()),
        ) else {
            return Ok(false);
        };
        let ends = Ends {
            inputs: ends.inputs.clone(),
            outputs: [&ends.outputs[..], &[flags.as_raw() as u64]].concat(),
        };
        // SAFETY: the caller's promise, and the download below waits for the flags.
        unsafe { frozen.launch(&ends, stream) }?;
        for ((_, Replacement { generated, .. }), differs) in
            untried.iter().zip(stream.download(&flags)?)
        {
            if differs != 0 {
                log::warn!(
                    "the generated kernel {} gives other bits than candle's, and is not used",
                    generated.name
                );
            }
            let _ = generated.verdict.set(differs == 0);
        }
        Ok(true)
    }

    /// The program as it was traced, with the `untried` kernels beside their originals. Each has a byte of `flags`.
    fn with_comparisons(
        &self,
        untried: &[(usize, &Replacement)],
        helper: &Kernel,
        flags: Memory,
    ) -> Program {
        let mut program = self.program.with_steps(Vec::new());
        for (at, item) in self.items.iter().enumerate() {
            let originals = item
                .steps
                .iter()
                .map(|&step| self.program.steps[step].clone());
            let Ok(flag) = untried.binary_search_by_key(&at, |&(at, _)| at) else {
                program.steps.extend(originals);
                continue;
            };
            let mut step = untried[flag].1.step().expect("it has been compiled");
            // For each memory that the kernel writes, the temporary that it writes instead.
            let mut copies = FxHashMap::default();
            for pointer in &mut step.calls[0].pointers {
                if pointer.access == Access::Write {
                    let real = pointer.place.memory;
                    pointer.place.memory = *copies
                        .entry(real)
                        .or_insert_with(|| program.add_temporary(self.program.bytes_of(real)));
                }
            }
            let helper_steps = |flag: Option<Place>| {
                copies.iter().map(move |(&real, &copy)| {
                    copy_or_compare(helper, copy, real, self.program.bytes_of(real), flag)
                })
            };
            program.steps.extend(helper_steps(None));
            program.steps.push(step);
            program.steps.extend(originals);
            program.steps.extend(helper_steps(Some(Place {
                memory: flags,
                offset: flag as i64,
            })));
        }
        program
    }

    /// Gives each untried product of our own its verdict: whether it is faster than cuBLAS's.
    ///
    /// # Safety
    /// The program's kernels are loaded, and its outside memory is live.
    pub(crate) unsafe fn race_products(&self, arena: &Arena, stream: &Stream) -> Result<()> {
        const REPEATS: usize = 16;
        for (at, new) in self.untried().filter(|(_, new)| new.is_product) {
            // A product writes only temporaries, and its time does not depend on what those hold.
            let time = |step: Step| {
                let program = self.program.with_steps(vec![step; REPEATS]);
                let mut frozen = Frozen::build(&program, arena, true)?;
                let mut best = Duration::MAX;
                for _ in 0..4 {
                    stream.synchronize()?;
                    let start = Instant::now();
                    // SAFETY: the caller's promise.
                    unsafe { frozen.launch(&Ends::default(), stream) }?;
                    stream.synchronize()?;
                    best = best.min(start.elapsed());
                }
                Ok::<_, cuda_graph::Error>(best)
            };
            let ours = time(new.step().expect("it has been compiled"))?;
            let is_faster = ours < time(self.program.steps[self.items[at].steps[0]].clone())?;
            // This crate's own tests check every product's accuracy, and must not depend on a time.
            let _ = new.generated.verdict.set(is_faster || cfg!(test));
        }
        Ok(())
    }
}
