//! Times a few steps on a shard that has just started.

use std::time::Instant;

use futures_util::StreamExt;
use lorax_scheduler::{Admission, Costs, Layout, Step};
use tokio::sync::mpsc::UnboundedSender;
use tonic::Status;

use super::shards;
use super::wire::{self, Reports};
use super::{CostModel, Sampling};
use crate::pb::command::Command;
use crate::pb::report::Report;
use crate::{ShardClient, pb};

/// Enough for a step to be bound by arithmetic, not by reading the weights.
const GPU_PROMPT_TOKENS: u32 = 512;
const CPU_PROMPT_TOKENS: u32 = 64;
/// A step is repeated this often, unless that would take longer than this. The first run may still load something.
const REPEATS: usize = 8;
const SECONDS: f64 = 0.25;

impl CostModel {
    /// Call it before the scheduler has the shard: it writes to slot 0 and to the first pages.
    pub async fn measure(
        shards: &[ShardClient],
        device: &pb::Device,
        info: &pb::ShardInfo,
        eager: bool,
    ) -> Result<Self, Status> {
        let on_gpu = device.kind == "cuda";
        let wanted = if on_gpu { GPU_PROMPT_TOKENS } else { CPU_PROMPT_TOKENS };
        let config = wire::config(info);
        let layout = Layout::new(&config);
        let kv_pages = info.device_pages.saturating_sub(layout.state_pages());
        let room =
            kv_pages.checked_div(layout.kv_pages_per_block()).map_or(u32::MAX, |blocks| blocks * info.block_tokens);
        let rows = wanted.min(info.max_step_tokens).min(info.max_total_tokens.min(room).saturating_sub(1)).max(1);
        let entries = (0..).zip(&config.cache_groups).flat_map(|(number, &group)| {
            (0..layout.blocks_used(group, 0..rows + 1).end * group.pages()).map(move |entry| (number, entry))
        });
        let (block_groups, block_indices): (Vec<_>, Vec<_>) = entries.unzip();
        let chunk = |start, length: u32| Step {
            chunk_slots: vec![0],
            chunk_starts: vec![start],
            chunk_lengths: vec![length],
            chunk_samples: vec![true],
            tokens: vec![0; length as usize],
            ..Step::default()
        };
        let prompt = Step {
            admissions: vec![Admission { prompt_tokens: rows, ..Admission::default() }],
            block_slots: vec![0; block_groups.len()],
            block_pages: (0..block_groups.len() as u32).collect(),
            block_groups,
            block_indices,
            ..chunk(0, rows)
        };

        let (commands, mut reports) = shards::open(shards);
        let (prompt_seconds, _) = time(prompt, &commands, &mut reports).await?;
        let (step_seconds, round_trip_seconds) = time(chunk(rows, 1), &commands, &mut reports).await?;
        // The shard has left its loop when the stream ends.
        drop(commands);
        reports.next().await.transpose()?;

        let peak = Some(device.peak_bytes_per_second).filter(|&peak| peak > 0.0);
        Ok(Self {
            step_seconds,
            floor_seconds: peak.map(|peak| info.weight_bytes as f64 / peak),
            row_seconds: prompt_seconds / f64::from(rows),
            round_trip_seconds,
            on_gpu,
            has_graphs: on_gpu && !eager,
            costs: Costs::new(&config),
            info: info.clone(),
        })
    }
}

/// Gives the device's least time, and the median of the time around that.
async fn time(step: Step, commands: &UnboundedSender<Command>, reports: &mut Reports) -> Result<(f64, f64), Status> {
    let (mut times, mut round_trips) = (Vec::<f64>::new(), Vec::new());
    while times.len() < 2 || (times.len() < REPEATS && times.iter().sum::<f64>() < SECONDS) {
        let sent = Instant::now();
        // If the stream is closed, the reports say why.
        let _ = commands.send(wire::step(step.clone(), |_| wire::settings(Sampling::default(), None, &[])));
        match reports.next().await.transpose()?.and_then(|report| report.report) {
            Some(Report::Step(result)) => {
                times.push(result.device_seconds.into());
                round_trips.push((sent.elapsed().as_secs_f64() - f64::from(result.device_seconds)).max(0.0));
            }
            _ => return Err(Status::internal("the shard did not report its first step")),
        }
    }
    round_trips.sort_by(f64::total_cmp);
    Ok((times.into_iter().fold(f64::INFINITY, f64::min), round_trips[round_trips.len() / 2]))
}
