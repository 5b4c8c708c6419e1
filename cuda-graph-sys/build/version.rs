//! Toolkit versions.

use std::fmt;

/// A version as `CUDART_VERSION` encodes it: 12.8 is 12080.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    /// The oldest toolkit that the crate builds with.
    pub const MINIMUM: Self = Self::new(12, 0);
    /// The toolkit that `snapshot/` was generated from.
    pub const SNAPSHOT: Self = Self::new(13, 0);

    pub const fn new(major: u32, minor: u32) -> Self {
        Self(major * 1000 + minor * 10)
    }

    pub const fn major(self) -> u32 {
        self.0 / 1000
    }

    pub const fn minor(self) -> u32 {
        self.0 % 1000 / 10
    }

    /// Reads `#define CUDART_VERSION` from the text of `cuda_runtime_api.h`.
    pub fn from_header(text: &str) -> Option<Self> {
        text.lines().find_map(|line| {
            let mut words = line.trim_start().strip_prefix('#')?.split_whitespace();
            (words.next()? == "define" && words.next()? == "CUDART_VERSION")
                .then(|| words.next()?.parse().ok().map(Self))?
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major(), self.minor())
    }
}
