//! `cargo xtask api`: keeps the lists in `api/` equal to the public API.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

use crate::candle;
use crate::setup::{Needs, Setup};
use crate::shell::{Run, target_dir, workspace};

type Lines = BTreeSet<String>;

pub fn run(with_candle: bool) -> Result<()> {
    if with_candle {
        compare_candle(&candle::document()?, false)?;
    }
    document(&Setup::for_this_machine(Needs::Nvcc)?)?;
    compare(false)
}

pub fn document(setup: &Setup) -> Result<()> {
    (setup.cargo("doc --workspace --lib --all-features --no-deps"))
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()
}

/// Reads what [`document`] wrote.
pub fn compare(check: bool) -> Result<()> {
    let docs = target_dir().join("doc");
    let modules = [
        "cuda_graph",
        "cuda_graph/limits",
        "cuda_graph/prelude",
        "cuda_graph_sys/compat",
        "cuda_graph_sys/build_info",
    ];
    let mut rust = lines_of_modules(&docs, &modules)?;
    // The rest of `cuda-graph-sys` is CUDA's own API.
    for page in ["fn.load_error.html", "struct.LoadError.html"] {
        rust.extend(lines_of_page(
            "cuda_graph_sys",
            &docs.join("cuda_graph_sys").join(page),
        )?);
    }
    refresh(
        "api/sim.txt",
        &lines_of_modules(&docs, &["cuda_graph_sim"])?,
        check,
    )?;
    let header = fs::read_to_string(workspace().join("cuda-graph-capi/include/cuda_graph.h"))?;
    refresh("api/rust.txt", &rust, check)?;
    refresh("api/c.txt", &c_declarations(&header), check)
}

/// The same for `cuda-graph-candle`, whose docs are in a folder of their own.
pub fn compare_candle(docs: &Path, check: bool) -> Result<()> {
    refresh(
        "api/candle.txt",
        &lines_of_modules(docs, &["cuda_graph_candle"])?,
        check,
    )
}

fn lines_of_modules(docs: &Path, modules: &[&str]) -> Result<Lines> {
    let mut lines = Lines::new();
    for module in modules {
        for file in
            fs::read_dir(docs.join(module)).with_context(|| format!("{module} has no docs"))?
        {
            lines.extend(lines_of_page(module, &file?.path())?);
        }
    }
    Ok(lines)
}

fn lines_of_page(module: &str, path: &Path) -> Result<Lines> {
    let Some(item) = item_of(path) else {
        return Ok(Lines::new());
    };
    let (module, page) = (
        module.replace('/', "::"),
        declarations(&fs::read_to_string(path)?),
    );
    Ok(page
        .iter()
        .map(|line| format!("{module}::{item} | {line}"))
        .collect())
}

fn refresh(name: &str, now: &Lines, check: bool) -> Result<()> {
    let path = workspace().join(name);
    if check {
        let listed = fs::read_to_string(&path)?
            .lines()
            .map(String::from)
            .collect();
        let changes = changes(&listed, now);
        ensure!(
            changes.is_empty(),
            "{name} is stale:\n{changes}Run `cargo xtask api`, with `--candle` for that crate's. A `-` line breaks users, unless a `+` line accepts all that it did."
        );
        return Ok(());
    }
    Ok(fs::write(
        path,
        now.iter().flat_map(|line| [line, "\n"]).collect::<String>(),
    )?)
}

fn changes(listed: &Lines, now: &Lines) -> String {
    let gone = listed.difference(now).flat_map(|line| ["- ", line, "\n"]);
    gone.chain(now.difference(listed).flat_map(|line| ["+ ", line, "\n"]))
        .collect()
}

/// `Graph` for `struct.Graph.html`, and `*` for a module's index.
fn item_of(page: &Path) -> Option<&str> {
    match page.file_name()?.to_str()?.strip_suffix(".html")? {
        "index" => Some("*"),
        stem => Some(stem.split_once('.')?.1),
    }
}

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns are literals")
}

fn one_line(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    line.replace("( ", "(")
        .replace(", )", ")")
        .trim_end_matches(',')
        .into()
}

