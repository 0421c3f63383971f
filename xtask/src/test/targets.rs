//! The driver builds for machines with no operating system, with their barriers.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::cargo::{CARGO, ROOT};

struct Target {
    name: &'static str,
    features: &'static str,
    /// The instructions that order accesses to and from the card. x86 needs none.
    barriers: &'static [&'static str],
}

const TARGETS: [Target; 2] = [
    Target { name: "x86_64-unknown-none", features: "x86", barriers: &[] },
    Target { name: "aarch64-unknown-none", features: "", barriers: &["dmb\toshst", "dmb\toshld"] },
];

/// Where `core` comes from for those targets.
pub(super) enum Core {
    /// The toolchain has them.
    Installed,
    /// It is built from source, by this wrapper of `rustc`, whose sysroot has that.
    Source(PathBuf),
}

impl Core {
    /// Adds the targets with rustup or, where rustup cannot download, gets the source from conda-forge.
    pub(super) fn fetch() -> Result<Self> {
        let sh = Shell::new()?;
        let version = cmd!(sh, "rustc --version").read()?;
        let version = version.split(' ').nth(1).context("rustc did not tell its version")?;
        let sysroot = crate::cache_directory()?.join(format!("rust-{version}"));
        let wrapper = sysroot.join("rustc");
        if wrapper.exists() {
            return Ok(Self::Source(wrapper));
        }
        let names = TARGETS.map(|target| target.name);
        if cmd!(sh, "timeout 120 rustup target add {names...}")
            .quiet()
            .ignore_stderr()
            .run()
            .is_ok()
        {
            return Ok(Self::Installed);
        }

        cmd!(sh, "micromamba create --quiet --yes --no-deps -c conda-forge -p {sysroot} rust-src={version}")
            .run()
            .context("this needs `rustup target add`, or micromamba for the source of `core`")?;
        // Build scripts and macros still need the host's standard library.
        let host = cmd!(sh, "rustc --print host-tuple").read()?;
        let toolchain = cmd!(sh, "rustc --print sysroot").read()?;
        cmd!(sh, "ln --symbolic --force {toolchain}/lib/rustlib/{host} {sysroot}/lib/rustlib/")
            .quiet()
            .run()?;
        fs::write(&wrapper, "#!/bin/sh\nexec rustc --sysroot \"${0%/*}\" \"$@\"\n")?;
        fs::set_permissions(&wrapper, Permissions::from_mode(0o755))?;
        Ok(Self::Source(wrapper))
    }
}

pub(super) fn run() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(ROOT);
    let directory = Path::new(ROOT).join("target/bare");
    sh.set_var("CARGO_TARGET_DIR", &directory);
    sh.set_var("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
    let build_std = match Core::fetch()? {
        Core::Installed => None,
        Core::Source(wrapper) => {
            sh.set_var("RUSTC", wrapper);
            sh.set_var("RUSTC_BOOTSTRAP", "1");
            Some("-Zbuild-std=core")
        }
    };
    for Target { name, features, barriers } in TARGETS {
        let assembly = directory.join(name).with_extension("s");
        let selection = ["--package=mlx4", "--no-default-features", "--features", features];
        cmd!(sh, "{CARGO} rustc --quiet {build_std...} {selection...} --target {name} -- -Ccodegen-units=1 --emit asm={assembly}")
            .quiet()
            .run()?;
        let assembly = fs::read_to_string(assembly)?;
        for barrier in barriers {
            ensure!(assembly.contains(barrier), "the code for {name} has no `{barrier}`");
        }
        let with_defaults = cmd!(sh, "{CARGO} build --package=mlx4 {build_std...} --target {name}");
        let complaint = with_defaults.ignore_status().read_stderr()?;
        ensure!(complaint.contains("set `default-features = false`"), "no advice in:\n{complaint}");
        println!("uverbs and mlx4 build for {name}");
    }
    Ok(())
}
