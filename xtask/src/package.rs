//! `cargo xtask package`: the crates work for someone who does not have this checkout.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::cargo::{self, CARGO, ROOT};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LIBRARIES: [&str; 4] = ["uverbs", "mlx4", "mlx4-sim", "mlx4-conformance"];

/// Runs the README's first example in a crate outside the checkout: on the packaged crates, and
/// then on the last commit, by its git URL.
pub(crate) fn run() -> Result<()> {
    let root = Path::new(ROOT).canonicalize()?;
    let scratch = tempfile::tempdir()?;
    let sh = Shell::new()?;
    // Kept between runs, so that the dependencies are built once.
    let target = root.join("target/outside");
    sh.set_var("CARGO_TARGET_DIR", &target);

    // The outside crate builds each package, so cargo need not do so as well.
    sh.change_dir(&root);
    let selection = LIBRARIES.map(|name| format!("--package={name}"));
    cmd!(sh, "{CARGO} package --quiet --allow-dirty --no-verify {selection...}").quiet().run()?;

    sh.change_dir(scratch.path());
    let mut patches = String::from("[patch.crates-io]\n");
    for name in LIBRARIES {
        let archive = target.join(format!("package/{name}-{VERSION}.crate"));
        cmd!(sh, "tar --extract --gzip --touch --file {archive}").quiet().run()?;
        patches += &format!("{name}.path = '../{name}-{VERSION}'\n");
    }
    let example = first_example(&fs::read_to_string(root.join("README.md"))?)?;
    let git = format!("{{ git = {:?} }}", format!("file://{}", root.display()));
    for (name, source, tail) in
        [("packages", &format!("'{VERSION}'"), &*patches), ("git", &git, "")]
    {
        let dependencies = LIBRARIES.map(|library| format!("{library} = {source}\n")).concat();
        let manifest = format!(
            "[package]\nname = 'from-{name}'\nedition = '2024'\n[dependencies]\n{dependencies}{tail}"
        );
        let _inside = sh.push_dir(sh.create_dir(name)?);
        sh.write_file("Cargo.toml", manifest)?;
        sh.write_file("src/main.rs", &example)?;
        // The versions that the tests ran with.
        sh.copy_file(root.join("Cargo.lock"), "Cargo.lock")?;
        cmd!(sh, "{CARGO} run --quiet")
            .quiet()
            .run()
            .with_context(|| format!("the example failed from {name}"))?;
        println!("The README's example runs from {name}");
    }
    Ok(())
}

fn first_example(readme: &str) -> Result<String> {
    let block = readme.split_once("```rust\n").and_then(|(_, rest)| rest.split_once("```"));
    Ok(block.context("the README has no Rust example")?.0.to_owned())
}

/// Checks that `mlx4` builds with no feature, and with each alone.
pub(crate) fn check_features() -> Result<()> {
    let sh = Shell::new()?;
    let metadata =
        cmd!(sh, "{CARGO} metadata --no-deps --format-version=1 --manifest-path={ROOT}/Cargo.toml")
            .read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let mlx4 =
        packages.find(|package| package["name"] == "mlx4").context("no package is called mlx4")?;
    let features = mlx4["features"].as_object().context("mlx4 has no features")?.keys();
    for feature in features.map(String::as_str).filter(|&name| name != "default").chain([""]) {
        cargo::run(&[
            "check",
            "--quiet",
            "--package=mlx4",
            "--no-default-features",
            "--features",
            feature,
        ])?;
        println!("mlx4 builds with the features [{feature}]");
    }
    Ok(())
}
