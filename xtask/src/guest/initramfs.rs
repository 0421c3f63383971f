//! The guest's first file system: busybox, the kernel's modules, `init` and the job.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use cpio::NewcBuilder;
use walkdir::WalkDir;

const BUSYBOX: &str = "/bin/busybox";
const DIRECTORY: u32 = 0o040_755;
const EXECUTABLE: u32 = 0o100_755;

/// Archives the tree `root` together with an `init` that runs `job`.
pub(super) fn build(root: &Path, job: &[u8]) -> Result<File> {
    let mut archive = BufWriter::new(tempfile::tempfile()?);
    let mut add = |name: &str, mode, contents: &[u8]| -> Result<()> {
        let size = contents.len().try_into()?;
        let mut entry = NewcBuilder::new(name).mode(mode).write(&mut archive, size);
        entry.write_all(contents)?;
        entry.finish()?;
        Ok(())
    };

    for entry in WalkDir::new(root).min_depth(1) {
        let entry = entry?;
        let name = entry.path().strip_prefix(root)?.to_string_lossy();
        if entry.file_type().is_dir() {
            add(&name, DIRECTORY, &[])?;
        } else {
            add(&name, EXECUTABLE, &fs::read(entry.path())?)?;
        }
    }
    add("busybox", EXECUTABLE, &fs::read(BUSYBOX).context(BUSYBOX)?)?;
    add("init", EXECUTABLE, include_bytes!("init.sh"))?;
    add("job", EXECUTABLE, job)?;
    Ok(cpio::newc::trailer(archive)?.into_inner()?)
}
