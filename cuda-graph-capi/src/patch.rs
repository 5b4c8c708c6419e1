//! Changing an exec in place.

use std::ffi::c_void;
use std::ptr;

use cuda_graph::binding::{self, node_from_number};
use cuda_graph::{LaunchConfig, Refusal};

use crate::buffer::cgr_buffer;
use crate::exec::cgr_exec;
use crate::graph::cgr_graph;
use crate::handle::{get, raw_bytes, slice_of};
use crate::node::cgr_node;
use crate::pending::{Declared, Number, cgr_access, cgr_number, struct_with, writes};
use crate::status::{boundary, cgr_status};

/// Replaces a kernel's argument number `index`, counted from 0, with a value of the same size. The value must hold
/// no buffer's address.
///
/// This and the other setters affect later launches only. One that gives `CGR_REFUSED` changes nothing: a new
/// buffer must be of the same kind of memory, and share no data with work that the graph leaves unordered.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_set_value(
    exec: *const cgr_exec,
    node: cgr_node,
    index: usize,
    value: *const c_void,
    bytes: usize,
) -> cgr_status {
    let (offsets, buffers, accesses) = (ptr::null(), ptr::null(), ptr::null());
    // SAFETY: the contract.
    unsafe {
        cgr_exec_set_struct(
            exec, node, index, value, bytes, offsets, buffers, accesses, 0,
        )
    }
}

/// The same for a number, whose kind is checked as that of `cgr_arg_number` is.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_set_number(
    exec: *const cgr_exec,
    node: cgr_node,
    index: usize,
    value: *const c_void,
    bytes: usize,
    kind: cgr_number,
) -> cgr_status {
    // SAFETY: the contract, by which the kernel still keeps to what was declared.
    boundary(|| unsafe {
        let (exec, node) = (get(exec)?, node_from_number(node));
        let set = match Number::new(&*raw_bytes(value, bytes, "value")?, kind)? {
            Number::U32(value) => exec.0.set_arg(node, index, value),
            Number::U64(value) => exec.0.set_arg(node, index, value),
            Number::F32(value) => exec.0.set_arg(node, index, value),
            Number::F64(value) => exec.0.set_arg(node, index, value),
        };
        Ok(set?)
    })
}

/// The same for a struct that holds `count` buffers. The three arrays give what `cgr_arg_field` takes for each.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_set_struct(
    exec: *const cgr_exec,
    node: cgr_node,
    index: usize,
    value: *const c_void,
    bytes: usize,
    offsets: *const usize,
    buffers: *const *const cgr_buffer,
    accesses: *const cgr_access,
    count: usize,
) -> cgr_status {
    // SAFETY: the contract, by which the kernel still keeps to what was declared.
    boundary(|| unsafe {
        let offsets = slice_of(offsets, count, "array of offsets")?
            .iter()
            .copied();
        let fields = Declared::of_arrays(buffers, accesses, count)?;
        let value = struct_with(&*raw_bytes(value, bytes, "value")?, offsets.zip(&fields))?;
        Ok(get(exec)?
            .0
            .set_arg(node_from_number(node), index, &value)?)
    })
}

/// Replaces a kernel's argument number `index` with a buffer.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_set_buffer(
    exec: *const cgr_exec,
    node: cgr_node,
    index: usize,
    buffer: *const cgr_buffer,
    access: cgr_access,
) -> cgr_status {
    // SAFETY: as above.
    boundary(|| unsafe {
        let (exec, node, buffer) = (get(exec)?, node_from_number(node), get(buffer)?);
        let set = if writes(access)? {
            exec.0.set_arg(node, index, buffer.argument_mut())
        } else {
            exec.0.set_arg(node, index, buffer.argument())
        };
        Ok(set?)
    })
}

/// Replaces a kernel's grid, block and shared memory.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_set_shape(
    exec: *const cgr_exec,
    node: cgr_node,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
) -> cgr_status {
    let shape = LaunchConfig::new([grid_x, grid_y, grid_z], [block_x, block_y, block_z])
        .shared_memory(shared_bytes);
    // SAFETY: as above.
    boundary(|| unsafe {
        Ok(binding::set_shape(
            &get(exec)?.0,
            node_from_number(node),
            shape,
        )?)
    })
}

/// Replaces the target and the source of a copy or an upload.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_set_copy(
    exec: *const cgr_exec,
    node: cgr_node,
    target: *const cgr_buffer,
    source: *const cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        let (mut target, source) = (get(target)?.write(), get(source)?.read());
        Ok(get(exec)?
            .0
            .set_copy(node_from_number(node), &source, &mut target)?)
    })
}

/// Replaces the target and the element of a fill.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_set_fill(
    exec: *const cgr_exec,
    node: cgr_node,
    target: *const cgr_buffer,
    element: *const c_void,
    element_bytes: usize,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        let (target, element) = (
            get(target)?.write(),
            &*raw_bytes(element, element_bytes, "element")?,
        );
        Ok(binding::set_fill(
            &get(exec)?.0,
            node_from_number(node),
            &target,
            element,
        )?)
    })
}

/// Replaces a child with a graph of the same shape.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_set_child(
    exec: *const cgr_exec,
    node: cgr_node,
    graph: *const cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        Ok(get(exec)?
            .0
            .set_child(node_from_number(node), &get(graph)?.graph)?)
    })
}

/// Turns a kernel, a copy or a fill off if `enabled` is 0, and otherwise on. It keeps its edges and its buffers.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_set_enabled(
    exec: *const cgr_exec,
    node: cgr_node,
    enabled: i32,
) -> cgr_status {
    // SAFETY: the contract, by which the other kernels still keep to what was declared.
    boundary(|| unsafe {
        let (exec, node, enabled) = (get(exec)?, node_from_number(node), enabled != 0);
        match exec.0.set_enabled(node, enabled) {
            Err(error) if error.refusal() == Some(Refusal::NodeKind) => {
                Ok(exec.0.set_kernel_enabled(node, enabled)?)
            }
            result => Ok(result?),
        }
    })
}

/// Makes later launches use `replacement` wherever they used `buffer`, so that new data needs no copy. Both are
/// whole buffers of one size. With `CGR_READ`, it is an error if the exec writes `buffer`. One that
/// `cgr_use_buffer` declared cannot be rebound.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_rebind(
    exec: *const cgr_exec,
    buffer: *const cgr_buffer,
    replacement: *const cgr_buffer,
    access: cgr_access,
) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        let (exec, old, new) = unsafe { (get(exec)?, get(buffer)?, get(replacement)?) };
        let rebound = if writes(access)? {
            exec.0.rebind(&old.write(), &mut new.write())
        } else {
            exec.0.rebind_input(&old.read(), &new.read())
        };
        Ok(rebound?)
    })
}

/// Makes later launches use each of two such buffers wherever they used the other.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_swap(
    exec: *const cgr_exec,
    a: *const cgr_buffer,
    b: *const cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        Ok(get(exec)?
            .0
            .swap(&mut get(a)?.write(), &mut get(b)?.write())?)
    })
}
