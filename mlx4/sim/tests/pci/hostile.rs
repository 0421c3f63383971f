//! Nonsense from the driver may earn violations, and must not make the model panic or spin.

use mlx4::hw::command::Opcode;
use mlx4::hw::cq::CqContext;
use mlx4::hw::icm::HcaFlags;
use mlx4::hw::mpt::MptFlags;
use mlx4::hw::qp::{QpMailbox, Service};
use mlx4::hw::registers::{HCR, RESET};
use mlx4::hw::uar::{CQ_DOORBELL, SEND_DOORBELL};
use mlx4::hw::wqe::{
    ControlSegment, DatagramSegment, InlineHeader, LsoHeader, RemoteAddressSegment, SendOpcode,
};
use mlx4_sim::{BAR_SIZES, Config, Execution};
use stress::Noise;
use zerocopy::IntoBytes;

use crate::rig::{PD, Rig, UAR, layout};

type Trial = fn(&mut Rig, &mut Noise<'_>);

/// The fuzzer runs these too.
pub(crate) const TRIALS: [Trial; 3] =
    [random_register_accesses, random_commands, random_work_on_damaged_regions];

/// Returns how many violations the trial earned.
pub(crate) fn run(trial: Trial, noise: &mut Noise<'_>) -> usize {
    let mut hca = layout();
    hca.set_hca_flags(noise.pick(&[HcaFlags::FLOW_STEERING, HcaFlags::empty()]));
    let mut rig = Rig::new(Execution::AtDoorbell);
    let config = if noise.one_in(2) { Config::default() } else { Config::default().ethernet() };
    rig.add_open_card(config, hca);
    trial(&mut rig, noise);
    (0..20).for_each(|_| rig.fabric.make_progress());
    rig.card().take_violations().len()
}

/// Set `SEEDS` in the environment for a longer run.
#[test]
fn nonsense_earns_violations_and_nothing_worse() {
    let seeds = std::env::var("SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    for (number, trial) in TRIALS.into_iter().enumerate() {
        let violations = (0..seeds).map(|seed| {
            println!("trial {number}, seed {seed}");
            run(trial, &mut Noise(&Noise::seeded(seed, 1 << 15)))
        });
        assert!(
            violations.sum::<usize>() > 0,
            "the nonsense never reached anything that checks it"
        );
    }
}

fn random_register_accesses(rig: &mut Rig, noise: &mut Noise<'_>) {
    rig.pair();
    let uar = UAR as usize * 4096;
    let targets =
        [HCR, RESET, 0x7_c000, uar + SEND_DOORBELL, uar + CQ_DOORBELL, 0x1800, (4 << 20) + uar];
    for _ in 0..200 {
        let (bar, size) = noise.pick(&BAR_SIZES);
        let near = noise.pick(&targets) + 4 * noise.below(8);
        let offset = if noise.one_in(8) { noise.below(2 * size) } else { near };
        let mut bytes = vec![0; noise.pick(&[0, 1, 4, 4, 4, 8, 64, 1024])];
        noise.fill(&mut bytes);
        match noise.below(32) {
            0 => rig.fabric.config_write(0, 8 + noise.below(4088), &bytes),
            1..8 => rig.fabric.bar_read(0, bar, offset, &mut bytes),
            _ => rig.fabric.bar_write(0, bar, offset, &bytes),
        }
    }
}

fn random_commands(rig: &mut Rig, noise: &mut Noise<'_>) {
    let opcodes: Vec<_> = (0..0x1000).filter_map(Opcode::from_raw).collect();
    let ((mut qp, _), (_, cq)) = (rig.pair(), rig.describe_cq(2));
    let mpt = rig.describe_region(1, MptFlags::all() - MptFlags::PHYSICAL);
    let context = QpMailbox { context: qp.context, ..QpMailbox::ZERO };
    let hca = layout();
    let mailboxes = [
        context.as_bytes(),
        cq.as_bytes(),
        mpt.as_bytes(),
        hca.as_bytes(),
        CqContext::ZERO.as_bytes(),
    ];
    let indices = [1, 4, 0x201, qp.number, qp.cq.number, mpt.key.get(), rig.index(), noise.word()];
    for _ in 0..100 {
        let mut mailbox = noise.pick(&mailboxes).to_vec();
        noise.damage(&mut mailbox);
        let (opcode, index) = (noise.pick(&opcodes), noise.pick(&indices));
        _ = rig.send(opcode, noise.below(3) as u8, index, mailbox.as_slice());
        rig.post(&mut qp, SendOpcode::Nop, &[]);
    }
}

fn random_work_on_damaged_regions(rig: &mut Rig, noise: &mut Noise<'_>) {
    let opcodes: Vec<_> = (0..32).filter_map(SendOpcode::from_raw).collect();
    for service in [Service::Rc, Service::Uc, Service::Ud, Service::Xrc, Service::Raw] {
        let mut mpt = rig.describe_region(2, MptFlags::all() - MptFlags::PHYSICAL);
        let region = rig.enable(&mpt);
        let location = layout().dmpt_base.get() + 64 * u64::from(mpt.key);
        mpt.set_status(0);
        noise.damage(mpt.as_mut_bytes());
        rig.store(location, &mpt);
        let (mut qp, mut peer) = rig.pair_with(service, |_, _| ());

        let mut datagram = DatagramSegment { qpn: peer.number.into(), ..DatagramSegment::ZERO };
        datagram.address.set_pd(PD);
        datagram.address.dlid = qp.context.path.dlid;
        let (remote, data) =
            (RemoteAddressSegment::new(region.address, region.key), region.at(0, 60));
        let lso = LsoHeader { mss: (noise.below(64) as u16).into(), header_length: 12.into() };
        let inline = [InlineHeader::new(12).as_bytes(), &[1; 12]].concat();
        let headers = [lso.as_bytes(), &[1; 12]].concat();
        let segments = [datagram.as_bytes(), remote.as_bytes(), data.as_bytes(), &inline, &headers];
        for _ in 0..4 {
            let mut scatter = region.at(0, 200);
            noise.damage(scatter.as_mut_bytes());
            rig.receive(&mut peer, scatter);
            let mut wqe = [noise.pick(&segments), data.as_bytes()].concat();
            noise.damage(&mut wqe);
            let control = ControlSegment {
                flags: noise.word().into(),
                immediate: region.key.into(),
                ..ControlSegment::ZERO
            };
            rig.post_with(&mut qp, noise.pick(&opcodes), control, &[&wqe]);
        }
    }
}
