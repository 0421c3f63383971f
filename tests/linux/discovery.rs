//! Finding and opening devices.

use std::fs::{self, File};
use std::net::Ipv6Addr;

use uverbs::abi::DriverId;
use uverbs::linux::{self, AsFd, Linux};
use uverbs::sys::Syscalls;
use uverbs::{Errno, Error};

use crate::card::{CARD, Context, open, slots};
use crate::os::Footprint;

#[test]
#[ignore = "needs the guest"]
fn each_device_is_listed_and_knows_its_driver() {
    let mut found: Vec<_> = linux::devices()
        .unwrap()
        .map(|device| device.unwrap().name().to_owned())
        .map(|name| (Linux::open(&name).unwrap().driver().id, name))
        .collect();
    found.sort_by_key(|(id, _)| id.0);
    assert_eq!(found, [(DriverId::MLX4, CARD.into()), (DriverId::RXE, "rxe0".into())]);

    let refusal = Context::open(Linux::open("rxe0").unwrap(), slots()).err();
    assert!(matches!(refusal, Some(Error::WrongDriver { id: DriverId::RXE, .. })));
}

#[test]
fn a_name_is_never_a_path() {
    let long = "x".repeat(5000);
    for name in ["", ".", "mlx4", "mlx4_0/", "mlx4_0\n", "mlx4_0\0", "../infiniband/mlx4_0", &long]
    {
        assert_eq!(Linux::open(name).err(), Some(Error::NoDevice), "{name:?}");
    }
}

#[test]
fn only_a_uverbs_file_is_taken_over() {
    for path in ["/dev/null", "/proc/self/status", "/"] {
        let refusal = Linux::from_fd(File::open(path).unwrap().into()).unwrap_err();
        assert!(refusal.to_string().contains("not the uverbs file"), "{refusal}");
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_descriptor_leads_back_to_its_device() {
    let opened = Linux::open(CARD).unwrap();
    let taken_over = Linux::from_fd(opened.as_fd().try_clone_to_owned().unwrap()).unwrap();
    assert_eq!(taken_over.driver(), opened.driver());

    let text = fs::read_to_string(format!("/sys/class/infiniband/{CARD}/ports/1/gids/0")).unwrap();
    assert_eq!(taken_over.gid(1, 0).unwrap().0, text.trim().parse::<Ipv6Addr>().unwrap().octets());
    assert_eq!(taken_over.gid(3, 0).unwrap_err().errno, Errno::EINVAL);
    assert_eq!(taken_over.gid(1, 255).unwrap_err().errno, Errno::EINVAL);
    assert!(!taken_over.is_gone());
}

#[test]
#[ignore = "needs the guest"]
fn a_closed_context_leaves_nothing_behind() {
    // The first one maps the page that the process keeps.
    drop(open());
    let before = Footprint::now();
    drop(open());
    assert_eq!(Footprint::now(), before);
}
