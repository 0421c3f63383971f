//! Building parts of the workspace and finding what was built.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Deserializer, Value};

/// The cargo that built this program.
pub(crate) const CARGO: &str = env!("CARGO");

/// The workspace's top directory.
pub(crate) const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// What the tests build. Cargo builds a crate again for each set of features, so every program
/// that a test needs comes from this one selection.
const TESTED: [&str; 2] = ["--workspace", "--features=mlx4-sim/qemu"];

/// Set in the processes that run tiers of `cargo xtask test`.
pub(crate) const IN_TIER: &str = "XTASK_IN_TIER";

/// A cargo command that runs in the workspace, wherever xtask was started.
pub(crate) fn cargo(arguments: &[&str]) -> Command {
    let mut command = Command::new(CARGO);
    command.current_dir(ROOT).args(arguments);
    command
}

/// Runs a cargo command, which must succeed.
pub(crate) fn run(arguments: &[&str]) -> Result<()> {
    let status = cargo(arguments).status().context("cannot start cargo")?;
    ensure!(status.success(), "cargo {} failed", arguments.join(" "));
    Ok(())
}

/// Runs `cargo test`, which must succeed, on the tests' selection.
pub(crate) fn test(arguments: &[&str]) -> Result<()> {
    run(&[&["test"], &TESTED[..], arguments].concat())
}

/// Runs a cargo command that builds the target `name`, and returns the executable.
pub(crate) fn build(arguments: &[&str], name: &str) -> Result<PathBuf> {
    let output = cargo(arguments)
        .args(["--quiet", "--message-format=json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .output()
        .context("cannot start cargo")?;
    ensure!(output.status.success(), "cannot build {name}");
    Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .map_while(Result::ok)
        .filter(|message| message["target"]["name"] == name)
        // Not the unit tests of a program, which have its name.
        .filter(|message| {
            message["profile"]["test"] == false || message["target"]["kind"][0] == "test"
        })
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no executable called {name}"))
}

/// Builds the test binary, example or program that `target` selects, as the tests do.
pub(crate) fn build_tested(target: &[&str], name: &str) -> Result<PathBuf> {
    // Naming any test makes the features of dev-dependencies count, as they do for `cargo test`.
    build(&[&["build", "--test=guest"], &TESTED[..], target].concat(), name)
}

/// Builds the program `name`: as the tests do while they run, and otherwise by itself, from `alone`.
pub(crate) fn build_program(alone: &[&str], name: &str) -> Result<PathBuf> {
    match env::var_os(IN_TIER) {
        Some(_) => build_tested(&["--bin", name], name),
        None => build(&[&["build", "--bin", name], alone].concat(), name),
    }
}
