//! Import by a second user of the same open file.

use uverbs::sys::Syscalls;
use uverbs::{Access, Change, Context, Error, Region, Slot, Token};

use crate::bench::{Bench, once};
use crate::pattern::Pattern;
use crate::{Outcome, Testable};

const LEN: usize = 300;

/// The slot in which a context's first export keeps the file's marker.
const MARKER_SLOTS: usize = 1;

pub(super) fn revoke<P: Testable>(
    bench: &Bench<'_, P>,
    region: &mut Region<'_, P>,
) -> Result<(), Error> {
    bench.slots_kept.set(MARKER_SLOTS);
    // SAFETY: each case ends its imports first.
    unsafe { region.revoke() }
}

pub(super) fn an_importer_moves_bytes<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.filled(LEN, Access::READ_WRITE, Pattern::Of(1))?;
    // SAFETY: the bytes are a token's.
    let token = unsafe { Token::from_bytes(&region.export()?.to_bytes()) }?;
    let mut slots = [const { Slot::new() }; 4];
    let importer = Context::<P>::import(bench.context.backend().share()?, &token, &mut slots)?;
    let mut imported = importer.import_region(&token)?;
    ensure!(imported.remote() == region.remote() && imported.lkey() == region.lkey());
    refused!(imported.buffer(0..LEN)?.read(0, &mut [0]), Error::NotMapped);

    let mut own = imported.pd().allocate(LEN, Access::READ_WRITE)?;
    once(own.pd(), |link| link.write(imported.buffer(0..LEN)?, &own.remote()))??;
    ensure!(Pattern::Of(1).is_in(&own, 0..LEN)?);
    Pattern::Of(2).fill(&mut own, 0..LEN)?;
    once(own.pd(), |link| link.read(imported.buffer(0..LEN)?, &own.remote()))??;
    ensure!(Pattern::Of(2).is_in(&region, 0..LEN)?);
    drop(own);

    bench.probe.take_counts();
    drop(imported);
    ensure!(importer.slots_in_use() == 0);
    drop(importer);
    ensure!(bench.probe.take_counts().commands == 0);
    Bench::check_reachable(&region, 3)?;
    Ok(revoke(bench, &mut region)?)
}

pub(super) fn an_export_outlives_its_handles<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let (token, file) = {
        let mut slots = [const { Slot::new() }; 3];
        let exporter = Context::<P>::open((bench.open)()?, &mut slots)?;
        let mut region = exporter.create_pd()?.allocate(LEN, Access::READ_WRITE)?;
        Pattern::Of(1).fill(&mut region, 0..LEN)?;
        (region.export()?, exporter.backend().share()?)
    };
    let mut slots = [const { Slot::new() }; 4];
    let importer = Context::<P>::import(file, &token, &mut slots)?;
    let imported = importer.import_region(&token)?;
    ensure!(Bench::read_from(imported.pd(), &imported.remote(), Pattern::Of(1))??);
    Ok(())
}

pub(super) fn another_file_is_refused<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(LEN, Access::READ_WRITE)?;
    let token = region.export()?;
    refused!(Context::<P>::import((bench.open)()?, &token, &mut []), Error::OtherContext);

    // The same steps give this file the same handles.
    let mut slots = [const { Slot::new() }; 5];
    let twin = Context::<P>::open((bench.open)()?, &mut slots)?;
    twin.create_pd()?.allocate(LEN, Access::READ_WRITE)?.export()?;
    refused!(twin.import_region(&token), Error::OtherContext);
    refused!(Context::<P>::import(twin.backend().share()?, &token, &mut []), Error::OtherContext);
    Ok(revoke(bench, &mut region)?)
}

pub(super) fn a_revoked_token_is_refused<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(LEN, Access::READ_WRITE)?;
    let stale = region.export()?;
    ensure!(region.export()? == stale);
    revoke(bench, &mut region)?;
    refused!(bench.context.import_region(&stale), Error::Revoked);

    // Every handle, key and address in the stale token is now in use again.
    let fresh = region.export()?;
    refused!(bench.context.import_region(&stale), Error::Revoked);
    bench.context.import_region(&fresh)?;
    revoke(bench, &mut region)?;
    region.deregister()?;
    let _squatters = [bench.context.create_pd()?, bench.context.create_pd()?];
    refused!(bench.context.import_region(&fresh), Error::Revoked);
    Ok(())
}

pub(super) fn a_damaged_token_is_refused<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(LEN, Access::READ_WRITE)?;
    let bytes = region.export()?.to_bytes();
    // SAFETY: the bytes are a token's, with accidental damage.
    let parse = |bytes: &[u8]| unsafe { Token::from_bytes(bytes) };
    for bit in 0..8 * Token::LEN {
        let mut damaged = bytes;
        damaged[bit / 8] ^= 1 << (bit % 8);
        refused!(parse(&damaged), Error::DamagedToken);
        refused!(parse(&bytes[..bit / 8]), Error::DamagedToken);
    }
    Ok(revoke(bench, &mut region)?)
}

pub(super) fn an_exported_region_is_frozen<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(LEN, Access::LOCAL_WRITE)?;
    region.export()?;
    refused!(region.buffer(0..LEN)?.bytes(), Error::CopyOnly);
    let region = handed_back!(region.deregister(), Error::InUse(_));
    let change = Change::new().access(Access::empty());
    let (mut region, _) = super::rereg::unchanged(region.reregister(change), |error| {
        matches!(error, Error::InUse(_))
    })?;
    revoke(bench, &mut region)?;
    ensure!(region.buffer(0..LEN)?.bytes()?.len() == LEN);
    Ok(())
}
