//! What NVIDIA's files and folders are called on the platform being built for.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::version::Version;

/// The platform being built for, which is not the host when cross-compiling.
#[derive(Clone, Debug)]
pub struct Target {
    pub arch: String,
    pub windows: bool,
    /// Whether NVIDIA makes libraries for its system. It makes none for musl or macOS.
    pub has_libraries: bool,
}

impl Target {
    pub fn from_triple(triple: &str) -> Self {
        Self {
            arch: triple.split('-').next().unwrap_or(triple).to_owned(),
            windows: triple.contains("-windows"),
            has_libraries: triple.contains("-windows") || triple.ends_with("-linux-gnu"),
        }
    }

    /// Whether a program for this platform can link `library`. Wheels and conda lay out every processor's alike.
    pub fn can_link(&self, library: &Path) -> bool {
        let (mut start, elf) = (Vec::new(), b"\x7fELF");
        // An archive's first object follows its table of symbols.
        let read = File::open(library).and_then(|file| file.take(1 << 20).read_to_end(&mut start));
        let header = start.windows(20).find(|header| header.starts_with(elf));
        let built_for = header.map(|header| match [header[18], header[19]] {
            [62, 0] => "x86_64",
            [183, 0] => "aarch64",
            _ => "powerpc64le",
        });
        self.has_libraries && read.is_ok() && built_for.is_none_or(|arch| arch == self.arch)
    }

    /// The folders under a toolkit's `targets/` that serve this platform.
    pub fn nvidia_names(&self) -> Vec<String> {
        match self.arch.as_str() {
            _ if self.windows => Vec::new(),
            // Servers, then Jetson.
            "aarch64" => vec!["sbsa-linux".into(), "aarch64-linux".into()],
            arch => vec![format!("{arch}-linux")],
        }
    }

    /// Where libraries may lie, relative to the folder that holds `include`.
    pub fn library_folders(&self) -> Vec<String> {
        if self.windows {
            let arch = if self.arch == "aarch64" {
                "arm64"
            } else {
                "x64"
            };
            vec![format!("lib/{arch}"), "lib".into()]
        } else {
            let multiarch = format!("lib/{}-linux-gnu", self.arch);
            vec![multiarch, "lib64".into(), "lib".into()]
        }
    }

    pub fn static_archive(&self) -> &'static str {
        if self.windows {
            "cudart_static.lib"
        } else {
            "libcudart_static.a"
        }
    }

    /// The name that the system's loader knows the runtime by.
    pub fn soname(&self, version: Version) -> String {
        if self.windows {
            format!("cudart64_{}.dll", version.major())
        } else {
            format!("libcudart.so.{}", version.major())
        }
    }

    /// The file that the linker reads to link the shared runtime.
    pub fn shared_link_input(&self, version: Version) -> String {
        if self.windows {
            "cudart.lib".into()
        } else {
            self.soname(version)
        }
    }
}
