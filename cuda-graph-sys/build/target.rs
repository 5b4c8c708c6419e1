//! What NVIDIA's files and folders are called on the platform being built for.

use super::version::Version;

/// The platform being built for, which is not the host when cross-compiling.
#[derive(Clone, Debug)]
pub struct Target {
    pub arch: String,
    pub windows: bool,
}

impl Target {
    pub fn from_triple(triple: &str) -> Self {
        Self {
            arch: triple.split('-').next().unwrap_or(triple).to_owned(),
            windows: triple.contains("-windows"),
        }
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
