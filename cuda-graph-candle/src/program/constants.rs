//! Spares a program the copies of the data that it uploads.

use rustc_hash::FxHashMap;

use super::{Access, Memory, Program, Step};

impl Program {
    /// An upload is a copy from a constant into a temporary, since a later kernel may write there. Where none does,
    /// as with candle's tables of strides, this drops the copy, and the readers use the constant itself.
    pub(crate) fn read_constants_in_place(&mut self) {
        // For each memory, how often it is written, or pointed at from beyond its bounds.
        let mut obstacles = FxHashMap::<Memory, usize>::default();
        for step in &self.steps {
            let writes = step.uses().filter(|&(_, access)| access == Access::Write);
            let strays = step
                .pointers()
                .map(|pointer| pointer.place)
                .filter(|place| {
                    matches!(place.memory, Memory::Temporary(index)
                    if !(0..=self.temporaries[index] as i64).contains(&place.offset))
                });
            let strays = strays.map(|place| place.memory);
            for memory in writes.map(|(memory, _)| memory).chain(strays) {
                *obstacles.entry(memory).or_default() += 1;
            }
        }
        let mut names = FxHashMap::default();
        let mut steps = std::mem::take(&mut self.steps);
        steps.retain(|step| match self.whole_upload(step) {
            // The one write is the upload's own.
            Some((target, constant)) if obstacles[&target] == 1 => {
                names.insert(target, constant);
                false
            }
            _ => true,
        });
        self.steps = steps;
        self.rename(&names);
    }

    /// The temporary and the constant, if `step` fills the one with the other.
    fn whole_upload(&self, step: &Step) -> Option<(Memory, Memory)> {
        let [target, source] = step.calls.first()?.pointers[..] else {
            return None;
        };
        let (target, source) = (target.place.memory, source.place.memory);
        let is_whole = matches!((target, source), (Memory::Temporary(to), Memory::Constant(from))
            if self.temporaries[to] == self.constants[from].len());
        is_whole.then_some((target, source))
    }
}
