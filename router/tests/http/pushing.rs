//! Helpers for the tests of updates: pushes, and a look at what they leave on disk.

use std::path::{Path, PathBuf};

use lorax_router::Settings;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::harness::{Harness, Reply};

pub const MULTIPART: &str = "multipart/form-data; boundary=cut";

pub fn multipart(fields: &[(&str, &str)]) -> String {
    let part = |(name, content)| {
        format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"; filename=\"../f\"\r\n\r\n{content}\r\n")
    };
    fields.iter().copied().map(part).collect::<String>() + "--cut--\r\n"
}

/// Without tombstones, which stay for good.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    all_files_under(folder).into_iter().filter(|file| file.extension().is_none_or(|it| it != "deleted")).collect()
}

/// Every file below a folder, by its path from there.
pub fn all_files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    // A folder may be swept while it is being listed.
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = PathBuf::from(entry.file_name());
        match entry.path().is_dir() {
            true => files.extend(all_files_under(&entry.path()).into_iter().map(|file| name.join(file))),
            false => files.push(name),
        }
    }
    files.sort();
    files
}

impl Harness {
    /// One that takes updates.
    pub async fn on_state(state: &Path) -> Self {
        Self::on_state_with(state, |_| {}).await
    }

    pub async fn on_state_with(state: &Path, adjust: impl FnOnce(&mut Settings)) -> Self {
        Self::with(|settings, _| {
            (settings.state_dir, settings.allow_adapter_updates) = (Some(state.to_owned()), true);
            adjust(settings);
        })
        .await
    }

    pub fn adapter_url(&self, name: &str) -> String {
        self.url(&format!("/adapters/{}", utf8_percent_encode(name, NON_ALPHANUMERIC)))
    }

    pub fn upload(&self, name: &str, fields: &[(&str, &str)]) -> RequestBuilder {
        self.client.put(self.adapter_url(name)).header("content-type", MULTIPART).body(multipart(fields))
    }

    /// Insists that it succeeds.
    pub async fn push(&self, name: &str, letter: &str) {
        let reply = Reply::to(self.upload(name, &[("config", "{}"), ("weights", letter)])).await;
        assert_eq!((reply.status, reply.body), (200, json!({"name": name, "version": format!("v-{letter}")})));
    }

    pub async fn delete(&self, name: &str) -> Reply {
        Reply::to(self.client.delete(self.adapter_url(name))).await
    }

    /// The answer is the adapter's letter.
    pub async fn ask(&self, name: &str) -> Reply {
        self.generate("*</s>", json!({"adapter_id": name})).await
    }

    pub async fn listed(&self) -> Value {
        Reply::of(self.get("/adapters").await).await.body["adapters"].take()
    }
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        Self::of(request.send().await.unwrap()).await
    }
}
