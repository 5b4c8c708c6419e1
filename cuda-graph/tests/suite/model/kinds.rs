//! The kinds of memory that a slot can hold, and the steps that only some of them take.

use cuda_graph::prelude::*;
use cuda_graph::{Contents, ErrorKind, GrowingBuffer, Location, ManagedBuffer, Rejected, Result};

use super::buffers::{AROUND_SEAM, Real, SEAM};
use super::program::{FIRST_PINNED, LEN};
use super::sequential::{Effect, count};
use super::world::{Lane, Shared, World, ensure};

impl Shared<'_> {
    /// A buffer for `slot`. Variety 0 is plain device or pinned memory.
    pub fn make(
        &self,
        slot: usize,
        variety: usize,
        contents: &[u32; LEN],
        stream: &Stream,
    ) -> Result<Real> {
        let device = &self.rig.device;
        Ok(match (slot, variety) {
            (FIRST_PINNED.., 0) => Real::Pinned(PinnedBuffer::from_slice(device, contents)?),
            (FIRST_PINNED.., 1) => Real::Managed(ManagedBuffer::from_slice(device, contents)?),
            (FIRST_PINNED.., _) => Real::Pinned(
                PinnedBuffer::register(device, contents.to_vec()).map_err(Rejected::into_error)?,
            ),
            (0, 0) => Real::Device(stream.upload(contents)?),
            (_, 0) => Real::Device(self.pool.upload(stream, contents)?),
            (_, 1) => Real::Bytes(self.pool.upload(stream, bytemuck::cast_slice(contents))?),
            _ => {
                let mut buffer = GrowingBuffer::new(&self.pool, 64 * SEAM)?;
                buffer.grow_to(SEAM)?;
                buffer.grow_to(AROUND_SEAM.end)?;
                stream
                    .queue()
                    .upload(contents, &mut buffer.view_mut(AROUND_SEAM)?)?;
                Real::Growing(buffer)
            }
        })
    }
}

impl World<'_> {
    pub fn grow(&mut self, slot: usize) -> Result<()> {
        if let Real::Growing(buffer) = &mut self.buffers.get_mut(slot).real {
            buffer.grow_to(buffer.len() + SEAM)?;
            self.shared.note("grow");
        }
        Ok(())
    }

    pub fn prefetch(&mut self, slot: usize, to_host: bool, lane: Lane<'_>) -> Result<()> {
        if let Real::Managed(buffer) = &self.buffers.get(slot).real {
            let to = if to_host {
                Location::Host
            } else {
                Location::Device
            };
            self.shared.on(lane, |stream| stream.prefetch(buffer, to))?;
            self.shared.note("prefetch");
        }
        Ok(())
    }

    pub fn launch_while_asleep(&mut self, exec: usize, slot: usize, lane: Lane<'_>) -> Result<()> {
        let (shared, mut exec) = (self.shared, self.exec(exec, lane)?);
        let launch = || shared.on(lane, |stream| exec.real.launch(stream));
        let (buffer, mut must_fail) = (self.buffers.get_mut(slot), false);
        let (result, what) = if let Real::Growing(growing) = &mut buffer.real {
            let is_written = |effect: &Effect| matches!(effect, Effect::Write(write) if write.to.0 == buffer.id && write.len > 0);
            must_fail = count(&mut exec.effects, is_written) > 0;
            growing.sleep(Contents::Keep)?;
            let result = launch();
            growing.wake().map(|()| (result, "sleeping buffer"))?
        } else if shared.is_crowded {
            // The other programs do not expect the arena to sleep.
            return Ok(());
        } else {
            shared.arena.sleep()?;
            let result = launch();
            shared.arena.wake().map(|()| (result, "sleeping arena"))?
        };
        match result {
            Err(error) if error.kind() == ErrorKind::Asleep => shared.note(what),
            result => {
                result?;
                ensure(!must_fail, || {
                    "an exec that writes a sleeping buffer was launched".into()
                })?;
                self.buffers.memory.run(&exec.effects);
            }
        }
        Ok(())
    }
}
