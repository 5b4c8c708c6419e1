//! Buffers of every kind, and those in ordinary device memory.

use std::ffi::{c_char, c_void};
use std::mem;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use cuda_graph::binding::unborrowed;
use cuda_graph::{DeviceBuffer, GrowingBuffer, ManagedBuffer, PinnedBuffer, Source, View, ViewMut};

use crate::handle::{create, destroy, device_of, get, put, raw_bytes, text_of};
use crate::owner::{Owner, cgr_destructor};
use crate::pool::cgr_pool;
use crate::status::{Failure, boundary, cgr_status};
use crate::stream::cgr_stream;

/// Bytes that work can use: device memory, pinned host memory, managed memory, or a step's scratch.
#[derive(Clone)]
pub struct cgr_buffer {
    /// What it stands for as an argument. C may pass it twice to one launch, or use it on two threads, so this
    /// borrows nothing.
    reach: View<'static, u8>,
    /// Whether it is the whole of a growing buffer, whose length is less than its reach.
    grows: bool,
    /// Shared with its slices.
    memory: Arc<RwLock<Memory>>,
}

/// The Rust value that owns a buffer's bytes.
pub(crate) enum Memory {
    Device(DeviceBuffer<u8>),
    Pinned(PinnedBuffer<u8>),
    Managed(ManagedBuffer<u8>),
    Growing(GrowingBuffer<u8>),
    /// The library owns them, as it does a loop's count of turns.
    Lent,
}

impl cgr_buffer {
    pub(crate) fn of(memory: Memory) -> Self {
        // SAFETY: C's host functions take addresses, and `read` keeps copies and fills within the length.
        let reach = unsafe {
            match &memory {
                Memory::Device(buffer) => unborrowed(buffer),
                Memory::Pinned(buffer) => unborrowed(buffer),
                Memory::Managed(buffer) => unborrowed(buffer),
                Memory::Growing(buffer) => unborrowed(buffer),
                Memory::Lent => unreachable!("`lent` makes such a buffer"),
            }
        };
        Self {
            reach,
            grows: matches!(memory, Memory::Growing(_)),
            memory: Arc::new(RwLock::new(memory)),
        }
    }

    pub(crate) fn lent(view: &View<'_, u32>) -> Self {
        Self {
            // SAFETY: as in `of`.
            reach: unsafe { unborrowed(view) },
            grows: false,
            memory: Arc::new(RwLock::new(Memory::Lent)),
        }
    }

    pub(crate) fn memory(&self) -> RwLockReadGuard<'_, Memory> {
        self.memory.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn memory_mut(&self) -> RwLockWriteGuard<'_, Memory> {
        self.memory.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// The bytes that it has now.
    pub(crate) fn read(&self) -> View<'static, u8> {
        match self.grows.then(|| self.memory()).as_deref() {
            // SAFETY: as in `of`.
            Some(Memory::Growing(buffer)) => unsafe { unborrowed(buffer.as_view()) },
            _ => self.reach.clone(),
        }
    }

    pub(crate) fn write(&self) -> ViewMut<'static, u8> {
        // SAFETY: C's host functions take addresses, so no slices can overlap.
        unsafe { self.read().assume_mut() }
    }

    /// All that it can ever hold, for a kernel or foreign work to read.
    pub(crate) fn argument(&self) -> &View<'static, u8> {
        &self.reach
    }

    pub(crate) fn argument_mut(&self) -> ViewMut<'static, u8> {
        // SAFETY: as in `write`.
        unsafe { self.reach.clone().assume_mut() }
    }
}

/// Allocates a buffer with unspecified contents, as an operation on `stream`. It can then be used on
/// any stream.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_alloc(
    pool: *const cgr_pool,
    stream: *const cgr_stream,
    bytes: usize,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let pool = get(pool)?;
            let whole = get(stream)?.shared(|stream| pool.0.alloc(stream, bytes))?;
            Ok(cgr_buffer::of(Memory::Device(whole)))
        })
    }
}

