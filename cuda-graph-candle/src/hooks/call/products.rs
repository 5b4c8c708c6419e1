//! A call's matrix products.

use super::Call;
use crate::hooks::heap::{Life, Request};
use crate::hooks::{Address, Handle};
use crate::program::Product;

impl Call {
    /// Says whether it has recorded or issued a matrix product, which comes with its stream. If not, all earlier work has
    /// been issued.
    ///
    /// # Safety
    /// The program has asked for that product, with its matrices at these addresses.
    pub(in crate::hooks) unsafe fn multiply(
        &mut self,
        product: Option<(Product, Handle)>,
        [a, b, c]: [Address; 3],
    ) -> bool {
        if self.log.is_some() {
            self.log_product(product, [a, b, c]);
        }
        let Some((product, stream)) = product else {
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

    /// The block that the call's products use as their workspace. The first product on the call's own `stream` takes it.
    fn workspace(&mut self, stream: Handle) -> Option<Address> {
        if self.workspace.is_none() && self.is_own(stream) && !self.is_captured_by_others() {
            if self.tracer.products.is_none() {
                self.flush();
            }
            let bytes = self.tracer.set_up_products().ok()?.workspace_bytes();
            self.workspace = self.take_block(Request::new(bytes, Life::Library));
        }
        self.workspace
    }
}
