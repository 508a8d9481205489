//! What the shard has done and is doing, read off the commands that go to it and the reports that come back.

use std::time::Instant;

use super::CostModel;
use super::copies::CopyLog;
use super::step_stats::StepLog;
use crate::pb::Tier;
use crate::pb::command::Command;

pub struct Log {
    pub steps: StepLog,
    pub copies: CopyLog,
}

impl Log {
    pub fn new(cost_model: CostModel) -> Self {
        Self { steps: StepLog::new(cost_model), copies: CopyLog::new() }
    }

    pub fn sent(&mut self, command: &Command, at: Instant) {
        match command {
            Command::Step(step) => self.steps.sent(step, &self.copies, at),
            Command::Stage(it) => self.copies.sent(it.adapter, &it.packed_path, Tier::Host, &it.host_pages, at),
            Command::Upload(it) => self.copies.sent(it.adapter, &it.packed_path, Tier::Device, &it.device_pages, at),
            Command::Evict(evict) => self.copies.evicted(evict.adapter, evict.tier()),
            Command::Poison(_) | Command::Forget(_) => {}
        }
    }
}
