//! Has the C compiler compare our wire formats with the kernel's headers.
//!
//! The test reads our sources, so a new definition is compared without being listed here. One whose
//! counterpart cannot be found fails, until the tables below say what it is called or why it has
//! none. What the kernel does not export is compared with libibverbs, which passes it on unchanged.

mod definitions;

use std::collections::HashSet;
use std::fs;

use definitions::{Command, Definitions, Struct};
use xshell::{Shell, cmd};

const HEADERS: &str = "
    #include <errno.h>
    #include <fcntl.h>
    #include <stddef.h>
    #include <infiniband/verbs.h>
    #include <linux/netlink.h>
    #include <linux/rtnetlink.h>
    #include <rdma/ib_user_ioctl_cmds.h>
    #include <rdma/ib_user_ioctl_verbs.h>
    #include <rdma/ib_user_verbs.h>
    #include <rdma/mlx4-abi.h>
    #include <rdma/rdma_netlink.h>
    #include <rdma/rdma_user_ioctl_cmds.h>
    #include <rdma/rdma_user_rxe.h>
";

/// How the names in one group of sources translate into C.
struct Names {
    /// What C may put before a constant. The first that gives a known name is taken.
    prefixes: &'static [&'static str],
    /// What C puts before the members of a type, which it writes in upper case.
    types: &'static [(&'static str, &'static str)],
    /// C expressions for what follows no rule.
    irregular: &'static [(&'static str, &'static str)],
    /// Constants and types that no header has.
    ours: &'static [&'static str],
}

const UVERBS: Names = Names {
    prefixes: &[
        "IB_USER_VERBS_",
        "IB_USER_VERBS_CMD_",
        "IB_UVERBS_",
        "UVERBS_",
        "RDMA_",
        "",
        "IBV_",
    ],
    types: &[
        ("Access", "IB_UVERBS_ACCESS_"),
        ("DriverId", "RDMA_DRIVER_"),
        ("Errno", ""),
        ("LinkLayer", "IBV_LINK_LAYER_"),
        ("PortState", "IBV_PORT_"),
        ("QpAttrMask", "IBV_QP_"),
        ("QpState", "IBV_QPS_"),
        ("ReregFlags", "IBV_REREG_MR_CHANGE_"),
    ],
    irregular: &[
        ("COMMAND_FLAG_EXTENDED", "IB_USER_VERBS_CMD_FLAG_EXTENDED"),
        ("EventKind::ClientReregister", "IBV_EVENT_CLIENT_REREGISTER"),
        ("EventKind::CqError", "IBV_EVENT_CQ_ERR"),
        ("EventKind::DeviceFatal", "IBV_EVENT_DEVICE_FATAL"),
        ("EventKind::Established", "IBV_EVENT_COMM_EST"),
        ("EventKind::GidsChanged", "IBV_EVENT_GID_CHANGE"),
        ("EventKind::LastReceiveTaken", "IBV_EVENT_QP_LAST_WQE_REACHED"),
        ("EventKind::LidChanged", "IBV_EVENT_LID_CHANGE"),
        ("EventKind::PathMigrated", "IBV_EVENT_PATH_MIG"),
        ("EventKind::PathMigrationFailed", "IBV_EVENT_PATH_MIG_ERR"),
        ("EventKind::PkeysChanged", "IBV_EVENT_PKEY_CHANGE"),
        ("EventKind::PortActive", "IBV_EVENT_PORT_ACTIVE"),
        ("EventKind::PortDown", "IBV_EVENT_PORT_ERR"),
        ("EventKind::QpAccessError", "IBV_EVENT_QP_ACCESS_ERR"),
        ("EventKind::QpFatal", "IBV_EVENT_QP_FATAL"),
        ("EventKind::QpInvalidRequest", "IBV_EVENT_QP_REQ_ERR"),
        ("EventKind::SendQueueDrained", "IBV_EVENT_SQ_DRAINED"),
        ("EventKind::SrqError", "IBV_EVENT_SRQ_ERR"),
        ("EventKind::SrqLimitReached", "IBV_EVENT_SRQ_LIMIT_REACHED"),
        ("EventKind::SubnetManagerChanged", "IBV_EVENT_SM_CHANGE"),
        ("EventKind::WqFatal", "IBV_EVENT_WQ_FATAL"),
        ("Mtu::Bytes256", "IBV_MTU_256"),
        ("Mtu::Bytes512", "IBV_MTU_512"),
        ("Mtu::Bytes1024", "IBV_MTU_1024"),
        ("Mtu::Bytes2048", "IBV_MTU_2048"),
        ("Mtu::Bytes4096", "IBV_MTU_4096"),
        ("NL_CLIENT_SHIFT", "__builtin_ctz(RDMA_NL_GET_TYPE(1, 0))"),
        ("PortState::ActiveDefer", "IBV_PORT_ACTIVE_DEFER"),
        ("QpState::Error", "IBV_QPS_ERR"),
        ("QpState::ReadyToReceive", "IBV_QPS_RTR"),
        ("QpState::ReadyToSend", "IBV_QPS_RTS"),
        ("QpState::SendQueueDrained", "IBV_QPS_SQD"),
        ("QpState::SendQueueError", "IBV_QPS_SQE"),
        ("ReregFlags::TRANS", "IBV_REREG_MR_CHANGE_TRANSLATION"),
    ],
    ours: &[],
};

