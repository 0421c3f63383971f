//! A card that cannot be had gets an error that says what to do.

use std::path::Path;
use std::thread;

use rustix::process::Uid;
use uverbs::Errno;

use crate::{CARD, open};

#[track_caller]
fn assert_refused(address: &str, errno: Errno, advice: &str) {
    let error = open(address).err().expect("the card was opened");
    assert_eq!(error.errno(), Some(errno), "{error}");
    assert!(error.to_string().contains(advice), "{error}");
}

#[test]
#[ignore = "needs a VFIO guest"]
fn an_empty_slot() {
    assert_refused("00:1E.0", Errno::ENOENT, "lspci");
}

#[test]
#[ignore = "needs a VFIO guest"]
fn another_kind_of_device() {
    assert_refused("00:00.0", Errno::ENODEV, "no ConnectX-3");
}

#[test]
#[ignore = "needs a VFIO guest"]
fn a_card_that_linux_drives() {
    assert_refused("00:05.0", Errno::EBUSY, "not bound to vfio-pci");
    assert!(Path::new("/sys/class/infiniband/mlx4_0").exists());
}

#[test]
#[ignore = "needs a VFIO guest"]
fn a_card_that_is_open_until_it_is_closed() {
    let first = open("00:04.0").unwrap();
    assert_refused(CARD, Errno::EBUSY, "open already");
    drop(first);
    open(CARD).unwrap();
}

#[test]
#[ignore = "needs a VFIO guest"]
fn a_user_without_access() {
    let as_nobody = || {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        assert_refused(CARD, Errno::EACCES, "/dev/vfio");
    };
    thread::spawn(as_nobody).join().unwrap();
}

#[test]
#[ignore = "needs a guest without --vfio"]
fn a_machine_without_an_iommu() {
    assert_refused(CARD, Errno::ENODEV, "intel_iommu=on");
}
