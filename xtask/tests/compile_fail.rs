//! Checks that the programs in `cuda-graph/tests/misuse` do not compile.
//!
//! Each line that must fail ends in `//~` and its error's code. The compiler's wording changes
//! between releases, so only lines and codes are compared.
//!
//! This test lives outside `cuda-graph` because cargo builds a package's dev-dependencies for its
//! examples too, and `ui_test` would delay each of them by minutes.

use std::path::{Path, PathBuf};
use std::{env, fs};

use ui_test::status_emitter::Text;
use ui_test::{Config, default_file_filter, ignore_output_conflict, run_tests_generic};

/// The library that cargo last built in `deps`. Asking `ui_test` for one would build it again.
fn newest_library(deps: &Path) -> PathBuf {
    fs::read_dir(deps)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| {
            let name = path.file_name().unwrap().to_string_lossy();
            name.starts_with("libcuda_graph-") && name.ends_with(".rlib")
        })
        .max_by_key(|path| path.metadata().unwrap().modified().unwrap())
        .expect("the library is a dev-dependency, so it is built beside this test")
}

#[test]
fn misuse_fails_with_the_codes_in_its_comments() -> ui_test::Result<()> {
    let deps = env::current_exe()?.with_file_name("");
    let mut config = Config {
        out_dir: Path::new(env!("CARGO_TARGET_TMPDIR")).join("misuse"),
        output_conflict_handling: ignore_output_conflict,
        ..Config::rustc("../cuda-graph/tests/misuse")
    };
    // The defaults would choose the 2021 edition, and try out the compiler's suggested fixes.
    config.comment_defaults.base().custom.clear();
    config.program.args.extend([
        "--edition=2024".into(),
        "--emit=metadata".into(),
        "--cap-lints=allow".into(),
        format!("-Ldependency={}", deps.display()).into(),
        format!("--extern=cuda_graph={}", newest_library(&deps).display()).into(),
    ]);
    // `run_tests` would read the command line, which belongs to the test harness.
    run_tests_generic(vec![config], default_file_filter, |_, _| {}, Text::quiet())
}
