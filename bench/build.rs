//! Compiles the peers' side of the benchmarks.

fn main() {
    println!("cargo::rerun-if-changed=peers");
    #[cfg(feature = "peers")]
    {
        cc::Build::new()
            .files(["peers/interpose.c", "peers/libmlx4.c"])
            .warnings_into_errors(true)
            .link_lib_modifier("+whole-archive")
            .compile("peers");
        println!("cargo::rustc-link-lib=ibverbs");
    }
}
