//! Finding the library's buffers that work reaches by their addresses, with nobody having declared them.
//!
//! Such a buffer is treated as written, all of it. It is not refused, because a word that only looks like its
//! address, such as stale padding in a library's struct, must not stop a right program.

use smallvec::SmallVec;

use super::{Arg, ValueBytes};
use crate::device::{Device, MemoryKind, Resource, is_exposed};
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

/// The words that could be pointers in all the values among `args`.
pub(crate) fn words_among(args: &[Arg<'_>]) -> impl Iterator<Item = usize> {
    args.iter().flat_map(|arg| match arg {
        Arg::Value(value) => words_of(value),
        _ => words_of(&[]),
    })
}

/// Whether a kernel's by-value argument could hold the address of one of the library's buffers.
#[inline(always)]
pub(crate) fn may_hold_address(value: &[u8]) -> bool {
    // With the length known, as in a typed launch, a small number then costs nothing.
    value.len() >= size_of::<usize>() && words_of(value).any(is_exposed)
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
            // Only `indirect` says how a buffer is used through its address, and that it cannot be rebound.
            let declared = args
                .iter()
                .filter(|arg| matches!(arg, Arg::Indirect(..) | Arg::Implied(..)));
            let mut buffers = UndeclaredBuffers::beside(self.device, declared);
            for address in words_among(given).filter(|&word| is_exposed(word)) {
                buffers.look_at(address, |_| None);
            }
            args.extend(buffers.found);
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
    pub(crate) fn beside<'a>(device: Device, args: impl IntoIterator<Item = &'a Arg<'a>>) -> Self {
        let uses = args.into_iter().filter_map(Arg::as_use);
        Self::new(device, uses.map(|one| (one.addresses(), one.access)))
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
                && !self.known.writes_byte(address)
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
        for address in facts.filter_map(Fact::address) {
            self.look_at(address, &scratch_at);
        }
        Ok(self.found)
    }

    fn is_known(&self, address: usize) -> bool {
        self.known.conflicts(Span::new(address, 1), Access::Write)
    }

    /// Adds the buffer or the temporary in which `address` lies, unless that is known.
    fn look_at(
        &mut self,
        address: usize,
        scratch_at: impl Fn(usize) -> Option<(usize, Region<'static>)>,
    ) {
        if self.is_known(address) {
            return;
        }
        let buffer = Resource::exposed_at(address).filter(|one| one.device == self.device);
        let buffer = buffer.map(|one| (one.address, Region::whole(&one).to_static()));
        let Some((start, whole)) = buffer.or_else(|| scratch_at(address)) else {
            return;
        };
        let access = match whole.kind() {
            MemoryKind::PinnedReadOnly => Access::Read,
            _ => Access::Write,
        };
        self.known.add(Span::new(start, whole.span.len()), access);
        self.found.push(Arg::Implied(whole, access));
    }
}
