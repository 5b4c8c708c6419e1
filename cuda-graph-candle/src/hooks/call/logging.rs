//! What a call does besides, while it keeps a log.
//!
//! Each operation is written down and then forwarded. A *guarded* log also keeps the guard open between any two hooks, to
//! catch the work that passes none, and asks each library for its launches.

use std::hash::Hash;
use std::slice;

use cuda_graph::{Launch, Result};

use super::Call;
use crate::NotGraphable;
use crate::hooks::guard::Capture;
use crate::hooks::heap::{Life, Request};
use crate::hooks::log::{Extent, Log, Trace};
use crate::hooks::operation::{Operation, is_pageable};
use crate::hooks::products::Products;
use crate::hooks::relocate::{Operand, relocate, stand_in_bytes};
use crate::hooks::transfers::Transfers;
use crate::hooks::{Address, Handle, SUCCESS, Status};
use crate::program::{Access, KernelCall, Place, Product, Step, StepKind};

const READ: Access = Access::Read;
const WRITE: Access = Access::Write;

impl Call {
    /// Starts a log, in a call that records nothing.
    pub(in crate::hooks) fn start_log(
        &mut self,
        inputs: &[Extent],
        is_guarded: bool,
    ) -> Result<()> {
        self.tracer.set_up_graphs(self.stream)?;
        let transfers = Transfers::of(&self.tracer.graphs().stream().device())?;
        self.log = Some(Box::new(Log::new(inputs, is_guarded, transfers)));
        self.keep_guard();
        Ok(())
    }

    pub(in crate::hooks) fn finish_log(&mut self, outputs: &[Extent]) -> Option<Trace> {
        self.cut();
        Some(self.log.take()?.finish(outputs))
    }

    /// Notes a reason why the call's work cannot be replayed.
    pub(in crate::hooks) fn refuse(&mut self, reason: impl FnOnce() -> NotGraphable) {
        if let Some(log) = &mut self.log {
            log.refuse(reason());
        }
    }

    fn is_log_guarded(&self) -> bool {
        self.log.as_ref().is_some_and(|log| log.is_guarded)
    }

    /// Opens the guard again after a hook, if the log needs it.
    #[inline]
    pub(in crate::hooks) fn keep_guard(&mut self) {
        if self.guard.is_none() && self.is_log_guarded() {
            let is_open = self
                .gate
                .permit()
                .is_some_and(|permit| self.context().run(|| self.open(permit)));
            self.log().is_guarded = is_open;
        }
    }

    fn log(&mut self) -> &mut Log {
        self.log.as_mut().expect("the caller has found a log")
    }

    /// Logs what the guard has caught, while the tensors that it points at are still the live ones.
    pub(super) fn catch_up(&mut self) {
        if self.log.is_some()
            && self
                .guard
                .as_ref()
                .is_some_and(|(guard, _)| !guard.is_untouched())
        {
            self.cut();
        }
    }

    /// `launches` is `None` if the work is more than kernels and fills.
    pub(super) fn log_caught(&mut self, launches: Option<&[Launch]>) {
        match (&mut self.log, launches) {
            (None, _) => {}
            (Some(log), Some(launches)) => {
                for launch in launches {
                    log.unhooked_launch(launch);
                }
            }
            (Some(log), None) => log.refuse(NotGraphable::other(
                "a custom operation in another shared library copies or allocates memory",
            )),
        }
    }

    /// Issues earlier work, and says whether work on `stream` belongs in the log.
    fn is_logged(&mut self, stream: Handle) -> bool {
        self.cut();
        if !self.is_own(stream) {
            self.refuse(|| NotGraphable::OtherDevice);
        }
        self.is_own(stream)
    }

    /// # Safety
    /// The operation's pointers are valid, and its function is loaded.
    pub(super) unsafe fn log_operation(&mut self, stream: Handle, operation: Operation) {
        if !self.is_logged(stream) {
            return;
        }
        let (graphs, log) = (
            self.tracer.graphs(),
            self.log.as_mut().expect("there is a log"),
        );
        graphs.forget_if_stale();
        match operation {
            Operation::Launch {
                function,
                config,
                shared_bytes,
                arguments,
            } => {
                // SAFETY: the caller's promise.
                match unsafe {
                    graphs
                        .recorder
                        .functions
                        .check_launch(function, config, shared_bytes)
                } {
                    Some(known) => {
                        // SAFETY: the caller's promise.
                        let values = Vec::from_iter(unsafe { known.values(arguments) }).concat();
                        log.launch(
                            &known.kernel,
                            known.listed,
                            config.shared_memory(shared_bytes),
                            values,
                        );
                    }
                    None => log.refuse(NotGraphable::other(
                        "it launches a kernel that CUDA refuses or does not describe",
                    )),
                }
            }
            Operation::Upload { bytes: 0, .. }
            | Operation::Copy { bytes: 0, .. }
            | Operation::Fill { bytes: 0, .. } => {}
            Operation::Upload { source, .. } if !is_pageable(source) => {
                log.refuse(NotGraphable::Uploads)
            }
            Operation::Upload {
                target,
                source,
                bytes,
            } => {
                // SAFETY: the caller's promise.
                log.upload(target, unsafe { slice::from_raw_parts(source, bytes) })
            }
            Operation::Copy {
                target,
                source,
                bytes,
            } => log.copy(target, source, bytes),
            Operation::Fill {
                target,
                value,
                bytes,
            } => log.fill(target, value, bytes),
        }
    }

