//! Real buffers, each with its twin in the sequential model.

use cuda_graph::prelude::*;
use cuda_graph::{GrowingBuffer, ManagedBuffer, ReadGuard, Result, View, ViewMut, WriteGuard};

use super::program::{Kind, LEN, Leaf, Part, SLOTS};
use super::sequential::{Memory, Place, Write};

pub enum Real {
    Device(DeviceBuffer<u32>),
    /// Seen through a cast.
    Bytes(DeviceBuffer<u8>),
    /// The elements that are used lie on both sides of [`SEAM`].
    Growing(GrowingBuffer<u32>),
    Pinned(PinnedBuffer<u32>),
    Managed(ManagedBuffer<u32>),
}

/// Where a growing buffer's second page starts.
pub const SEAM: usize = (2 << 20) / size_of::<u32>();
pub const AROUND_SEAM: std::ops::Range<usize> = SEAM - LEN / 2..SEAM + LEN / 2;

pub struct Buffer {
    pub real: Real,
    pub id: usize,
}

#[derive(Default)]
pub struct Buffers {
    pub slots: [Option<Buffer>; SLOTS],
    pub memory: Memory,
}

impl Buffer {
    /// Scratch is longer than the rest, and only its end is used.
    pub fn view_mut(&mut self) -> Result<ViewMut<'_, u32>> {
        match &mut self.real {
            Real::Device(buffer) => buffer.view_mut(buffer.len() - LEN..),
            Real::Bytes(buffer) => buffer.as_view_mut().cast(),
            Real::Growing(buffer) => buffer.view_mut(AROUND_SEAM),
            Real::Pinned(buffer) => buffer.view_mut(..),
            Real::Managed(buffer) => buffer.view_mut(..),
        }
    }

    pub fn view(&self) -> Result<View<'_, u32>> {
        match &self.real {
            Real::Device(buffer) => buffer.view(..),
            Real::Bytes(buffer) => buffer.as_view().cast(),
            Real::Growing(buffer) => buffer.view(AROUND_SEAM),
            Real::Pinned(buffer) => buffer.view(..),
            Real::Managed(buffer) => buffer.view(..),
        }
    }

    /// A guard, if the host can see it.
    pub fn read(&self) -> Option<Result<ReadGuard<'_, u32>>> {
        match &self.real {
            Real::Pinned(buffer) => Some(buffer.read()),
            Real::Managed(buffer) => Some(buffer.read()),
            _ => None,
        }
    }

    pub fn write(&mut self) -> Option<Result<WriteGuard<'_, u32>>> {
        match &mut self.real {
            Real::Pinned(buffer) => Some(buffer.write()),
            Real::Managed(buffer) => Some(buffer.write()),
            _ => None,
        }
    }
}

fn narrow(view: ViewMut<'_, u32>, start: usize, len: usize) -> Result<ViewMut<'_, u32>> {
    Ok(view.split_at(start)?.1.split_at(len)?.0)
}

impl Buffers {
    pub fn get(&self, slot: usize) -> &Buffer {
        self.slots[slot].as_ref().unwrap()
    }

    pub fn get_mut(&mut self, slot: usize) -> &mut Buffer {
        self.slots[slot].as_mut().unwrap()
    }

    pub fn put(&mut self, slot: usize, real: Real, contents: [u32; LEN]) -> Option<Buffer> {
        let id = self.memory.add(contents);
        self.slots[slot].replace(Buffer { real, id })
    }

    pub fn place(&self, Part(slot, start): Part) -> Place {
        Place(self.get(slot).id, start)
    }

    pub fn effect(&self, leaf: Leaf, node: impl Into<Option<NodeId>>) -> Write {
        Write {
            kind: leaf.kind,
            to: self.place(leaf.to),
            from: leaf.kind.has_source().then(|| self.place(leaf.from)),
            len: leaf.len,
            value: leaf.value,
            enabled: true,
            node: node.into().filter(|_| {
                matches!(
                    leaf.kind,
                    Kind::Kernel | Kind::Copy | Kind::Fill | Kind::Upload
                )
            }),
        }
    }

    /// Lends out a leaf's target and its source, which for a leaf without one is empty.
    pub fn with_operands<T>(
        &mut self,
        Leaf {
            kind,
            to,
            from,
            len,
            ..
        }: Leaf,
        work: impl FnOnce(ViewMut<'_, u32>, View<'_, u32>) -> Result<T>,
    ) -> Result<T> {
        let (target, source) = if !kind.has_source() {
            let (nothing, all) = self.get_mut(to.0).view_mut()?.split_at(0)?;
            (narrow(all, to.1, len)?, nothing)
        } else if to.0 != from.0 {
            let [target, source] = self
                .slots
                .get_disjoint_mut([to.0, from.0])
                .unwrap()
                .map(|slot| slot.as_mut().unwrap());
            (
                narrow(target.view_mut()?, to.1, len)?,
                narrow(source.view_mut()?, from.1, len)?,
            )
        } else {
            let (low, high) = self.get_mut(to.0).view_mut()?.split_at(to.1.max(from.1))?;
            let (low, high) = (narrow(low, to.1.min(from.1), len)?, narrow(high, 0, len)?);
            if to.1 < from.1 {
                (low, high)
            } else {
                (high, low)
            }
        };
        work(target, source.view(..)?)
    }
}
