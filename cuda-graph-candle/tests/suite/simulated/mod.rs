//! Real candle on the simulator.
//!
//! `cargo xtask candle` links the tests against libraries that have NVIDIA's names and no code. This folder gives
//! their functions bodies, which call the simulated runtime, and gives some of candle's f32 kernels twins.

mod driver;
mod libraries;
mod twins;

use std::sync::Once;

/// Does nothing on a GPU.
pub fn install() {
    static ONCE: Once = Once::new();
    if cuda_graph_sim::is_simulated() {
        ONCE.call_once(|| {
            // The wrappers leave a node as it is when a new tensor has the last one's address.
            cuda_graph_sim::allow_reused_addresses();
            driver::install();
            libraries::install();
            twins::install();
        });
    }
}

/// Defines `install`, which gives each function its body. A body runs inside `unsafe`, and gives the status.
macro_rules! bodies {
    ($($name:ident($($argument:tt: $type:ty),*) => $body:expr;)*) => {
        pub fn install() {$({
            #[allow(unused_unsafe, clippy::too_many_arguments, reason = "the signatures are CUDA's")]
            unsafe extern "C" fn body($($argument: $type),*) -> u32 {
                // SAFETY: the caller keeps the real function's contract, which covers the simulator's.
                unsafe { $body }
            }
            super::set_body(concat!("simulated_", stringify!($name), "\0"), body as *const ());
        })*}
    };
}
use bodies;

fn set_body(variable: &str, body: *const ()) {
    // SAFETY: the name is a C string. A variable of that name holds a pointer to a function.
    unsafe {
        let place = libc::dlsym(libc::RTLD_DEFAULT, variable.as_ptr().cast());
        assert!(
            !place.is_null(),
            "with no GPU, run these tests with `cargo xtask candle`"
        );
        place.cast::<*const ()>().write(body);
    }
}

/// # Safety
/// `place` is valid for writes.
unsafe fn give<T>(place: *mut T, value: T) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { place.write(value) };
    0
}
