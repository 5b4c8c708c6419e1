//! The race checker: who last wrote each byte, and who has read it since.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use super::clock::{Moment, Stamp};
use super::handle::{Handle, serial};
use crate::{Violation, ViolationKind};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write,
}

/// Names a piece of work in a message.
#[derive(Clone, Copy)]
pub struct Label {
    pub name: &'static str,
    pub stream: Option<Handle>,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.name)?;
        self.stream
            .map_or(Ok(()), |stream| write!(f, " on stream {}", serial(stream)))
    }
}

/// Who makes an access, and when.
#[derive(Clone, Copy)]
pub struct Actor<'a> {
    pub label: Label,
    pub moment: &'a Moment,
}

#[derive(Clone, Default)]
struct Span {
    write: Option<(Stamp, Label)>,
    reads: Vec<(Stamp, Label)>,
}

/// The accesses to one allocation. Each span reaches from its key to the next.
#[derive(Default)]
pub struct History(BTreeMap<usize, Span>);

impl History {
    /// Records an access, and reports an earlier one that conflicts and did not happen before it.
    pub fn access(&mut self, bytes: Range<usize>, mode: Mode, by: Actor<'_>) -> Option<Violation> {
        self.split(bytes.start);
        self.split(bytes.end);
        let this = (by.moment.stamp, by.label);
        let mut rival = None;
        for (_, span) in self.0.range_mut(bytes.clone()) {
            let reads = if mode == Mode::Write {
                &span.reads[..]
            } else {
                &[]
            };
            let mut earlier = span
                .write
                .iter()
                .map(|w| ("write", w))
                .chain(reads.iter().map(|r| ("read", r)));
            rival = rival.or_else(|| {
                earlier
                    .find(|(_, (stamp, _))| !by.moment.follows(*stamp))
                    .map(|(verb, &(_, label))| (verb, label))
            });
            if mode == Mode::Read {
                // Whatever follows this read also follows those that it follows.
                while span
                    .reads
                    .pop_if(|(stamp, _)| by.moment.follows(*stamp))
                    .is_some()
                {}
                span.reads.push(this);
            }
        }
        if mode == Mode::Write && !bytes.is_empty() {
            while let Some((&start, _)) = self.0.range(bytes.start + 1..bytes.end).next() {
                self.0.remove(&start);
            }
            self.0.insert(
                bytes.start,
                Span {
                    write: Some(this),
                    reads: Vec::new(),
                },
            );
        }
        let (their_verb, them) = rival?;
        let verb = if mode == Mode::Write { "write" } else { "read" };
        let message = format!(
            "nothing orders the {verb} of bytes {bytes:?} by {} and the {their_verb} by {them}",
            by.label
        );
        Some(Violation::new(ViolationKind::Race, message))
    }

    fn split(&mut self, at: usize) {
        if !self.0.contains_key(&at) {
            let span = self.0.range(..at).next_back().map(|(_, span)| span.clone());
            self.0.insert(at, span.unwrap_or_default());
        }
    }
}
