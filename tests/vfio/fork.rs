//! A forked child shares the card's descriptor, and must not act on it.

use std::time::Duration;

use mlx4::native::{self, Card, Profile};
use mlx4::{Access, Context, Errno, Error, Inline, QpConfig, QueueSlot, Queues, Slot};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::{CARD, open};

const PATIENCE: Duration = Duration::from_secs(10);

/// Forks with every kind of handle alive, and returns the child, or `None` in the child.
fn fork_with_a_card() -> Result<Option<Pid>, Error> {
    let mut card_slots = vec![native::CardSlot::new(); Profile::SMALLEST.slots()];
    let mut slots = [const { Slot::new() }; 4];
    let mut queue_slots = [const { QueueSlot::new() }; 2];
    let card = Card::open(open(CARD)?, &Profile::SMALLEST, &mut card_slots)?;
    card.wait_for_port(1, PATIENCE)?;
    let context = Context::open(card.file()?, &mut slots)?;
    let pd = context.create_pd()?;
    let region = pd.allocate(4096, Access::READ_WRITE)?;
    let mut queues = Queues::new(&context, &mut queue_slots)?;
    let config = QpConfig::default();
    let cq = queues.create_cq(config.completions())?;
    let qp = queues.create_qp(&pd, cq, &config)?;
    queues.connect(qp, &queues.endpoint(qp)?)?;

    // SAFETY: tests run one at a time, and the child takes no lock of std's.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let refusals = (context.create_pd().err(), card.file().err().and_then(|e| e.errno()));
        if refusals != (Some(Error::Inherited), Some(Errno::EPERM)) {
            std::process::abort();
        }
        return Ok(None);
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child failed: {status:?}");

    queues.sender(qp)?.write(Inline(b"still ours"), &region.remote(), 1)?;
    queues.wait(cq, PATIENCE)?.status().unwrap();
    let mut arrived = [0; 10];
    region.read(0, &mut arrived)?;
    assert_eq!(&arrived, b"still ours");
    Ok(Some(child))
}

#[test]
#[ignore = "needs a VFIO guest"]
fn a_child_that_drops_everything_leaves_the_card_running() {
    if fork_with_a_card().unwrap().is_none() {
        // SAFETY: ends only the child, which must not return into the harness.
        unsafe { libc::_exit(0) }
    }
}
