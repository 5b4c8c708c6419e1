//! Runs the C compiler from a test.

use std::process::Command;

/// The C compiler for the platform that the test was built for.
pub fn c_compiler() -> Command {
    let target = env!("CUDA_GRAPH_SYS_TARGET");
    let mut build = cc::Build::new();
    build
        .target(target)
        .host(target)
        .opt_level(0)
        .debug(false)
        .warnings(false)
        .cargo_metadata(false);
    build.get_compiler().to_command()
}

/// The standard output of `command`, or its standard error if it fails.
pub fn output(command: &mut Command) -> Result<String, String> {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(text(&output.stderr))
    }
}
