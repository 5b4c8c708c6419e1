//! Keeps the committed bindings equal to what bindgen generates.

#[cfg(all(generated, snapshot_version))]
#[test]
fn the_snapshot_is_what_bindgen_generates() {
    use std::path::Path;

    let generated = Path::new(env!("OUT_DIR"));
    let snapshot = Path::new(env!("CARGO_MANIFEST_DIR")).join("snapshot");
    for name in ["types.rs", "functions.rs", "driver.rs"] {
        let [generated, snapshot] = [generated.join(name), snapshot.join(name)];
        let [new, old] = [&generated, &snapshot].map(|file| std::fs::read_to_string(file).unwrap());
        assert!(
            new.lines().eq(old.lines()),
            "the snapshot is stale: cp {} {}",
            generated.display(),
            snapshot.display()
        );
    }
}

#[cfg(not(all(generated, snapshot_version)))]
#[test]
#[ignore = "needs the CUDA 13.0 toolkit and libclang"]
fn not_built() {
    panic!("this build generated no CUDA 13.0 bindings to compare the snapshot with");
}
