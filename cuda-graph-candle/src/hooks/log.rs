//! Writing a call's operations down as a program.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use cuda_graph::{Kernel, LaunchConfig};
use rustc_hash::{FxHashMap, FxHasher};

use super::Address;
use super::outside::Needs;
use super::transfers::Transfers;
use crate::NotGraphable;
use crate::program::{
    Access, KernelCall, KnownKernel, Memory, Place, Pointer, Program, Step, StepKind, WORD,
    parameters, word_at,
};

/// No allocation lies below this, so a smaller word is a number.
const LOWEST_ADDRESS: Address = 1 << 20;

/// Where a tensor's elements lie.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) start: Address,
    pub(crate) bytes: usize,
}

/// What one call did.
pub(crate) struct Trace {
    /// It is whole only if the call was guarded.
    pub(crate) program: Program,
    /// A hash of all the work that passed a hook. It does not depend on where the call's tensors lay.
    pub(crate) digest: u64,
    pub(crate) needs: Needs,
    /// The first reason why the work cannot be replayed.
    pub(crate) obstacle: Option<NotGraphable>,
    /// Whether the guard was open from start to end, so that no work can be missing.
    pub(crate) was_guarded: bool,
    /// The inputs that were written, or that a kernel which we do not know may have written.
    pub(crate) written_inputs: Vec<usize>,
}

struct LiveTemporary {
    /// The first address that is not taken to point into it.
    end: Address,
    memory: Memory,
    /// Whether an unknown kernel has had its address, which that may have stored for a later one.
    is_exposed: bool,
}

pub(super) struct Log {
    program: Program,
    hasher: FxHasher,
    live: BTreeMap<Address, LiveTemporary>,
    /// The size of each input. The first temporaries are their copies.
    inputs: Vec<usize>,
    /// The index of each constant, by its data.
    constants: FxHashMap<Vec<u8>, usize>,
    /// The size of the older memory that the call has freed, if it has freed any.
    older_frees: Option<usize>,
    needs: Needs,
    obstacle: Option<NotGraphable>,
    pub(super) is_guarded: bool,
    transfers: Transfers,
}

impl Log {
    pub(super) fn new(inputs: &[Extent], is_guarded: bool, transfers: Transfers) -> Self {
        let mut log = Self {
            program: Program::default(),
            hasher: FxHasher::default(),
            live: BTreeMap::new(),
            inputs: inputs.iter().map(|input| input.bytes).collect(),
            constants: FxHashMap::default(),
            older_frees: None,
            needs: Needs::new(),
            obstacle: None,
            is_guarded,
            transfers,
        };
        for (index, &input) in inputs.iter().enumerate() {
            let copy = log.allocated(input, false);
            log.program.sizes.insert(Memory::Input(index), input.bytes);
            log.copy_all(copy, Memory::Input(index), input.bytes);
        }
        log
    }

    /// Notes a reason why the work cannot be replayed. There is then no more need of a guard.
    pub(super) fn refuse(&mut self, reason: NotGraphable) {
        self.obstacle.get_or_insert(reason);
        self.is_guarded = false;
    }

    /// A heap leaves a gap after each block, so only there does a pointer to the end belong to the block.
    pub(super) fn allocated(&mut self, Extent { start, bytes }: Extent, has_gap: bool) -> Memory {
        let memory = self.program.add_temporary(bytes);
        bytes.hash(&mut self.hasher);
        if start != 0 && (bytes > 0 || has_gap) {
            let temporary = LiveTemporary {
                end: start + bytes as Address + Address::from(has_gap),
                memory,
                is_exposed: false,
            };
            self.live.insert(start, temporary);
        }
        memory
    }

    /// The order of frees is no part of the digest, since a `HashMap` of tensors is dropped in another order each time.
    pub(super) fn freed(&mut self, address: Address) {
        if self.live.remove(&address).is_none()
            && let Some(older) = self.needs.add(address, true)
        {
            *self.older_frees.get_or_insert(0) += (older.end - older.start) as usize;
        }
    }

    fn temporary_at(&mut self, address: Address) -> Option<(&mut LiveTemporary, Place)> {
        let (&start, temporary) = self.live.range_mut(..=address).next_back()?;
        let place = Place {
            memory: temporary.memory,
            offset: (address - start) as i64,
        };
        (address < temporary.end).then_some((temporary, place))
    }

