//! Pools that another process can map.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cuda_graph_sys::{self as sys, cudaMemAllocationHandleType as HandleType};

use super::driver_pool::DriverPool;
use super::{DeviceBuffer, MemoryPool, byte_len, sealed::Memory};
use crate::device::{Device, Point, Resource, UserValue};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::runtime::{cuda, lock, out};
use crate::track::Access;

const DESCRIPTOR: HandleType = HandleType::cudaMemHandleTypePosixFileDescriptor;

/// A ticket is this, the buffer's size in eight little-endian bytes, and the 64 bytes that CUDA exports.
const TICKET_START: &[u8; 8] = b"cugraph1";

/// By raw handle or address, how many imports there are. Importing a thing again gives the same one, and CUDA
/// does not count how often.
static IMPORTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// What a shareable pool has given to other processes.
pub(super) struct Sharing {
    descriptor: OwnedFd,
    /// By ticket, a share of the buffer's memory for each time that it was exported.
    exports: Mutex<BTreeMap<Vec<u8>, Vec<Arc<Resource>>>>,
}

impl MemoryPool {
    /// Returns a file descriptor through which another process can map this pool, as an
    /// [`ImportedPool`].
    ///
    /// Send the descriptor over a Unix socket, or make it a child's standard input. Any process
    /// that has it can read and write all of the pool's memory.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless the pool is
    /// [shareable](crate::PoolOptions::shareable).
    #[doc(alias = "cudaMemPoolExportToShareableHandle")]
    pub fn export(&self) -> Result<OwnedFd> {
        self.sharing()?.descriptor.try_clone().map_err(Error::other)
    }

    /// Waits for the work on one of this pool's buffers, and returns a *ticket*: bytes with which
    /// the other process can [map the buffer](ImportedPool::buffer).
    ///
    /// The pool then keeps the buffer's memory alive for that process, even if the buffer is
    /// dropped, until you call [`end_export`](Self::end_export) or drop the pool.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the buffer is empty, or was not
    /// allocated from this pool.
    #[doc(alias = "cudaMemPoolExportPointer")]
    pub fn export_buffer<T: Pod>(&self, buffer: &DeviceBuffer<T>) -> Result<Vec<u8>> {
        let sharing = self.sharing()?;
        let (device, region) = (self.device(), buffer.region());
        let Some(resource) = region
            .resource()
            .filter(|one| one.pool() == Some(self.id()))
        else {
            bail!(
                InvalidArgument,
                "the buffer is empty, or was not allocated from this pool"
            );
        };
        let work = device.run(|| device.work_before_host(resource, Access::Write))?;
        let exported: sys::cudaMemPoolPtrExportData = device.run_relaxed(|| {
            Point::wait_all(&work)?;
            // SAFETY: the address is that of a live allocation, and the output is a valid place.
            out(|data| unsafe {
                cuda!(cudaMemPoolExportPointer(
                    data,
                    resource.address as *mut c_void
                ))
            })
        })?;
        let bytes = (resource.bytes as u64).to_le_bytes();
        let ticket = [TICKET_START, &bytes, &exported.reserved[..]].concat();
        let mut exports = lock(&sharing.exports);
        let shares = exports.entry(ticket.clone()).or_default();
        shares.push(resource.clone());
        Ok(ticket)
    }

    /// Says that the other process has released its mapping of the buffer that `ticket` stands
    /// for. The memory can be reused once this has been called for each time that the buffer was
    /// [exported](Self::export_buffer), and the buffer has been dropped.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the ticket is not of this pool, or its export
    /// has already ended.
    pub fn end_export(&self, ticket: &[u8]) -> Result<()> {
        let mut exports = lock(&self.sharing()?.exports);
        let Some(share) = exports.get_mut(ticket).and_then(Vec::pop) else {
            bail!(
                NotFound,
                "the ticket is not of this pool, or its export has already ended"
            );
        };
        if exports[ticket].is_empty() {
            exports.remove(ticket);
        }
        // Freeing the memory can run users' destructors, so that waits until the lock is given up.
        drop(exports);
        drop(share);
        Ok(())
    }

    fn sharing(&self) -> Result<&Sharing> {
        self.device().usable()?;
        match &self.0.descriptor {
            Some(sharing) => Ok(sharing),
            None => bail!(
                InvalidArgument,
                "the pool was not made with PoolOptions::shareable"
            ),
        }
    }
}

impl DriverPool {
    /// Exports a shareable pool. CUDA exports none of its buffers until that has been done.
    pub(super) fn export(&self) -> Result<Sharing> {
        let (pool, mut raw) = (self.raw().unwrap_or_default(), -1);
        // SAFETY: the pool is ours, and the output takes a new descriptor, which is then ours too.
        let inheritable = self.device.run_relaxed(|| unsafe {
            cuda!(cudaMemPoolExportToShareableHandle(
                (&raw mut raw).cast(),
                pool,
                DESCRIPTOR,
                0
            ))?;
            Ok(OwnedFd::from_raw_fd(raw))
        })?;
        // Every child process would inherit CUDA's descriptor, and none inherits a duplicate.
        Ok(Sharing {
            descriptor: inheritable.try_clone().map_err(Error::other)?,
            exports: Mutex::default(),
        })
    }
}

