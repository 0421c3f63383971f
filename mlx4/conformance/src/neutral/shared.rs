//! Regions that importers map.

use uverbs::sys::Syscalls;
use uverbs::{Access, Allocation, Context, Contiguity, Error, Slot};

use super::import::revoke;
use crate::bench::Bench;
use crate::pattern::Pattern;
use crate::{Outcome, Testable};

const LEN: usize = 5000;

pub(super) fn both_sides_and_the_card_see_the_same_bytes<P: Testable>(
    bench: &Bench<'_, P>,
) -> Outcome {
    let plain = Allocation::new(LEN).shared();
    for allocation in [plain, plain.iova(0x1_0123), plain.contiguous(Contiguity::BestEffort)] {
        let mut region = bench.pd.allocate(allocation, Access::READ_WRITE)?;
        Pattern::Of(1).fill(&mut region, 0..LEN)?;
        let token = region.export()?;
        let mut slots = [const { Slot::new() }; 4];
        let importer = Context::<P>::import(bench.context.backend().share()?, &token, &mut slots)?;
        let mut imported = importer.import_shared(&token, region.descriptor())?;
        ensure!(Pattern::Of(1).is_in(&imported, 0..LEN)?);

        Pattern::Of(2).fill(&mut imported, 0..LEN)?;
        ensure!(Pattern::Of(2).is_in(&region, 0..LEN)?);
        bench.peer_writes(&region.remote(), Pattern::Of(3))??;
        let buffer = imported.buffer(0..LEN)?;
        drop(imported);
        ensure!(Pattern::Of(3).is_in(&buffer, 0..LEN)?);
        refused!(buffer.bytes(), Error::CopyOnly);
        drop(buffer);
        Bench::check_reachable(&region, 4)?;
        revoke(bench, &mut region)?;
    }
    Ok(())
}

pub(super) fn only_shared_memory_is_mapped<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(LEN, Access::LOCAL_WRITE)?;
    let token = region.export()?;
    ensure!(region.descriptor().is_none());
    refused!(bench.context.import_shared(&token, None), Error::Invalid(_));
    refused!(bench.context.import_region(&token)?.read(0, &mut [0]), Error::NotMapped);
    revoke(bench, &mut region)?;

    let mut region = bench.pd.allocate(Allocation::new(LEN).shared(), Access::LOCAL_WRITE)?;
    let token = region.export()?;
    refused!(
        bench.context.import_shared(&token, region.descriptor())?.buffer(0..1)?.bytes(),
        Error::CopyOnly
    );
    revoke(bench, &mut region)?;
    refused!(bench.context.import_shared(&token, region.descriptor()), Error::Revoked);
    Ok(())
}
