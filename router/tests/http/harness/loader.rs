//! A loader whose adapters are one letter each: a local one is a file that holds it or a folder whose weights
//! file does, and a Hub one is `org/LETTER`.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use futures_util::stream::BoxStream;
use lorax_router::pb::{self, classifier::Activation, embedder::Mode, head::Kind};
use tokio::sync::watch;
use tonic::{Request, Response, Status};

#[derive(Clone)]
pub struct FakeLoader {
    /// The adapter root, which also holds the packed adapters.
    folder: PathBuf,
    calls: Arc<Mutex<Vec<pb::ResolveRequest>>>,
    /// While true, ids with `slow` in them are read and then wait.
    pub stalled: watch::Sender<bool>,
}

impl FakeLoader {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, calls: Arc::default(), stalled: watch::Sender::new(false) }
    }

    pub fn calls(&self) -> Vec<pb::ResolveRequest> {
        self.calls.lock().unwrap().clone()
    }

    pub fn packed_path(&self, content: &str) -> PathBuf {
        self.folder.join(format!("{content}.packed"))
    }

    /// A merge is the part with the largest weight.
    fn merge(&self, merge: &pb::Merge) -> Result<pb::ResolvedAdapter, Status> {
        let parts = merge.parts.iter().map(|part| self.read(part)).collect::<Result<Vec<_>, _>>()?;
        let stamps = parts.iter().flat_map(|part| part.stamps.clone()).collect();
        let (heaviest, _) = parts.into_iter().zip(&merge.weights).max_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        Ok(pb::ResolvedAdapter { stamps, ..heaviest })
    }

    fn read(&self, request: &pb::ResolveRequest) -> Result<pb::ResolvedAdapter, Status> {
        if let Some(merge) = &request.merge {
            return self.merge(merge);
        }
        let id = &request.id;
        let missing = || Status::not_found(format!("there is no adapter `{id}`"));
        let mut resolved = pb::ResolvedAdapter { pages: 2, rank: 8, ..Default::default() };
        let content = if request.source == "local" {
            if !request.trusted && !PathBuf::from(id).starts_with(&self.folder) {
                return Err(Status::permission_denied("outside the roots; add `--adapter-root`"));
            }
            let mut read = |path: PathBuf| {
                let file = std::fs::metadata(&path).map_err(|_| missing())?;
                resolved.stamps.push(pb::FileStamp {
                    path: path.display().to_string(),
                    inode: file.ino(),
                    size: file.size(),
                    mtime_ns: file.mtime() * 1_000_000_000 + file.mtime_nsec(),
                    ctime_ns: file.ctime() * 1_000_000_000 + file.ctime_nsec(),
                });
                Ok::<_, Status>(std::fs::read_to_string(path).ok())
            };
            if let Some(content) = read(id.into())? {
                content
            } else {
                let mut file = |name| read(PathBuf::from(id).join(name)).map(Option::unwrap);
                let (config, weights) = (file("adapter_config.json")?, file("adapter_model.safetensors")?);
                match &*config {
                    "dora" => return Err(Status::invalid_argument(format!("adapter '{id}': `use_dora` is refused"))),
                    "huge" => resolved.pages = 1_000_000,
                    // As the real one answers for files that were written a moment ago.
                    _ => resolved.reuse_seconds = Some(0.0),
                }
                weights.trim().to_owned()
            }
        } else {
            let (org, content) = id.rsplit_once('/').ok_or_else(missing)?;
            match org {
                "private" if request.token() != "hf_right" => return Err(missing()),
                "dora" => return Err(Status::invalid_argument("`use_dora` is not supported")),
                // The whole packed adapter is its added_tokens.json.
                "tokens" => resolved.text_files.push(pb::TextFile {
                    name: "added_tokens.json".to_owned(),
                    offset: 0,
                    length: content.len() as u64,
                    checksum: crc32fast::hash(content.as_bytes()),
                    hash: content.to_owned(),
                }),
                "classes" | "entities" | "values" => resolved.head = Some(classifier(org)),
                _ if org.starts_with("embed-") => resolved.head = Some(embedder(org)),
                "other-base" => resolved.base_model_name = Some("org/other".to_owned()),
                "moving" => resolved.reuse_seconds = Some(0.0),
                "huge" => resolved.pages = 1_000_000,
                _ => {}
            }
            content.to_owned()
        };
        if request.version.as_ref().is_some_and(|version| *version != format!("v-{content}")) {
            return Err(Status::failed_precondition(format!("adapter '{id}': its files are damaged")));
        }
        let packed = self.packed_path(&content);
        if !packed.exists() {
            std::fs::write(&packed, &content).unwrap();
        }
        Ok(pb::ResolvedAdapter {
            version: format!("v-{content}"),
            packed_path: packed.display().to_string(),
            ..resolved
        })
    }
}

/// It has the fake shard's three labels.
fn classifier(kind: &str) -> pb::Head {
    let labels = if kind == "entities" { ["O", "I-NAME", "B-DIGIT"] } else { ["other", "capital", "digit"] };
    let classifier = pb::Classifier {
        per_token: kind == "entities",
        labels: labels.map(str::to_owned).into(),
        bias: if kind == "values" { vec![0.5, -1.0, 0.0] } else { Vec::new() },
        activation: if kind == "values" { Activation::None } else { Activation::Softmax }.into(),
        pad_token: Some('_'.into()),
    };
    pb::Head { headless: true, kind: Some(Kind::Classifier(classifier)) }
}

/// The name ends with its mode.
fn embedder(name: &str) -> pb::Head {
    let Some(mode) = Mode::from_str_name(&name["embed-".len()..].to_uppercase()) else {
        return pb::Head { headless: false, kind: Some(Kind::CannotEmbed("it has a Dense; drop that".to_owned())) };
    };
    let embedder = pb::Embedder {
        mode: mode.into(),
        normalise: mode == Mode::LastToken,
        width: 4,
        prompts: [("query".to_owned(), "Q:".to_owned())].into(),
        excludes_prompt: true,
        max_tokens: Some(200),
        ..Default::default()
    };
    pb::Head { headless: true, kind: Some(Kind::Embedder(embedder)) }
}

#[tonic::async_trait]
impl pb::loader_server::Loader for FakeLoader {
    type FetchModelStream = BoxStream<'static, Result<pb::FetchModelEvent, Status>>;

    async fn fetch_model(&self, _: Request<pb::FetchModelRequest>) -> Result<Response<Self::FetchModelStream>, Status> {
        Err(Status::unimplemented("the launcher's call"))
    }

    async fn build_tokenizer(
        &self,
        _: Request<pb::BuildTokenizerRequest>,
    ) -> Result<Response<pb::BuiltTokenizer>, Status> {
        Err(Status::unimplemented("the launcher's call"))
    }

    async fn configure(&self, _: Request<pb::ConfigureRequest>) -> Result<Response<pb::ConfigureResponse>, Status> {
        Err(Status::unimplemented("the launcher's call"))
    }

    async fn resolve(&self, request: Request<pb::ResolveRequest>) -> Result<Response<pb::ResolvedAdapter>, Status> {
        let request = request.into_inner();
        let resolved = self.read(&request);
        self.calls.lock().unwrap().push(request.clone());
        if request.id.contains("slow") {
            self.stalled.subscribe().wait_for(|stalled| !stalled).await.unwrap();
        }
        resolved.map(Response::new)
    }
}
