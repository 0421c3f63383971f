//! The two envelopes that a command travels in.

/// `RDMA_VERBS_IOCTL`.
pub const VERBS_IOCTL: u32 = 0xc018_1b01;

/// Set in the number of a command that has an [`ExtendedHeader`].
pub const COMMAND_FLAG_EXTENDED: u32 = 0x8000_0000;
pub const COMMAND_MASK: u32 = 0xff;

pub const ATTR_F_MANDATORY: u16 = 1 << 0;

pub const OBJECT_DEVICE: u16 = 0;
pub const METHOD_INVOKE_WRITE: u16 = 0;
pub const ATTR_CORE_IN: u16 = 0;
pub const ATTR_CORE_OUT: u16 = 1;
pub const ATTR_WRITE_CMD: u16 = 2;
pub const ATTR_UHW_IN: u16 = 0x1000;
pub const ATTR_UHW_OUT: u16 = 0x1001;

pub const OBJECT_MR: u16 = 7;
pub const METHOD_QUERY_MR: u16 = 3;
pub const ATTR_QUERY_MR_HANDLE: u16 = 0;
pub const ATTR_QUERY_MR_RESP_LKEY: u16 = 1;
pub const ATTR_QUERY_MR_RESP_RKEY: u16 = 2;
pub const ATTR_QUERY_MR_RESP_LENGTH: u16 = 3;
pub const ATTR_QUERY_MR_RESP_IOVA: u16 = 4;

crate::wire_structs! {
    /// Leads every `write`. Words are 4 bytes and count this header; in an extended command they
    /// are 8 bytes and count only the provider-neutral part.
    struct WriteHeader("ib_uverbs_cmd_hdr", 8) {
        command: u32,
        in_words: u16,
        out_words: u16,
    }

    /// Follows the [`WriteHeader`] of an extended command.
    struct ExtendedHeader("ib_uverbs_ex_cmd_hdr", 16) {
        response: u64,
        provider_in_words: u16,
        provider_out_words: u16,
        cmd_hdr_reserved: u32,
    }

    /// Leads every `ioctl`; the attributes follow.
    struct IoctlHeader("ib_uverbs_ioctl_hdr", 24) {
        length: u16,
        object_id: u16,
        method_id: u16,
        num_attrs: u16,
        reserved1: u64,
        driver_id: u32,
        reserved2: u32,
    }

    /// One argument of an `ioctl`. `data` is a handle, an input of up to 8 bytes, or a pointer.
    struct Attribute("ib_uverbs_attr", 16) {
        attr_id: u16,
        len: u16,
        flags: u16,
        attr_data: u16,
        data: u64,
    }
}
