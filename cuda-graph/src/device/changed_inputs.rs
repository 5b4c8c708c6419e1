//! Carrying the news that work changed a buffer which it may only read, from the GPU to the next wait.

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use cuda_graph_sys as sys;
use rustc_hash::FxHashMap;

use super::Device;
use crate::error::{Result, bail};
use crate::runtime::{cuda, lock, out};

/// So many arguments have a flag of their own. Any more share the last.
const FLAGS: usize = 1 << 16;

/// A device has one only with `CUDA_GRAPH_CHECK=1`.
pub(super) struct ChangedInputs {
    /// Pinned memory that is never freed. A kernel raises a flag, and the host lowers it.
    flags: &'static [AtomicU32],
    /// What each flag stands for, such as an argument of a kernel, and its index.
    suspects: Mutex<FxHashMap<String, usize>>,
}

impl Device {
    /// The address of the flag that stands for `suspect`.
    pub(crate) fn flag_for(&self, suspect: String) -> Result<usize> {
        let log = self
            .0
            .changed_inputs
            .get_or_try_init(|| ChangedInputs::new(*self))?;
        let mut suspects = lock(&log.suspects);
        let next = suspects.len();
        let index = match suspects.get(&suspect) {
            Some(&known) => known,
            None if next < FLAGS - 1 => *suspects.entry(suspect).or_insert(next),
            None => *suspects
                .entry("an argument of some kernel".into())
                .or_insert(next),
        };
        Ok(log.flags[index].as_ptr().addr())
    }

    /// Fails if any work has been seen to change such a buffer since this was last asked.
    #[inline]
    pub(super) fn report_changed_inputs(&self) -> Result<()> {
        let Some(changed) = self.0.changed_inputs.get() else {
            return Ok(());
        };
        // A reset of the device frees the flags.
        self.context()?;
        changed.report()
    }
}

impl ChangedInputs {
    fn new(device: Device) -> Result<Self> {
        // SAFETY: the output is a valid place. The memory is zeroed before it is lent, and is never freed.
        let flags = device.run_relaxed(|| unsafe {
            let bytes = FLAGS * size_of::<u32>();
            let start: *mut c_void =
                out(|start| cuda!(cudaHostAlloc(start, bytes, sys::cudaHostAllocPortable)))?;
            start.write_bytes(0, bytes);
            Ok(std::slice::from_raw_parts(start.cast(), FLAGS))
        })?;
        Ok(Self {
            flags,
            suspects: Mutex::default(),
        })
    }

    #[cold]
    fn report(&self) -> Result<()> {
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
