//! Defining a library's symbols, and finding its real functions.
//!
//! Each symbol is *hidden*, so it takes the calls of this program or shared library, and of no other. It is also
//! *weak*, so a program that links the real function statically still builds, and then has no such hook.

use std::ffi::c_void;

/// Defines hooks. Each handler is a closure that takes `forward`, which makes the real call with the same
/// arguments. A handler runs inside `unsafe`, and may rely on the contract of the real function.
///
/// It also defines the module `real` with the real functions, and `are_linked`.
macro_rules! hooks {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) => $handler:expr;)*) => {
        #[allow(non_snake_case, clippy::too_many_arguments, reason = "the signatures are CUDA's")]
        pub(super) mod real {
            use super::*;
            $(
                /// # Safety
                /// As CUDA's manual says.
                pub(in crate::hooks) unsafe fn $name($($argument: $type),*) -> Status {
                    type Function = unsafe extern "C" fn($($type),*) -> Status;
                    static REAL: std::sync::LazyLock<Function> = std::sync::LazyLock::new(|| {
                        let address = $crate::hooks::symbols::find(concat!(stringify!($name), "\0"));
                        // SAFETY: the function of this name has this signature.
                        unsafe { std::mem::transmute::<*mut std::ffi::c_void, Function>(address) }
                    });
                    // SAFETY: the caller's promise.
                    unsafe { REAL($($argument),*) }
                }
            )*
        }

        $(
            #[allow(non_snake_case, dead_code, reason = "the name is CUDA's, and some platforms have no hooks")]
            mod $name {
                use super::*;

                /// # Safety
                /// As for the real function.
                unsafe extern "C" fn hook($($argument: $type),*) -> Status {
                    // SAFETY: the caller keeps the real function's contract.
                    unsafe {
                        let forward = move || real::$name($($argument),*);
                        $crate::hooks::symbols::apply($handler, &forward)
                    }
                }

                $crate::hooks::symbols::define!($name, hook);
            }
        )*

        /// Naming each symbol here also makes the linker take all of them.
        pub(super) fn are_linked() -> bool {
            $($name::is_linked())&*
        }
    };
}
pub(super) use hooks;

/// Makes the real call.
pub(super) type Forward<'a> = &'a dyn Fn() -> super::Status;

/// Calls a handler. Passing it through here tells the compiler the type of its parameter.
#[inline(always)]
pub(super) fn apply<T>(handler: impl FnOnce(Forward<'_>) -> T, forward: Forward<'_>) -> T {
    let result = handler(forward);
    super::current::end_hook();
    result
}

pub(super) use platform::{define, find};

#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
mod platform {
    use super::c_void;

    /// Defines the symbol `$name` as a jump to `$hook`, and a function that says whether the linker chose it.
    macro_rules! define {
        ($name:ident, $hook:ident) => {
            #[cfg(target_arch = "x86_64")]
            $crate::hooks::symbols::define!($name, $hook, "jmp");
            #[cfg(target_arch = "aarch64")]
            $crate::hooks::symbols::define!($name, $hook, "b");

            pub(super) fn is_linked() -> bool {
                unsafe extern "C" {
                    #[link_name = stringify!($name)]
                    static CHOSEN: u8;
                    #[link_name = concat!("cuda_graph_hook_", stringify!($name))]
                    static OURS: u8;
                }
                // The compiler would take two names for two addresses.
                std::hint::black_box(&raw const CHOSEN) == &raw const OURS
            }
        };
        ($name:ident, $hook:ident, $jump:literal) => {
            std::arch::global_asm!(
                concat!(".pushsection .text.", stringify!($name), ",\"ax\",%progbits"),
                ".balign 16",
                concat!(".weak ", stringify!($name), ", cuda_graph_hook_", stringify!($name)),
                concat!(".hidden ", stringify!($name), ", cuda_graph_hook_", stringify!($name)),
                concat!(".type ", stringify!($name), ",%function"),
                concat!(stringify!($name), ":"),
                concat!("cuda_graph_hook_", stringify!($name), ":"),
                concat!($jump, " {}"),
                ".popsection",
                sym $hook,
            );
        };
    }
    pub(in crate::hooks) use define;

    /// The real function whose name, with a NUL after it, is `name`. The loader does not see hidden symbols.
    pub(in crate::hooks) fn find(name: &str) -> *mut c_void {
        // SAFETY: the name is a C string.
        let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast()) };
        // Without the hook, the loader would have stopped the program for the same reason.
        assert!(!address.is_null(), "no loaded library defines {name}");
        address
    }
}

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
mod platform {
    use super::c_void;

    macro_rules! define {
        ($name:ident, $hook:ident) => {
            pub(super) fn is_linked() -> bool {
                false
            }
        };
    }
    pub(in crate::hooks) use define;

    pub(in crate::hooks) fn find(_: &str) -> *mut c_void {
        unreachable!("this platform has no hooks")
    }
}
