//! Tests of `cargo xtask guest` itself. Each boots a guest, so `cargo xtask test` runs them.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::thread::sleep;
use std::time::Duration;

fn guest(options: &[&str], script: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    command.arg("guest").args(options).args(["--", "sh", "-c", script, "sh"]);
    command
}

#[track_caller]
fn assert_fails(output: &Output, status: i32, message: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(stderr.contains(message), "no {message:?} in: {stderr}");
    assert_eq!(output.status.code(), Some(status), "{stderr}");
}

/// The live processes whose environment holds `mark`, which they inherit from xtask.
fn processes_marked(mark: &Path) -> usize {
    let mark = mark.as_os_str().as_bytes();
    let entries = fs::read_dir("/proc").unwrap();
    let environments =
        entries.filter_map(|entry| fs::read(entry.ok()?.path().join("environ")).ok());
    environments.filter(|text| text.windows(mark.len()).any(|window| window == mark)).count()
}

#[track_caller]
fn assert_nothing_left(temporary: &Path) {
    let gone = (0..100).any(|_| {
        sleep(Duration::from_millis(50));
        processes_marked(temporary) == 0
    });
    assert!(gone, "a process outlived xtask");
    assert_eq!(fs::read_dir(temporary).unwrap().count(), 0, "a temporary file outlived xtask");
}

#[test]
#[ignore = "boots a guest"]
fn arguments_directory_streams_and_status_pass_unchanged() {
    let directory = tempfile::Builder::new().prefix("it's a $dir ").tempdir_in("/tmp").unwrap();
    fs::write(directory.path().join("file"), "from the host").unwrap();
    let arguments: [&[u8]; 8] = [
        b"",
        b"a  b",
        b"'\"\\",
        b"one\ntwo\n",
        b"$(exit) `exit` $HOME *",
        b"--",
        b"a=b",
        b"\xff\r",
    ];
    let script = r#"
        printf '%s\0' "$@" "$(pwd -P)" "$(cat file)" "$GREETING"
        echo changed >file
        seq 100000 >/dev/stderr
        sleep 1000 &
        exit 42"#;
    let output = guest(&["--cards=0", "--env=GREETING=a 'b'=c"], script)
        .args(arguments.map(OsStr::from_bytes))
        .current_dir(&directory)
        .output()
        .unwrap();

    let rest = [directory.path().as_os_str().as_bytes(), b"from the host", b"a 'b'=c", b""];
    assert_eq!(output.stdout, [&arguments[..], &rest].concat().join(&0));
    let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    assert!(output.stderr == numbers.as_bytes(), "stderr was changed");
    assert_eq!(output.status.code(), Some(42));
    assert_eq!(fs::read(directory.path().join("file")).unwrap(), b"from the host");
}

#[test]
#[ignore = "boots a guest"]
fn the_guest_is_set_up_as_asked() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let options = ["--cards=2", "--cqe32", "--command-log", log.path().to_str().unwrap()];
    let script = "cd /sys/class; ulimit -l; cat infiniband/mlx4_[01]/ports/1/state \
                  infiniband_verbs/uverbs0/abi_version net/lo/carrier /proc/sys/vm/nr_hugepages";
    let output = guest(&options, script).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_eq!(output.stdout, b"unlimited\n4: ACTIVE\n4: ACTIVE\n3\n1\n64\n");
    assert!(fs::read_to_string(log).unwrap().contains("card=1 opcode=InitHca"));
}

#[test]
#[ignore = "boots a guest"]
fn a_violation_fails_a_command_that_succeeds() {
    // Stopping the card's DMA under a live driver makes its next firmware command break a rule.
    let script = r"
        printf '\002' | dd of=/sys/bus/pci/devices/0000:00:04.0/config bs=1 seek=4 2>/dev/null
        read -r lid </sys/class/infiniband/mlx4_0/ports/1/lid &
        sleep 1
        echo b >/proc/sysrq-trigger";
    assert_fails(&guest(&[], script).output().unwrap(), 125, "violation on card 0");
}

#[test]
#[ignore = "boots a guest"]
fn a_kernel_crash_is_shown() {
    let output = guest(&["--cards=0"], "echo c >/proc/sysrq-trigger").output().unwrap();
    assert_fails(&output, 125, "Kernel panic");
}

#[test]
#[ignore = "boots a guest"]
fn a_timeout_leaves_nothing_behind() {
    let temporary = tempfile::tempdir().unwrap();
    let output = guest(&["--timeout=1"], "sleep 1000").env("TMPDIR", temporary.path()).output();
    assert_fails(&output.unwrap(), 124, "timed out");
    assert_nothing_left(temporary.path());
}

#[test]
#[ignore = "boots a guest"]
fn output_is_streamed_and_killing_xtask_leaves_nothing_behind() {
    let temporary = tempfile::tempdir().unwrap();
    let mut command = guest(&["--cards=0"], "echo started; sleep 1000");
    let mut xtask = command.env("TMPDIR", temporary.path()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(xtask.stdout.as_mut().unwrap()).lines().next();
    let running = processes_marked(temporary.path());
    xtask.kill().unwrap();
    xtask.wait().unwrap();

    assert_eq!(line.unwrap().unwrap(), "started");
    assert_eq!(running, 3, "xtask, the model and QEMU");
    assert_nothing_left(temporary.path());
}

#[test]
fn bad_options_are_refused_before_booting() {
    for (option, message) in [
        ("--kernel=5.10", "6.1, 6.12"),
        ("--env=NAME", "NAME=VALUE"),
        ("--param=debug_level=1", "MODULE.NAME=VALUE"),
        ("--param=a.b=1 init=/bin/sh", "without spaces"),
        ("--cards=3", "0..=2"),
    ] {
        assert_fails(&guest(&[option], "true").output().unwrap(), 2, message);
    }
}