    pub(super) fn log_product(
        &mut self,
        product: Option<(Product, Handle)>,
        addresses: [Address; 3],
    ) {
        let Some((product, stream)) = product else {
            return self.refuse(|| {
                NotGraphable::other("it uses cuBLAS with settings that candle does not use")
            });
        };
        if !self.is_logged(stream) {
            return;
        }
        // A matrix with no elements may have no address.
        let [Some(a), Some(b), Some(c)] = addresses.map(|address| self.log().place(address)) else {
            return self
                .refuse(|| NotGraphable::other("it multiplies matrices that have no elements"));
        };
        let places = [a, b, c];
        let bytes = self.with_products(|products| {
            // SAFETY: `with_products` holds a permit.
            unsafe { products.workspace_used(product, addresses) }
        });
        let workspace = self.log().add_workspace(bytes.unwrap_or(0));
        let mut implied = vec![(a.memory, READ), (b.memory, READ), (c.memory, WRITE)];
        let operands = [
            (a, READ),
            (b, READ),
            (c, WRITE),
            (Place::start_of(workspace), WRITE),
        ]
        .map(|(place, access)| Operand {
            place: Some(place),
            access,
            // cuBLAS does not look at where its inputs lie, and a weight can be very large.
            bytes: if access == WRITE {
                self.log().bytes_from(place)
            } else {
                0
            },
        });
        let calls = self.launches_of(operands, |call, addresses| {
            call.with_products(|products| {
                // SAFETY: `with_products` holds a permit.
                let launches =
                    unsafe { products.launches(product, addresses, &mut Default::default()) };
                launches.map(<[_]>::to_vec)
            })
        });
        if calls
            .iter()
            .flat_map(|call| &call.pointers)
            .any(|pointer| pointer.place.memory == workspace)
        {
            implied.push((workspace, WRITE));
        }
        let kind = StepKind::Product(product, places);
        self.log().add_library_step(
            (product, places),
            Step {
                kind,
                calls,
                implied,
            },
        );
    }

    /// Gives `None` unless the log is guarded.
    fn with_products<T>(&mut self, action: impl FnOnce(&mut Products) -> Option<T>) -> Option<T> {
        if !self.is_log_guarded() {
            return None;
        }
        let result = self.tracer.set_up_products().ok().and_then(|products| {
            let _permit = self.gate.permit()?;
            action(products)
        });
        self.give_up_unless(result)
    }

    /// A library's launches can be missed because another thread wants the gate. Then a later call tries again.
    fn give_up_unless<T>(&mut self, result: Option<T>) -> Option<T> {
        if result.is_none() && self.is_log_guarded() {
            if self.gate.is_wanted() {
                self.log().is_guarded = false;
            } else {
                self.refuse(|| {
                    NotGraphable::other("cuBLAS or cuDNN does more for it than launch kernels")
                });
            }
        }
        result
    }

    /// Logs a call of a library that uses only these operands. `settings` tells it from other calls, and `issue` makes
    /// it on `stream` with other addresses.
    pub(in crate::hooks) fn log_library<const N: usize>(
        &mut self,
        describe: impl FnOnce() -> (Handle, [(Address, Access); N]),
        settings: impl Hash,
        issue: impl Fn([Address; N]) -> Status,
    ) {
        if self.log.is_none() {
            return;
        }
        let (stream, operands) = describe();
        if !self.is_logged(stream) {
            return;
        }
        let operands = operands.map(|(address, access)| {
            let place = self.log().place(address);
            let bytes = place.map_or(0, |place| self.log().bytes_from(place));
            Operand {
                place,
                access,
                bytes,
            }
        });
        let calls = self.launches_of(operands, |call, addresses| {
            let _permit = call.gate.permit()?;
            // SAFETY: the stream outlives the call, and the permit is held.
            let (captured, status) =
                unsafe { Capture::of(call.stream.raw(), || issue(addresses)) }.ok()?;
            let device = call.tracer.graphs().stream().device();
            captured
                .launches(&device)
                .ok()?
                .filter(|_| status == SUCCESS)
        });
        for call in &calls {
            self.log().watch_hidden_memory(call);
        }
        let implied = operands
            .iter()
            .filter_map(|one| Some((one.place?.memory, one.access)))
            .collect();
        let step = Step {
            kind: StepKind::Unknown,
            calls,
            implied,
        };
        self.log()
            .add_library_step((settings, operands.map(|one| one.place)), step);
    }

    /// Gives none unless the log is guarded.
    fn launches_of<const N: usize>(
        &mut self,
        operands: [Operand; N],
        mut capture: impl FnMut(&mut Self, [Address; N]) -> Option<Vec<Launch>>,
    ) -> Vec<KernelCall> {
        if !self.is_log_guarded() {
            return Vec::new();
        }
        let request = Request::new(stand_in_bytes(&operands), Life::Library);
        let Ok(stand_in) = self.tracer.heap.grow(request, self.stream) else {
            self.refuse(|| NotGraphable::OutOfMemory);
            return Vec::new();
        };
        let calls = relocate(operands, stand_in, |addresses| capture(self, addresses));
        self.tracer.heap.free([stand_in]);
        self.give_up_unless(calls).unwrap_or_default()
    }
}
