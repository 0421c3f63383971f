//! The commands of the group table and of steering rules.

use mlx4::hw::command::Status;
use mlx4::hw::icm::HcaFlags;
use mlx4::hw::steering::WRITE_DEFAULT_GROUP;
use zerocopy::IntoBytes;

use super::{Outcome, done, ensure, immediate, output};
use crate::card::Card;
use crate::card::steering::{Group, Rule};
use crate::{Command, Host, Table};

/// In the input modifier that writes a default group, below the port from bit 16.
const DEFAULT_IS_UNICAST: u32 = 1 << 1;

impl<H: Host> Card<H> {
    fn require_rules(&self, wanted: bool) -> Result<(), Status> {
        let by_rules = self.chip.hca.hca_flags().contains(HcaFlags::FLOW_STEERING);
        ensure(by_rules == wanted, Status::BadOpcode)
    }

    fn group_size(&self) -> usize {
        self.placement(Table::Steering).entry_size as usize
    }

    pub(super) fn read_group(&mut self, command: &Command) -> Outcome {
        self.require_rules(false)?;
        self.check_index(Table::Steering, command.input_modifier)?;
        let group = self.chip.steering.groups.get(&command.input_modifier);
        let mut entry = group.map_or_else(Vec::new, |group| {
            [group.header.as_bytes(), group.members.as_bytes()].concat()
        });
        entry.resize(self.group_size(), 0);
        output(entry.as_slice())
    }

    pub(super) fn write_group(&mut self, command: &Command) -> Outcome {
        self.require_rules(false)?;
        let group = command.mailbox.get(..self.group_size()).and_then(Group::parse);
        let group = group.ok_or(Status::BadParameter)?;
        let index = command.input_modifier;
        if command.opcode_modifier == WRITE_DEFAULT_GROUP {
            let key = (self.port_index((index >> 16) as u8)?, index & DEFAULT_IS_UNICAST != 0);
            self.chip.steering.default_groups.insert(key, group);
        } else {
            self.check_index(Table::Steering, index)?;
            self.chip.steering.groups.insert(index, group);
        }
        done()
    }

    pub(super) fn attach_rule(&mut self, command: &Command) -> Outcome {
        self.require_rules(true)?;
        let rule = Rule::parse(command.mailbox).ok_or(Status::BadParameter)?;
        self.port_index(rule.header.port)?;
        let capacity = self.placement(Table::Steering).entries;
        let steering = &mut self.chip.steering;
        ensure((steering.rules.len() as u64) < capacity, Status::ExceedsLimit)?;
        steering.last_rule_id += 1;
        steering.rules.insert(steering.last_rule_id, rule);
        immediate(steering.last_rule_id)
    }

    pub(super) fn detach_rule(&mut self, command: &Command) -> Outcome {
        self.require_rules(true)?;
        self.chip.steering.rules.remove(&command.input).ok_or(Status::BadResource)?;
        done()
    }
}