/// Another process's [`MemoryPool`], whose buffers this process can map.
///
/// Within this process, a mapped buffer is ordered and kept alive like any other. The library cannot
/// order the work of two processes: they must tell each other when they have finished with the
/// buffer.
///
/// ```no_run
/// # use cuda_graph::{prelude::*, ImportedPool};
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// # let ticket: Vec<u8> = Vec::new();
/// // SAFETY: the parent gave us its pool as our input. It keeps its weights, unchanged, until we have exited.
/// let weights = unsafe { ImportedPool::new(&device, std::io::stdin())?.buffer::<f32>(&ticket) }?;
/// println!("{:?}", stream.download(&weights.view(..4)?)?);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "IPC")]
pub struct ImportedPool(Device, Arc<UserValue<Import>>);

/// One import of a pool, or of an allocation from it.
struct Import {
    device: Device,
    raw: usize,
    /// For an allocation, its pool.
    pool: Option<ImportedPool>,
}

impl Import {
    fn new(
        device: Device,
        pool: Option<ImportedPool>,
        import: impl FnOnce() -> Result<usize>,
    ) -> Result<Self> {
        device
            .run_relaxed(|| {
                let mut imports = lock(&IMPORTS);
                let raw = import()?;
                *imports.entry(raw).or_default() += 1;
                Ok(raw)
            })
            .map(|raw| Self { device, raw, pool })
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let mut imports = lock(&IMPORTS);
        if let Some(others @ 1..) = imports.remove(&self.raw).map(|count| count - 1) {
            imports.insert(self.raw, others);
            return;
        }
        // SAFETY: this was the last import, and each was dropped only after its work had finished.
        self.device.release("imported memory", || unsafe {
            match self.pool {
                Some(_) => cuda!(cudaFree(self.raw as *mut c_void)),
                None => cuda!(cudaMemPoolDestroy(self.raw as sys::cudaMemPool_t)),
            }
        });
    }
}

impl ImportedPool {
    /// Opens the pool that `descriptor` refers to. The caller still owns the descriptor.
    ///
    /// # Safety
    /// Another process [exported](MemoryPool::export) it, from a pool on the GPU that is `device` here.
    #[doc(alias = "cudaMemPoolImportFromShareableHandle")]
    pub unsafe fn new(device: &Device, descriptor: impl AsFd) -> Result<Self> {
        // CUDA takes descriptor 0 for a null pointer, and a duplicate never has that number.
        let duplicate = descriptor
            .as_fd()
            .try_clone_to_owned()
            .map_err(Error::other)?;
        let descriptor = duplicate.as_raw_fd() as usize as *mut c_void;
        // SAFETY: the caller's promise; the output is a valid place.
        let import = |pool: &mut _| unsafe {
            cuda!(cudaMemPoolImportFromShareableHandle(
                pool, descriptor, DESCRIPTOR, 0
            ))
        };
        let pool = Import::new(*device, None, || {
            out(import).map(|pool: sys::cudaMemPool_t| pool as usize)
        })?;
        Ok(Self(*device, Arc::new(UserValue::new(*device, pool))))
    }

    /// Maps the buffer that `ticket`, from [`MemoryPool::export_buffer`], stands for.
    ///
    /// The mapping is released once the buffer is dropped, no graph uses it, and its work has
    /// finished. To be sure of that, [synchronize](Device::synchronize) and then
    /// [collect](Device::collect).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the ticket is malformed, or the
    /// buffer is not a whole number of elements of `T`.
    ///
    /// # Safety
    /// [`export_buffer`](MemoryPool::export_buffer) of this pool made the ticket, and that process does not
    /// [end the export](MemoryPool::end_export) until this buffer is released. The caller orders that process's
    /// accesses with this one's.
    #[doc(alias = "cudaMemPoolImportPointer")]
    pub unsafe fn buffer<T: Pod>(&self, ticket: &[u8]) -> Result<DeviceBuffer<T>> {
        let (bytes, mut exported) = parse(ticket).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidArgument,
                "the ticket is not one that export_buffer made, or is cut short",
            )
        })?;
        if !bytes.is_multiple_of(byte_len::<T>(1)?) {
            bail!(
                InvalidArgument,
                "the buffer's {bytes} bytes are not a whole number of {}",
                std::any::type_name::<T>()
            );
        }
        let (device, pool) = (self.0, self.1.get().raw as sys::cudaMemPool_t);
        // SAFETY: the caller's promise; the output is a valid place.
        let import = |address: &mut _| unsafe {
            cuda!(cudaMemPoolImportPointer(address, pool, &mut exported))
        };
        let import = Import::new(device, Some(self.clone()), || {
            out(import).map(|address: *mut c_void| address as usize)
        })?;
        let (address, len) = (import.raw as *mut T, bytes / size_of::<T>());
        // SAFETY: the import keeps the memory mapped, and the caller orders the other process's accesses.
        unsafe { DeviceBuffer::from_raw(&device, address, len, import) }
    }

    /// The device that the pool's memory is on.
    pub fn device(&self) -> Device {
        self.0
    }
}

fn parse(ticket: &[u8]) -> Option<(usize, sys::cudaMemPoolPtrExportData)> {
    let (bytes, exported) = ticket.strip_prefix(TICKET_START)?.split_first_chunk()?;
    let exported = sys::cudaMemPoolPtrExportData {
        reserved: exported.try_into().ok()?,
    };
    Some((u64::from_le_bytes(*bytes).try_into().ok()?, exported))
}

debug_as!(ImportedPool, |this| device: this.0);
