//! One context, shared by threads that each own their queues.

use std::thread;

use uverbs::Access;

use crate::card::{Loopback, open};
use crate::os::PAGE;

#[test]
#[ignore = "needs the guest"]
fn threads_register_and_move_data_side_by_side() {
    let context = open();
    let pd = context.create_pd().unwrap();
    thread::scope(|scope| {
        // More than the card has BlueFlame registers.
        for thread in 0..10 {
            let (mut link, pd) = (Loopback::new(&pd), &pd);
            scope.spawn(move || {
                for round in 0..10 {
                    let region = pd.allocate(PAGE, Access::READ_WRITE).unwrap();
                    link.write(region.remote(), &[thread, round]);
                    thread::yield_now();
                    let mut landed = [0; 2];
                    region.read(0, &mut landed).unwrap();
                    assert_eq!(
                        (landed, link.read(region.remote(), 2)),
                        ([thread, round], landed.to_vec())
                    );
                }
            });
        }
    });
    pd.destroy().unwrap();
    assert_eq!(context.slots_in_use(), 0);
}
