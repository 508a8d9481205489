//! The flags that split a model over several GPUs. Their doc comments are `--help` and docs/flags.md.

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};

use crate::environment::Environment;

const MOST_SHARDS: i64 = 64;

#[derive(Args)]
pub struct Sharding {
    /// The GPUs to split the model over, with a process for each [default: as many as CUDA_VISIBLE_DEVICES lists, or
    /// else NVIDIA_VISIBLE_DEVICES, or else 1]
    #[arg(long, visible_alias = "tensor-parallel-size", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MOST_SHARDS))]
    num_shard: Option<u32>,
    /// `false` keeps to one GPU, and `true` insists on several
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    sharded: Option<bool>,
    /// How GPUs exchange their sums. `gloo` goes through the host and runs without CUDA graphs, so it is slow, but it
    /// lets shards share a GPU
    #[arg(long, default_value = "nccl", value_parser = ["nccl", "gloo"])]
    collectives: String,
}

impl Sharding {
    pub fn count(&self, device: &str, environment: &Environment) -> Result<u32, String> {
        let listed = ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"].iter().find_map(|name| environment.text(name));
        let listed = listed.filter(|_| device != "cpu").map_or(1, |list| list.split_terminator(',').count() as u32);
        match (self.sharded, self.num_shard) {
            (Some(false), None | Some(1)) => Ok(1),
            (Some(false), Some(count)) => {
                Err(format!("`--sharded false` contradicts `--num-shard {count}`; remove one"))
            }
            (Some(true), count) if count.unwrap_or(listed) < 2 => {
                Err("`--sharded true` needs several GPUs; give their number as `--num-shard`".to_owned())
            }
            (_, count) => Ok(count.unwrap_or(listed).max(1)),
        }
    }

    pub fn uses_gloo(&self) -> bool {
        self.collectives == "gloo"
    }
}
