//! Checking a module's image. CUDA is given no length, so a truncated one would be read past its end.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, ErrorKind, Result, bail};
use crate::limits::MAX_MODULE_BYTES;

pub(super) const ELF_MAGIC: &[u8] = b"\x7fELF";
pub(super) const FATBIN_MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();

pub(super) fn check_size(bytes: u64) -> Result<()> {
    if bytes > MAX_MODULE_BYTES as u64 {
        bail!(
            LimitExceeded,
            "the module is {bytes} bytes, and the limit is {MAX_MODULE_BYTES}"
        );
    }
    Ok(())
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |error: std::io::Error| Error::new(ErrorKind::Module, error.to_string());
    let (file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
    check_size(file.metadata().map_err(unreadable)?.len())?;
    (file
        .take(MAX_MODULE_BYTES as u64 + 1)
        .read_to_end(&mut bytes))
    .map_err(unreadable)?;
    Ok(bytes)
}

/// Text as an editor may have saved it, without its byte-order mark, and with LF for each line end that is a lone CR.
/// NVIDIA's compilers would take all that follows such a line's comment to be part of it.
pub(super) fn text(saved: &[u8], what: &str) -> Result<Vec<u8>> {
    if saved.starts_with(b"\xff\xfe") || saved.starts_with(b"\xfe\xff") {
        bail!(Module, "{what} is saved as UTF-16; save it as UTF-8");
    }
    let mut text = saved
        .strip_prefix(b"\xef\xbb\xbf")
        .unwrap_or(saved)
        .to_vec();
    for at in 0..text.len() {
        if text[at] == b'\r' && text.get(at + 1) != Some(&b'\n') {
            text[at] = b'\n';
        }
    }
    Ok(text)
}

/// The image once it is checked, with any text in the form that the driver reads.
pub(super) fn checked(image: &[u8]) -> Result<Cow<'_, [u8]>> {
    check_size(image.len() as u64)?;
    if image.starts_with(ELF_MAGIC) {
        whole(image, "cubin", elf_extent(image)).map(Cow::Borrowed)
    } else if image.starts_with(FATBIN_MAGIC) {
        whole(image, "fatbin", fatbin_extent(image)).map(Cow::Borrowed)
    } else {
        ptx(image).map(Cow::Owned)
    }
}

/// A copy of a checked image as CUDA wants it: aligned, and ending in a NUL.
pub(super) fn terminated(image: &[u8]) -> Vec<u64> {
    let mut words = vec![0u64; image.len() / 8 + 1];
    bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(image);
    words
}

fn whole<'a>(image: &'a [u8], format: &str, extent: Option<u64>) -> Result<&'a [u8]> {
    if extent.is_none_or(|extent| extent > image.len() as u64) {
        bail!(
            Module,
            "the {format} is truncated or damaged: its headers reach past its {} bytes",
            image.len()
        );
    }
    Ok(image)
}

fn ptx(image: &[u8]) -> Result<Vec<u8>> {
    let mut text = text(image, "the PTX")?;
    let is_content = |&byte: &u8| byte != 0 && !byte.is_ascii_whitespace();
    text.truncate(text.iter().rposition(is_content).map_or(0, |last| last + 1));
    if text.is_empty() {
        bail!(Module, "the module is empty");
    }
    if let Some(at) = text.iter().position(|&byte| byte == 0) {
        bail!(
            Module,
            "the module is not a cubin or a fatbin, and not PTX either: it has a NUL at byte {at}"
        );
    }
    let holds = |word: &[u8]| text.windows(word.len()).any(|here| here == word);
    if !holds(b".version") && holds(b"__global__") {
        bail!(
            Module,
            "this is CUDA C++ source, and a module is compiled code. Compile it with Module::compile, which \
             needs the feature `nvrtc`, or beforehand with `nvcc --ptx`"
        );
    }
    if !text.is_ascii() {
        make_ascii(&mut text)?;
    }
    Ok(text)
}

