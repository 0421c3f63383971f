//! A driver that takes every shortcut, and lets a test take wrong turns.

mod queues;

use mlx4::LinkLayer;
use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::eq::{EqContext, EqState, Eqe, EventType};
use mlx4::hw::icm::{BufferPages, InitHca, MapEntry, PAGE_SIZE, TableBase};
use mlx4::hw::mpt::{Mpt, MptFlags, Mtt, index_to_key};
use mlx4::hw::port::{SET_INFINIBAND, SetInfiniBandPort};
use mlx4::hw::registers::{HCR, Hcr, REGISTER_BAR};
use mlx4::hw::wqe::DataSegment;
use mlx4_sim::{Card, Config, DmaFault, Execution, Fabric, Host, Violation};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use self::queues::{Qp, UAR};

pub(crate) const PAGE: u64 = PAGE_SIZE as u64;
pub(crate) const PD: u32 = 4;
pub(crate) const EQN: u32 = 4;
pub(crate) const EQ_ENTRIES: u32 = 64;
pub(crate) const PCI_COMMAND: usize = 4;
pub(crate) const MEMORY_AND_MASTER: u8 = 6;
/// Each table gets this much ICM, which is mapped one to one at the bottom of memory.
pub(crate) const TABLE: u64 = 1 << 18;
const LOG_TABLE_PAGES: u8 = 6;
const MEMORY: u64 = 32 << 20;
const MTT_BASE: u64 = 8 * TABLE;
const CMPT_BASE: u64 = 1 << 32;
const INPUT: u64 = 14 * TABLE;
const OUTPUT: u64 = INPUT + PAGE;
const EQ_RING: u64 = OUTPUT + PAGE;

pub(crate) struct Machine {
    memory: Vec<u8>,
    pub(crate) interrupts: Vec<(u64, u32)>,
    pub(crate) toggle: bool,
    events_seen: u32,
}

impl Machine {
    fn range(&mut self, address: u64, length: usize) -> Result<&mut [u8], DmaFault> {
        self.memory.get_mut(address as usize..address as usize + length).ok_or(DmaFault)
    }
}

impl Host for Machine {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), DmaFault> {
        self.range(address, bytes.len()).map(|memory| bytes.copy_from_slice(memory))
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), DmaFault> {
        self.range(address, bytes.len()).map(|memory| memory.copy_from_slice(bytes))
    }

    fn interrupt(&mut self, address: u64, data: u32) {
        self.interrupts.push((address, data));
    }
}

/// Registered memory, whose addresses are its bus addresses.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

impl Region {
    pub(crate) fn at(&self, offset: u64, length: u32) -> DataSegment {
        DataSegment::new(self.address + offset, length, self.key)
    }
}

/// Fails the test if it ends with a violation that it has not asked about.
pub(crate) struct Rig {
    pub(crate) fabric: Fabric<Machine>,
    /// The card that the methods act on.
    pub(crate) current: usize,
    cards: usize,
    free_memory: u64,
    free_mtt: u64,
    free_index: u32,
}

impl Drop for Rig {
    fn drop(&mut self) {
        for card in (0..self.cards).filter(|_| !std::thread::panicking()) {
            assert_eq!(self.fabric.card(card).violations(), []);
        }
    }
}

pub(crate) fn layout() -> InitHca {
    let mut hca = InitHca {
        version: InitHca::VERSION,
        qps: TableBase::new(0, 10),
        srqs: TableBase::new(TABLE, 10),
        cqs: TableBase::new(2 * TABLE, 10),
        alt_base: (3 * TABLE).into(),
        aux_base: (4 * TABLE).into(),
        eqs: TableBase::new(5 * TABLE, 5),
        rdmarc: TableBase::new(6 * TABLE, 2),
        dmpt_base: (7 * TABLE).into(),
        mtt_base: MTT_BASE.into(),
        cmpt_base: CMPT_BASE.into(),
        log_uars: 10,
        ..InitHca::ZERO
    };
    hca.set_log_mpts(12);
    hca.set_windows(true);
    hca.group_table.base = (9 * TABLE).into();
    (hca.group_table.log_entry_size, hca.group_table.log_size) = (7, 6);
    hca.flow_table = hca.group_table;
    hca
}

