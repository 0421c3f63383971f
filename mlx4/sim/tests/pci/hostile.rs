//! Nonsense from the driver may earn violations, and must not make the model panic or spin.

use fastrand::Rng;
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
use zerocopy::IntoBytes;

use crate::rig::{PD, Rig, UAR, layout};

/// Set `SEEDS` in the environment for a longer run.
fn each_seed(trial: impl Fn(&mut Rig, &mut Rng)) {
    let seeds = std::env::var("SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    let mut violations = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let mut hca = layout();
        hca.set_hca_flags(if rng.bool() { HcaFlags::FLOW_STEERING } else { HcaFlags::empty() });
        let mut rig = Rig::new(Execution::AtDoorbell);
        let config = if rng.bool() { Config::default() } else { Config::default().ethernet() };
        rig.add_open_card(config, hca);
        trial(&mut rig, &mut rng);
        (0..20).for_each(|_| rig.fabric.make_progress());
        violations += rig.card().take_violations().len();
    }
    assert!(violations > 0, "the nonsense never reached anything that checks it");
}

/// Sound input gets further than noise does, so only a few bytes change, often to extremes.
fn damage(rng: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..rng.usize(..4).min(bytes.len()) {
        let start = rng.usize(..bytes.len());
        let (length, value) =
            (rng.choice([1, 1, 4, 8]).unwrap(), [0, 0xff, rng.u8(..)][rng.usize(..3)]);
        bytes[start..].iter_mut().take(length).for_each(|byte| *byte = value);
    }
}

#[test]
fn random_register_accesses() {
    each_seed(|rig, rng| {
        rig.pair();
        let uar = UAR as usize * 4096;
        let targets =
            [HCR, RESET, 0x7_c000, uar + SEND_DOORBELL, uar + CQ_DOORBELL, 0x1800, (4 << 20) + uar];
        for _ in 0..200 {
            let (bar, size) = rng.choice(BAR_SIZES).unwrap();
            let near = rng.choice(targets).unwrap() + 4 * rng.usize(..8);
            let offset = if rng.u8(..) < 32 { rng.usize(..2 * size) } else { near };
            let mut bytes = vec![0; rng.choice([0, 1, 4, 4, 4, 8, 64, 1024]).unwrap()];
            rng.fill(&mut bytes);
            match rng.u8(..32) {
                0 => rig.fabric.config_write(0, rng.usize(8..4096), &bytes),
                1..8 => rig.fabric.bar_read(0, bar, offset, &mut bytes),
                _ => rig.fabric.bar_write(0, bar, offset, &bytes),
            }
        }
    });
}

#[test]
fn random_commands() {
    let opcodes: Vec<_> = (0..0x1000).filter_map(Opcode::from_raw).collect();
    each_seed(|rig, rng| {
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
        let indices =
            [1, 4, 0x201, qp.number, qp.cq.number, mpt.key.get(), rig.index(), rng.u32(..)];
        for _ in 0..100 {
            let mut mailbox = rng.choice(mailboxes).unwrap().to_vec();
            damage(rng, &mut mailbox);
            let (opcode, index) = (*rng.choice(&opcodes).unwrap(), rng.choice(indices).unwrap());
            _ = rig.send(opcode, rng.u8(..3), index, mailbox.as_slice());
            rig.post(&mut qp, SendOpcode::Nop, &[]);
        }
    });
}

#[test]
fn random_work_on_damaged_regions() {
    let opcodes: Vec<_> = (0..32).filter_map(SendOpcode::from_raw).collect();
    each_seed(|rig, rng| {
        for service in [Service::Rc, Service::Uc, Service::Ud, Service::Xrc, Service::Raw] {
            let mut mpt = rig.describe_region(2, MptFlags::all() - MptFlags::PHYSICAL);
            let region = rig.enable(&mpt);
            let location = layout().dmpt_base.get() + 64 * u64::from(mpt.key);
            mpt.set_status(0);
            damage(rng, mpt.as_mut_bytes());
            rig.store(location, &mpt);
            let (mut qp, mut peer) = rig.pair_with(service, |_, _| ());

            let mut datagram = DatagramSegment { qpn: peer.number.into(), ..DatagramSegment::ZERO };
            datagram.address.set_pd(PD);
            datagram.address.dlid = qp.context.path.dlid;
            let (remote, data) =
                (RemoteAddressSegment::new(region.address, region.key), region.at(0, 60));
            let lso = LsoHeader { mss: rng.u16(..64).into(), header_length: 12.into() };
            let inline = [InlineHeader::new(12).as_bytes(), &[1; 12]].concat();
            let headers = [lso.as_bytes(), &[1; 12]].concat();
            let segments =
                [datagram.as_bytes(), remote.as_bytes(), data.as_bytes(), &inline, &headers];
            for _ in 0..4 {
                let mut scatter = region.at(0, 200);
                damage(rng, scatter.as_mut_bytes());
                rig.receive(&mut peer, scatter);
                let mut wqe = [rng.choice(segments).unwrap(), data.as_bytes()].concat();
                damage(rng, &mut wqe);
                let control = ControlSegment {
                    flags: rng.u32(..).into(),
                    immediate: region.key.into(),
                    ..ControlSegment::ZERO
                };
                rig.post_with(&mut qp, *rng.choice(&opcodes).unwrap(), control, &[&wqe]);
            }
        }
    });
}
