//! Making a graph, which a call does while other threads' calls go on.

use std::sync::Arc;

use cuda_graph::{Arena, Result};

use super::kept::Facts;
use crate::Options;
use crate::frozen::Frozen;
use crate::fusion::{Plan, Report, Wishes};
use crate::program::Program;

/// A graph, and how far its fusion has come.
pub(in crate::graphed) struct Built {
    pub(super) frozen: Frozen,
    pub(super) report: Report,
    /// The kernels that are yet to be compiled or tried. Until then the graph has candle's.
    pub(super) pending: Option<Arc<Plan>>,
}

pub(super) enum Source {
    /// A first graph, for work that has just been traced.
    Traced(Program, Box<Facts>),
    /// A better graph in place of the one with this number, now that its plan's kernels have been tried.
    Tried(Arc<Plan>, u64),
}

/// A graph that is to be made for the calls with `key`.
pub(in crate::graphed) struct Build<K> {
    pub(super) key: K,
    pub(super) source: Source,
    pub(super) arena: Arena,
    pub(super) options: Options,
}

impl<K> Build<K> {
    pub(in crate::graphed) fn run(&self) -> Result<Built> {
        let freeze = |program: &Program, report, pending| {
            let frozen = Frozen::build(program, &self.arena, !self.options.import)?;
            Ok(Built {
                frozen,
                report,
                pending,
            })
        };
        let plan = match &self.source {
            Source::Tried(plan, _) => plan.clone(),
            Source::Traced(program, _) if self.options.import && self.options.fuse => {
                let wishes = Wishes {
                    starts_early: true,
                    small_products: self.options.small_products,
                };
                let plan = Arc::new(Plan::new(program.clone(), self.arena.device(), wishes));
                if !plan.is_settled() {
                    return freeze(program, Report::unfused(program), Some(plan));
                }
                plan
            }
            Source::Traced(program, _) => return freeze(program, Report::unfused(program), None),
        };
        let (program, report) = plan.fused();
        freeze(&program, report, None)
    }
}
