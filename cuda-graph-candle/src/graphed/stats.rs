//! What a wrapped function has done.

use std::fmt;
use std::mem::Discriminant;

use crate::NotGraphable;

/// What a [`Graphed`](crate::Graphed) has done so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The number of calls that launched a graph.
    pub graph_calls: u64,
    /// The number of calls that ran the function: those that were traced, those with no graph, and all on a CPU.
    pub eager_calls: u64,
    /// The number of graphs that were made.
    pub captures: u64,
    /// The number of graphs that were evicted to stay within the capacity or to free memory.
    pub evictions: u64,
    /// The number of graphs that were discarded because a tensor that they used had been freed, or a module unloaded.
    /// Such a free is allowed between calls: the wrapper notices it, and traces the function anew.
    pub invalidations: u64,
    /// The number of graphs that are kept now.
    pub graphs: usize,
    /// The device memory that the wrapper holds, in bytes: the temporaries, which all its graphs share, the data that
    /// they upload, and what it keeps ready for calls with no graph.
    pub bytes: usize,
    /// In the graphs that are kept now, the number of candle's launches that fusion has replaced.
    pub replaced_launches: usize,
    /// The number of generated launches in their place.
    pub generated_launches: usize,
    /// The number of launches that are as candle made them, such as cuBLAS's, or all while a graph's kernels are compiled.
    pub left_launches: usize,
    /// The number of generated launches that are not used, because they gave other bits, or could not be compiled or tried.
    pub rejected_launches: usize,
    /// Why some shapes got no graph, the last time that any did not.
    pub last_refusal: Option<NotGraphable>,
    /// The kinds of refusal that have had their line in the log.
    pub(super) logged_refusals: Vec<Discriminant<NotGraphable>>,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "calls: {} as a graph, {} without; graphs: {} made, {} evicted, {} invalidated, {} kept; \
             launches: {} fused into {}, {} left, {} rejected; {:.1} MiB held",
            self.graph_calls,
            self.eager_calls,
            self.captures,
            self.evictions,
            self.invalidations,
            self.graphs,
            self.replaced_launches,
            self.generated_launches,
            self.left_launches,
            self.rejected_launches,
            self.bytes as f64 / f64::from(1 << 20)
        )?;
        match &self.last_refusal {
            Some(refusal) => write!(f, "\n{refusal}"),
            None => Ok(()),
        }
    }
}
