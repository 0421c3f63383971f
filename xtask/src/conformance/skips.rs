//! The skips that a real ConnectX-3 gets too. A skip for any other reason is the model's fault.

use std::fmt;

/// Why, and parts of the suite's messages for it. A later reason outranks an earlier one.
const KNOWN: &[(&str, &[&str])] = &[
    (
        "they are for Ethernet ports",
        &[
            "skip RoCE test",
            "on Ethernet link layer",
            "doesn't have net interface",
            "All gid indices populated",
        ],
    ),
    (
        "they are for other cards",
        &["non MLX5 device", "not an MLX5 device", "non EFA device", "PCI device must be passed"],
    ),
    ("they need a GPU", &["Allocating dmabuf is not supported", "cuda-python"]),
    (
        "mlx4_ib has no on-demand paging, device memory, or IPv6 and extended IPv4 flow specs",
        &["ODP is not supported", "Device memory is not supported", "Ipv6Spec", "Ipv4ExtSpec"],
    ),
    (
        "libmlx4 has no ibv_wr API, parent domains, tag matching or wall-clock timestamps",
        &[
            "Extended QP is not supported",
            "Parent Domain is not supported",
            "Extended CQ is not supported",
            "Converting timestamp to nanoseconds",
        ],
    ),
    (
        "they need RoCE v2, or the suite itself excludes the ConnectX-3",
        &["UDP with RoCEv2", "Indirection Table size in CX3"],
    ),
];

/// Why a real card would skip a test.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Reason(usize);

impl Reason {
    pub(super) fn of(message: &str) -> Option<Self> {
        KNOWN
            .iter()
            .position(|(_, parts)| parts.iter().any(|part| message.contains(part)))
            .map(Self)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(KNOWN[self.0].0)
    }
}
