//! What is read from the descriptors that report events.

crate::wire_structs! {
    /// Creates a descriptor that yields a [`CompletionEvent`] when an armed queue has a completion.
    struct CreateCompChannel("ib_uverbs_create_comp_channel", 0) {}

    struct CreateCompChannelReply("ib_uverbs_create_comp_channel_resp", 4) {
        fd: u32,
    }

    /// `cq_handle` is the `user_handle` that the queue was created with.
    struct CompletionEvent("ib_uverbs_comp_event_desc", 8) {
        cq_handle: u64,
    }

    /// `element` is a port's number, or the `user_handle` that an object was created with.
    struct AsyncEvent("ib_uverbs_async_event_desc", 16) {
        element: u64,
        event_type: u32,
        reserved: u32,
    }
}

/// What happened outside any work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u32)]
#[non_exhaustive]
pub enum EventKind {
    /// A completion queue overran, or could not be written.
    CqError = 0,
    /// A queue pair failed in a way that no completion can report.
    QpFatal = 1,
    /// A queue pair failed because its peer's request was invalid.
    QpInvalidRequest = 2,
    /// A queue pair failed because its peer used a wrong key, range or right.
    QpAccessError = 3,
    /// A queue pair that is not yet ready to send received its first packet.
    Established = 4,
    /// A paused queue pair has finished the requests that it had begun.
    SendQueueDrained = 5,
    /// A queue pair moved to its alternate path.
    PathMigrated = 6,
    /// A queue pair could not move to its alternate path.
    PathMigrationFailed = 7,
    /// The device failed or was removed.
    DeviceFatal = 8,
    /// A port began to carry traffic.
    PortActive = 9,
    /// A port stopped carrying traffic.
    PortDown = 10,
    /// A port's LID changed.
    LidChanged = 11,
    /// A port's partition table changed.
    PkeysChanged = 12,
    /// A port has another subnet manager.
    SubnetManagerChanged = 13,
    /// A shared receive queue failed.
    SrqError = 14,
    /// A shared receive queue holds fewer receives than its limit, which is now off.
    SrqLimitReached = 15,
    /// A queue pair that failed will take no more receives from its shared receive queue.
    LastReceiveTaken = 16,
    /// The subnet manager asks a port's clients to register again.
    ClientReregister = 17,
    /// A port's GID table changed.
    GidsChanged = 18,
    /// A work queue failed.
    WqFatal = 19,
}
