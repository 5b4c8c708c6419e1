//! Handles are serial numbers that are never reused, so a stale one is always recognised.

use std::collections::BTreeMap;

use super::error::{Code, Failure, Result};
use crate::{Violation, ViolationKind};

/// What the API passes as an opaque pointer: a tag, a serial number, and room for a node's index.
pub type Handle = usize;

pub const INDEX_BITS: u32 = 24;
const TAG_SHIFT: u32 = 56;

/// The live objects of one kind, in order of creation.
pub struct Table<T> {
    noun: &'static str,
    first: Handle,
    next: Handle,
    /// What CUDA answers to a handle that is not of this kind.
    refusal: Code,
    live: BTreeMap<Handle, T>,
}

impl<T> Table<T> {
    pub fn new(noun: &'static str, tag: u8, refusal: Code) -> Self {
        let first = usize::from(tag) << TAG_SHIFT;
        Self {
            noun,
            first,
            next: first,
            refusal,
            live: BTreeMap::new(),
        }
    }

    pub fn insert(&mut self, object: T) -> Handle {
        let handle = self.next;
        self.next += 1 << INDEX_BITS;
        self.live.insert(handle, object);
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        self.live
            .get(&handle)
            .ok_or_else(|| self.missing(handle, ViolationKind::UseAfterFree))
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        self.get(handle)?;
        Ok(&mut self[handle])
    }

    /// As `get`, for a call that is about to release the object.
    pub fn get_to_release(&self, handle: Handle) -> Result<&T> {
        self.live
            .get(&handle)
            .ok_or_else(|| self.missing(handle, ViolationKind::DoubleFree))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.live
            .remove(&handle)
            .ok_or_else(|| self.missing(handle, ViolationKind::DoubleFree))
    }

    pub fn contains(&self, handle: Handle) -> bool {
        self.live.contains_key(&handle)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        self.live.iter().map(|(&handle, object)| (handle, object))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.live.values()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.live.values_mut()
    }

    fn missing(&self, handle: Handle, kind: ViolationKind) -> Failure {
        let violation = (self.first..self.next).contains(&handle).then(|| {
            Violation::new(
                kind,
                format!("{} {} is already destroyed", self.noun, serial(handle)),
            )
        });
        Failure {
            code: self.refusal,
            violation,
        }
    }
}

/// For handles that the model itself keeps alive.
impl<T> std::ops::Index<Handle> for Table<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        &self.live[&handle]
    }
}

impl<T> std::ops::IndexMut<Handle> for Table<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        self.live
            .get_mut(&handle)
            .expect("the model keeps this handle alive")
    }
}

/// The short number by which messages name a handle.
pub fn serial(handle: Handle) -> u32 {
    (handle >> INDEX_BITS) as u32
}
