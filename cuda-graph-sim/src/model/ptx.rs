//! Reads the kernels' signatures and the variables out of PTX. Instructions are not looked at.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::error::Code;
use super::limits;

/// One `.entry`.
pub struct Entry {
    pub name: &'static str,
    pub c_name: &'static CStr,
    /// Where each parameter lies among the argument bytes.
    pub parameters: Vec<Range<usize>>,
    pub max_threads: u32,
    pub static_shared: usize,
    /// The size of cluster that it was compiled for.
    pub cluster: Option<[u32; 3]>,
}

/// One `.global` or `.const`.
pub struct Variable {
    pub name: String,
    pub len: usize,
    /// The variable's first bytes. The rest are zeros.
    pub start: Vec<u8>,
}

/// The code of a failed load, and the compiler's log.
pub type Refusal = (Code, String);

pub fn parse(image: &[u8]) -> Result<(Vec<Entry>, Vec<Variable>), Refusal> {
    if image.starts_with(b"\x7fELF") || image.starts_with(&0xba55_ed50_u32.to_le_bytes()) {
        return Err((
            Code::cudaErrorNoKernelImageForDevice,
            "the simulator loads PTX only".into(),
        ));
    }
    if !image.is_ascii() {
        return Err((
            Code::cudaErrorInvalidPtx,
            "ptx input; fatal: a character is not ASCII".into(),
        ));
    }
    let text = without_comments(&String::from_utf8_lossy(image));
    let spaced = text.chars().fold(String::new(), |mut spaced, c| {
        if "(){}[],;".contains(c) {
            spaced.extend([' ', c, ' '])
        } else {
            spaced.push(c)
        }
        spaced
    });
    let tokens: Vec<_> = spaced.split_whitespace().collect();
    module(&tokens)
        .map(|entries| (entries, variables(&tokens)))
        .map_err(|reason| {
            (
                Code::cudaErrorInvalidPtx,
                format!("ptx input; fatal: {reason}"),
            )
        })
}

fn without_comments(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some(at) = text.find(['/', '"']) {
        kept.push_str(&text[..at]);
        text = &text[at..];
        let (open, close) = [("//", "\n"), ("/*", "*/"), ("\"", "\"")]
            .into_iter()
            .find(|(open, _)| text.starts_with(open))
            .unwrap_or(("/", ""));
        text = text[open.len()..]
            .split_once(close)
            .map_or("", |(_, rest)| rest);
        kept.push(' ');
    }
    kept + text
}

fn module(tokens: &[&str]) -> Result<Vec<Entry>, String> {
    let [".version", _, ".target", target, rest @ ..] = tokens else {
        return Err("the input must start with .version and .target".into());
    };
    let architecture = target
        .strip_prefix("sm_")
        .and_then(|n| n.trim_end_matches(['a', 'f']).parse::<u32>().ok());
    if architecture.is_none_or(|number| number > limits::COMPUTE_CAPABILITY) {
        return Err(format!(
            "target {target} cannot be compiled for sm_{}",
            limits::COMPUTE_CAPABILITY
        ));
    }
    if !matches!(
        rest,
        [.., "}" | ";"] | [".address_size", _] | [.., ".file", _]
    ) || balanced(rest, false).is_none()
    {
        return Err("syntax error: unexpected end of input".into());
    }
    (rest.split(|&token| token == ".entry").skip(1))
        .map(|tokens| {
            entry(tokens)
                .ok_or_else(|| format!("syntax error in entry {}", tokens.first().unwrap_or(&"")))
        })
        .collect()
}

