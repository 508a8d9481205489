//! A shard that computes nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt};
use lorax_router::pb::{self, command::Command, report::Report};
use tonic::{Request, Response, Status, Streaming};

/// About a real decode step, so that each token is written to its socket alone, as it would be.
pub const PACE: Duration = Duration::from_millis(4);

#[derive(Clone, Default)]
pub struct IdleShard {
    /// While false, a step takes no time.
    pub paced: Arc<AtomicBool>,
}

impl IdleShard {
    async fn execute(self, command: Command) -> Option<Report> {
        let copied = |adapter, tier: pb::Tier| pb::CopyResult { adapter, tier: tier.into(), ..Default::default() };
        match command {
            Command::Step(step) => {
                if self.paced.load(Relaxed) {
                    tokio::time::sleep(PACE).await;
                }
                let count = step.chunk_samples.iter().filter(|&&samples| samples).count();
                let tokens = (0..count).map(|_| fastrand::u32(1000..20_000)).collect();
                let logprobs = (0..count).map(|_| -fastrand::f32()).collect();
                Some(Report::Step(pb::StepResult { id: step.id, tokens, logprobs, ..Default::default() }))
            }
            Command::Stage(stage) => Some(Report::Copy(copied(stage.adapter, pb::Tier::Host))),
            Command::Upload(upload) => Some(Report::Copy(copied(upload.adapter, pb::Tier::Device))),
            _ => None,
        }
    }
}

fn unused<T>() -> Result<T, Status> {
    Err(Status::unimplemented("the benchmark does not call this"))
}

#[tonic::async_trait]
impl pb::shard_server::Shard for IdleShard {
    type StartStream = BoxStream<'static, Result<pb::StartEvent, Status>>;
    type RunStream = BoxStream<'static, Result<pb::Report, Status>>;

    async fn probe(&self, _: Request<pb::ProbeRequest>) -> Result<Response<pb::Device>, Status> {
        unused()
    }

    async fn start(&self, _: Request<pb::StartRequest>) -> Result<Response<Self::StartStream>, Status> {
        unused()
    }

    async fn add_vocabulary(&self, _: Request<pb::Vocabulary>) -> Result<Response<pb::Added>, Status> {
        unused()
    }

    async fn check_json(&self, _: Request<pb::JsonText>) -> Result<Response<pb::Verdict>, Status> {
        unused()
    }

    async fn add_grammar(&self, _: Request<pb::Grammar>) -> Result<Response<pb::Added>, Status> {
        unused()
    }

    async fn run(&self, commands: Request<Streaming<pb::Command>>) -> Result<Response<Self::RunStream>, Status> {
        let shard = self.clone();
        let reports = commands.into_inner().filter_map(move |command| {
            let shard = shard.clone();
            async move { Some(Ok(pb::Report { report: Some(shard.execute(command.ok()?.command?).await?) })) }
        });
        Ok(Response::new(reports.boxed()))
    }
}
