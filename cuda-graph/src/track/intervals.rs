//! Stamps on byte ranges that may overlap, searched by range.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::{Span, count_steps};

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

/// How many ranges of a class that must stay are looked at before a tidying gives up.
const MOST_MISSES: usize = 4;

/// The class that a span which is not empty is filed under.
pub(crate) fn class_of(span: Span) -> u32 {
    span.len().ilog2()
}

/// For each class whose bit is set, where a span of that class starts if it overlaps `span`.
pub(crate) fn starts_by_class(
    mut classes: u64,
    span: Span,
) -> impl Iterator<Item = (u32, Range<usize>)> {
    std::iter::from_fn(move || {
        let class = (classes != 0 && !span.is_empty()).then(|| classes.trailing_zeros())?;
        classes &= classes - 1;
        let longest = (1usize << class).saturating_mul(2);
        Some((class, span.start.saturating_sub(longest)..span.end))
    })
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
                let class = class_of(span);
                self.classes |= 1 << class;
                self.rest.entry((class, span)).or_default()
            }
        };
        stamp.add_to(stamps);
    }

    pub(super) fn overlapping(&self, span: Span, mut visit: impl FnMut(&S)) {
        let mut visit_all = |stamps: &Stamps<S>| {
            count_steps(stamps.len());
            stamps.iter().for_each(&mut visit);
        };
        if let Some((first, stamps)) = &self.first
            && first.overlaps(span)
        {
            visit_all(stamps);
        }
        self.search(span, |_, stamps| visit_all(stamps));
    }

    /// Has `reduce` shorten each list of at least `long` stamps that lies on `span`.
    #[inline]
    pub(super) fn shorten(
        &mut self,
        span: Span,
        long: usize,
        reduce: &mut impl FnMut(&mut Vec<S>),
    ) {
        let mut shorten = |stamps: &mut Stamps<S>| {
            let mut list = std::mem::take(stamps).into_vec();
            reduce(&mut list);
            *stamps = list.into_iter().collect();
        };
        if let Some((first, stamps)) = &mut self.first
            && stamps.len() >= long
            && first.overlaps(span)
        {
            shorten(stamps);
        }
        let mut keys = Vec::new();
        self.search(span, |key, stamps| {
            keys.extend((stamps.len() >= long).then_some(key))
        });
        for key in keys {
            self.rest.entry(key).and_modify(&mut shorten);
        }
    }

    /// Takes the latest stamps off ranges that lie within `span`, for as long as they are `needless`. It gives
    /// up early, so that its cost is about what it removes.
    #[inline]
    pub(super) fn tidy_within(&mut self, span: Span, needless: impl Fn(&S) -> bool) {
        let empties = |range: Span, stamps: &mut Stamps<S>| {
            while span.contains(range) && stamps.last().is_some_and(&needless) {
                stamps.pop();
            }
            stamps.is_empty()
        };
        self.first
            .take_if(|(first, stamps)| empties(*first, stamps));
        for (class, _) in starts_by_class(self.classes, span) {
            let key = |start| (class, Span { start, end: 0 });
            let (mut emptied, mut misses) = (SmallVec::<[_; 4]>::new(), 0);
            for (&key, stamps) in self.rest.range_mut(key(span.start)..key(span.end)) {
                count_steps(1);
                if empties(key.1, stamps) {
                    emptied.push(key);
                } else if misses == MOST_MISSES {
                    break;
                } else {
                    misses += 1;
                }
            }
            for key in emptied {
                self.rest.remove(&key);
            }
        }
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
        for span in old.without(cut) {
            count_steps(stamps.len());
            for stamp in stamps {
                self.insert(span, stamp);
            }
        }
    }

    fn search(&self, span: Span, mut visit: impl FnMut((u32, Span), &Stamps<S>)) {
        for (class, starts) in starts_by_class(self.classes, span) {
            let key = |start, end| (class, Span { start, end });
            let from = |first| self.rest.range(first..key(starts.end, 0));
            let (mut ranges, mut missed) = (from(key(starts.start, 0)), None);
            while let Some((&found, stamps)) = ranges.next() {
                count_steps(1);
                if found.1.overlaps(span) {
                    visit(found, stamps);
                } else if missed.replace(found.1.start) == Some(found.1.start) {
                    // A view that grows leaves many ranges with one start. Skip those that end too soon.
                    ranges = from(key(found.1.start, span.start + 1));
                }
            }
        }
    }
}
