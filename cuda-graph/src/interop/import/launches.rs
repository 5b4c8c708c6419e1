//! A raw graph's kernel launches, as plain data.

use cuda_graph_sys as sys;

use super::read::read_capture;
use super::translate::{fill_kernel, fill_values};
use crate::device::Device;
use crate::error::{ErrorKind, Result};
use crate::graph::Graph;
use crate::interop::raw_graphs::check_not_null;
use crate::kernel::{Kernel, LaunchConfig};
use crate::raw::ForeignWork;

/// One launch that [`Graph::launches_of_raw`] has read, which [`Queue::launch`](crate::Queue::launch) can issue again.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The kernel. It carries the launch's attributes that `config` cannot hold.
    pub kernel: Kernel,
    /// The grid, the block and the options.
    pub config: LaunchConfig,
    /// The arguments end to end, with no padding, as [`Kernel::packed_args`] takes them.
    pub arguments: Vec<u8>,
}

impl Graph {
    /// Reads the launches of a raw graph of kernels and fills, in an order that its edges allow. Issuing them
    /// one after another does the graph's work. A fill becomes a launch of one of the library's kernels.
    ///
    /// Returns `None` if the graph has other work, or a kernel that
    /// [cannot be imported](Self::import).
    ///
    /// # Safety
    /// `raw` is a live graph of work for `device`, which no other thread uses during the call. Its kernels
    /// stay loaded while anything uses the result.
    pub unsafe fn launches_of_raw(
        device: &Device,
        raw: sys::cudaGraph_t,
    ) -> Result<Option<Vec<Launch>>> {
        check_not_null(raw)?;
        // SAFETY: the caller's promise.
        let nodes = match device.run_relaxed(|| unsafe { read_capture(*device, raw, [0, 0]) }) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            nodes => nodes?,
        };
        let mut launches = Vec::with_capacity(nodes.len());
        for node in nodes {
            launches.push(match &node.work {
                ForeignWork::Kernel(kernel) => Launch {
                    kernel: kernel.function.kernel(*device, kernel.attributes.clone()),
                    config: kernel.config,
                    arguments: node.node.arguments,
                },
                ForeignWork::Fill(rows) => {
                    let (kernel, config) = fill_kernel(*device, rows)?;
                    let arguments = [node.arguments.clone(), fill_values(rows).concat()].concat();
                    Launch {
                        kernel,
                        config,
                        arguments,
                    }
                }
                ForeignWork::Empty => continue,
                _ => return Ok(None),
            });
        }
        Ok(Some(launches))
    }
}
