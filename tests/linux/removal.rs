//! The driver is unbound from the card while it is in use.

use std::time::{Duration, Instant};
use std::{fs, thread};

use uverbs::linux::Linux;
use uverbs::sys::Syscalls;
use uverbs::{Access, Errno, Error};

use crate::card::{CARD, Context, Loopback, MARK, Side, open, open_with, queues, slots};
use crate::os::{Mapping, PAGE, figure, reconfigure};

const DRIVER: &str = "/sys/bus/pci/drivers/mlx4_core";

fn wait_until(what: &str, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_done() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Brings the card back when dropped, for the tests that follow.
struct Rebind(String);

impl Drop for Rebind {
    fn drop(&mut self) {
        reconfigure(format!("{DRIVER}/bind"), &self.0);
        let port = || Context::open(Linux::open(CARD)?, slots())?.port(1)?.require_active();
        wait_until("the card is back", || port().is_ok());
    }
}

#[test]
#[ignore = "needs the guest"]
fn after_removal_teardown_returns_everything() {
    let (mapping, context) = (Mapping::new(PAGE), open_with(MARK));
    let pd = context.create_pd().unwrap();
    let mut region = pd.register(mapping.memory(0..PAGE), Access::READ_WRITE).unwrap();
    let mut side = Side::new(queues(&context), &pd).connect(|own| own);
    side.receive(region.buffer(0..8).unwrap());
    context.check_health().unwrap();

    let device = fs::read_link(format!("/sys/class/infiniband/{CARD}/device")).unwrap();
    let address = device.file_name().unwrap().to_str().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| reconfigure(format!("{DRIVER}/unbind"), address));
        wait_until("the card is gone", || context.backend().is_gone());
        assert_eq!(figure("/proc/self/status", "VmPin:"), 0, "gone, but with objects left");
    });
    let rebind = Rebind(address.to_owned());

    assert_eq!(Linux::open(CARD).err(), Some(Error::NoDevice));
    assert_eq!(context.create_pd().unwrap_err().errno(), Some(Errno::EIO));
    side.send(region.buffer(8..16).unwrap());
    assert_eq!(side.queues.wait(side.cq, Duration::from_millis(10)).err(), Some(Error::DeviceGone));

    // A new device with the same name and number does not revive the old context.
    drop(rebind);
    assert_eq!(context.check_health(), Err(Error::DeviceGone));

    let mut returned = 0;
    side.queues.destroy_qp(side.qp, |_| returned += 1).unwrap();
    side.queues.destroy_cq(side.cq).unwrap();
    region.deregister().unwrap();
    pd.destroy().unwrap();
    assert_eq!((returned, side.queues.slots_in_use(), context.slots_in_use()), (2, 0, 0));
    mapping.assert_inherited([0], [true]);

    let context = open();
    let pd = context.create_pd().unwrap();
    let region = pd.register(mapping.memory(0..PAGE), Access::READ_WRITE).unwrap();
    Loopback::new(&pd).write(region.remote(), b"again");
    assert_eq!(mapping.read(0..5), b"again");
}
