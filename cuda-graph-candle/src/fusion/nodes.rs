//! A program's steps as the plain data that the passes take.

use std::ops::Range;

use candle_core::DType;
use rustc_hash::FxHashMap;

use super::group::Node;
use super::lift::{Launch, Value, lift};
use super::terms::{Store, Term, Terms};
use crate::program::{Memory, Program, Step, StepKind, parameters};

fn launch_of(step: &Step) -> Option<Launch> {
    let (StepKind::Known(known), [call]) = (&step.kind, &step.calls[..]) else {
        return None;
    };
    let value = |bytes: Range<usize>| {
        if let Some(pointer) = call.pointers.iter().find(|one| one.at == bytes.start) {
            return Value::Pointer(pointer.place);
        }
        let bytes = call.arguments[bytes].iter();
        Value::Number(bytes.rfold(0, |high, &byte| high << 8 | u64::from(byte)))
    };
    Some(Launch {
        known: *known,
        values: parameters(&call.kernel).map(value).collect(),
        blocks: call.config.grid_dim().get().iter().product(),
        threads: call.config.block_dim().get().iter().product(),
    })
}

/// Lifts each step. A copy or a fill of bytes takes the type with which other steps use its memory, so that it can fuse.
pub(super) fn nodes_of(program: &Program, terms: &mut Terms) -> Vec<Node> {
    let launches = Vec::from_iter(program.steps.iter().map(launch_of));
    let typed = launches
        .iter()
        .map(|launch| launch.as_ref().filter(|one| one.known.types.is_some()));
    let mut stores =
        Vec::from_iter(typed.map(|launch| lift(launch?, DType::U8, &program.constants, terms)));
    let mut types = FxHashMap::default();
    for store in stores.iter().flatten() {
        types.insert(store.target.memory, store.element);
    }
    for id in terms.closure(stores.iter().flatten().flat_map(|store| store.terms())) {
        if let Term::Load { place, element, .. } = terms[id] {
            types.insert(place.memory, element);
        }
    }
    for ((launch, step), store) in launches.iter().zip(&program.steps).zip(&mut stores) {
        if let Some(launch) = launch.as_ref().filter(|one| one.known.types.is_none()) {
            let used_as = step
                .uses()
                .find_map(|(memory, _)| types.get(&memory).copied());
            // The caller's tensors are aligned only to their own type.
            let uses_input = step
                .uses()
                .any(|(memory, _)| matches!(memory, Memory::Input(_)));
            *store = (used_as.or((!uses_input).then_some(DType::U32)))
                .and_then(|element| lift(launch, element, &program.constants, terms));
        }
    }
    let node = |(step, store): (&Step, Option<Store>)| Node {
        uses: step.uses().collect(),
        is_barrier: step.is_unknown(),
        store: store.map(|store| {
            let is_whole = store.fills_temporary(program.bytes_of(store.target.memory));
            (store, is_whole)
        }),
    };
    program.steps.iter().zip(stores).map(node).collect()
}
