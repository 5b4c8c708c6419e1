//! A kernel that other code loaded, as the driver describes it.

use std::ffi::CStr;
use std::ops::Range;

use cuda_graph_sys::cudaError_t;
use cuda_graph_sys::driver::{CUfunction, CUfunction_attribute};

use super::kernel::parameter_layout;
use crate::error::Result;
use crate::runtime::{driver, out};

#[derive(PartialEq, Eq)]
pub(crate) struct DriverFunction {
    /// The address of the driver's `CUfunction`.
    pub(crate) handle: usize,
    pub(crate) name: String,
    /// Where each parameter lies when the arguments are packed into one block.
    pub(crate) parameters: Vec<Range<usize>>,
}

impl DriverFunction {
    /// # Safety
    /// `function` is loaded.
    pub(crate) unsafe fn of(function: CUfunction) -> Result<Self> {
        // SAFETY: the caller's promise; the outputs are valid places.
        unsafe {
            Ok(Self {
                handle: function.addr(),
                name: Self::name_of(function)?,
                parameters: parameter_layout(|index, offset, bytes| {
                    driver!(cuFuncGetParamInfo(function, index, offset, bytes))
                })?,
            })
        }
    }

    /// # Safety
    /// `function` is loaded.
    pub(crate) unsafe fn name_of(function: CUfunction) -> Result<String> {
        // SAFETY: the caller's promise; the output is a valid place. The name is a C string that the driver owns.
        let name = unsafe { CStr::from_ptr(out(|name| driver!(cuFuncGetName(name, function)))?) };
        Ok(name.to_string_lossy().into_owned())
    }

    /// Makes a `call` that gives `function` so many bytes of dynamic shared memory, and raises the function's limit if
    /// that is in the way. Code that sets the limit before each launch leaves it at what the last launch needed.
    ///
    /// # Safety
    /// `function` is loaded.
    #[inline]
    pub(crate) unsafe fn with_shared_memory<T>(
        function: CUfunction,
        bytes: u32,
        mut call: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        match call() {
            // SAFETY: the caller's promise; the output is a valid place.
            Err(error) if bytes > 0 && error.is(cudaError_t::cudaErrorInvalidValue) => unsafe {
                let allowed: i32 =
                    out(|value| driver!(cuFuncGetAttribute(value, limit, function)))?;
                if bytes <= allowed as u32 {
                    return Err(error);
                }
                driver!(cuFuncSetAttribute(function, limit, bytes as i32))?;
                call()
            },
            result => result,
        }
    }
}