/// Wraps device memory that other code allocated, which must stay valid until `destructor(user)`.
/// That is called once the handle, and every slice, graph and launch that uses it, is gone.
///
/// If `destructor` is null, each use checks that the memory is still allocated, and otherwise gives
/// `CGR_CHECK_FAILED`. The same bytes may be wrapped again, but a part of them may not: use
/// `cgr_buffer_slice`. Other code's accesses are the caller's to order, for example by sharing a stream.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_wrap(
    device: i32,
    address: *mut c_void,
    bytes: usize,
    destructor: cgr_destructor,
    user: *mut c_void,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        let owner = Owner::new(destructor, user);
        create(out, || {
            let (device, address) = (device_of(device)?, address.cast());
            let whole = match destructor {
                Some(_) => DeviceBuffer::from_raw(&device, address, bytes, owner),
                None => DeviceBuffer::from_raw(&device, address, bytes, ()),
            }?;
            Ok(cgr_buffer::of(Memory::Device(whole)))
        })
    }
}

/// Makes a handle to part of a buffer, which keeps the whole alive. Work on parts that do not
/// overlap can run at once.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_slice(
    buffer: *const cgr_buffer,
    offset: usize,
    bytes: usize,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    let slice = |buffer: &cgr_buffer| {
        let whole = buffer.read();
        let has = whole.len();
        if offset > has || bytes > has - offset {
            return Err(Failure::invalid(format!(
                "{bytes} bytes at offset {offset} are out of bounds for a buffer of {has}"
            )));
        }
        Ok(cgr_buffer {
            reach: whole.view(offset..offset + bytes)?,
            grows: false,
            memory: buffer.memory.clone(),
        })
    };
    // SAFETY: the contract.
    unsafe { create(out, || slice(&*get(buffer)?)) }
}

/// Makes a second handle to the same bytes, which is destroyed on its own.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_share(
    buffer: *const cgr_buffer,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { create(out, || Ok(cgr_buffer::clone(&*get(buffer)?))) }
}

/// Gives its address, which never changes. Declare accesses through it with `cgr_use_buffer`.
///
/// A graph's scratch has none yet: pass it with `cgr_arg_buffer`, `cgr_arg_field` or `cgr_foreign_with`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_address(
    buffer: *const cgr_buffer,
    out: *mut *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        let buffer = get(buffer)?;
        let address = buffer.reach.as_raw();
        if address.is_null() && !buffer.reach.is_empty() {
            return Err(Failure::invalid(
                "a graph's scratch has no address while the graph is recorded",
            ));
        }
        put(out, address.cast())
    })
}

/// Gives its size in bytes.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_size(buffer: *const cgr_buffer, out: *mut usize) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { put(out, get(buffer)?.read().len()) })
}

/// Names the whole buffer, for pictures and error messages.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_set_name(
    buffer: *const cgr_buffer,
    name: *const c_char,
) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        let (buffer, name) = unsafe { (get(buffer)?, text_of(name, "name")?) };
        let mut memory = buffer.memory_mut();
        *memory = match mem::replace(&mut *memory, Memory::Lent) {
            Memory::Device(buffer) => Memory::Device(buffer.named(&name)),
            Memory::Pinned(buffer) => Memory::Pinned(buffer.named(&name)),
            Memory::Managed(buffer) => Memory::Managed(buffer.named(&name)),
            Memory::Growing(buffer) => Memory::Growing(buffer.named(&name)),
            Memory::Lent => Memory::Lent,
        };
        Ok(())
    })
}

/// Waits for `stream` and for whatever writes the buffer, and copies it to `host`. `bytes` must be
/// the buffer's size. To download without waiting, `cgr_copy` to a pinned buffer.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_download(
    buffer: *const cgr_buffer,
    stream: *const cgr_stream,
    host: *mut c_void,
    bytes: usize,
) -> cgr_status {
    // SAFETY: the contract. The host's bytes are only written.
    boundary(|| unsafe {
        let buffer = get(buffer)?;
        let (source, host) = (buffer.read(), raw_bytes(host, bytes, "host memory")?);
        get(stream)?.shared(|stream| stream.download_into(&source, &mut *host))
    })
}

/// Destroys the handle. The memory lives on while a slice, a graph or running work uses it.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_destroy(buffer: *mut cgr_buffer) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(buffer) }
}
