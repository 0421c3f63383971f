//! A provider for Soft-RoCE. It shows, on a second real driver, that `uverbs` assumes nothing of mlx4.

mod abi;
mod link;
mod ring;

use std::marker::PhantomData;
use std::ops::RangeInclusive;

use mlx4_conformance::{Driver, Link, Outcome, Testable, neutral_cases};
use uverbs::abi::{AllocPd, CreateCq, CreateQp, DriverId, GetContext, RegMr, ReregFlags};
use uverbs::command::Private;
use uverbs::linux::Linux;
use uverbs::sys::Syscalls;
use uverbs::{Access, Context, Error, Pd, Provider, Role, WorkStatus};

use crate::card::{MARK, slots};
use crate::os::{Footprint, Mapping, PAGE};
use crate::suite;

const DEVICE: &str = "rxe0";

/// What the driver can change in place, once it can re-register at all.
const PD_AND_ACCESS: u32 = ReregFlags::PD.union(ReregFlags::ACCESS).bits();

struct Rxe<S, const REREGISTERS: u32>(PhantomData<S>);

// SAFETY: the driver honours any iova, and makes all its checks before a rereg changes anything.
unsafe impl<S: Syscalls, const REREGISTERS: u32> Provider for Rxe<S, REREGISTERS> {
    type Backend = S;

    const DRIVER: DriverId = DriverId::RXE;
    const ABI_VERSIONS: RangeInclusive<u32> = 2..=2;
    const OUT_OF_ENTRIES_ADVICE: &'static str = "the kernel may be short of memory";

    fn open(_: &S, (): &(), _: Role) -> Result<Self, Error> {
        Ok(Self(PhantomData))
    }

    /// It makes every check before it changes anything, and gives `EIO` only once it is removed.
    fn survives_failed_rereg(&self, errno: uverbs::Errno) -> bool {
        errno != uverbs::Errno::EIO
    }
}

macro_rules! private_replies {
    ($($command:ty => $reply:ty;)*) => {$(
        // SAFETY: this is all that `drivers/infiniband/sw/rxe/rxe_verbs.c` copies.
        unsafe impl<S, const REREGISTERS: u32> Private<$command> for Rxe<S, REREGISTERS> {
            type Request = ();
            type Reply = $reply;
        }
    )*};
}

private_replies! {
    GetContext => ();
    AllocPd => ();
    RegMr => ();
    CreateCq => abi::MapInfo;
    CreateQp => abi::CreateQpReply;
}

impl<S: Syscalls, const REREGISTERS: u32> Testable for Rxe<S, REREGISTERS> {
    const REREGISTERS: ReregFlags = ReregFlags::from_bits_retain(REREGISTERS);

    /// The first on Linux 6.1, the second on 6.12.
    const BAD_SOURCE_STATUSES: &[WorkStatus] = &[WorkStatus::LocalOperation, WorkStatus::Flushed];

    fn with_link<'c>(
        pd: &Pd<'c, Self>,
        steps: &mut dyn FnMut(&mut dyn Link<'c>) -> Outcome,
    ) -> Outcome {
        link::Link::lend(pd, |link| steps(link))?
    }
}

enum SoftRoce<const REREGISTERS: u32> {}

impl<const REREGISTERS: u32> Driver for SoftRoce<REREGISTERS> {
    type Provider<S: Syscalls> = Rxe<S, REREGISTERS>;
}

#[test]
#[ignore = "needs the guest"]
fn the_neutral_cases_pass() {
    let open = || Linux::open(DEVICE);
    if rustix::system::uname().release().to_bytes().starts_with(b"6.1.") {
        suite::run(neutral_cases::<SoftRoce<0>, _>(), &open);
    } else {
        suite::run(neutral_cases::<SoftRoce<PD_AND_ACCESS>, _>(), &open);
    }
}

/// Here a registration needs no firmware command, so it can be repeated this often.
#[test]
#[ignore = "needs the guest"]
fn a_hundred_thousand_registrations_leave_no_marks_and_no_mappings() {
    let mapping = Mapping::new(64 * PAGE);
    let context =
        Context::<Rxe<_, 0>>::open(Linux::open_with(DEVICE, MARK).unwrap(), slots()).unwrap();
    let pd = context.create_pd().unwrap();
    let cycle = |round: usize| {
        let start = round % 64 * PAGE;
        pd.register(mapping.memory(start..start + PAGE), Access::LOCAL_WRITE).unwrap();
    };
    (0..64).for_each(cycle);
    let before = Footprint::now();
    (0..100_000).for_each(cycle);
    assert_eq!(Footprint::now(), before);
    mapping.assert_inherited([0, 31 * PAGE, 63 * PAGE], [true; 3]);
}
