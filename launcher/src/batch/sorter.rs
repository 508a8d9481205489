//! An external merge sort of small records, so that a batch's length costs disk and not memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

const RUN_RECORDS: usize = 1 << 15;
/// This many runs of one size are merged into one, which bounds the open files and their buffers.
const FAN_IN: usize = 32;

#[derive(Default)]
pub struct Sorter<const N: usize> {
    unsorted: Vec<[u64; N]>,
    /// Sorted runs in temporary files, by how often they have been merged.
    levels: Vec<Vec<File>>,
}

pub struct Sorted<const N: usize> {
    runs: Vec<BufReader<File>>,
    heads: BinaryHeap<Reverse<([u64; N], usize)>>,
}

impl<const N: usize> Sorter<N> {
    pub fn push(&mut self, record: [u64; N]) -> io::Result<()> {
        self.unsorted.push(record);
        if self.unsorted.len() == RUN_RECORDS { self.spill() } else { Ok(()) }
    }

    pub fn sorted(mut self) -> io::Result<Sorted<N>> {
        self.spill()?;
        Sorted::merging(self.levels.into_iter().flatten().collect())
    }

    fn spill(&mut self) -> io::Result<()> {
        self.unsorted.sort_unstable();
        let mut run = write_run(self.unsorted.drain(..).map(Ok))?;
        for level in &mut self.levels {
            level.push(run);
            if level.len() < FAN_IN {
                return Ok(());
            }
            run = write_run(Sorted::<N>::merging(std::mem::take(level))?)?;
        }
        self.levels.push(vec![run]);
        Ok(())
    }
}

fn write_run<const N: usize>(mut records: impl Iterator<Item = io::Result<[u64; N]>>) -> io::Result<File> {
    let mut write = || {
        let mut run = BufWriter::new(tempfile::tempfile()?);
        records.try_for_each(|record| run.write_all(record?.map(u64::to_le_bytes).as_flattened()))?;
        run.rewind()?;
        Ok(run.into_inner()?)
    };
    write().map_err(|error: io::Error| {
        io::Error::other(format!("cannot write a temporary file: {error}; set TMPDIR to a folder that has room"))
    })
}

impl<const N: usize> Sorted<N> {
    fn merging(runs: Vec<File>) -> io::Result<Self> {
        let mut sorted = Self { runs: runs.into_iter().map(BufReader::new).collect(), heads: BinaryHeap::new() };
        (0..sorted.runs.len()).try_for_each(|run| sorted.advance(run))?;
        Ok(sorted)
    }

    pub fn peek(&self) -> Option<[u64; N]> {
        self.heads.peek().map(|Reverse((record, _))| *record)
    }

    fn advance(&mut self, run: usize) -> io::Result<()> {
        if !self.runs[run].fill_buf()?.is_empty() {
            let mut words = [[0; 8]; N];
            self.runs[run].read_exact(words.as_flattened_mut())?;
            self.heads.push(Reverse((words.map(u64::from_le_bytes), run)));
        }
        Ok(())
    }
}

impl<const N: usize> Iterator for Sorted<N> {
    type Item = io::Result<[u64; N]>;

    fn next(&mut self) -> Option<Self::Item> {
        let Reverse((record, run)) = self.heads.pop()?;
        Some(self.advance(run).map(|()| record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_runs_come_back_in_order_from_few_files() {
        let mut records: Vec<_> = (0..3 * FAN_IN * FAN_IN).map(|n| [n as u64 * 7919 % 101, n as u64 % 5]).collect();
        let mut sorter = Sorter::default();
        for run in records.chunks(2) {
            run.iter().for_each(|record| sorter.push(*record).unwrap());
            sorter.spill().unwrap();
        }
        assert!(sorter.levels.iter().flatten().count() < FAN_IN);
        records.sort_unstable();
        assert_eq!(sorter.sorted().unwrap().map(Result::unwrap).collect::<Vec<_>>(), records);
    }
}