impl Rig {
    pub(crate) fn new(execution: Execution) -> Self {
        let fabric = Fabric::new(execution);
        Self {
            fabric,
            current: 0,
            cards: 0,
            free_memory: 15 * TABLE,
            free_mtt: 32,
            free_index: 256,
        }
    }

    /// One card, which nothing has touched but its PCI command register.
    pub(crate) fn powered(config: Config) -> Self {
        let mut rig = Self::new(Execution::AtDoorbell);
        rig.power(config);
        rig
    }

    /// One open card with port 1 up.
    pub(crate) fn open() -> Self {
        let mut rig = Self::new(Execution::AtDoorbell);
        rig.add_open_card(Config::default(), layout());
        rig
    }

    fn power(&mut self, config: Config) {
        let memory = vec![0; MEMORY as usize];
        let machine = Machine { memory, interrupts: Vec::new(), toggle: false, events_seen: 0 };
        self.current = self.fabric.add_card(config, machine);
        self.cards += 1;
        self.fabric.config_write(self.current, PCI_COMMAND, &[MEMORY_AND_MASTER]);
    }

    pub(crate) fn add_open_card(&mut self, config: Config, hca: InitHca) {
        let link = config.ports[0].link;
        self.power(config);
        self.map_everything();
        self.send(Opcode::InitHca, 0, 0, &hca).unwrap();
        let pages = self.list(EQ_RING, 1);
        let mut eq = EqContext { log_size: EQ_ENTRIES.ilog2() as u8, pages, ..EqContext::ZERO };
        eq.set_state(EqState::Fired as u8);
        self.send(Opcode::Sw2HwEq, 0, EQN, &eq).unwrap();
        if link == LinkLayer::InfiniBand {
            self.send(Opcode::SetPort, SET_INFINIBAND, 1, &SetInfiniBandPort::ZERO).unwrap();
        }
        self.command(Opcode::InitPort, 0, 1, 0).unwrap();
        self.command(Opcode::MapEq, 0, EQN, u64::MAX).unwrap();
    }

    /// Everything before `InitHca`. The model keeps nothing in the areas, so they can share pages.
    pub(crate) fn map_everything(&mut self) {
        let area = [MapEntry::new(0, MEMORY / 2, 12)];
        self.send(Opcode::MapFa, 0, 1, &area).unwrap();
        self.command(Opcode::RunFw, 0, 0, 0).unwrap();
        self.command(Opcode::SetIcmSize, 0, 0, CMPT_BASE).unwrap();
        self.send(Opcode::MapIcmAux, 0, 1, &area).unwrap();
        let entries: [MapEntry; 14] = std::array::from_fn(|table| {
            let table = table as u64;
            let icm = if table < 10 { table * TABLE } else { CMPT_BASE + ((table - 10) << 30) };
            MapEntry::new(icm, table * TABLE, LOG_TABLE_PAGES)
        });
        self.send(Opcode::MapIcm, 0, 14, &entries).unwrap();
    }

    pub(crate) fn card(&mut self) -> &mut Card<Machine> {
        self.fabric.card_mut(self.current)
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, violation: Violation) {
        assert_eq!(self.card().take_violations(), [violation]);
    }

    pub(crate) fn store<T: IntoBytes + Immutable + ?Sized>(&mut self, address: u64, value: &T) {
        self.card().host_mut().write(address, value.as_bytes()).unwrap();
    }

    pub(crate) fn bytes(&mut self, address: u64, length: usize) -> Vec<u8> {
        self.card().host_mut().range(address, length).unwrap().to_vec()
    }

    pub(crate) fn load<T: FromBytes>(&mut self, address: u64) -> T {
        T::read_from_bytes(&self.bytes(address, size_of::<T>())).unwrap()
    }

    pub(crate) fn read_register(&mut self, offset: usize) -> u32 {
        let mut word = [0; 4];
        self.fabric.bar_read(self.current, REGISTER_BAR, offset, &mut word);
        u32::from_be_bytes(word)
    }

    pub(crate) fn write_register(&mut self, offset: usize, value: u32) {
        self.fabric.bar_write(self.current, REGISTER_BAR, offset, &value.to_be_bytes());
    }

    pub(crate) fn hcr(&mut self) -> Hcr {
        let words: [_; 7] = std::array::from_fn(|word| self.read_register(HCR + 4 * word).to_be());
        zerocopy::transmute!(words)
    }

