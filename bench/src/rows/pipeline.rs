//! `pipeline`: upload, compute and download on three streams, with two buffers between each pair.

use anyhow::Result;
use cuda_graph::{PinnedBuffer, Stream};
use cuda_graph_sys::cudaMemcpyKind;

use crate::Bench;
use crate::measure::{Contest, Lane, Schedule, timed};
use crate::model::{self, Start};
use crate::ours::{self, OURS};
use crate::raw::{self, Buffer, Event, RAW};
use crate::report::Figures;

/// Three streams, and each chunk's input and output in pinned memory.
struct Pipeline<S, B> {
    streams: [S; 3],
    chunks: Vec<(B, B)>,
}

impl<S, B> Pipeline<S, B> {
    fn new(
        start: &Start,
        stream: impl Fn() -> Result<S>,
        pinned: impl Fn(usize) -> Result<B>,
    ) -> Result<Self> {
        let chunks = start
            .0
            .iter()
            .map(|data| Ok((pinned(data.len())?, pinned(data.len())?)));
        Ok(Self {
            streams: [stream()?, stream()?, stream()?],
            chunks: chunks.collect::<Result<_>>()?,
        })
    }
}

impl Lane for Pipeline<Stream, PinnedBuffer<f32>> {
    fn reset(&mut self, start: &Start) -> Result<()> {
        for ((input, output), data) in self.chunks.iter_mut().zip(&start.0) {
            input.write()?.copy_from_slice(data);
            output.write()?.copy_from_slice(data);
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.streams.iter().try_for_each(Stream::synchronize)?)
    }

    fn read(&self) -> Result<Vec<Vec<f32>>> {
        self.chunks
            .iter()
            .map(|(_, output)| Ok(output.read()?.to_vec()))
            .collect()
    }
}

impl Lane for Pipeline<raw::Stream, Buffer<f32>> {
    fn reset(&mut self, start: &Start) -> Result<()> {
        for ((input, output), data) in self.chunks.iter().zip(&start.0) {
            input.write(&self.streams[0], data)?;
            output.write(&self.streams[0], data)?;
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        self.streams.iter().try_for_each(raw::Stream::synchronize)
    }

    fn read(&self) -> Result<Vec<Vec<f32>>> {
        self.chunks
            .iter()
            .map(|(_, output)| output.read(&self.streams[0]))
            .collect()
    }
}

/// One half of the raw side's double buffer.
struct Slot {
    input: Buffer<f32>,
    output: Buffer<f32>,
    uploaded: Event,
    computed: Event,
    downloaded: Event,
}

impl Slot {
    fn new(len: usize) -> Result<Self> {
        Ok(Self {
            input: Buffer::device(len)?,
            output: Buffer::device(len)?,
            uploaded: Event::new()?,
            computed: Event::new()?,
            downloaded: Event::new()?,
        })
    }
}

/// 16 chunks of 4 MiB, for which the three stages take about as long as each other on an H100.
pub fn pipeline(bench: &Bench) -> Result<Figures> {
    let (len, rounds) = (bench.size(1 << 20, 24), bench.heavy_rounds());
    let (start, schedule) = (
        Start::new(bench.size(16, 5), len),
        Schedule::new(bench, 8, 16),
    );
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);

    let lane = Pipeline::new(
        &start,
        || Ok(Stream::new(&bench.device)?),
        |len| Ok(PinnedBuffer::<f32>::new(&bench.device, len)?),
    )?;
    let slot = || anyhow::Ok((lane.streams[0].alloc(len)?, lane.streams[1].alloc(len)?));
    let mut slots = [slot()?, slot()?];
    let raw_slots = [Slot::new(len)?, Slot::new(len)?];
    let mut contest = Contest::new(schedule, &start);

    contest.side(OURS, lane, |Pipeline { streams, chunks }, _| {
        let [up, compute, down] = &*streams;
        timed(|| {
            for (i, (from, to)) in chunks.iter_mut().enumerate() {
                let (input, output) = &mut slots[i % 2];
                up.queue().copy(from, input)?;
                kernels.heavy_into(&mut compute.queue(), output, input, rounds)?;
                down.queue().copy(output, to)?;
            }
            down.synchronize()
        })
    });

    let lane = Pipeline::new(&start, raw::Stream::new, Buffer::<f32>::pinned)?;
    contest.side(RAW, lane, |Pipeline { streams, chunks }, _| {
        let [up, compute, down] = &*streams;
        timed(|| {
            for (i, (from, to)) in chunks.iter().enumerate() {
                let slot = &raw_slots[i % 2];
                let (input, output) = (slot.input.as_ptr(), slot.output.as_ptr());
                if i >= 2 {
                    up.wait(&slot.computed)?;
                    compute.wait(&slot.downloaded)?;
                }
                // SAFETY: every buffer has `len` elements, and is in the lane or in `raw_slots`.
                unsafe {
                    up.copy(
                        input,
                        from.as_ptr(),
                        len,
                        cudaMemcpyKind::cudaMemcpyHostToDevice,
                    )?;
                    up.record(&slot.uploaded)?;
                    compute.wait(&slot.uploaded)?;
                    compute.launch(raw_kernels.heavy_into(output, input, rounds, len), 1)?;
                    compute.record(&slot.computed)?;
                    down.wait(&slot.computed)?;
                    down.copy(
                        to.as_ptr(),
                        output,
                        len,
                        cudaMemcpyKind::cudaMemcpyDeviceToHost,
                    )?;
                    down.record(&slot.downloaded)?;
                }
            }
            down.synchronize()
        })
    });
    Ok(contest
        .run(&start.after(|_, x| model::heavy(x, rounds)))?
        .against(RAW))
}
