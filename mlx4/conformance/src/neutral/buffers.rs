//! Exclusive pieces of a region.

use uverbs::{Access, Change, Error};

use crate::bench::Bench;
use crate::pattern::Pattern;
use crate::{Outcome, Testable};

pub(super) fn pieces_are_exclusive<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(100, Access::LOCAL_WRITE)?;
    let first = region.buffer(10..20)?;
    refused!(region.buffer(19..30), Error::InUse(_));
    refused!(region.read(19, &mut [0]), Error::InUse(_));
    refused!(region.write(10, &[1]), Error::InUse(_));
    refused!(region.buffer(20..101), Error::OutOfBounds { .. });
    refused!(region.buffer(20..20), Error::Invalid(_));
    let mut second = region.buffer(20..100)?;
    ensure!(second.iova() == region.iova() + 20);
    refused!(second.write(79, &[1, 2]), Error::OutOfBounds { .. });
    refused!(second.set_len(81), Error::OutOfBounds { .. });
    second.set(b"abc")?;
    drop((first, second));
    ensure!(region.buffer(0..100)?.bytes()?[19..24] == *b"\0abc\0");
    Ok(())
}

pub(super) fn pieces_split_and_join<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.filled(90, Access::LOCAL_WRITE, Pattern::Of(1))?;
    let mut front = region.buffer(0..90)?;
    front.set_len(50)?;
    refused!(front.split_off(90), Error::Invalid(_));
    let mut middle = front.split_off(30)?;
    let back = middle.split_off(30)?;
    ensure!([front.len(), middle.len(), back.len()] == [30, 20, 0]);
    ensure!(Pattern::Of(1).matches(30, middle.bytes()?));
    let back = handed_back!(front.join(back), Error::Invalid(_));
    front.join(middle)?;
    front.join(back)?;
    ensure!(front.len() == 50 && front.capacity() == 90);
    drop(front);
    region.deregister()?;
    Ok(())
}

pub(super) fn bytes_that_peers_write_are_not_lent<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    for right in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC, Access::MW_BIND] {
        let mut buffer = bench.pd.allocate(37, Access::LOCAL_WRITE | right)?.buffer(0..37)?;
        refused!(buffer.bytes(), Error::CopyOnly);
        refused!(buffer.bytes_mut(), Error::CopyOnly);
        Pattern::Of(1).fill(&mut buffer, 3..37)?;
        ensure!(Pattern::Of(1).is_in(&buffer, 3..37)? && Pattern::Zeros.is_in(&buffer, 0..3)?);
    }
    Ok(())
}

pub(super) fn a_piece_holds_its_region_still<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(64, Access::LOCAL_WRITE)?;
    let piece = region.buffer(0..1)?;
    refused!(region.export(), Error::InUse(_));
    let region = handed_back!(region.deregister(), Error::InUse(_));
    let opened = || Change::new().access(Access::READ_WRITE);
    let (region, _) = super::rereg::unchanged(region.reregister(opened()), |error| {
        matches!(error, Error::InUse(_))
    })?;
    let (region, _) = super::rereg::unchanged(region.replace(opened()), |error| {
        matches!(error, Error::InUse(_))
    })?;
    drop(piece);
    region.deregister()?;
    Ok(())
}

pub(super) fn a_forgotten_piece_leaks_its_region<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(64, Access::LOCAL_WRITE)?;
    core::mem::forget(region.buffer(0..64)?);
    refused!(region.buffer(0..64), Error::InUse(_));
    let held = bench.probe.held();
    refused!(region.deregister(), Error::InUse(_));
    ensure!(bench.probe.held() == held);
    // The region and its protection domain.
    bench.slots_kept.set(2);
    Ok(())
}
