//! Finding the library's buffers that work reaches by their addresses, with nobody having declared them.
//!
//! Such a buffer is treated as written, all of it. It is not refused, because a word that only looks like its
//! address, such as stale padding in a library's struct, must not stop a right program.

use smallvec::SmallVec;

use super::{Arg, ValueBytes};
use crate::device::{Device, MemoryKind, Resource, may_be_exposed};
use crate::error::{Result, bail};
use crate::kernel::KernelInfo;
use crate::memory::Region;
use crate::raw::Fact;
use crate::track::{Access, Span, Usage};

/// The words of a value that are placed as pointers would be.
#[inline]
fn words_of(value: &[u8]) -> impl Iterator<Item = usize> {
    value
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(usize::from_ne_bytes)
}

/// Whether a kernel's by-value argument could hold the address of one of the library's buffers.
#[inline]
pub(crate) fn may_hold_address(value: &[u8]) -> bool {
    words_of(value).any(may_be_exposed)
}

impl KernelInfo {
    /// Lends `call` all the arguments of a launch: those that were `given`, the variables that the kernel uses, and
    /// the buffers whose addresses are among the values.
    #[inline]
    pub(crate) fn with_implied<T>(
        &self,
        given: &[Arg<'_>],
        call: impl FnOnce(&[Arg<'_>]) -> T,
    ) -> T {
        let is_suspect =
            |arg: &Arg<'_>| matches!(arg, Arg::Value(value) if may_hold_address(value));
        let has_suspects = given.iter().any(is_suspect);
        if self.variables.is_empty() && !has_suspects {
            return call(given);
        }
        let mut args = SmallVec::<[Arg<'_>; 32]>::new();
        for arg in given {
            args.push(match arg {
                // A clone of a large value would allocate.
                Arg::Value(bytes) => Arg::Value(ValueBytes::Borrowed(bytes)),
                memory => memory.clone(),
            });
        }
        for (variable, access) in &self.variables {
            args.push(Arg::Implied(Region::whole(variable), *access));
        }
        if has_suspects {
            let found = UndeclaredBuffers::beside(self.device, &args).in_values(given);
            args.extend(found);
        }
        call(&args)
    }
}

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

    /// A collector for which the real buffers among `args` are declared.
    pub(crate) fn beside(device: Device, args: &[Arg<'_>]) -> Self {
        let uses = args.iter().filter_map(Arg::as_use);
        Self::new(
            device,
            uses.map(|one| (Span::new(one.address(), one.span.len()), one.access)),
        )
    }

    fn in_values(mut self, args: &[Arg<'_>]) -> Vec<Arg<'static>> {
        for arg in args {
            let Arg::Value(value) = arg else { continue };
            for address in words_of(value).filter(|&word| may_be_exposed(word)) {
                if !self.is_known(address)
                    && let Some((start, whole)) = self.buffer_at(address)
                {
                    self.add(start, whole);
                }
            }
        }
        self.found
    }

    /// Looks at what was read from other code's nodes. Fails if they certainly write what was declared as read.
    ///
    /// `scratch_at` gives the start and the whole of the temporary that an address lies in, if it knows of one.
    pub(crate) fn in_facts<'a>(
        mut self,
        facts: impl Iterator<Item = &'a Fact> + Clone,
        scratch_at: impl Fn(usize) -> Option<(usize, Region<'static>)>,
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
            if let &Fact::PointsInto { address, .. } = fact
                && !self.is_known(address)
                && let Some((start, whole)) =
                    self.buffer_at(address).or_else(|| scratch_at(address))
            {
                self.add(start, whole);
            }
        }
        Ok(self.found)
    }

    fn is_known(&self, address: usize) -> bool {
        self.known.conflicts(Span::new(address, 1), Access::Write)
    }

    /// The start and the whole of the buffer that `address` lies in.
    fn buffer_at(&self, address: usize) -> Option<(usize, Region<'static>)> {
        let resource = Resource::exposed_at(address)?;
        (resource.device == self.device)
            .then(|| (resource.address, Region::whole(&resource).to_static()))
    }

    fn add(&mut self, start: usize, whole: Region<'static>) {
        let access = match whole.kind() {
            MemoryKind::PinnedReadOnly => Access::Read,
            _ => Access::Write,
        };
        self.known.add(Span::new(start, whole.span.len()), access);
        self.found.push(Arg::Implied(whole, access));
    }
}
