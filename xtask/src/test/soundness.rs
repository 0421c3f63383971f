//! The tiers that need a build of their own: under AddressSanitizer, and with no panic handler.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, cargo};

/// Runs the in-process tests and the hostile ones under AddressSanitizer.
pub(super) fn sanitized() -> Result<()> {
    let test = |selection: &[&str]| {
        // With a target named, build scripts and macros are not instrumented.
        let mut command = cargo(&["test", "--target=host-tuple", "--package=uverbs"]);
        let flags = "-Zsanitizer=address";
        // The variable unlocks that flag, and has rustdoc check the error codes of `compile_fail`.
        command.envs([("RUSTC_BOOTSTRAP", "1"), ("RUSTFLAGS", flags), ("RUSTDOCFLAGS", flags)]);
        // Tests forget handles on purpose. The card model counts what really leaks.
        command.envs([("ASAN_OPTIONS", "detect_leaks=0"), ("SEEDS", "50")]);
        command.args(["--package=stress", "--target-dir=target/sanitized", "--quiet"]);
        ensure!(command.args(selection).status()?.success(), "a test failed under the sanitizer");
        Ok(())
    };
    // The sweep repeats the conformance cases thousands of times, which here takes minutes.
    test(&["--lib", "--test=native", "--", "--skip=sweep::"])?;
    test(&["--doc", "--", "Misuse"])
}

/// Links `tests/no_panic`, and checks that a planted panic would have stopped that.
pub(super) fn panic_free() -> Result<()> {
    let build = ["build", "--release", "--manifest-path=tests/no_panic/Cargo.toml"];
    cargo::run(&build).context("a panic may be reachable; see docs/robustness.md")?;
    let planted = cargo(&build).arg("--features=planted").stdout(Stdio::null()).output()?;
    let is_caught = String::from_utf8_lossy(&planted.stderr).contains("a_panic_is_reachable");
    ensure!(!planted.status.success() && is_caught, "a planted panic linked");
    Ok(())
}
