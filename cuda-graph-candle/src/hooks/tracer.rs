//! What a wrapper keeps from one call to the next.

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::CudaContext;
use cuda_graph::{BorrowedStream, Device, Result, Stream};
use rustc_hash::FxHashSet;

use super::events::Events;
use super::execs::Execs;
use super::functions::FunctionNames;
use super::heap::{Lease, Lives};
use super::products::{Addresses, Products};
use super::recorder::Recorder;
use super::stream::StreamName;
use super::{Handle, current};
use crate::TracedStats;
use crate::program::Product;

/// One call at a time uses it, on any thread.
pub(crate) struct Tracer {
    /// Made by the first call that records or keeps a log.
    graphs: Option<Graphs>,
    /// Made for the first matrix product.
    pub(super) products: Option<Products>,
    pub(super) events: Events,
    pub(super) names: FunctionNames,
    pub(super) lives: Lives,
    /// After how many of their operations calls have used cuRAND.
    pub(super) random_places: FxHashSet<usize>,
    pub(super) heap: Lease,
    last_stream: Option<StreamName>,
}

// SAFETY: all but the borrowed stream is `Send`. That is borrowed anew for another thread's call, and is not used
// between calls.
unsafe impl Send for Tracer {}

pub(super) struct Graphs {
    pub(super) recorder: Recorder,
    execs: Execs,
    stream: (StreamName, BorrowedStream<'static>),
}

impl Tracer {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Box<Self> {
        Box::new(Self {
            graphs: None,
            products: None,
            events: Events::default(),
            names: FunctionNames::default(),
            lives: Lives::default(),
            random_places: FxHashSet::default(),
            heap: Lease::new(context),
            last_stream: None,
        })
    }

    /// Whether its last call was on this stream. A call on another must wait for that one's work.
    pub(crate) fn was_last_on(&self, stream: Handle) -> bool {
        self.last_stream == Some(StreamName::of(stream))
    }

    pub(super) fn has_been_called(&self) -> bool {
        self.last_stream.is_some()
    }

    /// The size of its heap.
    pub(crate) fn bytes(&self) -> usize {
        self.heap.bytes()
    }

    /// The size of its heap's empty segments.
    pub(crate) fn spare_bytes(&self) -> usize {
        self.heap.spare_bytes()
    }

    /// Gives its heap's empty segments back, between calls.
    pub(crate) fn release_spare(&self) {
        self.heap.release_between_calls();
    }

    pub(super) fn begin_call(&mut self, stream: StreamName, is_recording: bool) -> Result<()> {
        if is_recording {
            self.set_up_graphs(stream)?;
            self.graphs().recorder.singles.begin_call();
        }
        self.last_stream = Some(stream);
        self.lives.begin_call();
        self.heap.begin_call(stream)
    }

    pub(super) fn set_up_graphs(&mut self, stream: StreamName) -> Result<()> {
        // SAFETY: the wrapper keeps the stream alive, and no other thread uses it during a call that has a guard.
        let borrow = || unsafe { Stream::borrow_raw(stream.raw()) }.map(|own| (stream, own));
        match &mut self.graphs {
            Some(graphs) if graphs.stream.0 != stream => graphs.stream = borrow()?,
            Some(_) => {}
            None => {
                let stream = borrow()?;
                self.graphs = Some(Graphs {
                    recorder: Recorder::new(&stream.1.device())?,
                    execs: Execs::new(),
                    stream,
                });
            }
        }
        Ok(())
    }

    /// No guard of this thread's is open, and the context is bound.
    pub(super) fn set_up_products(&mut self) -> Result<&mut Products> {
        let products = match self.products.take() {
            Some(products) => products,
            None => Products::new(&Device::current()?)?,
        };
        Ok(self.products.insert(products))
    }

    /// Records `product` in a call that has set up both graphs and products, and says whether it could.
    ///
    /// # Safety
    /// As for [`Products::launches`].
    pub(super) unsafe fn record_product(
        &mut self,
        product: Product,
        addresses: Addresses,
        stats: &mut TracedStats,
    ) -> bool {
        let (Some(products), Some(graphs)) = (&mut self.products, &mut self.graphs) else {
            return false;
        };
        // SAFETY: the caller's promise.
        let launches = unsafe { products.launches(product, addresses, stats) };
        launches
            .map(|launches| graphs.recorder.extend(launches))
            .is_some()
    }

    pub(super) fn graphs(&mut self) -> &mut Graphs {
        self.graphs
            .as_mut()
            .expect("a call that records has made them")
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        // This may happen inside another wrapper's call, whose stream the heap needs to give its memory back.
        current::flush();
        let in_context = (self.graphs.take(), self.products.take());
        self.heap.context().run(|| drop(in_context));
    }
}

impl Graphs {
    pub(super) fn stream(&self) -> &Stream {
        &self.stream.1
    }

    /// Drops every graph if a module has been unloaded.
    pub(super) fn forget_if_stale(&mut self) {
        if self.recorder.forget_if_stale() {
            self.execs = Execs::new();
        }
    }

    /// # Safety
    /// As for [`Recorder::try_out`].
    pub(super) unsafe fn try_out(&mut self, is_sound: bool) {
        // SAFETY: the caller's promise.
        unsafe { self.recorder.try_out(&self.stream.1, is_sound) };
    }

    /// Issues the recorder's chunk, which starts at this `position` in its call.
    pub(super) fn issue(&mut self, position: usize, stats: &mut TracedStats) -> Result<()> {
        stats.kernels_replaced += std::mem::take(&mut self.recorder.replaced);
        let chunk = self.recorder.finish();
        // SAFETY: the program asked for these launches, and no module is unloaded while the call holds a permit.
        let issued = unsafe { self.execs.issue(position, chunk, &self.stream.1, stats) };
        chunk.clear();
        issued
    }
}
