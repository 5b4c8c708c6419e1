//! The calls that declare the next operation's arguments and buffers.

use std::ffi::c_void;

use smallvec::SmallVec;

use crate::buffer::cgr_buffer;
use crate::handle::raw_bytes;
use crate::pending::{Argument, Declared, Number, cgr_access, cgr_number};
use crate::queue::{cgr_queue, on_queue};
use crate::status::{Failure, cgr_status};

/// Adds a pointer argument for the next `cgr_launch`. One buffer may be passed more than once.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arg_buffer(
    queue: *mut cgr_queue,
    buffer: *const cgr_buffer,
    access: cgr_access,
) -> cgr_status {
    on_queue(queue, |_, next| {
        // SAFETY: the contract.
        next.arguments
            .push(Argument::Pointer(unsafe { Declared::new(buffer, access) }?));
        Ok(())
    })
}

/// Adds a by-value argument for the next `cgr_launch`, and copies it. Zero a struct's padding, or a
/// manager may take the struct to have changed.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arg_value(
    queue: *mut cgr_queue,
    value: *const c_void,
    bytes: usize,
) -> cgr_status {
    on_queue(queue, |_, next| {
        // SAFETY: the contract.
        let value = unsafe { &*raw_bytes(value, bytes, "value")? };
        next.arguments
            .push(Argument::Value(SmallVec::from_slice(value), Vec::new()));
        Ok(())
    })
}

/// Adds a number for the next `cgr_launch`, as `cgr_arg_value` does. The launch then refuses an integer for a float,
/// and a float for an integer, if the kernel's PTX declares the parameter's type.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arg_number(
    queue: *mut cgr_queue,
    value: *const c_void,
    bytes: usize,
    kind: cgr_number,
) -> cgr_status {
    on_queue(queue, |_, next| {
        // SAFETY: the contract.
        let number = Number::new(unsafe { &*raw_bytes(value, bytes, "value")? }, kind)?;
        next.arguments.push(Argument::Number(number));
        Ok(())
    })
}

/// Puts a buffer's address into the struct or the array that `cgr_arg_value` has just added, at `offset` bytes.
/// The buffer is ordered, kept alive and rebound like any other argument, and may be scratch.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arg_field(
    queue: *mut cgr_queue,
    offset: usize,
    buffer: *const cgr_buffer,
    access: cgr_access,
) -> cgr_status {
    on_queue(queue, |_, next| {
        let Some(Argument::Value(_, fields)) = next.arguments.last_mut() else {
            return Err(Failure::invalid(
                "cgr_arg_field must follow the cgr_arg_value of its struct",
            ));
        };
        // SAFETY: the contract.
        fields.push((offset, unsafe { Declared::new(buffer, access) }?));
        Ok(())
    })
}

/// Declares a buffer that the next `cgr_launch`, `cgr_foreign` or `cgr_host` reaches by its address. It fills no
/// parameter, but is kept alive and ordered like an argument.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_use_buffer(
    queue: *mut cgr_queue,
    buffer: *const cgr_buffer,
    access: cgr_access,
) -> cgr_status {
    on_queue(queue, |_, next| {
        // SAFETY: the contract.
        next.arguments
            .push(Argument::Use(unsafe { Declared::new(buffer, access) }?));
        Ok(())
    })
}
