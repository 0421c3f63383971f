//! Raw Ethernet for polling frameworks: frames in bursts, with no copy and no kernel in between.
//!
//! - An [`RxGroup`] is one or more [`RxQueue`]s, over which the card spreads the frames that its
//!   [`Rule`]s take.
//! - A [`TxQueue`] sends frames.
//! - Both move [`Frame`]s through a [`heapless::Vec`] of yours, and get and return their buffers
//!   through a [`Supply`]: a [`PoolCache`](crate::PoolCache), or a framework's own allocator.
//!
//! A queue shares nothing with any other, so each core can have one of each kind.

mod buffers;
#[cfg(feature = "smoltcp")]
mod device;
mod frame;
mod raw_buffer;
mod rings;
mod rx;
mod tx;

pub use buffers::{FrameBuffer, Span, Supply};
#[cfg(feature = "smoltcp")]
pub use device::{DEVICE_BUFFERS, Device, RxToken, TxToken};
pub use frame::{Frame, Network, Offload, Received, Transport};
pub use raw_buffer::RawBuffer;
pub use rx::{Filter, Flow, Hashed, Rule, RxConfig, RxCounters, RxGroup, RxQueue, Steering};
pub use tx::{Delivery, TxConfig, TxCounters, TxQueue};
use uverbs::command::Verb;
use uverbs::{Errno, Error, Fault};

/// Two addresses and a type.
const HEADER_LEN: u32 = 14;

/// Names the fix for a command that only raw Ethernet sends.
fn explain(error: Error) -> Error {
    let Error::Command { verb, fault: fault @ Fault { advice: None, .. } } = error else {
        return error;
    };
    let advice = match (fault.errno, verb) {
        (Errno::EPERM, _) => {
            "raw Ethernet needs CAP_NET_RAW: run as root, or `setcap cap_net_raw+ep` the program"
        }
        (Errno::EOPNOTSUPP | Errno::ENXIO, Verb::CreateFlow) => {
            "flow steering is off: load mlx4_core with log_num_mgm_entry_size=-1, and make every \
             port Ethernet"
        }
        _ => return error,
    };
    Error::Command { verb, fault: Fault { advice: Some(advice), ..fault } }
}
