//! A kernel that other code loaded, as the driver describes it.

use std::ffi::CStr;
use std::ops::Range;

use cuda_graph_sys::driver::CUfunction;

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
}
