//! What a wrapped function is told, and what it tells.

use std::fmt;

use crate::NotGraphable;

/// Options for a [`Graphed`](crate::Graphed).
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) capacity: usize,
    pub(crate) memory_limit: usize,
    pub(crate) eager_fallback: bool,
    pub(crate) import: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            capacity: 64,
            memory_limit: usize::MAX,
            eager_fallback: false,
            import: false,
        }
    }
}

impl Options {
    /// Returns the defaults: up to 64 graphs are kept, and a function that cannot be a graph is an
    /// error.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps at most this many graphs, one for each combination of input shapes and types. The
    /// least recently used graph is evicted to make room for a new one.
    pub fn capacity(mut self, graphs: usize) -> Self {
        self.capacity = graphs;
        self
    }

    /// Keeps the graphs' device memory, as [`Stats::bytes`] counts it, within this many bytes, by evicting the least
    /// recently used. Shapes whose graph would not fit by itself are [refused](NotGraphable::TooLarge).
    ///
    /// A graph's size is known only once it is made, so during that call its memory comes on top. The limit does not
    /// cover the weights, the results, or the temporaries of calls that run as plain candle.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = bytes;
        self
    }

    /// Runs a function that [cannot be a graph](NotGraphable) as plain candle would, instead of
    /// returning an error. [`Stats::last_refusal`] still gives the reason.
    pub fn eager_fallback(mut self, on: bool) -> Self {
        self.eager_fallback = on;
        self
    }

    /// Makes the graphs faster by *importing* them, which lets operations that share no tensor run
    /// at the same time. The results stay the same bit for bit, and the graphs for all shapes keep
    /// their temporaries in one block of memory.
    ///
    /// Making a graph then calls the function three or more times, though its GPU work
    /// still runs once. This option adds a requirement to the
    /// [safety contract](crate::Graphed::with_options). A function that cannot be imported gets a
    /// plain graph, and [`Stats::last_import_refusal`] says why.
    pub fn import(mut self, on: bool) -> Self {
        self.import = on;
        self
    }
}

/// What a [`Graphed`](crate::Graphed) has done so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The number of calls that launched a graph.
    pub graph_calls: u64,
    /// The number of calls that ran the function as plain candle does: warm-ups, fallbacks, and all
    /// calls on a CPU.
    pub eager_calls: u64,
    /// The number of graphs that were made.
    pub captures: u64,
    /// How many of those graphs were [imported](Options::import).
    pub imports: u64,
    /// The number of graphs that were evicted to stay within the capacity or to free memory. A high count means that
    /// the input shapes vary too much; pad the inputs.
    pub evictions: u64,
    /// The number of graphs that were discarded because a tensor that they used had been freed.
    pub invalidations: u64,
    /// The number of graphs that are kept now.
    pub graphs: usize,
    /// The device memory of the graphs' inputs, outputs and temporaries, in bytes. CUDA can share
    /// the temporaries of graphs that were not imported, so those graphs may take less.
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