    /// Gives `None` if `address` points into nothing.
    fn find(&mut self, address: Address, is_tensor: bool) -> Option<Place> {
        if address < LOWEST_ADDRESS {
            return None;
        }
        if let Some((temporary, place)) = self.temporary_at(address) {
            temporary.is_exposed |= !is_tensor;
            return Some(place);
        }
        let range = self.needs.add(address, is_tensor)?;
        (self.program.sizes).insert(
            Memory::Outside(range.start),
            (range.end - range.start) as usize,
        );
        Some(Place {
            memory: Memory::Outside(range.start),
            offset: (address - range.start) as i64,
        })
    }

    /// Where an operand of a library lies.
    pub(super) fn place(&mut self, address: Address) -> Option<Place> {
        self.find(address, true)
    }

    /// The size of the memory from `place` to its end.
    pub(super) fn bytes_from(&self, place: Place) -> usize {
        self.program.bytes_of(place.memory) - place.offset as usize
    }

    /// Adds a library's own temporary. Its size is known only to a guarded call, so that is no part of the digest.
    pub(super) fn add_workspace(&mut self, bytes: usize) -> Memory {
        self.program.add_temporary(bytes)
    }

    /// Adds a step of a library's, whose launches may differ between equal calls. `call` stands for them in the digest.
    pub(super) fn add_library_step(&mut self, call: impl Hash, step: Step) {
        call.hash(&mut self.hasher);
        self.program.steps.push(step);
    }

    /// Adds a launch that has passed a hook.
    pub(super) fn launch(
        &mut self,
        kernel: &Kernel,
        known: Option<KnownKernel>,
        config: LaunchConfig,
        arguments: Vec<u8>,
    ) {
        let step = match known {
            Some(known) => {
                let mut pointers = Vec::new();
                for (parameter, access) in parameters(kernel).zip(known.accesses()) {
                    let at = parameter.start;
                    if let Some(access) = access
                        && let Some(place) = self.find(word_at(&arguments, at), true)
                    {
                        pointers.push(Pointer { at, place, access });
                    }
                }
                let call = KernelCall::of(kernel.clone(), config, arguments, pointers);
                Step::of(StepKind::Known(known), call)
            }
            None => self.unknown_step(kernel.clone(), config, arguments),
        };
        self.add_hooked(step);
    }

    /// Adds a launch that a guard has caught. Calls with no guard miss it, so it is no part of the digest.
    pub(super) fn unhooked_launch(&mut self, launch: &cuda_graph::Launch) {
        let step = self.unknown_step(
            launch.kernel.clone(),
            launch.config,
            launch.arguments.clone(),
        );
        self.program.steps.push(step);
    }

    /// Any aligned word that points into live memory is taken for a pointer, through which the kernel writes.
    fn unknown_step(&mut self, kernel: Kernel, config: LaunchConfig, arguments: Vec<u8>) -> Step {
        let mut pointers = Vec::new();
        for parameter in parameters(&kernel) {
            for at in (0..parameter.len() / WORD).map(|word| parameter.start + word * WORD) {
                let (place, access) = (self.find(word_at(&arguments, at), false), Access::Write);
                pointers.extend(place.map(|place| Pointer { at, place, access }));
            }
        }
        let exposed = self.live.values().filter(|temporary| temporary.is_exposed);
        Step {
            kind: StepKind::Unknown,
            calls: vec![KernelCall::of(kernel, config, arguments, pointers)],
            implied: exposed.map(|one| (one.memory, Access::Write)).collect(),
        }
    }

    /// Watches the memory that a library's kernels point at, besides their operands.
    pub(super) fn watch_hidden_memory(&mut self, call: &KernelCall) {
        for parameter in parameters(&call.kernel) {
            for at in (0..parameter.len() / WORD).map(|word| parameter.start + word * WORD) {
                let word = word_at(&call.arguments, at);
                // A word that points into a heap is junk from an earlier call.
                if word >= LOWEST_ADDRESS
                    && super::heap::block_around(word).is_none()
                    && self.temporary_at(word).is_none()
                {
                    self.needs.add(word, false);
                }
            }
        }
    }

    fn add_hooked(&mut self, step: Step) {
        for call in &step.calls {
            (
                call.kernel.as_raw(),
                call.config,
                &call.arguments,
                &call.pointers,
            )
                .hash(&mut self.hasher);
        }
        self.program.steps.push(step);
    }

    pub(super) fn upload(&mut self, target: Address, data: &[u8]) {
        data.hash(&mut self.hasher);
        let words = data
            .as_chunks()
            .0
            .iter()
            .map(|&word| Address::from_ne_bytes(word));
        let span = self.live.first_key_value().zip(self.live.last_key_value());
        let span = span.map_or(0..0, |((&start, _), (_, last))| start..last.end);
        if words
            .filter(|word| span.contains(word))
            .any(|word| self.temporary_at(word).is_some())
        {
            self.refuse(NotGraphable::Uploads);
        }
        // Only a guarded call's program is used, and the digest has the data already.
        let index = if self.is_guarded {
            let next = self.constants.len();
            *self.constants.entry(data.to_vec()).or_insert(next)
        } else {
            0
        };
        let target = self.place(target);
        (target, data.len()).hash(&mut self.hasher);
        let source = Place::start_of(Memory::Constant(index));
        let step = target.map(|target| self.copy_step(target, source, data.len()));
        self.program.steps.extend(step);
    }

