//! Compiles the peers' side of the benchmarks.

fn main() {
    println!("cargo::rerun-if-changed=peers");
    #[cfg(feature = "peers")]
    {
        cc::Build::new()
            .files(["peers/differential.c", "peers/interpose.c", "peers/libmlx4.c"])
            .warnings_into_errors(true)
            .link_lib_modifier("+whole-archive")
            .compile("peers");
        println!("cargo::rustc-link-lib=ibverbs");

        println!("cargo::rerun-if-env-changed=UCX_PREFIX");
        let mut ucx = cc::Build::new();
        if let Ok(prefix) = std::env::var("UCX_PREFIX") {
            ucx.include(format!("{prefix}/include"));
            println!("cargo::rustc-link-search={prefix}/lib");
            println!("cargo::rustc-link-arg=-Wl,-rpath,{prefix}/lib");
        }
        ucx.file("peers/ucx.c").extra_warnings(false).compile("ucx_peer");
        println!("cargo::rustc-link-lib=ucs");
    }
}
