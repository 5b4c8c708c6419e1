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

impl Plan {
    /// The first use of each kernel that has been compiled and has no verdict yet.
    pub(super) fn untried(&self, are_products: bool) -> Vec<usize> {
        let mut seen = FxHashSet::default();
        let mut is_new = |new: &Replacement| {
            new.is_product == are_products
                && new.generated.kernel().is_some()
                && new.generated.verdict.get().is_none()
                && seen.insert(Arc::as_ptr(&new.generated))
        };
        (0..self.items.len())
            .filter(|&at| self.items[at].replacement.as_ref().is_some_and(&mut is_new))
            .collect()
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
        let (untried, helper) = (
            self.untried(false),
            self.helper.as_ref().and_then(|helper| helper.kernel()),
        );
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
        for (&at, differs) in untried.iter().zip(stream.download(&flags)?) {
            let generated = &self.items[at]
                .replacement
                .as_ref()
                .expect("it is untried")
                .generated;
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
    fn with_comparisons(&self, untried: &[usize], helper: &Kernel, flags: Memory) -> Program {
        let mut program = self.program.with_steps(Vec::new());
        for (at, item) in self.items.iter().enumerate() {
            let originals = item
                .steps
                .iter()
                .map(|&step| self.program.steps[step].clone());
            let (Ok(flag), Some(new)) = (untried.binary_search(&at), &item.replacement) else {
                program.steps.extend(originals);
                continue;
            };
            let mut step = new.step().expect("it has been compiled");
            let mut copies = FxHashMap::default();
            for pointer in step.calls[0]
                .pointers
                .iter_mut()
                .filter(|one| one.access == Access::Write)
            {
                let (memory, bytes) = (
                    pointer.place.memory,
                    self.program.bytes_of(pointer.place.memory),
                );
                pointer.place.memory = copies
                    .entry(memory)
                    .or_insert_with(|| (program.add_temporary(bytes), bytes))
                    .0;
            }
            let helper_steps = |flag: Option<Place>| {
                Vec::from_iter(copies.iter().map(|(&real, &(copy, bytes))| {
                    let places = [
                        (Some(Place::start_of(copy)), Access::Write),
                        (Some(Place::start_of(real)), Access::Read),
                        (flag, Access::Write),
                    ];
                    let pointers =
                        places
                            .into_iter()
                            .enumerate()
                            .filter_map(|(at, (place, access))| {
                                Some(Pointer {
                                    at: at * WORD,
                                    place: place?,
                                    access,
                                })
                            });
                    let config = LaunchConfig::new(
                        bytes.div_ceil(THREADS as usize).min(1 << 12) as u32,
                        THREADS,
                    );
                    let arguments = [0, 0, 0, bytes as u64].map(u64::to_ne_bytes).concat();
                    Step::of(
                        StepKind::Generated,
                        KernelCall::of(helper.clone(), config, arguments, pointers.collect()),
                    )
                }))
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
        for at in self.untried(true) {
            let (item, new) = (
                &self.items[at],
                self.items[at].replacement.as_ref().expect("it is untried"),
            );
            // A product writes only temporaries, and its time does not depend on what those hold.
            let time = |step: Step| {
                let program: Program = self.program.with_steps(vec![step; REPEATS]);
                let (mut frozen, mut best) = (Frozen::build(&program, arena, true)?, Duration::MAX);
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
            let is_faster = ours < time(self.program.steps[item.steps[0]].clone())?;
            // This crate's own tests check every product's accuracy, and must not depend on a time.
            let _ = new.generated.verdict.set(is_faster || cfg!(test));
        }
        Ok(())
    }
}
