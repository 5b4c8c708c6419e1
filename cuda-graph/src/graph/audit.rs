//! [`Graph::audit`].

use super::Graph;
use crate::error::Result;
use crate::foreign::Audit;

impl Graph {
    /// Reports what can go wrong with the nodes that other code put in this graph, or in its
    /// children.
    ///
    /// The library read those nodes when they were captured or adopted. This call checks whether
    /// the memory that they point at has been freed since.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, sys, FindingKind, ForeignOptions};
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut bytes = stream.alloc::<u8>(4)?;
    /// let on_host = vec![1u8; 4];
    /// // SAFETY: the copy writes only `bytes`, and `on_host` outlives the graph.
    /// let graph = Graph::record(&device, |q| unsafe {
    ///     q.foreign_with(ForeignOptions::new().allow_pageable(true), (&mut bytes,), |stream, (bytes,)| {
    ///         let kind = sys::cudaMemcpyKind::cudaMemcpyHostToDevice;
    ///         let _ = sys::cudaMemcpyAsync(bytes.cast(), on_host.as_ptr().cast(), 4, kind, stream);
    ///         Ok(())
    ///     })
    /// })?;
    /// let audit = graph.audit()?;
    /// assert_eq!(audit.find(FindingKind::PageableCopy).unwrap().bytes, 4);
    /// println!("{audit}");
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    pub fn audit(&self) -> Result<Audit> {
        let outside = self.plan.outside_allocations();
        (self.device()).run(|| Audit::of(&self.plan.all_facts(), &outside))
    }
}
