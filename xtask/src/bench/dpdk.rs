//! DPDK's side of the Ethernet benchmarks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::cargo::ROOT;

/// The libraries that it calls. They load the driver.
const LIBRARIES: [&str; 4] = ["eal", "ethdev", "mbuf", "mempool"];

/// Compiles `bench/peers/dpdk.c` into a library beside `program`, and returns its path.
pub(super) fn build(program: &Path) -> Result<PathBuf> {
    let (sh, library) = (Shell::new()?, program.with_file_name("libdpdk_peer.so"));
    let include = headers(&sh)?;
    let libraries = LIBRARIES.map(|name| format!("-l:librte_{name}.so.23"));
    cmd!(
        sh,
        "gcc -O3 -march=corei7 -shared -fPIC -Wall -Werror -D_GNU_SOURCE -include rte_config.h"
    )
    .args(
        ["dpdk", "x86_64-linux-gnu/dpdk"]
            .map(|part| format!("-isystem{}", include.join(part).display())),
    )
    .arg("-o")
    .arg(&library)
    .arg(format!("{ROOT}/bench/peers/dpdk.c"))
    .args(libraries)
    .quiet()
    .run()?;
    Ok(library)
}

/// Unpacks Debian's headers, once. Installing them would bring in every driver: 200 packages.
fn headers(sh: &Shell) -> Result<PathBuf> {
    let cache = sh.create_dir(
        dirs::cache_dir().context("no cache directory: set HOME")?.join("mlx4-xtask"),
    )?;
    let directory = cache.join("dpdk");
    if !directory.exists() {
        let work = tempfile::tempdir_in(&cache)?;
        let _inside = sh.push_dir(work.path());
        cmd!(sh, "apt-get -qq download libdpdk-dev").read_stderr()?;
        let archive = sh.read_dir(".")?.pop().context("apt-get downloaded no package")?;
        cmd!(sh, "dpkg-deb --extract {archive} package").quiet().run()?;
        std::fs::rename(work.path().join("package/usr/include"), &directory)?;
    }
    Ok(directory)
}
