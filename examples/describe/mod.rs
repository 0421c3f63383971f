//! A card in a few lines, with no GUID or address in them.

use mlx4::sys::Syscalls;
use mlx4::{Context, Error, Port, Queues};

/// Prints the card's identity, limits and ports, and returns the ports.
pub(crate) fn card<S: Syscalls>(context: &Context<'_, S>) -> Result<Vec<Port>, Error> {
    let (device, backend) = (context.device(), context.backend());
    let [major, minor, subminor] = [32, 16, 0].map(|shift| (device.fw_ver >> shift) as u16);
    println!(
        "card      part {}, revision {:#x}, firmware {major}.{minor}.{subminor}",
        device.vendor_part_id, device.hw_ver
    );
    println!(
        "context   ABI {}, {}-byte pages, {}-byte CQEs, {} BlueFlame",
        backend.driver().abi_version,
        backend.page_size(),
        context.provider().cqe_size(),
        if Queues::new(context, &mut [])?.has_blueflame() { "with" } else { "no" },
    );
    println!(
        "limits    {} queue pairs, of {} requests with {} pieces",
        device.max_qp, device.max_qp_wr, device.max_sge
    );
    println!("          {} completion queues, of {} entries", device.max_cq, device.max_cqe);
    println!("          {} regions, in {} protection domains", device.max_mr, device.max_pd);
    if let Some(limit) = backend.pin_limit() {
        println!("          {} KiB of locked memory", limit >> 10);
    }
    let describe = |number| {
        let port @ Port { link, state, mtu, .. } = context.port(number)?;
        println!("port {number}    {link:?}, {state:?}, RDMA MTU {}", mtu.bytes());
        Ok(port)
    };
    (1..=device.phys_port_cnt).map(describe).collect()
}
