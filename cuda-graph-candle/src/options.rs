//! What a wrapped function is told, and what it tells.

use std::fmt;

use crate::NotGraphable;

/// How a [`Graphed`](crate::Graphed) behaves.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) capacity: usize,
    pub(crate) eager_fallback: bool,
    pub(crate) import: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            capacity: 64,
            eager_fallback: false,
            import: false,
        }
    }
}

impl Options {
    /// Room for 64 graphs, and an error for a function that cannot be one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps at most this many graphs, one for each set of input shapes and types. The one used longest
    /// ago makes room for a new one.
    pub fn capacity(mut self, graphs: usize) -> Self {
        self.capacity = graphs;
        self
    }

    /// Calls a function that [cannot be a graph](NotGraphable) as plain candle would, where the default
    /// is an error. [`Stats::last_refusal`] still says why.
    pub fn eager_fallback(mut self, on: bool) -> Self {
        self.eager_fallback = on;
        self
    }

    /// Makes the graphs faster, by letting operations that share no tensor run at the same time. The results
    /// keep the same bits, and all shapes keep their temporaries in one block of memory.
    ///
    /// Making a graph then calls the function three times and not once, though its work still runs once. It adds
    /// a point to the [contract](crate::Graphed::with_options). A function that cannot be imported gets a plain
    /// graph, and [`Stats::last_import_refusal`] says why.
    pub fn import(mut self, on: bool) -> Self {
        self.import = on;
        self
    }
}

/// What a [`Graphed`](crate::Graphed) has done so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Calls that launched a graph.
    pub graph_calls: u64,
    /// Calls that ran the function as plain candle does: warm-ups, fallbacks, and all on a CPU.
    pub eager_calls: u64,
    /// Graphs made.
    pub captures: u64,
    /// Those of them that were [imported](Options::import).
    pub imports: u64,
    /// Graphs pushed out by the capacity. Many mean that the shapes vary too much; pad them.
    pub evictions: u64,
    /// Graphs given up because a tensor that they used had been freed.
    pub invalidations: u64,
    /// Graphs kept now.
    pub graphs: usize,
    /// The device memory of their inputs, outputs and temporaries. CUDA can share the temporaries
    /// of graphs that were not imported, so those may take less.
    pub bytes: usize,
    /// Why the function could not be a graph, the last time that it could not.
    pub last_refusal: Option<NotGraphable>,
    /// Why a graph could not be imported, the last time that one could not.
    pub last_import_refusal: Option<String>,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "calls: {} as a graph, {} eager; graphs: {} made, {} imported, {} evicted, {} invalidated, {} kept in {:.1} MiB",
            self.graph_calls,
            self.eager_calls,
            self.captures,
            self.imports,
            self.evictions,
            self.invalidations,
            self.graphs,
            self.bytes as f64 / f64::from(1 << 20)
        )?;
        if let Some(refusal) = &self.last_refusal {
            write!(f, "\n{refusal}")?;
        }
        match &self.last_import_refusal {
            Some(refusal) => write!(f, "\n{refusal}"),
            None => Ok(()),
        }
    }
}