    pub(crate) fn post_command(&mut self, opcode: u16, modifier: u8, index: u32, input: u64) {
        let mut hcr = Hcr { input: input.into(), input_modifier: index.into(), ..Hcr::ZERO };
        hcr.output = OUTPUT.into();
        self.card().host_mut().toggle ^= true;
        hcr.set_toggle(self.card().host().toggle);
        hcr.set_opcode(opcode);
        hcr.set_opcode_modifier(modifier);
        hcr.set_go(true);
        for (word, offset) in hcr.as_bytes().chunks(4).zip((HCR..).step_by(4)) {
            self.fabric.bar_write(self.current, REGISTER_BAR, offset, word);
        }
    }

    pub(crate) fn command(
        &mut self,
        opcode: Opcode,
        modifier: u8,
        index: u32,
        input: u64,
    ) -> Result<u64, Status> {
        self.post_command(opcode as u16, modifier, index, input);
        let hcr = self.hcr();
        assert!(!hcr.go());
        match Status::from_raw(hcr.status()).unwrap() {
            Status::Ok => Ok(hcr.output.get()),
            status => Err(status),
        }
    }

    pub(crate) fn send<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        opcode: Opcode,
        modifier: u8,
        index: u32,
        mailbox: &T,
    ) -> Result<u64, Status> {
        self.store(INPUT, &[0u8; PAGE_SIZE]);
        self.store(INPUT, mailbox);
        self.command(opcode, modifier, index, INPUT)
    }

    pub(crate) fn output<T: FromBytes>(&mut self) -> T {
        self.load(OUTPUT)
    }

    pub(crate) fn query<T: FromBytes>(&mut self, opcode: Opcode, index: u32) -> T {
        self.command(opcode, 0, index, 0).unwrap();
        self.output()
    }

    /// Zeroed pages, aligned to their size.
    pub(crate) fn pages(&mut self, count: u64) -> u64 {
        let address = self.free_memory.next_multiple_of(count.next_power_of_two() * PAGE);
        self.free_memory = address + count * PAGE;
        address
    }

    /// A number that no object of any kind has.
    pub(crate) fn index(&mut self) -> u32 {
        self.free_index += 1;
        self.free_index
    }

    /// Lists consecutive 4 KiB pages in the MTT.
    pub(crate) fn list(&mut self, address: u64, count: u64) -> BufferPages {
        let entries: Vec<_> = (0..count).map(|page| Mtt::new(address + page * PAGE)).collect();
        let pages = BufferPages::new(8 * self.free_mtt, 0);
        self.store(MTT_BASE + pages.mtt_offset(), entries.as_slice());
        self.free_mtt += count;
        pages
    }

    /// The entry of a region over fresh pages.
    pub(crate) fn describe_region(&mut self, pages: u64, rights: MptFlags) -> Mpt {
        let address = self.pages(pages);
        let mut mpt = Mpt {
            key: self.index().into(),
            pd_flags: PD.into(),
            start: address.into(),
            length: (pages * PAGE).into(),
            mtt_offset: self.list(address, pages).mtt_offset().into(),
            page_shift: 12.into(),
            ..Mpt::ZERO
        };
        mpt.set_status(Mpt::SOFTWARE_OWNED);
        mpt.set_flags(MptFlags::REGION | MptFlags::LOCAL_READ | rights);
        mpt
    }

    pub(crate) fn enable(&mut self, mpt: &Mpt) -> Region {
        self.send(Opcode::Sw2HwMpt, 0, mpt.key.get(), mpt).unwrap();
        Region { address: mpt.start.get(), key: index_to_key(mpt.key.get()) }
    }

    /// Four pages that allow everything.
    pub(crate) fn region(&mut self) -> Region {
        let mpt = self.describe_region(4, MptFlags::all() - MptFlags::PHYSICAL);
        self.enable(&mpt)
    }

    /// The events since the last call, and the objects that they name.
    pub(crate) fn events(&mut self) -> Vec<(EventType, u32)> {
        std::iter::from_fn(|| {
            let seen = self.card().host().events_seen;
            let eqe: Eqe = self.load(EQ_RING + u64::from(seen % EQ_ENTRIES) * 32);
            (eqe.owner() == (seen & EQ_ENTRIES != 0)).then(|| {
                self.card().host_mut().events_seen += 1;
                (EventType::from_raw(eqe.event_type).unwrap(), eqe.number())
            })
        })
        .collect()
    }
}
