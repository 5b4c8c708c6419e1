//! The benchmark's command line.

use std::fs::{self, File};
use std::io::{self, Write};
use std::panic::catch_unwind;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cuda_graph::Device;
use cuda_graph_bench::report::{self, Row};
use cuda_graph_bench::{Bench, ROWS, chart, saved};

const USAGE: &str = "\
usage: cuda-graph-bench [--tsv [FILE]] [ROW...]   measure these rows, or all, on device 0
       cuda-graph-bench --chart FILE              print an SVG chart of a TSV
       cuda-graph-bench --table FILE              print a Markdown table of one

--tsv prints a line a row in place of the table: id, ratio, ours, baseline, in microseconds or
bytes. With FILE, whose name has a dot or a slash, it writes them there and the table is printed.
The exit status is 1 if a row fails and 2 if nothing can run. A missed target is no failure.";

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    run(&args.iter().map(String::as_str).collect::<Vec<_>>()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

fn run(args: &[&str]) -> Result<ExitCode> {
    let text = match args {
        ["-h" | "--help"] => format!("{USAGE}\n"),
        ["--chart", path] => show(path, chart::svg)?,
        ["--table", path] => show(path, saved::markdown)?,
        _ => return measure(args),
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn show(path: &str, render: fn(&str) -> Result<String>) -> Result<String> {
    (fs::read_to_string(path).map_err(Into::into))
        .and_then(|tsv| render(&tsv))
        .with_context(|| format!("cannot show {path}"))
}

fn measure(args: &[&str]) -> Result<ExitCode> {
    let (mut rows, mut tsv) = (Vec::new(), None);
    let mut args = args.iter().copied().peekable();
    while let Some(arg) = args.next() {
        match arg {
            "--tsv" => tsv = Some(args.next_if(|next| next.contains(['.', '/']))),
            _ if arg.starts_with('-') => bail!("unexpected `{arg}`\n{USAGE}"),
            _ => rows.push(Row::find(arg)?),
        }
    }
    if rows.is_empty() {
        rows.extend(ROWS);
    }
    cuda_graph::availability().context("the benchmark needs a real GPU")?;
    ensure!(
        !cfg!(debug_assertions) && !is_intercepted(),
        "this build is unoptimised or has the `intercept` feature, so its times would mislead; \
         use `cargo run --release -p cuda-graph-bench`"
    );
    let (bench, device) = (Bench::full()?, Device::new(0)?);

    let (mut table, mut tsv): (Box<dyn Write>, Box<dyn Write>) = match tsv {
        None => (Box::new(io::stdout()), Box::new(io::sink())),
        Some(None) => (Box::new(io::sink()), Box::new(io::stdout())),
        Some(Some(path)) => {
            let file = File::create(path).with_context(|| format!("cannot write {path}"))?;
            (Box::new(io::stdout()), Box::new(file))
        }
    };
    let machine = describe(&device);
    writeln!(table, "{machine}\n\n{}", report::heading())?;
    writeln!(tsv, "# {machine}")?;
    let mut status = ExitCode::SUCCESS;
    for row in rows {
        // cudarc panics when it cannot load the driver or one of its functions.
        let outcome =
            catch_unwind(|| (row.run)(&bench)).unwrap_or_else(|_| Err(anyhow!("it panicked")));
        // What one row dropped must not be released while the next is timed.
        let released = device.synchronize().and_then(|()| device.trim());
        match outcome.and_then(|figures| Ok(released.map(|()| figures)?)) {
            Ok(figures) => {
                writeln!(table, "{}", row.table_line(&figures))?;
                writeln!(tsv, "{}", row.tsv_line(&figures))?;
            }
            Err(error) => {
                eprintln!("{:<16} FAILED: {error:#}", row.id);
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}

/// Whether cargo turned on the `intercept` feature of `cuda-graph-sys`, as it does when the
/// simulator is in the same build. The glob then hides the local module.
#[allow(dead_code, unused_imports)]
fn is_intercepted() -> bool {
    mod intercept {
        pub type Observer = ();
    }
    {
        use cuda_graph_sys::*;
        size_of::<intercept::Observer>() != 0
    }
}

/// The card, the driver and the toolkit.
fn describe(device: &Device) -> String {
    let versions = cuda_graph::versions();
    let dotted = |(major, minor)| format!("{major}.{minor}");
    // The runtime knows only which CUDA the driver supports. Linux also has its release.
    let about = fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    let is_release =
        |word: &&str| word.contains('.') && word.split('.').all(|part| part.parse::<u32>().is_ok());
    let release = about.split_whitespace().find(is_release);
    format!(
        "{}, driver {}for CUDA {}, toolkit {}",
        device.name(),
        release.map_or(String::new(), |release| format!("{release} ")),
        versions.driver.map_or("unknown".into(), dotted),
        dotted(versions.toolkit),
    )
}

#[test]
fn a_build_with_the_simulator_is_recognised() {
    assert!(is_intercepted());
}
