//! What each kind of task does when its turn comes.

use super::Sim;
use super::clock::Moment;
use super::error::Code;
use super::history::{Actor, Label};
use super::host::Job;
use super::schedule::{Origin, Point};
use super::twin::{self, Ending};
use super::work::{Branch, Work};
use crate::{Violation, ViolationKind};

/// A loop that gets this far is taken to be endless.
const MOST_TURNS: u32 = 500_000;
/// One bug can break a rule a million times. The first few tell the story.
const MOST_VIOLATIONS: usize = 100;

impl Sim {
    /// Runs what is demanded, until only host functions hold it up.
    pub fn drive(&mut self) {
        while let Some((slot, moment)) = self.schedule.start_next() {
            self.run(slot, moment);
            self.violations.truncate(MOST_VIOLATIONS);
        }
    }

    fn run(&mut self, slot: usize, mut moment: Moment) {
        let task = self.schedule.task(slot);
        let (work, origin) = (task.work.clone(), task.origin.clone());
        let by = Actor {
            label: Label {
                name: work.name(),
                stream: Some(origin.stream),
            },
            moment: &moment,
        };
        let label = by.label;
        let broken = match &work {
            Work::Callback(callback) => {
                return self
                    .host
                    .send_at(callback.due(&moment), Job::Run(slot, moment));
            }
            Work::Free(address) => {
                self.retire(*address);
                self.violations.extend(self.memory.unmap(*address, by));
                None
            }
            _ if self.devices[origin.device].fault.is_some() => None,
            Work::Nothing => None,
            Work::Host(_) => return self.host.send(Job::Run(slot, moment)),
            Work::Allocate(address) => self.memory.map(*address, by),
            Work::Copy(copy) => self.run_copy(copy, by).err(),
            Work::Fill(fill) => self.run_fill(fill, by).err(),
            Work::Kernel(launch) => {
                match twin::run(launch, &origin, by, &mut self.memory, &mut self.violations) {
                    Ending::Returned { nanoseconds } => {
                        moment.time += nanoseconds;
                        None
                    }
                    Ending::Trapped => {
                        self.fault(origin.device, Code::cudaErrorLaunchFailure);
                        None
                    }
                    Ending::Broke(violation) => Some(violation),
                }
            }
            Work::ResetConditions => {
                for condition in origin.plan.iter().flat_map(|plan| plan.conditions.values()) {
                    condition
                        .default
                        .inspect(|&value| condition.set(value, by, &mut self.violations));
                }
                None
            }
            Work::Branch(_) if self.schedule.task(slot).turns > MOST_TURNS => Some(Violation::new(
                ViolationKind::Stuck,
                format!("still looping after {MOST_TURNS} turns"),
            )),
            Work::Branch(branch) => {
                if self.enter_body(slot, branch, &origin, by) {
                    return;
                }
                None
            }
        };
        self.violations
            .extend(broken.map(|violation| violation.within(label)));
        self.schedule.finish(slot, moment);
    }

    /// If the condition selects a body, puts off the end of the conditional node until that has run.
    fn enter_body(&mut self, slot: usize, branch: &Branch, origin: &Origin, by: Actor<'_>) -> bool {
        let Some(body) = branch.choose(branch.condition.get(by, &mut self.violations)) else {
            return false;
        };
        let end = self.unfold(origin, body, Point::passed_at(by.moment.clone()));
        let then = if branch.repeats() {
            Work::Branch(branch.clone())
        } else {
            Work::Nothing
        };
        self.schedule.postpone(slot, then, end);
        true
    }

    /// Loses the device for good. Its work is flushed, so that callbacks hear of it.
    fn fault(&mut self, device: usize, code: Code) {
        self.devices[device].fault = Some(code);
        for tail in &self.tails(Some(device)) {
            self.schedule.demand(tail);
        }
    }
}
