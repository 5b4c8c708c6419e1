//! The library's messages, with the cures that C has in place of Rust's.

/// Each phrase, and what it is in C. One that holds another comes before it.
const PHRASES: &[(&str, &str)] = &[
    (
        "GraphOptions::allow_default_stream",
        "CGR_OPTION_ALLOW_DEFAULT_STREAM",
    ),
    (
        "GraphOptions::allow_eager_work",
        "CGR_OPTION_ALLOW_EAGER_WORK",
    ),
    (
        "GraphOptions::capture_mode to relaxed",
        "CGR_OPTION_RELAXED_CAPTURE",
    ),
    (
        "ForeignOptions::allow_pageable",
        "CGR_FOREIGN_ALLOW_PAGEABLE",
    ),
    ("ForeignOptions::may_be_empty", "CGR_FOREIGN_MAY_BE_EMPTY"),
    ("ForeignOptions::may_capture", "CGR_FOREIGN_NO_CAPTURE"),
    ("ForeignOptions::stream", "cgr_next_stream"),
    ("ForeignOptions::unordered", "CGR_FOREIGN_UNORDERED"),
    ("ImportOptions::same_work", "CGR_OPTION_SAME_WORK"),
    ("ImportOptions::stream", "cgr_options_set_stream"),
    (
        "ExecOptions::auto_free and caller_frees",
        "CGR_OPTION_AUTO_FREE and CGR_OPTION_CALLER_FREES",
    ),
    ("ExecOptions::caller_frees", "CGR_OPTION_CALLER_FREES"),
    ("auto_free", "CGR_OPTION_AUTO_FREE"),
    (
        "ExecOptions::check_allocations",
        "CGR_OPTION_CHECK_ALLOCATIONS",
    ),
    (
        "with GraphManager::run, or with GraphManager::capture if it allocates",
        "with cgr_manager_run, or with cgr_graph_capture and cgr_exec_update if it allocates",
    ),
    ("Queue::upload and Queue::host", "cgr_upload and cgr_host"),
    ("Queue::keep_alive", "cgr_keep_alive"),
    ("Queue::foreign or Queue::cudarc", "cgr_foreign"),
    (
        "must count its own turns",
        "must count its own turns; pass UINT32_MAX for max_turns, and null for turns",
    ),
    ("Graph::record", "cgr_graph_record"),
    ("a CaptureSession", "cgr_graph_capture"),
    (
        "record again and use update_or_rebuild",
        "record again and make a new exec",
    ),
    ("update_or_rebuild takes", "a new exec or a manager takes"),
    (
        "make it with Event::with_timing",
        "ask cgr_event_create for timing",
    ),
    ("; Stream::copy_between_devices still works", ""),
    (" or that are exported until end_export", ""),
    (
        ", or its C++ name passed to CompileOptions::instantiate",
        "",
    ),
    (
        ", its mangled name, or CompileOptions::instantiate",
        " or its mangled name",
    ),
    (", and more that Module::kernel_names lists", ", and more"),
    (
        "with Module::compile, which needs the feature `nvrtc`, or beforehand with",
        "with",
    ),
    ("as_raw was called", "cgr_buffer_address was called"),
    (
        "put it in a StructArg",
        "put it in a struct with cgr_arg_field",
    ),
    ("PinnedBuffer", "pinned cgr_buffer"),
    ("a ManagedBuffer", "a managed cgr_buffer"),
    (", so no guard would be safe", ""),
    ("`&mut`", "CGR_WRITE"),
    ("`&`", "CGR_READ"),
    ("host function panicked", "host function failed"),
    ("a view of", "a slice of"),
    ("Use views of", "Use slices of"),
    ("not views", "not slices"),
    ("the view", "the buffer"),
    ("drop the other", "destroy the other"),
    ("drop it", "destroy it"),
];

pub(crate) fn in_c(message: &str) -> String {
    let mut message = message.to_owned();
    for (in_rust, in_c) in PHRASES {
        if message.contains(in_rust) {
            message = message.replace(in_rust, in_c);
        }
    }
    message
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};
    use std::{env, fs};

    use super::{PHRASES, in_c};

    /// The files and folders of features that C lacks, and messages of calls that it never makes.
    const RUST_ONLY: [&str; 8] = [
        "cudarc",
        "compile",
        "sharing.rs",
        "tests",
        "a default stream cannot be owned",
        "for a kernel use set_kernel_enabled",
        "host guard",
        "cudarc's stream",
    ];

    /// The sentences among the string literals of the source under `path`.
    fn add_messages(path: &Path, messages: &mut Vec<String>) {
        if RUST_ONLY.iter().any(|name| path.ends_with(name)) {
            return;
        }
        if path.is_dir() {
            for entry in fs::read_dir(path).unwrap() {
                add_messages(&entry.unwrap().path(), messages);
            }
            return;
        }
        let source = fs::read_to_string(path).unwrap();
        let lines = source.lines().map(str::trim_start);
        let code = lines
            .take_while(|line| *line != "mod tests {")
            .filter(|line| !line.starts_with(['/', '#']));
        let code = code.collect::<Vec<_>>().join("\n").replace("\\\n", "");
        let code = code
            .replace("\\\\", "")
            .replace("'\"'", "")
            .replace("\\\"", "'");
        let literals = code.split('"').skip(1).step_by(2);
        messages.extend(literals.filter(|text| text.contains(' ')).map(String::from));
    }

    fn messages() -> Vec<String> {
        let root = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo runs the test"));
        let mut messages = Vec::new();
        add_messages(&root.join("../cuda-graph/src"), &mut messages);
        messages.retain(|message| !RUST_ONLY[4..].iter().any(|words| message.contains(words)));
        messages
    }

    #[test]
    fn no_message_names_what_only_rust_has() {
        let signs = [
            "::", "`&", "Vec", "Buffer", "Options", "Session", "candle", "cudarc", "_or_", "as_raw",
        ];
        let mut left: Vec<_> = messages().iter().map(|message| in_c(message)).collect();
        left.retain(|message| signs.iter().any(|sign| message.contains(sign)));
        assert!(left.is_empty(), "add these to PHRASES: {left:#?}");
    }

    #[test]
    fn each_phrase_is_in_a_message_and_each_cure_in_the_header() {
        let (messages, header) = (
            messages().join("\n"),
            include_str!("../include/cuda_graph.h"),
        );
        for (in_rust, in_c) in PHRASES {
            assert!(messages.contains(in_rust), "no message has {in_rust:?}");
            for name in in_c.split([' ', ',']).filter(|word| word.contains('_')) {
                assert!(header.contains(name), "the header has no {name}");
            }
        }
    }
}