/// The signatures on one of rustdoc's pages, less those that follow from the rest.
fn declarations(page: &str) -> Lines {
    let skipped = regex(r#"(?s)id="(deref-methods[^"]*|blanket-implementations)".*?(<h2|$)"#);
    let signature = regex(concat!(
        r#"(?s)<pre class="rust item-decl">(.*?)</pre>|<h3 class="code-header">(.*?)</h3>"#,
        r#"|<h4 class="code-header">((?:pub|type) .*?)</h4>|id="reexport\.[^"]*"><code>(.*?)</code>"#
    ));
    let markup = regex(r"(?s)<summary.*?</summary>|<[^>]*>");
    // Compilers add auto traits that no stable program can name.
    let unstable = regex(r"!|Freeze|UnsafeUnpin|StructuralPartialEq");
    let page = skipped.replace_all(page, "");
    let mut lines = Lines::new();
    for found in signature.captures_iter(&page) {
        let html = found
            .iter()
            .skip(1)
            .flatten()
            .map(|part| part.as_str().replace("<div", " <div"))
            .collect::<String>();
        let text = markup
            .replace_all(&html, "")
            .replace("&lt;", "<")
            .replace("&gt;", ">")
            .replace("&amp;", "&")
            .replace("&#39;", "'")
            .replace('ⓘ', "");
        match text
            .split_once('{')
            .filter(|_| !text.contains("private fields"))
        {
            // A line for each variant, field or method, so that adding one changes no other.
            Some((head, body)) => {
                lines.insert(one_line(head));
                lines.extend(
                    body.lines().map(one_line).filter(|line| {
                        line.contains(char::is_alphabetic) && !line.starts_with("//")
                    }),
                );
            }
            None if unstable.is_match(&text) => {}
            None => drop(lines.insert(one_line(&text))),
        }
    }
    lines
}

fn c_declarations(header: &str) -> Lines {
    let code = regex(r#"(?s)/\*.*?\*/|//[^\n]*|extern "C" \{"#).replace_all(header, "");
    let (directives, code): (Vec<_>, Vec<_>) = code.lines().partition(|line| line.starts_with('#'));
    let defines = directives
        .into_iter()
        // That one is the only constant whose value changes.
        .filter(|line| line.starts_with("#define") && !line.contains("CGR_RELEASE"))
        .map(one_line);
    let code = code.join("\n");
    // A struct stays whole, since the order of its fields is part of the ABI.
    let statement = regex(r"[^;{}]*(\{[^}]*\})?[^;{}]*;");
    defines
        .chain(
            statement
                .find_iter(&code)
                .map(|found| one_line(found.as_str())),
        )
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_gives_a_line_for_each_variant_and_method() {
        let page = concat!(
            "<pre class=\"rust item-decl\"><code>pub enum <a>E</a> {\n    A,\n    B(u8),\n}</code></pre>",
            "<h4 class=\"code-header\">pub fn <a>f</a>(\n    x: &amp;T,\n) -&gt; u8</h4>",
            "<h3 class=\"code-header\">impl Freeze for E</h3><h3 class=\"code-header\">impl Send for E</h3>",
            "<h2 id=\"blanket-implementations\"></h2><h3 class=\"code-header\">impl Any for T</h3>"
        );
        let expected = [
            "A",
            "B(u8)",
            "impl Send for E",
            "pub enum E",
            "pub fn f(x: &T) -> u8",
        ];
        assert!(
            declarations(page).iter().eq(expected),
            "{:?}",
            declarations(page)
        );
    }

    #[test]
    fn a_changed_c_parameter_shows_and_a_changed_comment_does_not() {
        let old =
            c_declarations("#define A 1\n/* one */\nint f(int a,\n  int b);\nstruct s { int x; };");
        let new =
            c_declarations("#define A 1\n// two\nint f(int a, long b);\nstruct s {\n int x;\n};");
        assert_eq!(
            changes(&old, &new),
            "- int f(int a, int b);\n+ int f(int a, long b);\n"
        );
    }
}
