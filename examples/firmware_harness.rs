//! A firmware test, and a planted bug for it to catch. The test is generic over the platform, so it
//! runs as it is on a real card; here it runs on the model, first sound and then broken.

use anyhow::{Context as _, Result, bail, ensure};
use mlx4::hw::command::{Command, Opcode, Status};
use mlx4::hw::mpt::{Mpt, MptFlags};
use mlx4::native::{Card, CardSlot, CommandInjector, Hooked, Platform, Profile};
use mlx4::sys::When;
use mlx4::zerocopy::{FromBytes, IntoBytes};
use mlx4::{Access, Change, Context, Slot};
use mlx4_sim::{Options, SimPlatform};

/// The firmware must take a region's rights away when asked to, and leave them if it refuses.
fn rights_can_be_revoked(platform: impl Platform) -> Result<()> {
    let faults = CommandInjector::new();
    let mut card_slots = [const { CardSlot::new() }; Profile::SMALLEST.slots()];
    let card = Card::open(Hooked::new(platform, &faults), &Profile::SMALLEST, &mut card_slots)?;
    // SAFETY: the command does nothing.
    unsafe { card.execute(Command::new(Opcode::Nop, 0), &mut []) }?;

    let mut slots = [const { Slot::new() }; 2];
    let context = Context::open(card.file()?, &mut slots)?;
    let region = context.create_pd()?.allocate(8192, Access::READ_WRITE)?;
    let (key, revoke) = (region.rkey(), || Change::new().access(Access::LOCAL_WRITE));
    let before = card.read_mpt(key)?;
    ensure!(before.flags().contains(MptFlags::REMOTE_WRITE), "no right to begin with: {before}");

    faults.fail_only(Opcode::Sw2HwMpt, When::next(1), Status::ResourceBusy);
    let Err(mlx4::ReregError::Unchanged { region, .. }) = region.reregister(revoke()) else {
        bail!("a refused change did not leave the region as it was");
    };
    ensure!(card.read_mpt(key)? == before, "a refused change altered the entry");

    let _region = region.reregister(revoke()).map_err(mlx4::Error::from)?;
    let after = card.read_mpt(key)?;
    ensure!(!after.flags().contains(MptFlags::REMOTE_WRITE), "peers can still write: {after}");
    Ok(())
}

/// Firmware that adds a region's new rights to its old ones, by its own account.
fn plant_bug(platform: &SimPlatform) {
    let mut granted = MptFlags::empty();
    platform.model(|model| {
        // SAFETY: only the answer to a query changes, and the driver never asks that one.
        unsafe { model.unguarded() }.on_reply(move |command, reply| {
            if let (Opcode::QueryMpt, Ok(mpt)) =
                (command.opcode, Mpt::mut_from_bytes(reply.mailbox.as_mut_bytes()))
            {
                granted |= mpt.flags();
                mpt.set_flags(granted);
            }
        });
    });
}

fn main() -> Result<()> {
    let sound = SimPlatform::new(&Options::default());
    rights_can_be_revoked(sound.clone())?;
    let (commands, violations) = sound
        .model(|model| (model.counters().commands.values().sum::<u64>(), model.take_violations()));
    ensure!(violations.is_empty(), "the driver misused the card: {violations:?}");
    println!("sound firmware   passed, in {commands} commands with no violation");

    let broken = SimPlatform::new(&Options::default());
    plant_bug(&broken);
    let caught = rights_can_be_revoked(broken).err().context("the planted bug went unnoticed")?;
    println!("broken firmware  caught: {caught}");
    Ok(())
}
