//! The memory of the tensors that are made inside wrapped calls.
//!
//! A recorded launch runs later than its tensors are allocated and freed, so the driver's allocator cannot serve
//! them. A [`Heap`] takes segments from that allocator, and cuts them into blocks.
//!
//! Tensors outlive calls, wrappers and threads, so heaps belong to the process, and a wrapper only has a [`Lease`].
//!
//! # Invariants
//!
//! - A block that the heap's own call frees can be used again at once, since all of the call's work is in one order.
//! - Any other use of the heap's memory is followed by a *mark*: an event on the stream that used it. A stream waits
//!   for all marks before it reuses or releases anything, which is to *take over* the heap.

mod blocks;
mod lives;

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use candle_core::cuda::cudarc::driver::CudaContext;
use cuda_graph::{Device, Result, Stream, sys};

use super::stream::{Context, PER_THREAD, StreamName};
use super::{Address, Handle, INVALID_VALUE, SUCCESS, Status, cuda};
use crate::lock;
use blocks::Blocks;
pub(super) use blocks::{Life, Request, SMALLEST};
pub(super) use lives::Lives;

static HEAPS: Mutex<Vec<&'static Heap>> = Mutex::new(Vec::new());

/// The end and the heap of every segment, by its start.
static SEGMENTS: RwLock<BTreeMap<Address, (Address, &'static Heap)>> = RwLock::new(BTreeMap::new());

/// Spares a program that wraps nothing the lock.
static IS_USED: AtomicBool = AtomicBool::new(false);

struct Heap {
    context: Context,
    /// Keeps the context alive.
    _owner: Arc<CudaContext>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    blocks: Blocks,
    /// Blocks that were freed outside the heap's own call, and wait for it to be taken over.
    returned: Vec<Address>,
    /// At most one for each stream.
    marks: Vec<(StreamName, Handle)>,
    /// The marks that the stream which has taken over has waited for, until its own mark stands for them.
    awaited: Vec<Handle>,
    spare_events: Vec<Handle>,
    is_leased: bool,
    is_in_call: bool,
}

/// The right to allocate from a heap. Its methods need the heap's context to be bound.
pub(super) struct Lease(&'static Heap);

impl Lease {
    /// Takes a heap that an earlier wrapper has left, if there is one. Tensors may still live in it.
    pub(super) fn new(owner: &Arc<CudaContext>) -> Self {
        let (mut heaps, context) = (lock(&HEAPS), Context(owner.cu_ctx() as Handle));
        let is_free = |heap: &&Heap| heap.context == context && !heap.lock().is_leased;
        let heap = heaps.iter().copied().find(is_free).unwrap_or_else(|| {
            let heap = Box::leak(Box::new(Heap {
                context,
                _owner: owner.clone(),
                state: Mutex::default(),
            }));
            heaps.push(heap);
            heap
        });
        heap.lock().is_leased = true;
        Self(heap)
    }

    pub(super) fn context(&self) -> Context {
        self.0.context
    }

    /// The memory that the heap holds, in use or not.
    pub(super) fn bytes(&self) -> usize {
        self.0.lock().blocks.bytes
    }

    pub(super) fn spare_bytes(&self) -> usize {
        self.0.lock().blocks.spare_bytes()
    }

    /// Gives every empty segment back, from outside a call. It binds the context itself.
    pub(super) fn release_between_calls(&self) {
        let stream = StreamName::of(PER_THREAD);
        self.0.context.run(|| self.0.lock().release_spare(stream));
    }

    pub(super) fn begin_call(&self, stream: StreamName) -> Result<()> {
        let mut state = self.0.lock();
        state.take_over(stream)?;
        state.blocks.begin_call();
        state.is_in_call = true;
        Ok(())
    }

    /// All of the call's work has been issued.
    pub(super) fn end_call(&self, stream: StreamName) -> Result<()> {
        let mut state = self.0.lock();
        state.is_in_call = false;
        release(state.blocks.remove_long_idle(), stream).and(state.hand_back(stream))
    }

    /// Gives `None` if the heap must [grow](Self::grow).
    pub(super) fn allocate(&self, request: Request) -> Option<Address> {
        self.0.lock().blocks.allocate(request)
    }

    /// Makes room for `request`, and allocates it. The call's work so far has been issued.
    pub(super) fn grow(&self, request: Request, stream: StreamName) -> Result<Address> {
        let mut state = self.0.lock();
        state.take_over(stream)?;
        if let Some(address) = state.blocks.allocate(request) {
            return Ok(address);
        }
        release(state.blocks.remove_outgrown(request), stream)?;
        let [wanted, needed] = state.blocks.segment_sizes(request);
        // Making room takes the locks of other heaps.
        drop(state);
        let allocate = |bytes| {
            let mut start = ptr::null_mut();
            // SAFETY: the stream is live, and the output is a valid place.
            unsafe { cuda!(cudaMallocAsync(&mut start, bytes, stream.raw())) }?;
            Ok::<_, cuda_graph::Error>((start as Address, bytes))
        };
        let (start, bytes) = allocate(wanted).or_else(|_| {
            self.release_spare(stream);
            release_all_spare();
            allocate(needed)
        })?;
        IS_USED.store(true, Ordering::Relaxed);
        (SEGMENTS.write().unwrap_or_else(PoisonError::into_inner))
            .insert(start, (start + bytes as Address, self.0));
        let mut state = self.0.lock();
        state.blocks.add_segment(request, start, bytes);
        Ok(state
            .blocks
            .allocate(request)
            .expect("the new segment has room"))
    }

    /// Whether `address` is a block of this heap, and if so whether it is one of the [`SMALLEST`].
    pub(super) fn is_smallest(&self, address: Address) -> Option<bool> {
        self.0.lock().blocks.is_smallest(address)
    }

    /// Frees blocks in the order of the heap's own call.
    pub(super) fn free(&self, addresses: impl IntoIterator<Item = Address>) {
        let mut state = self.0.lock();
        for address in addresses {
            state.blocks.free(address);
        }
    }

    /// Gives every empty segment back. The call's work so far has been issued.
    pub(super) fn release_spare(&self, stream: StreamName) {
        let mut state = self.0.lock();
        if state.take_over(stream).is_ok() {
            let _ = release(state.blocks.remove_idle(0), stream);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.lock().is_leased = false;
        self.release_between_calls();
    }
}

impl Heap {
    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl State {
    fn mark(&mut self, stream: StreamName) -> Result<()> {
        let known = self.marks.iter().position(|&(name, _)| name == stream);
        let event = match (known, self.spare_events.last()) {
            (Some(at), _) => self.marks[at].1,
            (None, Some(&spare)) => spare,
            (None, None) => {
                let mut event = ptr::null_mut();
                // SAFETY: the output is a valid place.
                unsafe {
                    cuda!(cudaEventCreateWithFlags(
                        &mut event,
                        sys::cudaEventDisableTiming
                    ))
                }?;
                self.spare_events.push(event as Handle);
                event as Handle
            }
        };
        // SAFETY: the stream is live, and the heap's events are never destroyed.
        unsafe { cuda!(cudaEventRecord(event as _, stream.raw())) }?;
        if known.is_none() {
            self.spare_events.pop();
            self.marks.push((stream, event));
        }
        Ok(())
    }

    /// The caller must [hand it back](Self::hand_back).
    fn take_over(&mut self, stream: StreamName) -> Result<()> {
        if stream.handle == PER_THREAD && self.marks.iter().any(|&(name, _)| name != stream) {
            // The driver can hang if a thread ends while its stream is busy. This makes the thread wait first.
            Stream::per_thread(&Device::current()?)?;
        }
        wait_for(self.marks.iter().map(|(_, event)| event), stream)?;
        (self.awaited).extend(self.marks.drain(..).map(|(_, event)| event));
        for address in self.returned.drain(..) {
            self.blocks.free(address);
        }
        Ok(())
    }

    fn hand_back(&mut self, stream: StreamName) -> Result<()> {
        self.mark(stream)?;
        self.spare_events.append(&mut self.awaited);
        Ok(())
    }

    /// Gives empty segments back, from outside the heap's own call. If `stream` cannot take work, they stay.
    fn release_spare(&mut self, stream: StreamName) {
        if stream.is_capturing().unwrap_or(true) {
            return;
        }
        if self.is_in_call {
            // The call's work may not have been issued yet, so what it has touched must stay.
            if wait_for(&self.awaited, stream).is_ok() {
                let _ = release(self.blocks.remove_idle(1), stream);
            }
        } else if self.take_over(stream).is_ok() {
            let _ = release(self.blocks.remove_idle(0), stream);
            let _ = self.hand_back(stream);
        }
    }
}

fn wait_for<'a>(events: impl IntoIterator<Item = &'a Handle>, stream: StreamName) -> Result<()> {
    for &event in events {
        // SAFETY: the stream is live, and a heap's events are never destroyed.
        unsafe { cuda!(cudaStreamWaitEvent(stream.raw(), event as _, 0)) }?;
    }
    Ok(())
}

/// Frees segments, in the order of the stream that has taken over their heap.
fn release(starts: Vec<Address>, stream: StreamName) -> Result<()> {
    for start in starts {
        (SEGMENTS.write().unwrap_or_else(PoisonError::into_inner)).remove(&start);
        // SAFETY: the segment is ours and holds no block, and the stream follows all the work that has used it.
        unsafe { cuda!(cudaFreeAsync(start as _, stream.raw())) }?;
    }
    Ok(())
}

/// Whether any heap has ever held memory.
pub(super) fn is_used() -> bool {
    IS_USED.load(Ordering::Relaxed)
}

fn heap_around(address: Address) -> Option<&'static Heap> {
    if !is_used() {
        return None;
    }
    let segments = SEGMENTS.read().unwrap_or_else(PoisonError::into_inner);
    let (_, &(end, heap)) = segments.range(..=address).next_back()?;
    (address < end).then_some(heap)
}

/// Gives `None` for memory of no heap, and otherwise the live block that `address` lies in, if there is one.
pub(super) fn block_around(address: Address) -> Option<Option<Range<Address>>> {
    Some(heap_around(address)?.lock().blocks.around(address))
}

/// Frees a block in the order of `stream`, from outside its heap's own call. Gives `None` for memory of no heap.
pub(super) fn give_back(address: Address, stream: Handle) -> Option<Status> {
    let heap = heap_around(address)?;
    let (mut state, stream) = (heap.lock(), StreamName::of(stream));
    let freed = heap.context.run(|| {
        // The driver, too, refuses to free older memory in a capture.
        if state.blocks.is_smallest(address).is_none() || stream.is_capturing()? {
            return Ok(INVALID_VALUE);
        }
        state.mark(stream)?;
        state.returned.push(address);
        if !state.is_leased {
            state.release_spare(stream);
        }
        Ok::<_, cuda_graph::Error>(SUCCESS)
    });
    Some(freed.unwrap_or_else(|error| error.code().unwrap_or(INVALID_VALUE)))
}

/// Gives back the empty segments of every heap in the current context, and waits until any allocator can have them.
pub(super) fn release_all_spare() {
    let (context, stream) = (Context::current(), StreamName::of(PER_THREAD));
    for heap in lock(&HEAPS).iter().filter(|heap| heap.context == context) {
        heap.lock().release_spare(stream);
    }
    stream.wait();
}
