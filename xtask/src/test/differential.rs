//! Logs the firmware commands of Linux's driver, and has a test compare our own driver's with them.

use std::ffi::OsStr;
use std::io;

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;
use xshell::{Shell, cmd};

use crate::cargo;
use crate::guest::Guest;

pub(super) fn run() -> Result<()> {
    let tests = cargo::build_tested(&["--test=native"], "native")?;
    let only = |test| ["--ignored", "--nocapture", "--exact", test].map(OsStr::new);
    let log = NamedTempFile::new()?;

    let guest = Guest { command_log: Some(log.path().into()), ..Guest::default() };
    let command = [&[tests.as_os_str()], &only("differential::on_linux")[..]].concat();
    let status = guest.run(&command, &mut io::stdout(), &mut io::stderr())?;
    ensure!(status == 0, "the verbs failed on Linux");

    let (shell, compare) = (Shell::new()?, only("differential::contexts_match_linuxs"));
    Ok(cmd!(shell, "{tests} {compare...}").env("LINUX_COMMAND_LOG", log.path()).quiet().run()?)
}
