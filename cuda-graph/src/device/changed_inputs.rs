//! Carrying the news that work changed a buffer which it may only read, from the GPU to the next wait.

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use cuda_graph_sys as sys;
use rustc_hash::FxHashMap;

use super::{Device, Resource};
use crate::error::{Error, Result, bail};
use crate::runtime::{cuda, lock, out};

/// So many arguments have a flag of their own. Any more share the last.
const FLAGS: usize = 1 << 16;
/// So many growing buffers are watched as they grow. Any more keep the length that they had.
const LENGTHS: usize = 1 << 16;

/// The words through which the host and the kernel that watches inputs talk. A device has them only with
/// `CUDA_GRAPH_CHECK=1`.
pub(super) struct ChangedInputs {
    /// Pinned memory that is never freed. A kernel raises a flag, and the host lowers it.
    flags: &'static [AtomicU32],
    /// What each flag stands for, such as an argument of a kernel, and its index.
    suspects: Mutex<FxHashMap<String, usize>>,
    /// The lengths of growing buffers, in the same memory. The host writes them, and the kernel reads them.
    lengths: &'static [AtomicUsize],
    /// The index of each growing buffer's length, by the buffer's address.
    growing: Mutex<FxHashMap<usize, usize>>,
    /// Why some work could not be checked, until a wait has reported it.
    unchecked: Mutex<Option<Error>>,
}

impl Device {
    /// The address of the flag that stands for `suspect`.
    pub(crate) fn flag_for(&self, suspect: String) -> Result<usize> {
        let inputs = self.changed_inputs()?;
        let mut suspects = lock(&inputs.suspects);
        let next = suspects.len();
        let index = match suspects.get(&suspect) {
            Some(&known) => known,
            None if next < FLAGS - 1 => *suspects.entry(suspect).or_insert(next),
            None => *suspects
                .entry("an argument of some kernel".into())
                .or_insert(next),
        };
        Ok(inputs.flags[index].as_ptr().addr())
    }

    /// The address of a word that always holds the length of the growing `buffer`, unless there is no room for one.
    pub(crate) fn length_of(&self, buffer: &Resource) -> Result<Option<usize>> {
        let inputs = self.changed_inputs()?;
        let mut growing = lock(&inputs.growing);
        let next = growing.len();
        if next == LENGTHS && !growing.contains_key(&buffer.address) {
            return Ok(None);
        }
        let length = &inputs.lengths[*growing.entry(buffer.address).or_insert(next)];
        length.store(buffer.usable_and_held().0, Ordering::Release);
        Ok(Some(length.as_ptr().addr()))
    }

    /// Notes that the first `bytes` of the range at `address` have memory. The caller must not hold the range's lock.
    pub(crate) fn note_grown(&self, address: usize, bytes: usize) {
        if let Some(inputs) = self.0.changed_inputs.get()
            && self.context().is_ok()
            && let Some(&index) = lock(&inputs.growing).get(&address)
        {
            inputs.lengths[index].store(bytes, Ordering::Release);
        }
    }

    /// Makes the next wait fail, since `error` kept some work from being checked.
    pub(crate) fn note_unchecked(&self, error: Error) {
        if let Some(inputs) = self.0.changed_inputs.get() {
            lock(&inputs.unchecked).get_or_insert(error);
        }
    }

    fn changed_inputs(&self) -> Result<&ChangedInputs> {
        (self.0.changed_inputs).get_or_try_init(|| ChangedInputs::new(*self))
    }

    /// Fails if any work has been seen to change an input since this was last asked.
    #[inline]
    pub(super) fn report_changed_inputs(&self) -> Result<()> {
        let Some(inputs) = self.0.changed_inputs.get() else {
            return Ok(());
        };
        // A reset of the device frees the flags.
        self.context()?;
        inputs.report()
    }
}

impl ChangedInputs {
    fn new(device: Device) -> Result<Self> {
        // SAFETY: the output is a valid place. The memory is zeroed before it is lent, and is never freed.
        let (flags, lengths) = device.run_relaxed(|| unsafe {
            let flag_bytes = FLAGS * size_of::<u32>();
            let bytes = flag_bytes + LENGTHS * size_of::<usize>();
            let start: *mut c_void =
                out(|start| cuda!(cudaHostAlloc(start, bytes, sys::cudaHostAllocPortable)))?;
            start.write_bytes(0, bytes);
            Ok((
                std::slice::from_raw_parts(start.cast(), FLAGS),
                std::slice::from_raw_parts(start.byte_add(flag_bytes).cast(), LENGTHS),
            ))
        })?;
        Ok(Self {
            flags,
            suspects: Mutex::default(),
            lengths,
            growing: Mutex::default(),
            unchecked: Mutex::default(),
        })
    }

    #[cold]
    fn report(&self) -> Result<()> {
        if let Some(error) = lock(&self.unchecked).take() {
            return Err(error.context("an operation's `&` buffers could not be checked"));
        }
        let suspects = lock(&self.suspects);
        let is_raised = |flag: &AtomicU32| {
            flag.load(Ordering::Relaxed) != 0 && flag.swap(0, Ordering::Relaxed) != 0
        };
        let raised = suspects
            .iter()
            .filter(|&(_, &index)| is_raised(&self.flags[index]));
        let mut raised: Vec<&str> = raised.map(|(suspect, _)| &**suspect).collect();
        raised.sort_unstable();
        match raised[..] {
            [] => Ok(()),
            [one] => bail!(
                Check,
                "{one} was passed as `&`, but was changed; pass it as `&mut`"
            ),
            // A reader that ran beside the writer sees the change too.
            _ => bail!(
                Check,
                "a buffer that was passed as `&` was changed through at least one of: {}. Pass it as `&mut`",
                raised.join("; ")
            ),
        }
    }
}