/// The driver refuses PTX that has any other character, even in a comment or in the name of a source file. There it
/// means nothing, and is replaced.
fn make_ascii(ptx: &mut [u8]) -> Result<()> {
    const REMARKS: [(&[u8], &[u8]); 3] = [(b"//", b"\n"), (b"/*", b"*/"), (b"\"", b"\"")];
    let mut at = 0;
    while at < ptx.len() {
        let Some((open, close)) = REMARKS.iter().find(|one| ptx[at..].starts_with(one.0)) else {
            if !ptx[at].is_ascii() {
                let line = ptx[..at].split(|&byte| byte == b'\n').count();
                bail!(
                    Module,
                    "the module is not a cubin or a fatbin, and not PTX either: line {line} has a character that \
                     is not ASCII, outside any comment"
                );
            }
            at += 1;
            continue;
        };
        at += open.len();
        while at < ptx.len() && !ptx[at..].starts_with(close) {
            if !ptx[at].is_ascii() {
                ptx[at] = b'?';
            }
            at += 1;
        }
        at += close.len();
    }
    Ok(())
}

/// A little-endian number of `len` bytes.
pub(super) fn field(image: &[u8], at: u64, len: usize) -> Option<u64> {
    let bytes = image.get(usize::try_from(at).ok()?..)?.get(..len)?;
    let push_byte = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
    Some(bytes.iter().rev().fold(0, push_byte))
}

/// The end of the last thing that an ELF64 file's tables point at.
fn elf_extent(image: &[u8]) -> Option<u64> {
    const NO_BITS: u64 = 8;
    let table = |offset_at, size_at| {
        Some((
            field(image, offset_at, 8)?,
            field(image, size_at, 2)?,
            field(image, size_at + 2, 2)?,
        ))
    };
    let end = |(start, size, count): (u64, u64, u64)| start.checked_add(size * count);
    let (segments, sections) = (table(0x20, 0x36)?, table(0x28, 0x3a)?);
    let mut extent = end(segments)?.max(end(sections)?);
    for section in (0..sections.2).map(|index| sections.0 + index * sections.1) {
        let kind = field(image, section.checked_add(4)?, 4)?;
        // NVIDIA's own kinds include some that, like NOBITS, take no room in the file.
        if kind != NO_BITS && kind < 0x7000_0000 {
            let offset = field(image, section + 0x18, 8)?;
            let size = field(image, section + 0x20, 8)?;
            extent = extent.max(offset.checked_add(size)?);
        }
    }
    Some(extent)
}

fn fatbin_extent(image: &[u8]) -> Option<u64> {
    field(image, 6, 2)?.checked_add(field(image, 8, 8)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(image: &[u8]) -> Result<Vec<u8>> {
        checked(image).map(Cow::into_owned)
    }

    #[test]
    fn ptx_loses_its_byte_order_mark_and_padding() {
        assert_eq!(
            text(b"\xef\xbb\xbf.version\r\n\0\0\r\n").unwrap(),
            b".version"
        );
        assert_eq!(
            terminated(b"12345678").len(),
            2,
            "there is always a terminator"
        );
        for (image, cause) in [
            (&b"a\0b"[..], "NUL at byte 1"),
            (b"\0", "empty"),
            (b"\xff\xfe.\0", "UTF-16"),
        ] {
            assert!(text(image).unwrap_err().to_string().contains(cause));
        }
    }

    #[test]
    fn every_truncation_of_a_binary_image_is_refused() {
        let mut elf = vec![0; 160];
        elf[..4].copy_from_slice(b"\x7fELF");
        (elf[0x28], elf[0x3a], elf[0x3c]) = (64, 64, 1);
        (elf[64 + 4], elf[64 + 0x18], elf[64 + 0x20]) = (1, 128, 32);
        let mut fatbin = vec![0; 48];
        fatbin[..4].copy_from_slice(FATBIN_MAGIC);
        (fatbin[6], fatbin[8]) = (16, 32);
        for image in [elf, fatbin] {
            assert!(checked(&image).is_ok());
            for len in 4..image.len() {
                assert!(
                    checked(&image[..len])
                        .unwrap_err()
                        .to_string()
                        .contains("truncated"),
                    "{len}"
                );
            }
        }
    }
}