/// The tokens up to where the braces balance: for the first time, or at the very end.
fn balanced<'a>(tokens: &'a [&'a str], first: bool) -> Option<&'a [&'a str]> {
    let mut depth = 0_usize;
    for (index, &token) in tokens.iter().enumerate() {
        match token {
            "{" => depth += 1,
            "}" if first && depth == 1 => return Some(&tokens[..index]),
            "}" => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    (depth == 0 && !first).then_some(tokens)
}

fn entry(tokens: &[&str]) -> Option<Entry> {
    let (name, rest) = balanced(tokens, true)?.split_first()?;
    let (header, body) = rest.split_at(rest.iter().position(|&token| token == "{")?);
    let list = match header {
        ["(", list @ ..] => &list[..list.iter().position(|&token| token == ")")?],
        _ => &[],
    };
    let (mut parameters, mut end) = (Vec::new(), 0_usize);
    for declaration in list
        .split(|&token| token == ",")
        .filter(|tokens| !tokens.is_empty())
    {
        let (size, align) = variable(declaration.strip_prefix(&[".param"])?)?;
        let start = end.checked_next_multiple_of(align)?;
        end = start
            .checked_add(size)
            .filter(|&end| end <= limits::PARAMETER_BYTES)?;
        parameters.push(start..end);
    }
    let sizes = |directive: &str| -> Vec<u32> {
        let rest = header
            .iter()
            .skip_while(|&&token| token != directive)
            .skip(1);
        rest.filter(|&&token| token != ",")
            .map_while(|token| token.parse().ok())
            .collect()
    };
    let max_threads = sizes(".maxntid").into_iter().reduce(u32::saturating_mul);
    let statements = body[1..].split(|&token| token == ";");
    let shared = statements.filter_map(|statement| variable(statement.strip_prefix(&[".shared"])?));
    let c_name = intern(name)?;
    Some(Entry {
        name: c_name.to_str().ok()?,
        c_name,
        parameters,
        max_threads: max_threads
            .unwrap_or(u32::MAX)
            .min(limits::THREADS_PER_BLOCK),
        static_shared: shared
            .map(|(size, _)| size)
            .reduce(usize::saturating_add)
            .unwrap_or(0),
        cluster: sizes(".reqnctapercluster").try_into().ok(),
    })
}

fn variables(tokens: &[&str]) -> Vec<Variable> {
    let declared = |statement: &[&str]| {
        let space = statement
            .iter()
            .rposition(|token| matches!(*token, ".global" | ".const"))?;
        let mut sides = statement[space + 1..].split(|&token| token == "=");
        let (declaration, values) = (sides.next()?, sides.next().unwrap_or_default());
        let (name, count) = match declaration {
            [".align", _, _, name] => (name, 1),
            [".align", _, _, name, "[", count, "]"] => (name, count.parse().ok()?),
            _ => return None,
        };
        let len = variable(declaration)?.0;
        let bits = |value: &&str| match value.strip_prefix("0f").or(value.strip_prefix("0d")) {
            Some(float) => i128::from_str_radix(float, 16).ok(),
            None => value.parse().ok(),
        };
        let element = len.checked_div(count)?;
        let start = values
            .iter()
            .filter_map(bits)
            .flat_map(|bits| bits.to_le_bytes().into_iter().take(element));
        Some(Variable {
            name: name.to_string(),
            len,
            start: start.collect(),
        })
    };
    tokens
        .split(|&token| token == ";")
        .filter_map(declared)
        .collect()
}

/// The size and alignment of `[.align N] .type ... name [[N]]`.
fn variable(tokens: &[&str]) -> Option<(usize, usize)> {
    let (align, tokens) = match tokens {
        [".align", align, rest @ ..] => (Some(align.parse().ok()?), rest),
        _ => (None, tokens),
    };
    let bits = tokens
        .first()?
        .strip_prefix('.')?
        .strip_prefix(['b', 'u', 's', 'f'])?;
    let element = bits.parse::<usize>().ok()? / 8;
    let count = match tokens {
        [.., "[", count, "]"] => count.parse().ok()?,
        _ => 1,
    };
    Some((element.checked_mul(count)?, align.unwrap_or(element)))
}

/// Names outlive their module: they appear in messages about it after it is unloaded.
fn intern(name: &str) -> Option<&'static CStr> {
    static NAMES: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let name = std::ffi::CString::new(name).ok()?;
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let known = names
        .get(&*name)
        .copied()
        .unwrap_or_else(|| Box::leak(name.into_boxed_c_str()));
    names.insert(known);
    Some(known)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: &str = "// a { comment\n.version 8.0\n.target sm_75\n.address_size 64\n\
        .visible .entry k(.param .u8 a, .param .u64 .ptr .global .align 1 b, .param .align 16 .b8 c[20], .param .f32 d)\n\
        .maxntid 64, 2, 1 { .shared .align 4 .b8 tile[256]; { /* } */ } ret; }";

    #[test]
    fn signatures_are_laid_out_with_their_alignment() {
        let (entries, _) = parse(PTX.as_bytes()).unwrap();
        assert_eq!(entries[0].parameters, [0..1, 8..16, 16..36, 36..40]);
        assert_eq!(
            (
                entries[0].name,
                entries[0].max_threads,
                entries[0].static_shared
            ),
            ("k", 128, 256)
        );
    }

    #[test]
    fn machine_code_is_refused() {
        for image in [&b"\x7fELF\x02"[..], b"\x50\xed\x55\xba\x01"] {
            assert_eq!(
                parse(image).err().unwrap().0,
                Code::cudaErrorNoKernelImageForDevice
            );
        }
    }

    #[test]
    fn every_cut_through_an_entry_is_refused() {
        for end in PTX.find(".visible").unwrap() + 1..PTX.len() {
            assert!(parse(&PTX.as_bytes()[..end]).is_err(), "{}", &PTX[..end]);
        }
    }
}
