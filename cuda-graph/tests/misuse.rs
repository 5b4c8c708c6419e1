//! Misuse that must not compile, and which types may cross threads.
//!
//! Each line in `misuse/` that must fail ends in its error's code. The compiler's wording changes
//! between releases, so only lines and codes are compared.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use cuda_graph::*;

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

/// The line and code of each error in `source`, compiled against the latest build of the library.
fn errors_in(source: &Path) -> BTreeSet<(usize, String)> {
    let deps = env::current_exe().unwrap().with_file_name("");
    let library = files_in(&deps)
        .filter(|path| {
            let name = path.file_name().unwrap().to_string_lossy();
            name.starts_with("libcuda_graph-") && name.ends_with(".rlib")
        })
        .max_by_key(|path| path.metadata().unwrap().modified().unwrap())
        .expect("the library is built beside its tests");
    let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args([
            "--edition=2024",
            "--error-format=json",
            "--emit=metadata",
            "--cap-lints=allow",
        ])
        .args(["--out-dir", env!("CARGO_TARGET_TMPDIR")])
        .arg(format!("-Ldependency={}", deps.display()))
        .arg(format!("--extern=cuda_graph={}", library.display()))
        .arg(source)
        .output()
        .unwrap();
    let located = |line: &str| {
        let error: serde_json::Value = serde_json::from_str(line).unwrap();
        let span = error["spans"]
            .as_array()?
            .iter()
            .find(|span| span["is_primary"] == true)?;
        Some((
            span["line_start"].as_u64()? as usize,
            error["code"]["code"].as_str().unwrap_or_default().into(),
        ))
    };
    String::from_utf8_lossy(&output.stderr)
        .lines()
        .filter_map(located)
        .collect()
}

#[test]
fn misuse_fails_with_the_codes_in_its_comments() {
    for source in files_in(Path::new("tests/misuse")) {
        let text = fs::read_to_string(&source).unwrap();
        let expected: BTreeSet<_> = (1..)
            .zip(text.lines())
            .filter_map(|(number, line)| Some((number, line.split_once(" // ")?.1.to_owned())))
            .collect();
        assert!(!expected.is_empty(), "{source:?} expects no error");
        assert_eq!(errors_in(&source), expected, "{source:?}");
    }
}

/// Whether a type has a trait. An inherent constant hides a trait's, but only where its bound holds.
macro_rules! implements {
    ($type:ty: $($bound:tt)+) => {{
        struct Probe<T>(T);
        #[allow(dead_code)]
        trait Fallback {
            const HOLDS: bool = false;
        }
        impl<T> Fallback for Probe<T> {}
        #[allow(dead_code)]
        impl<T: $($bound)+> Probe<T> {
            const HOLDS: bool = true;
        }
        <Probe<$type>>::HOLDS
    }};
}

macro_rules! assert_each {
    ($expected:literal, $bound:path: $($type:ty),+ $(,)?) => {$(
        assert_eq!(implements!($type: $bound), $expected, stringify!($type: $bound));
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
