//! The shard processes. They hold one model between them, so they fail, stop and start as one.

use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use lorax_router::{Server, pb};
use tokio::time::timeout;

use crate::child::{Child, Role};
use crate::config::Config;
use crate::sockets::Sockets;

/// How long a shard whose stream broke gets to be seen dead, or to finish its traceback.
const LAST_WORDS_TIME: Duration = Duration::from_secs(1);

/// In tensor-parallel order.
pub struct Shards(Vec<Child>);

enum Sign {
    Death(anyhow::Error),
    BrokenStream(String),
    Hang(String),
}

impl Shards {
    pub fn spawn(config: &Config, sockets: &Sockets) -> anyhow::Result<Self> {
        let spawn = |index| Child::spawn(Role::Shard, &config.python, &sockets.shard(index));
        // What an earlier group wrote there would send this one to ports that are closed.
        let _ = std::fs::remove_file(sockets.meeting());
        (0..config.shard.count).map(spawn).collect::<Result<_, _>>().map(Self)
    }

    /// Each shard's socket, and its place in the tensor-parallel group.
    pub fn places(config: &Config, sockets: &Sockets) -> Vec<(PathBuf, pb::Placement)> {
        let (count, gloo, meeting_file) =
            (config.shard.count, config.shard.gloo, sockets.meeting().display().to_string());
        let place = |index| pb::Placement { index, count, meeting_file: meeting_file.clone(), gloo };
        (0..count).map(|index| (sockets.shard(index), place(index))).collect()
    }

    /// The first of any. Cancel safe.
    pub async fn death(&mut self) -> anyhow::Error {
        select_all(self.0.iter_mut().map(|shard| Box::pin(shard.death()))).await.0
    }

    pub fn obituary(&self, ending: &str) -> anyhow::Error {
        self.0[0].obituary(ending)
    }

    /// Waits until the attached shards can serve no more, and says why. By then their requests have been failed.
    pub async fn fault(&mut self, server: &Server, patience: Duration) -> anyhow::Error {
        let silence = select_all(self.0.iter().map(|shard| Box::pin(shard.silence(patience))));
        let sign = tokio::select! {
            error = self.death() => Sign::Death(error),
            why = server.shard_failure() => Sign::BrokenStream(why),
            what = server.shard_stall(patience) => Sign::Hang(what),
            _ = silence => Sign::Hang(format!("it has not answered in {} s", patience.as_secs())),
        };
        match sign {
            Sign::Death(error) => {
                server.fail_shard("it went away").await;
                error
            }
            Sign::BrokenStream(why) => match timeout(LAST_WORDS_TIME, self.death()).await {
                Ok(error) => error,
                Err(_) => self.obituary(&format!("failed: {why}")),
            },
            Sign::Hang(what) => {
                server.fail_shard(&what).await;
                let error = self.obituary(&format!("hung: {what}"));
                join_all(self.0.iter().map(Child::log_stacks)).await;
                error
            }
        }
    }

    pub async fn stop(&mut self) {
        join_all(self.0.iter_mut().map(Child::stop)).await;
    }
}
