//! Lists this machine's cards, their ports and limits, and whatever will get in a program's way.

use std::fs;

use mlx4::linux::{self, Linux};
use mlx4::sys::Syscalls;
use mlx4::{Context, Error, LinkLayer, Port};

/// Below this, the rings of a few queue pairs and one modest region use it up.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;

fn main() -> Result<(), Error> {
    let mut cards = 0;
    for device in linux::devices()? {
        let device = device?;
        let name = device.name();
        match Linux::open(name).and_then(|file| describe(name, file)) {
            Ok(()) => cards += 1,
            Err(Error::WrongDriver { .. }) => println!("{name}: not an mlx4 card"),
            // Such as missing permissions. The error says what to do.
            Err(error) => println!("{name}: {error}"),
        }
    }
    if cards == 0 {
        println!("No mlx4 card can be opened.");
        println!("  If there is one, load its drivers: modprobe -a mlx4_ib ib_uverbs");
        println!("  If not, use the built-in simulator: cargo run --release --example mr_tour");
    }
    Ok(())
}

fn describe(name: &str, file: Linux) -> Result<(), Error> {
    let context = Context::open(file, &mut [])?;
    let device = context.device();
    let [_, major, minor, patch] = [48, 32, 16, 0].map(|shift| (device.fw_ver >> shift) as u16);
    println!("{name}: part {}, firmware {major}.{minor}.{patch}", device.vendor_part_id);
    println!(
        "  {} queue pairs, of {} requests with {} pieces",
        device.max_qp, device.max_qp_wr, device.max_sge
    );
    println!("  {} completion queues, of {} entries", device.max_cq, device.max_cqe);
    println!("  {} regions, in {} protection domains", device.max_mr, device.max_pd);

    let mut has_ethernet = false;
    for number in 1..=device.phys_port_cnt {
        let port @ Port { link, state, mtu, lid, .. } = context.port(number)?;
        println!("  port {number}: {link:?}, {state:?}, MTU {}, LID {lid}", mtu.bytes());
        if let Err(down) = port.require_active() {
            println!("  ! {down}");
        }
        has_ethernet |= link == LinkLayer::Ethernet;
    }

    if let Some(limit) = context.backend().pin_limit().filter(|&limit| limit < AMPLE_LOCKED_MEMORY)
    {
        println!(
            "  ! only {} KiB can be registered; raise it with `ulimit -l unlimited`",
            limit >> 10
        );
    }
    if setting("/proc/sys/vm/nr_hugepages") == Some(0) {
        println!(
            "  ! contiguous memory may be refused; reserve huge pages with `sysctl vm.nr_hugepages=512`"
        );
    }
    if has_ethernet
        && setting("/sys/module/mlx4_core/parameters/log_num_mgm_entry_size")
            .is_some_and(|size| size > 0)
    {
        println!(
            "  ! raw Ethernet cannot steer frames; load mlx4_core with log_num_mgm_entry_size=-1"
        );
    }
    Ok(())
}

/// A number that the kernel shows in a file.
fn setting(path: &str) -> Option<i64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
