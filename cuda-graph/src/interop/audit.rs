//! Summing up, for a person, what is known about other code's nodes in a graph.

use std::fmt;

use crate::error::Result;
use crate::graph::Graph;
use crate::raw::{Finding, FindingKind, cases_of};

/// The risks in the nodes that other code put in a graph, as [`Graph::audit`]
/// found them. It prints as a paragraph for each finding.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Audit {
    /// At most one finding of each kind, the most serious first. A graph with no
    /// [foreign](crate#terms) work has none.
    pub findings: Vec<Finding>,
}

impl Audit {
    /// The finding of this kind, if there is one.
    pub fn find(&self, kind: FindingKind) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.kind == kind)
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.findings.is_empty() {
            return f.write_str("The audit found nothing that can go wrong.");
        }
        let paragraphs: Vec<_> = self.findings.iter().map(Finding::to_string).collect();
        f.write_str(&paragraphs.join("\n\n"))
    }
}

impl Graph {
    /// Reports what can go wrong with the nodes that other code put in this graph, or in its
    /// children.
    ///
    /// The library read those nodes when they were captured or adopted. This call checks whether
    /// the memory that they point at has been freed since.
    ///
    /// # What cannot be seen
    ///
    /// Neither the audit nor the checks of foreign work can see these:
    ///
    /// - Eager foreign work, which has no nodes to read.
    /// - Work that goes to a stream of the other code's own, or to the per-thread stream, and is not
    ///   joined to the captured one.
    /// - Addresses that are stored in device memory or in a module's variables, and the insides of other
    ///   code's host functions and conditionals.
    /// - Whether a kernel writes through a pointer, and that its module has been unloaded.
    /// - A kernel's pointer to memory that was freed before the foreign call returned. The library takes
    ///   any aligned 8 bytes for a pointer if they lie in a live allocation, and cannot tell the rest from
    ///   numbers.
    /// - That other code's memory has been freed, if its address was a number among the arguments of your
    ///   own `Queue::launch`. Wrap it with `DeviceBuffer::from_raw`.
    /// - That a download or eager work overtakes raw calls on a stream that is still being captured.
    /// - A free inside a large block that a framework such as PyTorch divides for itself.
    ///
    /// # Examples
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
        let (facts, outside) = (self.plan.all_facts(), self.plan.outside_allocations());
        let [live, mut freed] = self.device().run(|| outside.split_by_liveness())?;
        freed.extend(cases_of(FindingKind::FreedAllocation, &facts));
        let findings = [
            Finding::of(FindingKind::FreedAllocation, freed),
            Finding::in_facts(FindingKind::PageableCopy, &facts),
            Finding::in_facts(FindingKind::UndeclaredNode, &facts),
            Finding::in_facts(FindingKind::UnfreedAllocation, &facts),
            Finding::of(FindingKind::OutsideAllocation, live),
            Finding::in_facts(FindingKind::Unseen, &facts),
        ];
        let findings = findings.into_iter().flatten().collect();
        Ok(Audit { findings })
    }
}
