//! The execs that use one slot.
//!
//! Each stands for its latest launch, so that a launch need not visit its buffers. In return, whoever else uses
//! the slot in a way that may conflict tells the exec, once:
//!
//! - A use from another stream makes the slot *dirty*. The exec leaves the slot, and enters it again at its next
//!   launch, having waited for that use.
//! - A use from the exec's own stream is in order for as long as the exec stays there. The slot is then *tied* to
//!   that stream, and the exec looks at it again only when it moves to another.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::ExecOrdering;
use crate::track::{Usage, count_steps};

pub(super) struct ExecUse {
    pub(super) ordering: Arc<ExecOrdering>,
    pub(super) usage: Usage,
}

/// The address is that of their ordering.
type ExecsByAddress = FxHashMap<usize, ExecUse>;

/// The execs that use a slot with one kind of access.
#[derive(Default)]
pub(super) struct SlotExecs {
    untied: ExecsByAddress,
    /// By stream. No entry is empty.
    tied: SmallVec<[(u64, ExecsByAddress); 1]>,
}

fn key(ordering: &Arc<ExecOrdering>) -> usize {
    Arc::as_ptr(ordering).addr()
}

impl SlotExecs {
    pub(super) fn insert(&mut self, exec: ExecUse, tied_to: Option<u64>) {
        let execs = match tied_to {
            None => &mut self.untied,
            Some(line) => {
                let at = self.tied.iter().position(|(own, _)| *own == line);
                let at = at.unwrap_or_else(|| {
                    self.tied.push((line, ExecsByAddress::default()));
                    self.tied.len() - 1
                });
                &mut self.tied[at].1
            }
        };
        execs.insert(key(&exec.ordering), exec);
    }

    pub(super) fn remove(&mut self, ordering: &Arc<ExecOrdering>) -> Option<ExecUse> {
        let mut all =
            std::iter::once(&mut self.untied).chain(self.tied.iter_mut().map(|(_, execs)| execs));
        let found = all.find_map(|execs| execs.remove(&key(ordering)));
        self.tied.retain(|(_, execs)| !execs.is_empty());
        found
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.untied.is_empty() && self.tied.is_empty()
    }

    pub(super) fn has_any_tied_to(&self, line: u64) -> bool {
        self.tied.iter().any(|(own, _)| *own == line)
    }

    /// Ties slot `index` for the execs that are on `line`, and takes out those of the others that `conflict`.
    pub(super) fn tell(
        &mut self,
        index: u32,
        line: Option<u64>,
        conflicts: impl Fn(&Usage) -> bool,
    ) -> Vec<ExecUse> {
        let is_on_line = |exec: &ExecUse| Some(exec.ordering.line()) == line;
        let mut dirty = Vec::new();
        for exec in take(&mut self.untied, |exec| {
            is_on_line(exec) || conflicts(&exec.usage)
        }) {
            if is_on_line(&exec) {
                exec.ordering.note_tied(index);
                self.insert(exec, line);
            } else {
                dirty.push(exec);
            }
        }
        for (_, execs) in self.tied.iter_mut().filter(|(own, _)| Some(*own) != line) {
            dirty.extend(take(execs, |exec| conflicts(&exec.usage)));
        }
        self.tied.retain(|(_, execs)| !execs.is_empty());
        dirty
    }
}

fn take(execs: &mut ExecsByAddress, wanted: impl Fn(&ExecUse) -> bool) -> Vec<ExecUse> {
    if execs.is_empty() {
        return Vec::new();
    }
    // Going through a table costs as much as it has room for.
    if execs.capacity() > 64.max(8 * execs.len()) {
        execs.shrink_to_fit();
    }
    count_steps(execs.capacity());
    execs
        .extract_if(|_, exec| wanted(exec))
        .map(|(_, exec)| exec)
        .collect()
}
