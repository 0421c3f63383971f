//! Links the image by its own script, with no C library or start-up files.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/link.ld");
    println!("cargo::rerun-if-changed={script}");
    for argument in ["-nostartfiles", "-nostdlib", "-static", "-no-pie", &format!("-T{script}")] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
