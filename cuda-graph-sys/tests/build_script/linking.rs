//! The choice of link mode.

use crate::build::link::{Link, in_loader_cache};
use crate::machine::{ARM, Machine, WINDOWS, X86, assert_mentions};

const ARCHIVE: &str = "libcudart_static.a";
const SHARED: &str = "libcudart.so.12";

fn machine_with(triple: &str, libraries: &[&str]) -> Machine {
    let mut machine = Machine::new(triple);
    machine.headers("cuda", 12080);
    machine.set_path("CUDA_PATH", "cuda");
    for library in libraries {
        machine.touch(&format!("cuda/lib/{library}"));
    }
    machine
}

fn choose(requested: Option<Link>, libraries: &[&str], loader_finds: bool) -> Result<Link, String> {
    let machine = machine_with(X86, libraries);
    Link::choose(requested, Some(&machine.toolkit()), &machine.target, |_| {
        loader_finds
    })
}

#[test]
fn the_default_is_the_first_mode_that_runs_outside_cargo() {
    assert_eq!(choose(None, &[ARCHIVE, SHARED], true), Ok(Link::Static));
    assert_eq!(choose(None, &[SHARED], true), Ok(Link::Shared));
    assert_eq!(choose(None, &[SHARED], false), Ok(Link::Load));
    assert_eq!(choose(None, &[], true), Ok(Link::Load));
}

#[test]
fn libraries_for_another_platform_are_not_linked() {
    // The start of an archive whose first object is for x86-64.
    let archive = "!<arch>\n/  0  0\n\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x01\0>\0";
    for (triple, fits) in [
        (X86, true),
        (ARM, false),
        ("x86_64-unknown-linux-musl", false),
        ("x86_64-apple-darwin", false),
    ] {
        let machine = machine_with(triple, &[]);
        machine.write(&format!("cuda/lib/{ARCHIVE}"), archive);
        let choose = |requested| {
            Link::choose(requested, Some(&machine.toolkit()), &machine.target, |_| {
                true
            })
        };
        assert_eq!(
            choose(None),
            Ok(if fits { Link::Static } else { Link::Load }),
            "{triple}"
        );
        if !fits {
            assert_mentions(
                &choose(Some(Link::Static)).unwrap_err(),
                &[ARCHIVE, "for this target"],
            );
        }
    }
}

#[test]
fn a_request_is_obeyed() {
    for name in ["static", "shared", "load"] {
        let link = choose(Some(Link::parse(name).unwrap()), &[ARCHIVE, SHARED], false);
        assert_eq!(link.map(Link::name), Ok(name));
    }
}

#[test]
fn a_request_that_cannot_be_met_names_what_is_missing() {
    assert_mentions(
        &choose(Some(Link::Static), &[SHARED], true).unwrap_err(),
        &[ARCHIVE, "cuda/lib"],
    );
    assert_mentions(
        &choose(Some(Link::Shared), &[ARCHIVE], true).unwrap_err(),
        &[SHARED],
    );
    assert_mentions(
        &Link::parse("dynamic").unwrap_err(),
        &["dynamic", "static, shared or load"],
    );
}

#[test]
fn without_a_toolkit_only_loading_is_possible() {
    let target = Machine::new(X86).target;
    assert_eq!(Link::choose(None, None, &target, |_| true), Ok(Link::Load));
    assert_mentions(
        &Link::choose(Some(Link::Static), None, &target, |_| true).unwrap_err(),
        &["CUDA_PATH"],
    );
}

#[test]
fn windows_links_no_unix_library() {
    let machine = machine_with(WINDOWS, &["x64/cudart_static.lib", "x64/cudart.lib"]);
    let (toolkit, target) = (machine.toolkit(), &machine.target);
    assert_eq!(
        Link::choose(None, Some(&toolkit), target, |_| false),
        Ok(Link::Static)
    );
    assert_eq!(
        Link::Static.libraries(&toolkit, target),
        ["static=cudart_static"]
    );
    assert_eq!(
        Link::Shared.libraries(&toolkit, target),
        ["dylib:+verbatim=cudart.lib"]
    );
}

#[test]
fn the_loaders_cache_is_matched_by_whole_name() {
    let listing = "2 libs found in cache `/etc/ld.so.cache'
        \tlibcudart.so.12.8 (libc6,x86-64) => /elsewhere/libcudart.so.12.8
        \tlibcudart.so.12 (libc6,x86-64) => /opt/my cuda/libcudart.so.12";
    assert_eq!(
        in_loader_cache(listing, SHARED),
        Some("/opt/my cuda/libcudart.so.12".into())
    );
    assert_eq!(in_loader_cache(listing, "libcudart.so.13"), None);
}
