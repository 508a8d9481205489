//! Finds the lines that have no result yet, and puts those of each adapter together.
//!
//! It takes three sorts on disk: results by line, to match them with the input; lines by `custom_id`, to find repeated
//! ones; and the lines that are left by adapter.

use anyhow::{Result, anyhow, bail};

use super::input::{Input, Line, NOT_JSON, Place};
use super::output::Output;
use super::sorter::{Sorted, Sorter};

/// Lines that are wrong in themselves sort first, so their errors show at once.
const NO_ADAPTER: u64 = 0;

pub struct Plan {
    pub tasks: Tasks,
    pub lines: u64,
    /// Lines that have a result, and those of them that failed.
    pub done: u64,
    pub failed: u64,
}

/// The lines that are left, in rounds. Once a line is put off to the next round, so are the rest of its adapter's.
pub struct Tasks {
    now: Sorted<6>,
    later: Option<Later>,
}

struct Later {
    tasks: Sorter<6>,
    /// The first adapter that was put off. It may be what stopped the loader, so the next round starts just after it.
    first: u64,
    /// The last in the round's order. No earlier one has lines left to take.
    last: u64,
}

pub struct Task {
    /// The place of its adapter in this round's order.
    adapter: u64,
    pub place: Place,
    /// The line that has the same `custom_id`, and keeps it.
    pub repeats: Option<u64>,
}

impl Plan {
    /// The output is left as it is unless each of its results belongs to a line of the input.
    pub fn new(input: &Input, output: &mut Output) -> Result<Self> {
        let (mut results, mut done, mut failed) = (Sorter::default(), 0, 0);
        output.scan(|earlier| {
            done += 1;
            failed += u64::from(earlier.failed);
            Ok(results.push([earlier.number, earlier.digest, earlier.has_custom_id.into()])?)
        })?;
        let mut results = results.sorted()?;
        let mismatch = |number: u64| {
            anyhow!(
                "{} has a result that line {number} of {} did not ask for, so it is of another batch or the line has \
                 changed; name a new file for the results, or remove the one whose id starts `batch_req_{number}_`",
                output.path.display(),
                input.path.display()
            )
        };

        let (mut by_id, mut by_adapter) = (Sorter::default(), Sorter::default());
        let (mut lines, mut has_json, mut first_fault) = (0, false, None);
        input.scan(|Place { number, offset, length, digest }, bytes| {
            lines += 1;
            let line = Line::parse(bytes);
            match &line.request {
                Err(fault) if fault.code == NOT_JSON => _ = first_fault.get_or_insert_with(|| fault.message.clone()),
                _ => has_json = true,
            }
            let is_answered = results.peek().is_some_and(|[answered, ..]| answered <= number);
            let result = if is_answered { results.next().transpose()? } else { None };
            let adapter = line.request.as_ref().map_or(NO_ADAPTER, |request| request.adapter);
            match (result, line.id_digest()) {
                (Some([answered, held, _]), _) if (answered, held) != (number, digest) => {
                    return Err(mismatch(answered));
                }
                // A line whose result bears the id sorts before others with that id.
                (Some([.., 1]), Some([high, low])) => by_id.push([high, low, 0, number, 0, 0, 0, 0])?,
                (Some(_), _) => {}
                (None, Some([high, low])) => by_id.push([high, low, 1, number, offset, length, digest, adapter])?,
                (None, None) => by_adapter.push([NO_ADAPTER, number, offset, length, digest, 0])?,
            }
            Ok(())
        })?;
        if let Some([number, ..]) = results.peek() {
            return Err(mismatch(number));
        }
        if let Some(fault) = first_fault.filter(|_| !has_json) {
            bail!("{} is not a batch file, since no line holds a request. Of its first: {fault}", input.path.display());
        }

        let mut owner = None;
        for record in by_id.sorted()? {
            let [high, low, is_left, number, offset, length, digest, adapter] = record?;
            let (adapter, repeats) = match owner {
                Some((id, first)) if id == [high, low] => (NO_ADAPTER, first),
                _ => {
                    owner = Some(([high, low], number));
                    (adapter, 0)
                }
            };
            if is_left == 1 {
                by_adapter.push([adapter, number, offset, length, digest, repeats])?;
            }
        }
        output.mend()?;
        Ok(Self { tasks: Tasks { now: by_adapter.sorted()?, later: None }, lines, done, failed })
    }
}

impl Tasks {
    pub fn take(&mut self) -> Result<Option<Task>> {
        while let Some([adapter, number, offset, length, digest, repeats]) = self.now.next().transpose()? {
            let place = Place { number, offset, length, digest };
            let task = Task { adapter, place, repeats: (repeats > 0).then_some(repeats) };
            if self.later.as_ref().is_none_or(|later| later.last != adapter) {
                return Ok(Some(task));
            }
            self.put_off(&task)?;
        }
        Ok(None)
    }

    pub fn put_off(&mut self, task: &Task) -> Result<()> {
        let Task { adapter, place: Place { number, offset, length, digest }, repeats } = *task;
        let later = self.later.get_or_insert_with(|| Later { tasks: Sorter::default(), first: adapter, last: adapter });
        later.last = later.last.max(adapter);
        let rotated = adapter.wrapping_sub(later.first).wrapping_sub(1);
        Ok(later.tasks.push([rotated, number, offset, length, digest, repeats.unwrap_or(0)])?)
    }

    /// Call it once every task is finished or put off.
    pub fn next_round(&mut self) -> Result<()> {
        if let Some(later) = self.later.take() {
            self.now = later.tasks.sorted()?;
        }
        Ok(())
    }
}