    pub(super) fn copy(&mut self, target: Address, source: Address, bytes: usize) {
        self.transfer(self.transfers.copy.clone(), [target, source], bytes);
    }

    pub(super) fn fill(&mut self, target: Address, value: u8, bytes: usize) {
        self.transfer(self.transfers.fill.clone(), [target, value.into()], bytes);
    }

    fn transfer(&mut self, kernel: Kernel, [target, with]: [u64; 2], bytes: usize) {
        let known = KnownKernel::find(kernel.name(), kernel.parameter_sizes());
        let arguments = [target, with, bytes as u64].map(u64::to_ne_bytes).concat();
        self.launch(&kernel, known, Transfers::config(bytes), arguments);
    }

    fn copy_all(&mut self, target: Memory, source: Memory, bytes: usize) {
        if bytes > 0 {
            let step = self.copy_step(Place::start_of(target), Place::start_of(source), bytes);
            self.program.steps.push(step);
        }
    }

    fn copy_step(&self, target: Place, source: Place, bytes: usize) -> Step {
        let kernel = &self.transfers.copy;
        let known = KnownKernel::find(kernel.name(), kernel.parameter_sizes());
        let pointers = [(0, target, Access::Write), (WORD, source, Access::Read)];
        let call = KernelCall::of(
            kernel.clone(),
            Transfers::config(bytes),
            [0, 0, bytes as u64].map(u64::to_ne_bytes).concat(),
            pointers
                .map(|(at, place, access)| Pointer { at, place, access })
                .into(),
        );
        Step::of(StepKind::Known(known.expect("it is listed")), call)
    }

    /// `outputs` are the whole of the temporaries that the call returns.
    pub(super) fn finish(mut self, outputs: &[Extent]) -> Trace {
        let mut names = FxHashMap::default();
        for (index, output) in outputs.iter().enumerate().filter(|(_, one)| one.bytes > 0) {
            let temporary = self.live.remove(&output.start);
            self.program
                .sizes
                .insert(Memory::Output(index), output.bytes);
            names.extend(temporary.map(|one| (one.memory, Memory::Output(index))));
        }
        self.program.rename(&names);
        self.refuse_kept_memory();
        let written_inputs = self.write_inputs_back();
        let mut constants = Vec::from_iter(self.constants);
        constants.sort_unstable_by_key(|&(_, index)| index);
        self.program.constants = constants.into_iter().map(|(data, _)| data).collect();
        Trace {
            program: self.program,
            digest: self.hasher.finish(),
            needs: self.needs,
            obstacle: self.obstacle,
            was_guarded: self.is_guarded,
            written_inputs,
        }
    }

    fn refuse_kept_memory(&mut self) {
        let size = |temporary: &LiveTemporary| match temporary.memory {
            Memory::Temporary(index) if index >= self.inputs.len() => {
                self.program.temporaries[index]
            }
            _ => 0,
        };
        let kept: usize = self.live.values().map(size).sum();
        match kept.saturating_sub(self.older_frees.unwrap_or(0)) {
            0 if self.older_frees.is_none() => {}
            0 => self.refuse(NotGraphable::ReplacesTensors),
            bytes => self.refuse(NotGraphable::Grows { bytes }),
        }
    }

    /// A graph works on copies of its inputs. It hands back each one that an unknown kernel may have written.
    fn write_inputs_back(&mut self) -> Vec<usize> {
        let (mut is_written, mut is_certain) = (vec![false; self.inputs.len()], false);
        let copies_in = self.inputs.iter().filter(|&&bytes| bytes > 0).count();
        for step in &self.program.steps[copies_in..] {
            for (memory, access) in step.uses() {
                if let (Memory::Temporary(index), Access::Write) = (memory, access)
                    && index < self.inputs.len()
                {
                    is_written[index] = true;
                    is_certain |= !step.is_unknown();
                }
            }
        }
        if is_certain {
            self.refuse(NotGraphable::WritesInput);
        }
        let written = Vec::from_iter((0..self.inputs.len()).filter(|&index| is_written[index]));
        for &index in &written {
            self.copy_all(
                Memory::Input(index),
                Memory::Temporary(index),
                self.inputs[index],
            );
        }
        written
    }
}
