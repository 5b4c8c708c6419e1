//! A call's matrix products.

use super::Call;
use crate::hooks::heap::{Life, Request};
use crate::hooks::{Address, Handle};
use crate::program::Product;

/// The block of the heap that a call lends to cuBLAS.
#[derive(Clone, Copy)]
pub(super) enum Workspace {
    Untaken,
    Taken(Address),
    /// Looking for room waits for the GPU, so a call that has found none does not look again.
    GivenUp,
}

impl Call {
    /// Keeps the bits of the call's products from depending on other streams. While their work holds the workspaces of
    /// candle's handle, cuBLAS chooses other kernels, which add in another order.
    pub(crate) fn always_lend_workspace(&mut self) {
        self.always_lends_workspace = true;
    }

    /// Frees the workspace. The call's later products go to candle's handle.
    pub(super) fn give_up_workspace(&mut self) {
        if let Workspace::Taken(block) = self.workspace {
            self.tracer.heap.free([block]);
        }
        self.workspace = Workspace::GivenUp;
    }

    /// Says whether it has recorded or issued a matrix product, which `describe` gives with its stream. If not, all earlier work has
    /// been issued.
    ///
    /// # Safety
    /// The program has asked for that product, with its matrices at these addresses.
    pub(in crate::hooks) unsafe fn multiply(
        &mut self,
        [a, b, c]: [Address; 3],
        describe: impl FnOnce() -> Option<(Product, Handle)>,
    ) -> bool {
        let is_ours = self.is_recording || self.always_lends_workspace;
        let described = (is_ours || self.log.is_some()).then(describe).flatten();
        if self.log.is_some() {
            self.log_product(described, [a, b, c]);
        }
        let Some((product, stream)) = described.filter(|_| is_ours) else {
            return self.count(false);
        };
        let Some(workspace) = self.workspace(stream) else {
            return self.count(false);
        };
        let addresses = [a, b, c, workspace];
        let is_prepared = self.prepare(stream);
        let (tracer, stats) = (&mut self.tracer, &mut self.stats);
        // SAFETY: once the call is prepared, its guard holds a permit.
        let is_recorded =
            is_prepared && unsafe { tracer.record_product(product, addresses, stats) };
        if self.count(is_recorded) {
            return true;
        }
        let is_in_order = self.is_own(stream) && !self.is_captured_by_others();
        let Some(products) = self.tracer.products.as_ref().filter(|_| is_in_order) else {
            return false;
        };
        // SAFETY: the caller's promise. The workspace is free in the order of the call's stream.
        unsafe { products.issue(product, self.stream.raw(), addresses) }.is_ok()
    }

    /// The address of the workspace. The first product on the call's own `stream` takes it.
    fn workspace(&mut self, stream: Handle) -> Option<Address> {
        if matches!(self.workspace, Workspace::Untaken)
            && self.is_own(stream)
            && !self.is_captured_by_others()
        {
            self.workspace = self
                .take_workspace()
                .map_or(Workspace::GivenUp, Workspace::Taken);
        }
        match self.workspace {
            Workspace::Taken(block) => Some(block),
            Workspace::Untaken | Workspace::GivenUp => None,
        }
    }

    fn take_workspace(&mut self) -> Option<Address> {
        if self.tracer.products.is_none() {
            self.flush();
        }
        let bytes = self.tracer.set_up_products().ok()?.workspace_bytes();
        self.take_block(Request::new(bytes, Life::Library))
    }
}
