//! Stamps on byte ranges that may overlap, searched by range.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::Span;

pub(crate) type Stamps<S> = SmallVec<[S; 1]>;

/// Who used a range: a node, or a point on a timeline.
pub(crate) trait Stamp: Clone {
    /// Adds this to `stamps`, and removes any that waiting for this one makes needless.
    fn add_to(&self, stamps: &mut Stamps<Self>);
}

impl Stamp for u32 {
    fn add_to(&self, stamps: &mut Stamps<Self>) {
        if stamps.last() != Some(self) {
            stamps.push(*self);
        }
    }
}

/// Ranges are filed by the logarithm of their length, which bounds how far before a query an
/// overlapping one can start. So one whole-buffer range does not slow the search among small ones.
pub(super) struct Intervals<S> {
    /// Most allocations only ever have one range, which then needs no heap.
    first: Option<(Span, Stamps<S>)>,
    rest: BTreeMap<(u32, Span), Stamps<S>>,
    classes: u64,
}

impl<S> Default for Intervals<S> {
    fn default() -> Self {
        Self {
            first: None,
            rest: BTreeMap::new(),
            classes: 0,
        }
    }
}

impl<S: Stamp> Intervals<S> {
    pub(super) fn len(&self) -> usize {
        self.rest.len() + usize::from(self.first.is_some())
    }

    pub(super) fn insert(&mut self, span: Span, stamp: &S) {
        let stamps = match &mut self.first {
            Some((first, stamps)) if *first == span => stamps,
            first @ None => &mut first.insert((span, Stamps::new())).1,
            Some(_) => {
                let class = span.len().ilog2();
                self.classes |= 1 << class;
                self.rest.entry((class, span)).or_default()
            }
        };
        stamp.add_to(stamps);
    }

    pub(super) fn overlapping(&self, span: Span, mut visit: impl FnMut(&S)) {
        if let Some((first, stamps)) = &self.first
            && first.overlaps(span)
        {
            stamps.iter().for_each(&mut visit);
        }
        self.search(span, |_, stamps| stamps.iter().for_each(&mut visit));
    }

    /// Takes every stamp off `span`, and leaves those on the bytes around it.
    pub(super) fn clear(&mut self, span: Span) {
        if self.classes == 0 && self.first.as_ref().is_none_or(|(first, _)| *first == span) {
            self.first = None;
            return;
        }
        let mut keys = SmallVec::<[(u32, Span); 4]>::new();
        self.search(span, |key, _| keys.push(key));
        if let Some((first, stamps)) = self.first.take_if(|(first, _)| first.overlaps(span)) {
            self.keep_outside(span, first, &stamps);
        }
        for key in keys {
            if let Some(stamps) = self.rest.remove(&key) {
                self.keep_outside(span, key.1, &stamps);
            }
        }
        if self.rest.is_empty() {
            self.classes = 0;
        }
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&S) -> bool) {
        let mut any_left = |stamps: &mut Stamps<S>| {
            stamps.retain(|stamp| keep(stamp));
            !stamps.is_empty()
        };
        self.first.take_if(|(_, stamps)| !any_left(stamps));
        self.rest.retain(|_, stamps| any_left(stamps));
    }

    fn keep_outside(&mut self, cut: Span, old: Span, stamps: &[S]) {
        for (start, end) in [(old.start, cut.start), (cut.end, old.end)] {
            if start < end {
                stamps
                    .iter()
                    .for_each(|stamp| self.insert(Span { start, end }, stamp));
            }
        }
    }

    fn search(&self, span: Span, mut visit: impl FnMut((u32, Span), &Stamps<S>)) {
        let mut classes = self.classes;
        while classes != 0 {
            let class = classes.trailing_zeros();
            classes &= classes - 1;
            let longest = (1usize << class).saturating_mul(2);
            let key = |start| (class, Span { start, end: 0 });
            for (&key, stamps) in self
                .rest
                .range(key(span.start.saturating_sub(longest))..key(span.end))
            {
                if key.1.overlaps(span) {
                    visit(key, stamps);
                }
            }
        }
    }
}
