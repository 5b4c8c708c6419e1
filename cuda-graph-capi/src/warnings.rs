//! What the library has to say where no call can fail.

use std::ffi::{c_char, c_void};
use std::io::Write;
use std::sync::{Arc, Mutex, Once, PoisonError};

use log::{Level, Log, Metadata, Record};

use crate::handle::text_of;
use crate::owner::{Owner, cgr_destructor};
use crate::status::{boundary, c_string, cgr_status};
use crate::wording::in_c;

/// Is given one warning, in UTF-8 text that lasts until it returns. It may run on several threads at once, and
/// must not call CUDA or this library.
pub type cgr_warning_handler = Option<unsafe extern "C" fn(text: *const c_char, user: *mut c_void)>;

struct Handler(unsafe extern "C" fn(*const c_char, *mut c_void), Owner);

// SAFETY: the contract lets any threads call it at once.
unsafe impl Sync for Handler {}

struct Warnings(Mutex<Option<Arc<Handler>>>);

static WARNINGS: Warnings = Warnings(Mutex::new(None));

impl Log for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn
    }

    fn log(&self, record: &Record<'_>) {
        let text = in_c(&record.args().to_string());
        let handler = self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        match handler.as_deref() {
            // SAFETY: the contract of `cgr_set_warning_handler`.
            Some(Handler(handle, owner)) => unsafe {
                handle(c_string(&text).as_ptr(), owner.user())
            },
            None => drop(writeln!(std::io::stderr(), "cuda-graph: {text}")),
        }
    }

    fn flush(&self) {}
}

/// Starts to pass warnings on. The installed library has a copy of `log` to itself, so no other logger is displaced.
pub(crate) fn listen() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        if log::set_logger(&WARNINGS).is_ok() {
            log::set_max_level(Level::Warn.to_level_filter());
        }
    });
}

/// Sends the library's warnings to `handler`, or to stderr again if that is null. They tell of what no status can,
/// such as memory that could not be released. `destructor(user)` follows its last call.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_set_warning_handler(
    handler: cgr_warning_handler,
    destructor: cgr_destructor,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    let owner = unsafe { Owner::new(destructor, user) };
    boundary(|| {
        let new = handler.map(|handler| Arc::new(Handler(handler, owner)));
        // The old one's destructor runs once the lock is free.
        let _old = std::mem::replace(
            &mut *WARNINGS.0.lock().unwrap_or_else(PoisonError::into_inner),
            new,
        );
        Ok(())
    })
}

/// Gives a warning as the library does. It is for bindings to other languages, such as `cuda_graph.hpp`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_warn(text: *const c_char) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        let text = unsafe { text_of(text, "warning") }?;
        listen();
        log::warn!("{text}");
        Ok(())
    })
}
