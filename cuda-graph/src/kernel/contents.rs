//! What a module's image tells about its kernels. PTX tells the most, and machine code only lists its variables.

use std::collections::BTreeMap;
use std::ffi::CStr;

use rustc_hash::FxHashMap;

use super::image::{ELF_MAGIC, FATBIN_MAGIC, field};
use super::parameter::Parameter;
use super::ptx;
use crate::track::Access;

/// What is known of one kernel, beyond what CUDA says of it.
#[derive(Clone, Default)]
pub(super) struct KernelFacts {
    /// The kind of each parameter. The list is empty for machine code.
    pub(super) parameters: Box<[Parameter]>,
    /// The mangled name of each variable that the kernel may use, and how it may use it.
    pub(super) variables: Box<[(Box<str>, Access)]>,
    /// Whether the kernel is known not to call `cudaGridDependencySynchronize`.
    pub(super) never_waits: bool,
}

pub(super) enum ModuleContents {
    /// The facts of each kernel, by its mangled name.
    Ptx(FxHashMap<Box<str>, KernelFacts>),
    /// The facts of every kernel alike, since any of them may use any variable.
    MachineCode(KernelFacts),
    /// A fatbin that has only compressed code.
    Unreadable,
}

impl ModuleContents {
    pub(super) fn of(image: &[u8]) -> Self {
        let cubins = if image.starts_with(ELF_MAGIC) {
            vec![image]
        } else if image.starts_with(FATBIN_MAGIC) {
            cubins_in(image).unwrap_or_default()
        } else {
            return Self::Ptx(ptx::kernels(&String::from_utf8_lossy(image)));
        };
        let mut variables = BTreeMap::new();
        let add = |cubin: &&[u8]| add_variables(cubin, &mut variables).is_some();
        if cubins.is_empty() || !cubins.iter().all(add) {
            return Self::Unreadable;
        }
        Self::MachineCode(KernelFacts {
            variables: variables.into_iter().collect(),
            ..KernelFacts::default()
        })
    }
}

/// Whether a variable is one of the compiler's strings or tables, which nothing writes. Kernels that print, assert
/// or take a sine would otherwise pay for being ordered.
pub(super) fn is_compilers_own(name: &str) -> bool {
    let prefixes = ["$str", "__unnamed_", "__cudart_", "__const_$", "_ZTV"];
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// The cubins of a fatbin that are not compressed.
fn cubins_in(fatbin: &[u8]) -> Option<Vec<&[u8]>> {
    const COMPRESSED_SIZE: u64 = 16;
    let mut at = field(fatbin, 6, 2)?;
    let (end, mut cubins) = (at.checked_add(field(fatbin, 8, 8)?)?, Vec::new());
    while at < end {
        let header = field(fatbin, at + 4, 4).filter(|&bytes| bytes > 0)?;
        let next = (at + header).checked_add(field(fatbin, at + 8, 8)?)?;
        let code = fatbin.get((at + header) as usize..next as usize)?;
        if code.starts_with(ELF_MAGIC) && field(fatbin, at + COMPRESSED_SIZE, 4)? == 0 {
            cubins.push(code);
        }
        at = next;
    }
    Some(cubins)
}

/// Adds the variables in a cubin's symbol table. Returns `None` if the table cannot be read.
fn add_variables(cubin: &[u8], variables: &mut BTreeMap<Box<str>, Access>) -> Option<()> {
    const SYMBOL_TABLE: u64 = 2;
    const SYMBOL_BYTES: usize = 24;
    const SECTION_SYMBOL: u64 = 3;
    let (headers, header_bytes) = (field(cubin, 0x28, 8)?, field(cubin, 0x3a, 2)?);
    let sections = field(cubin, 0x3c, 2)?;
    let header = |section: u64, at: u64, len| {
        field(
            cubin,
            headers.checked_add(section * header_bytes + at)?,
            len,
        )
    };
    let contents = |section| {
        let rest = cubin.get(header(section, 0x18, 8)? as usize..)?;
        rest.get(..header(section, 0x20, 8)? as usize)
    };
    let string = |section, at: u64| {
        let name = CStr::from_bytes_until_nul(contents(section)?.get(at as usize..)?);
        name.ok()?.to_str().ok()
    };
    let table = (0..sections).find(|&section| header(section, 4, 4) == Some(SYMBOL_TABLE))?;
    for symbol in contents(table)?.chunks_exact(SYMBOL_BYTES) {
        let (section, bytes) = (field(symbol, 6, 2)?, field(symbol, 16, 8)?);
        if section >= sections || bytes == 0 || field(symbol, 4, 1)? & 0xf == SECTION_SYMBOL {
            continue;
        }
        let access = match string(field(cubin, 0x3e, 2)?, header(section, 0, 4)?)? {
            ".nv.constant3" => Access::Read,
            ".nv.global" | ".nv.global.init" => Access::Write,
            _ => continue,
        };
        let name = string(header(table, 0x28, 4)?, field(symbol, 0, 4)?)?;
        // The toolkit's C++ headers leave dozens of empty objects in every module that includes them.
        let is_tag = bytes == 1 && (name.contains("4cuda") || name.contains("6thrust"));
        if !is_tag && !is_compilers_own(name) {
            variables.insert(name.into(), access);
        }
    }
    Some(())
}
