//! Naming a step's operations.

use std::ffi::c_char;

use cuda_graph::binding::{node_from_number, node_to_number};

use crate::handle::{put, slice_of, text_of};
use crate::queue::{cgr_queue, last_node, on_queue};
use crate::status::cgr_status;

/// Names one operation of one graph, for the setters of that graph's execs. It is 0 where there is no graph.
pub type cgr_node = u64;

/// Gives the queue's latest operation.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_last_node(queue: *mut cgr_queue, out: *mut cgr_node) -> cgr_status {
    // SAFETY: the contract.
    last_node(queue, |node| unsafe { put(out, node_to_number(node)?) })
}

/// Makes the next operation wait for these too, for an order that the buffers do not show.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_next_after(
    queue: *mut cgr_queue,
    nodes: *const cgr_node,
    count: usize,
) -> cgr_status {
    on_queue(queue, |queue, _| {
        // SAFETY: the contract.
        let nodes = unsafe { slice_of(nodes, count, "array of nodes") }?;
        queue.after(
            &nodes
                .iter()
                .copied()
                .map(node_from_number)
                .collect::<Vec<_>>(),
        );
        Ok(())
    })
}

/// Labels the next operation, for pictures, profiles and error messages.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_next_label(queue: *mut cgr_queue, label: *const c_char) -> cgr_status {
    on_queue(queue, |queue, _| {
        // SAFETY: the contract.
        queue.label(&unsafe { text_of(label, "label") }?);
        Ok(())
    })
}
