//! The Debian packages that tasks need.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Installs those of `packages` that are missing, and says so.
pub(crate) fn require(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let sh = Shell::new()?;
    let format = "${db:Status-Status} ${Package}\n";
    let known = cmd!(sh, "dpkg-query --show --showformat {format} {packages...}")
        .ignore_status()
        .ignore_stderr()
        .read()
        .with_context(|| format!("this needs Debian and its packages {}", packages.join(" ")))?;
    let installed: Vec<_> = known.lines().filter_map(|l| l.strip_prefix("installed ")).collect();
    let missing: Vec<_> = packages.iter().copied().filter(|p| !installed.contains(p)).collect();
    if missing.is_empty() {
        return Ok(());
    }

    let names = missing.join(" ");
    eprintln!("Installing the missing Debian packages: {names}");
    let sudo: &[_] = if rustix::process::geteuid().is_root() { &[] } else { &["sudo"] };
    let apt = || cmd!(sh, "env {sudo...} env DEBIAN_FRONTEND=noninteractive apt-get -qq");
    // One unreachable third-party source fails the update, and need not stop the install.
    apt().arg("update").ignore_status().read()?;
    let install = || apt().args(["install", "--yes", "--no-install-recommends"]).args(&missing);
    let advice = || format!("cannot install packages; as root, run: apt-get install {names}");
    // Such as a backported qemu-utils, which conflicts with the release's own QEMU.
    let plan = install().arg("--simulate").read().with_context(advice)?;
    for package in plan.lines().filter_map(|line| line.strip_prefix("Remv ")) {
        eprintln!("warning: apt removes {package}, which conflicts with them");
    }
    install().read().map(drop).with_context(advice)
}
