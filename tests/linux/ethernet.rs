//! Raw Ethernet on Linux's driver. The `on_ethernet` tests need `cargo xtask guest --ethernet`, and
//! the `steered` ones also `--param mlx4_core.log_num_mgm_entry_size=-1`.

use mlx4::ethernet::{Filter, RxConfig, RxGroup, TxConfig, TxQueue};
use mlx4::{Error, PoolConfig};
use uverbs::linux::Linux;

use crate::card::open;

/// What creating a transmit queue says, and what creating a receive group with a rule says.
fn outcomes() -> [Result<(), Error>; 2] {
    let context = open();
    let pd = context.create_pd().unwrap();
    let mut cache = pd.allocate_pool(&PoolConfig::new(8, 2048)).unwrap().cache(8).unwrap();
    let rx = RxGroup::new(&pd, &RxConfig::default(), &mut cache);
    [
        TxQueue::<Linux>::new(&pd, &TxConfig::default()).map(drop),
        rx.and_then(|mut rx| rx.steer(Filter::BROADCAST)).map(drop),
    ]
}

fn assert_names(outcome: Result<(), Error>, fix: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(fix), "{message}");
}

#[test]
#[ignore = "needs the guest"]
fn an_infiniband_port_names_the_module_parameter() {
    outcomes().into_iter().for_each(|outcome| assert_names(outcome, "port_type_array=2,2"));
}

mod on_ethernet {
    use mlx4_conformance::ethernet_cases;
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    use super::*;
    use crate::card::CARD;
    use crate::os::Child;
    use crate::suite;

    #[test]
    #[ignore = "needs the guest"]
    fn steering_that_is_off_names_the_module_parameter() {
        let [tx, rx] = outcomes();
        assert_eq!(tx, Ok(()));
        assert_names(rx, "log_num_mgm_entry_size=-1");
    }

    #[test]
    #[ignore = "needs the guest"]
    fn steered_queues_name_the_missing_capability() {
        assert_eq!(outcomes(), [Ok(()); 2]);
        let child = Child::fork(|| {
            let mut sets = capabilities(None).unwrap();
            sets.effective -= CapabilitySet::NET_RAW;
            set_capabilities(None, sets).unwrap();
            outcomes().into_iter().for_each(|outcome| assert_names(outcome, "CAP_NET_RAW"));
        });
        child.join();
    }

    #[test]
    #[ignore = "needs the guest"]
    fn steered_queues_pass_the_suite() {
        suite::run(ethernet_cases(), &|| Linux::open(CARD));
    }
}
