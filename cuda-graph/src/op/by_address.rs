//! Finding the library's buffers that work reaches by their addresses, with nobody having declared them.
//!
//! Such a buffer is treated as written, all of it. It is not refused, because a word that only looks like its
//! address, such as stale padding in a library's struct, must not stop a right program.

use super::Arg;
use crate::device::{Device, MemoryKind, Resource};
use crate::error::{Result, bail};
use crate::foreign::Fact;
use crate::memory::{MemoryRef, Region, SharedRef};
use crate::track::{Access, Span, Usage};

/// Collects the undeclared buffers of one operation, or of one graph.
pub(crate) struct UndeclaredBuffers {
    device: Device,
    /// The addresses that have been declared or found.
    known: Usage,
    found: Vec<Arg<'static>>,
}

impl UndeclaredBuffers {
    /// `declared` gives addresses, and how the work may use them.
    pub(crate) fn new(device: Device, declared: impl Iterator<Item = (Span, Access)>) -> Self {
        // Work is given the address of an empty view too, and does nothing with it.
        let at_least_a_byte = |(span, access): (Span, Access)| {
            if span.is_empty() {
                (Span::new(span.start, 1), Access::Read)
            } else {
                (span, access)
            }
        };
        Self {
            device,
            known: Usage::of(declared.map(at_least_a_byte)),
            found: Vec::new(),
        }
    }

    /// Looks at what was read from other code's nodes. Fails if they certainly write what was declared as read.
    pub(crate) fn in_facts<'a>(
        mut self,
        facts: impl Iterator<Item = &'a Fact> + Clone,
    ) -> Result<Vec<Arg<'static>>> {
        for fact in facts.clone() {
            if let &Fact::Writes(address) = fact
                && self.is_known(address)
                && !self.known.conflicts(Span::new(address, 1), Access::Read)
            {
                let what = Resource::exposed_at(address)
                    .map_or("a buffer".into(), |resource| resource.describe());
                bail!(
                    Check,
                    "foreign work fills or copies into {what}, which was declared as only read, so that would \
                     race with its other readers; declare it as written, with `&mut`"
                );
            }
        }
        for fact in facts {
            if let &Fact::PointsInto { address, .. } = fact {
                self.add(address);
            }
        }
        Ok(self.found)
    }

    fn is_known(&self, address: usize) -> bool {
        self.known.conflicts(Span::new(address, 1), Access::Write)
    }

    fn add(&mut self, address: usize) {
        if self.is_known(address) {
            return;
        }
        let resource = Resource::exposed_at(address);
        let Some(resource) = resource.filter(|resource| resource.device == self.device) else {
            return;
        };
        let access = match resource.kind {
            MemoryKind::PinnedReadOnly => Access::Read,
            _ => Access::Write,
        };
        self.known.add(resource.addresses(), access);
        let region = Region {
            span: Span::new(0, resource.bytes),
            memory: MemoryRef::Real(SharedRef::Owned(resource)),
        };
        self.found.push(Arg::Indirect(region, access));
    }
}
