//! The traits that each type must have or lack, such as which types may cross threads.
//!
//! The programs in `misuse/` must not compile, which `xtask/tests/compile_fail.rs` checks.

use cuda_graph::*;
use impls::impls;

macro_rules! assert_each {
    ($expected:literal, $bound:path: $($type:ty),+ $(,)?) => {$(
        assert_eq!(impls!($type: $bound), $expected, stringify!($type: $bound));
    )+};
}

trait Shareable: Send + Sync {}
impl<T: Send + Sync> Shareable for T {}

#[test]
fn resources_and_errors_cross_threads() {
    assert_each!(true, Shareable:
        Device, Stream, StreamPool, Event, Completion, MemoryPool, Arena, DeviceBuffer<f32>,
        PinnedBuffer<f32>, View<'_, f32>, ViewMut<'_, f32>, ReadGuard<'_, f32>, WriteGuard<'_, f32>,
        Module, Kernel, Graph, GraphExec, GraphManager<String>, NodeId, Error,
    );
}

#[test]
fn futures_can_be_spawned() {
    fn is_sendable<F: Future + Send>(_: fn(&'static mut PinnedBuffer<u8>) -> F) {}
    is_sendable(|pinned| pinned.read_async());
    is_sendable(|pinned| pinned.write_async());
    assert_each!(true, Unpin: Completion);
}

#[test]
fn what_belongs_to_a_thread_stays_on_it() {
    assert_each!(false, Send: CaptureSession<'_>, Queue<'_>, BorrowedStream<'_>);
    assert_each!(false, Sync: CaptureSession<'_>, Queue<'_>, BorrowedStream<'_>);
}

#[test]
fn a_handle_that_can_write_is_unique() {
    assert_each!(false, Clone:
        DeviceBuffer<u8>, PinnedBuffer<u8>, ViewMut<'_, u8>, WriteGuard<'_, u8>, ArgList<'_>, Stream,
    );
    assert_each!(false, Target<u8>: View<'_, u8>, &DeviceBuffer<u8>);
    assert_each!(false, std::ops::DerefMut: ReadGuard<'_, u8>);
}

#[test]
fn element_types_must_agree() {
    assert_each!(true, Target<u32>: DeviceBuffer<u32>, PinnedBuffer<u32>, ViewMut<'_, u32>);
    assert_each!(false, Source<f32>: DeviceBuffer<u32>, PinnedBuffer<u32>, View<'_, u32>);
}

#[test]
fn elements_are_valid_whatever_bytes_the_device_writes() {
    assert_each!(false, Operand:
        &DeviceBuffer<bool>, &PinnedBuffer<char>, &DeviceBuffer<String>, &DeviceBuffer<&'static u8>,
    );
}

#[test]
fn host_addresses_and_padding_are_not_kernel_arguments() {
    assert_each!(true, KernelArg: u32, [f32; 4], &DeviceBuffer<u8>, &mut PinnedBuffer<u8>);
    assert_each!(false, KernelArg:
        &u32, &[u8], Vec<u8>, &str, *mut u8, (u8, u32), DeviceBuffer<u8>, &ReadGuard<'_, u8>,
    );
}
