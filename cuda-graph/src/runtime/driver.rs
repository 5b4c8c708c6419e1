//! The driver's functions, for what the runtime cannot do, or does more slowly. Nothing links the
//! driver, so they are asked of the runtime, all at once, when the first is needed.

use std::ffi::{CStr, c_void};
use std::{mem, ptr};

use cuda_graph_sys::driver as types;
use once_cell::sync::OnceCell;

use super::{cuda, out};
use crate::error::{Error, ErrorKind, Result};

macro_rules! table {
    ($($name:ident: $type:ident,)*) => {
        /// A function that this driver lacks is `None`.
        #[allow(non_snake_case)]
        pub(crate) struct DriverTable {
            $(pub(crate) $name: types::$type,)*
        }

        fn look_up_all() -> Result<DriverTable> {
            Ok(DriverTable {$(
                $name: {
                    let name = concat!(stringify!($name), "\0");
                    let function = look_up(name, stringify!($type))?;
                    // SAFETY: it is null, or has the signature of the version that was asked for.
                    unsafe { mem::transmute::<*mut c_void, types::$type>(function) }
                },
            )*})
        }
    };
}

table! {
    cuCtxGetCurrent: PFN_cuCtxGetCurrent_v4000,
    cuCtxGetId: PFN_cuCtxGetId_v12000,
    cuCtxSetCurrent: PFN_cuCtxSetCurrent_v4000,
    cuDeviceGetAttribute: PFN_cuDeviceGetAttribute_v2000,
    cuDevicePrimaryCtxRetain: PFN_cuDevicePrimaryCtxRetain_v7000,
    cuFuncGetAttribute: PFN_cuFuncGetAttribute_v2020,
    cuFuncGetName: PFN_cuFuncGetName_v12030,
    cuFuncGetParamInfo: PFN_cuFuncGetParamInfo_v12040,
    cuFuncSetAttribute: PFN_cuFuncSetAttribute_v9000,
    cuGraphAddKernelNode: PFN_cuGraphAddKernelNode_v12000,
    cuGraphExecKernelNodeSetParams: PFN_cuGraphExecKernelNodeSetParams_v12000,
    cuGraphKernelNodeGetParams: PFN_cuGraphKernelNodeGetParams_v12000,
    cuGraphLaunch: PFN_cuGraphLaunch_v10000,
    cuKernelGetFunction: PFN_cuKernelGetFunction_v12000,
    cuLaunchKernelEx: PFN_cuLaunchKernelEx_v11060,
    cuMemAddressFree: PFN_cuMemAddressFree_v10020,
    cuMemAddressReserve: PFN_cuMemAddressReserve_v10020,
    cuMemCreate: PFN_cuMemCreate_v10020,
    cuMemGetAllocationGranularity: PFN_cuMemGetAllocationGranularity_v10020,
    cuMemMap: PFN_cuMemMap_v10020,
    cuMemRelease: PFN_cuMemRelease_v10020,
    cuMemSetAccess: PFN_cuMemSetAccess_v10020,
    cuMemUnmap: PFN_cuMemUnmap_v10020,
    cuPointerGetAttributes: PFN_cuPointerGetAttributes_v7000,
    cuStreamGetCtx: PFN_cuStreamGetCtx_v9020,
}

/// Calls a function of the driver and checks its status. The caller supplies the `unsafe`.
///
/// A call that only saves time names the runtime's function after `as`. Errors and test equipment see that name.
macro_rules! driver {
    ($name:ident($($arg:expr),* $(,)?) as $usual:ident) => {
        $crate::runtime::driver_table().and_then(|table| match table.$name {
            Some(function) => {
                let code = cuda_graph_sys::driver::in_place_of(stringify!($usual), || function($($arg),*));
                $crate::runtime::status_to_result(stringify!($usual), code)
            }
            None => $crate::runtime::driver_status_to_result(stringify!($name), None),
        })
    };
    ($name:ident($($arg:expr),* $(,)?)) => {
        $crate::runtime::driver_table().and_then(|table| {
            let status = table.$name.map(|function| function($($arg),*));
            $crate::runtime::driver_status_to_result(stringify!($name), status)
        })
    };
}
pub(crate) use driver;

#[inline]
pub(crate) fn driver_table() -> Result<&'static DriverTable> {
    static TABLE: OnceCell<DriverTable> = OnceCell::new();
    TABLE.get_or_try_init(look_up_all)
}

/// `status` is `None` if the driver lacks the function.
#[inline]
pub(crate) fn driver_status_to_result(
    call: &'static str,
    status: Option<types::CUresult>,
) -> Result<()> {
    match status {
        Some(types::CUresult::CUDA_SUCCESS) => Ok(()),
        _ => Err(failure(call, status)),
    }
}

#[cold]
fn failure(call: &'static str, status: Option<types::CUresult>) -> Error {
    match status {
        // The driver and the runtime give the same number to the same error.
        Some(status) => Error::from_cuda(call, status.0 as _),
        None => Error::new(
            ErrorKind::Unsupported,
            format!("the driver has no {call}; update it"),
        ),
    }
}

/// `name` ends in a NUL, and `signature` in the version that fixed it, as in `_v12030`.
pub(super) fn look_up(name: &str, signature: &str) -> Result<*mut c_void> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).expect("the table ends it in a NUL");
    let version = signature
        .rsplit_once("_v")
        .and_then(|end| end.1.parse().ok());
    let version = version.expect("the type's name ends in a version");
    // SAFETY: the name is a C string, the output is a valid place, and the status is optional.
    out(|function| unsafe {
        cuda!(cudaGetDriverEntryPointByVersion(
            name.as_ptr(),
            function,
            version,
            0,
            ptr::null_mut()
        ))
    })
}
