//! Copies and fills, of one row or several.

use std::ptr;

use super::Sim;
use super::bytes::repeat;
use super::error::{Code, INVALID, Result, ensure};
use super::history::{Actor, Mode};
use super::memory::{Memory, Source, Space, reused};
use crate::{Violation, ViolationKind};

/// In bytes and rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub width: usize,
    pub height: usize,
}

impl Shape {
    pub fn is_empty(self) -> bool {
        self.width == 0 || self.height == 0
    }
}

/// One side of a copy or a fill.
#[derive(Clone, Copy)]
pub struct Operand {
    pub address: usize,
    pub pitch: usize,
    pub space: Space,
    /// A copy node cannot be set from a pool's or a reserved range's memory to any other, or back.
    pub pooled: bool,
    /// Whether a copy was given reserved addresses with no memory, which the driver takes for pageable memory.
    pub was_unmapped: bool,
    /// The bytes from the address to the end of the last row.
    len: usize,
    /// The latest allocation that the work can have been made for.
    last_id: u64,
}

impl Operand {
    pub const LARGEST_PITCH: usize = i32::MAX as usize;

    pub fn new(memory: &Memory, address: usize, pitch: usize, shape: Shape) -> Result<Self> {
        ensure(address != 0 && !shape.is_empty(), INVALID)?;
        let fits = shape.height == 1 || (shape.width..=Self::LARGEST_PITCH).contains(&pitch);
        ensure(fits, Code::cudaErrorInvalidPitchValue)?;
        let len = pitch
            .saturating_mul(shape.height - 1)
            .saturating_add(shape.width);
        Ok(Self {
            address,
            pitch,
            space: memory.space(address, len)?,
            pooled: memory.containing(address).is_some_and(|(_, block)| {
                matches!(block.source, Source::Pool(_) | Source::Reserved)
            }),
            was_unmapped: false,
            len,
            last_id: memory.last_id(),
        })
    }

    /// The driver tells the kind of a copy's side from its first byte alone.
    fn of_copy(memory: &Memory, (address, pitch): (usize, usize), shape: Shape) -> Result<Self> {
        let mut side = Self::new(memory, address, pitch, shape)?;
        if memory.lacks_memory(address, 1) {
            (side.space, side.pooled, side.was_unmapped) = (Space::Pageable, false, true);
        }
        ensure(!side.lacks_memory(memory), INVALID).map(|()| side)
    }

    /// Whether the driver takes it for device memory, of which some is not mapped now.
    pub fn lacks_memory(self, memory: &Memory) -> bool {
        !self.was_unmapped && memory.lacks_memory(self.address, self.len)
    }

    fn row(self, index: usize) -> usize {
        self.address + index * self.pitch
    }
}

pub struct Transfer {
    pub to: Operand,
    pub from: Operand,
    pub shape: Shape,
    /// The rows of a pageable source, as they were when the call was made.
    pub staged: Option<Vec<u8>>,
}

impl Transfer {
    /// Takes each side as an address and a pitch.
    ///
    /// # Safety
    ///
    /// A side that is pageable memory is valid whenever the copy is staged or run.
    pub unsafe fn new(
        memory: &Memory,
        to: (usize, usize),
        from: (usize, usize),
        shape: Shape,
    ) -> Result<Self> {
        let (to, from) = (
            Operand::of_copy(memory, to, shape)?,
            Operand::of_copy(memory, from, shape)?,
        );
        if to.address != from.address && to.address.abs_diff(from.address) < shape.width {
            return Err(Violation::new(
                ViolationKind::Race,
                "the source and the destination overlap",
            )
            .into());
        }
        Ok(Self {
            to,
            from,
            shape,
            staged: None,
        })
    }

    /// Fails if running it would have the driver dereference device addresses on the host.
    pub fn check_was_mapped(&self) -> Outcome {
        if self.to.was_unmapped || self.from.was_unmapped {
            let message =
                "the copy was made while its addresses had no memory, so driver 580 may crash";
            return Err(Violation::new(ViolationKind::DriverFault, message));
        }
        Ok(())
    }

    pub fn stage(&mut self) {
        let mut rows = Vec::<u8>::with_capacity(self.shape.width * self.shape.height);
        for row in 0..self.shape.height {
            let from = ptr::with_exposed_provenance(self.from.row(row));
            // SAFETY: the source is valid by the contract of `new`, and the capacity holds every row.
            unsafe {
                rows.as_mut_ptr()
                    .add(rows.len())
                    .copy_from_nonoverlapping(from, self.shape.width);
                rows.set_len(rows.len() + self.shape.width);
            }
        }
        self.staged = Some(rows);
    }
}

#[derive(Clone, Copy)]
pub struct Fill {
    pub to: Operand,
    pub shape: Shape,
    pub value: u32,
    pub element: usize,
}

impl Fill {
    pub fn new(
        memory: &Memory,
        to: (usize, usize),
        shape: Shape,
        value: u32,
        element: usize,
    ) -> Result<Self> {
        let to = Operand::new(memory, to.0, to.1, shape)?;
        let aligned = |bytes: usize| bytes.is_multiple_of(element);
        ensure(
            matches!(element, 1 | 2 | 4) && to.space != Space::Pageable,
            INVALID,
        )?;
        ensure(
            aligned(to.address) && (shape.height == 1 || aligned(to.pitch)),
            INVALID,
        )?;
        Ok(Self {
            to,
            shape,
            value,
            element,
        })
    }
}

type Outcome<T = ()> = std::result::Result<T, Violation>;

impl Sim {
    pub fn run_copy(&mut self, copy: &Transfer, by: Actor<'_>) -> Outcome {
        copy.check_was_mapped()?;
        let width = copy.shape.width;
        for row in 0..copy.shape.height {
            let from = match &copy.staged {
                Some(rows) => rows[row * width..].as_ptr(),
                None => self.reach(copy.from, row, width, Mode::Read, by)?,
            };
            let to = self.reach(copy.to, row, width, Mode::Write, by)?;
            // SAFETY: each row was found within a live block, or is valid by the contract of `new`.
            unsafe { to.copy_from(from, width) };
        }
        Ok(())
    }

    pub fn run_fill(&mut self, fill: &Fill, by: Actor<'_>) -> Outcome {
        for row in 0..fill.shape.height {
            let to = self.reach(fill.to, row, fill.shape.width, Mode::Write, by)?;
            // SAFETY: a fill is never of pageable memory, so the row was found within a live block.
            unsafe {
                repeat(
                    &fill.value.to_le_bytes()[..fill.element],
                    to,
                    fill.shape.width,
                )
            };
        }
        Ok(())
    }

    fn reach(
        &mut self,
        side: Operand,
        row: usize,
        width: usize,
        mode: Mode,
        by: Actor<'_>,
    ) -> Outcome<*mut u8> {
        match side.space {
            Space::Pageable => Ok(ptr::with_exposed_provenance_mut(side.row(row))),
            _ if self
                .memory
                .allocated_after(side.address, side.last_id)
                .is_some() =>
            {
                Err(reused(side.address))
            }
            _ => self
                .memory
                .access(side.row(row), width, mode, by, &mut self.violations),
        }
    }
}
