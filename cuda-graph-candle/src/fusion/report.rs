//! What fusion has made of one graph, as counts and as text.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::compiler::Generated;
use crate::program::{Program, Step};

/// What has become of a graph's kernels.
#[derive(Default)]
pub(crate) struct Report {
    /// The number of launches that were replaced.
    pub(crate) replaced: usize,
    /// The number of launches that replace them.
    pub(crate) generated: usize,
    /// The number of launches that stay as they were.
    pub(crate) left: usize,
    /// The number of generated launches that gave other bits, or did not compile.
    pub(crate) rejected: usize,
    /// A line for each launch.
    lines: String,
    kernels: Vec<Arc<Generated>>,
}

impl Report {
    /// The report for a program that has no plan yet.
    pub(crate) fn unfused(program: &Program) -> Self {
        let mut report = Self::default();
        for step in &program.steps {
            report.add_left(step);
        }
        report
    }

    pub(super) fn add_generated<'a>(
        &mut self,
        generated: &Arc<Generated>,
        originals: impl Iterator<Item = &'a Step>,
    ) {
        let names = Vec::from_iter(
            originals
                .flat_map(|step| &step.calls)
                .map(|call| call.kernel.name()),
        );
        self.replaced += names.len();
        self.generated += 1;
        self.lines += &format!(
            "// {} = {}\n",
            generated.name,
            names.join(" + ").escape_debug()
        );
        self.kernels.push(generated.clone());
    }

    pub(super) fn add_left(&mut self, step: &Step) {
        for call in &step.calls {
            self.left += 1;
            self.lines += &format!("// {}\n", call.kernel.name().escape_debug());
        }
    }

    /// The launches in their order as comments, and the source of each generated kernel that is not yet `listed`.
    pub(crate) fn explain(&self, listed: &mut FxHashSet<String>) -> String {
        let new = self
            .kernels
            .iter()
            .filter(|kernel| listed.insert(kernel.name.clone()));
        new.fold(self.lines.clone(), |text, kernel| {
            text + "\n" + &kernel.source
        })
    }
}