const MLX4: Names = Names {
    prefixes: &["MLX4_IB_UVERBS_", "MLX4_USER_", "MLX4_IB_", "MLX4_"],
    types: &[],
    irregular: &[],
    ours: &[
        // Bare numbers in the kernel's `mlx4_ib_mmap`.
        "BLUEFLAME_PAGE",
        "CLOCK_PAGE",
        "UAR_PAGE",
        // What the native backend adds.
        "ContextReply",
        "Features",
        "RegionReply",
        "Translation",
    ],
};

const RXE: Names = Names {
    prefixes: &["IB_USER_VERBS_", "IB_UVERBS_", "IBV_"],
    types: &[],
    irregular: &[],
    ours: &[],
};

impl Names {
    fn translate(&self, name: &str, known: &HashSet<&str>) -> Option<String> {
        let look_up = |table: &[(&str, &'static str)], key| {
            table.iter().find(|(ours, _)| *ours == key).map(|(_, theirs)| *theirs)
        };
        look_up(self.irregular, name).map(String::from).or_else(|| match name.split_once("::") {
            Some((owner, member)) => {
                Some(look_up(self.types, owner)?.to_owned() + &member.to_uppercase())
            }
            None => (self.prefixes.iter().map(|prefix| format!("{prefix}{name}")))
                .find(|candidate| known.contains(candidate.as_str())),
        })
    }

    fn is_ours(&self, name: &str) -> bool {
        self.ours.contains(&name.split("::").next().unwrap_or(name))
    }
}

/// Pairs of a C expression and our value for it.
type Claims = Vec<(String, u64)>;

fn struct_claims(layout: &Struct, command: Option<&Command>, claims: &mut Claims) {
    let theirs = format!("struct {}", layout.c_name);
    // The framing puts this pointer before the request of a command that has a reply.
    let has_pointer = command.is_some_and(|command| command.has_reply && !is_extended(command));
    let pointer = has_pointer.then(|| ("response".to_owned(), 8));
    let mut offset = 0;
    for (field, size) in pointer.iter().chain(&layout.fields) {
        claims.push((format!("offsetof({theirs}, {field})"), offset));
        claims.push((format!("sizeof((({theirs} *)0)->{field})"), *size));
        offset += size;
    }
    claims.push((format!("sizeof({theirs})"), layout.size + pointer.map_or(0, |(_, size)| size)));
}

fn is_extended(command: &Command) -> bool {
    command.number & u64::from(uverbs::abi::COMMAND_FLAG_EXTENDED) != 0
}

fn command_claim(command: &Command) -> (String, u64) {
    let verb = command.verb.trim_start_matches("ex_").trim_end_matches("_ex").to_uppercase();
    let extended = "IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_";
    let prefix = if is_extended(command) { extended } else { "IB_USER_VERBS_CMD_" };
    (format!("{prefix}{verb}"), command.number)
}

/// Runs gcc on the headers followed by `code`.
fn gcc(options: &[&str], code: &str) -> Result<String, String> {
    let shell = Shell::new().unwrap();
    let compile = cmd!(shell, "gcc -xc - {options...}").stdin(HEADERS.to_owned() + code);
    let output = compile.ignore_status().output().expect("gcc must be installed");
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// Returns how many figures agree, or what does not.
fn compare(ours: &Definitions, names: &Names) -> Result<usize, String> {
    let headers = gcc(&["-E", "-dD"], "")?;
    let known = headers.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let unmatched = |name| format!("say in tests/uapi/main.rs what C calls {name}");

    let mut claims: Claims = ours.commands.iter().map(command_claim).collect();
    for (name, value) in ours.values.iter().filter(|(name, _)| !names.is_ours(name)) {
        claims.push((names.translate(name, &known).ok_or_else(|| unmatched(name))?, *value));
    }
    for layout in &ours.structs {
        let command = ours.commands.iter().find(|command| command.request == layout.name);
        struct_claims(layout, command, &mut claims);
    }
    let has_members = |name| names.types.iter().any(|(owner, _)| *owner == name);
    if let Some(name) =
        ours.other_structs.iter().find(|name| !names.is_ours(name) && !has_members(*name))
    {
        return Err(unmatched(name));
    }

    let assertion = |(theirs, ours): &(String, u64)| {
        format!("_Static_assert(({theirs}) == {ours}ull, \"we say {theirs} is {ours}\");\n")
    };
    let code: String = claims.iter().map(assertion).collect();
    gcc(&["-fsyntax-only"], &code).map(|_| claims.len())
}

fn source(path: impl AsRef<std::path::Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn uverbs_agrees_with_the_headers() {
    let mut ours = Definitions::default();
    let mut files: Vec<_> =
        fs::read_dir("src/abi").unwrap().map(|file| file.unwrap().path()).collect();
    files.push("src/linux/netlink/abi.rs".into());
    files.sort();
    for file in files {
        ours.read_all(&source(&file)).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    }
    for file in ["src/command/mod.rs", "src/errno.rs", "src/port.rs"] {
        ours.read_tables(&source(file)).unwrap_or_else(|error| panic!("{file}: {error}"));
    }
    assert_eq!(ours.commands.len(), uverbs::command::Verb::NUMBERED.len());
    assert!(ours.values.contains_key("Errno::EINVAL") && ours.values.contains_key("Mtu::Bytes256"));
    println!("{} figures agree", compare(&ours, &UVERBS).unwrap_or_else(|error| panic!("{error}")));
}

#[test]
fn the_providers_agree_with_the_headers() {
    for (file, names) in [("mlx4/src/abi.rs", MLX4), ("tests/linux/rxe/abi.rs", RXE)] {
        let mut ours = Definitions::default();
        ours.read_all(&source(file)).unwrap();
        assert!(!ours.structs.is_empty());
        let count = compare(&ours, &names).unwrap_or_else(|error| panic!("{error}"));
        println!("{count} figures of {file} agree");
    }
}

#[test]
fn a_wrong_or_unknown_definition_is_caught() {
    let swapped = r#"wire_structs! { struct A("nlattr", 4) { nla_type: u16, nla_len: u16, } }"#;
    let short = r#"wire_structs! { struct A("nlattr", 2) { nla_len: u16, } }"#;
    for (source, complaint) in [
        ("const OBJECT_MR: u16 = 8;", "we say UVERBS_OBJECT_MR is 8"),
        (swapped, "we say offsetof(struct nlattr, nla_type) is 0"),
        (short, "we say sizeof(struct nlattr) is 2"),
        ("const NOVEL: u32 = 1;", "what C calls NOVEL"),
        ("struct Novel { field: u32 }", "what C calls Novel"),
    ] {
        let mut ours = Definitions::default();
        ours.read_all(source).unwrap();
        let error = compare(&ours, &UVERBS).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}
