//! A shard whose model repeats its prompt, read back from paged "KV" so that wrong wiring shows in the text.
//!
//! Three characters are not repeated as they are: `*` becomes the adapter's letter, `?` becomes an id that the
//! tokenizer lacks, and `!` has logits that are not finite.
//!
//! A token's logprob is -0.5, less `seed % 4 / 8` when sampling, and a prompt token's is -1.5. Alternative `n`, from
//! 0, is the id `n` above the token, and its logprob is `n` lower.
//!
//! A prompt token's rank is 1, or 40 for a `z`.
//!
//! A row's hidden state is `[token, 1, 0, 0]`. A classifier has three labels: an upper-case letter gets 2 for the second,
//! a digit 2 for the third, and any other token 2 for the first.
//!
//! The first cache group must be full, with one page to a block. Of the others, only snapshots are checked.
//!
//! Grammars are recorded and not obeyed. A schema with `"not"` in it cannot be compiled, and under a grammar `~` is
//! where it gives up. A schema with `uniqueItems` needs a check, which fails on `[1, 1]`.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_util::stream::{self, BoxStream, StreamExt};
use lorax_router::pb::{self, command::Command, pooling::Kind, report::Report};
use tokio::sync::watch;
use tonic::{Request, Response, Status, Streaming};

use super::{BOS, UNSPELT};

pub const BLOCK_TOKENS: u32 = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    Open,
    /// This many steps have been allowed, in all.
    Steps(usize),
    Dead,
}

#[derive(Clone)]
pub struct FakeShard {
    pub gate: watch::Sender<Gate>,
    /// How many more schemas with `slow` in them may be compiled. Each that waits holds a receiver.
    pub slow_compiles: watch::Sender<usize>,
    pub state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub steps: usize,
    pub admissions: Vec<pb::Admission>,
    pub poisoned_pages: usize,
    /// The position of each.
    pub restores: Vec<u32>,
    /// By its pages, the position of each snapshot.
    snapshots: HashMap<Vec<u32>, u32>,
    /// By handle, until they are forgotten.
    pub vocabularies: HashMap<u64, pb::Vocabulary>,
    pub grammars: HashMap<u64, pb::Grammar>,
    /// The texts that it was asked to check.
    pub checked: Vec<String>,
    slots: HashMap<u32, Slot>,
    kv: HashMap<(u32, u32), u32>,
    letters: HashMap<(u64, pb::Tier), u8>,
}

struct Slot {
    admission: pb::Admission,
    /// By group and entry.
    pages: HashMap<(u32, u32), u32>,
    sampled: u32,
}

impl FakeShard {
    pub fn new() -> Self {
        Self {
            gate: watch::Sender::new(Gate::Open),
            slow_compiles: watch::Sender::new(usize::MAX),
            state: Arc::default(),
        }
    }

    /// Lets this many more steps run, and holds the rest.
    pub fn allow_steps(&self, count: usize) {
        self.gate.send_replace(Gate::Steps(self.state.lock().unwrap().steps + count));
    }

    pub fn open(&self) {
        self.gate.send_replace(Gate::Open);
    }

    /// Of adapters, on the host and the device together.
    pub fn copies(&self) -> usize {
        self.state.lock().unwrap().letters.len()
    }

    pub fn admissions(&self) -> Vec<pb::Admission> {
        self.state.lock().unwrap().admissions.clone()
    }

    async fn execute(&self, command: Command) -> Result<Option<Report>, Status> {
        if let Command::Step(_) = command {
            let done = self.state.lock().unwrap().steps;
            let mut gate = self.gate.subscribe();
            let passed = gate.wait_for(|gate| !matches!(*gate, Gate::Steps(allowed) if allowed <= done)).await;
            if *passed.unwrap() == Gate::Dead {
                return Err(Status::internal("CUDA error: an illegal memory access"));
            }
        }
        let mut state = self.state.lock().unwrap();
        Ok(match command {
            Command::Step(step) => Some(Report::Step(state.step(step))),
            Command::Stage(it) => Some(Report::Copy(state.copy(it.adapter, &it.packed_path, pb::Tier::Host))),
            Command::Upload(it) => Some(Report::Copy(state.copy(it.adapter, &it.packed_path, pb::Tier::Device))),
            Command::Evict(it) => {
                state.letters.remove(&(it.adapter, it.tier())).expect("only what is there is evicted");
                None
            }
            Command::Forget(handle) => {
                state.vocabularies.remove(&handle);
                state.grammars.remove(&handle);
                None
            }
            Command::Poison(it) => {
                state.kv.retain(|(page, _), _| !it.pages.contains(page));
                state.poisoned_pages += it.pages.len();
                None
            }
        })
    }
}

impl State {
    /// A packed adapter is one letter. Anything else is damage.
    fn copy(&mut self, adapter: u64, path: &str, tier: pb::Tier) -> pb::CopyResult {
        let staged = self.letters.get(&(adapter, pb::Tier::Host)).map(|&letter| vec![letter]);
        let mut result = pb::CopyResult { adapter, tier: tier.into(), error: None, damaged: false };
        if let Some(&[letter]) = staged.or_else(|| std::fs::read(path).ok()).as_deref() {
            self.letters.insert((adapter, tier), letter);
        } else {
            let _ = std::fs::remove_file(path);
            (result.error, result.damaged) = (Some("its checksum is wrong".to_owned()), true);
        }
        result
    }

    fn step(&mut self, step: pb::Step) -> pb::StepResult {
        self.steps += 1;
        for admission in step.admissions {
            assert!(admission.grammar.is_none_or(|handle| self.grammars.contains_key(&handle)), "no such grammar");
            self.admissions.push(admission.clone());
            self.slots.insert(admission.slot, Slot { admission, pages: HashMap::new(), sampled: u32::MAX });
        }
        for (write, slot) in step.block_slots.iter().enumerate() {
            self.slots
                .get_mut(slot)
                .unwrap()
                .pages
                .insert((step.block_groups[write], step.block_indices[write]), step.block_pages[write]);
        }
        for restore in &step.restores {
            assert_eq!(self.snapshots.get(&restore.pages), Some(&restore.position), "no such snapshot");
            self.restores.push(restore.position);
        }
        self.snapshots.extend(step.snapshots.into_iter().map(|snapshot| (snapshot.pages, snapshot.position)));
        let mut result = pb::StepResult { id: step.id, device_seconds: 0.5, idle_seconds: 0.25, ..Default::default() };
        let mut tokens = step.tokens.into_iter();
        for (chunk, slot) in step.chunk_slots.iter().enumerate() {
            let slot = self.slots.get_mut(slot).unwrap();
            let place = |position: u32| (slot.pages[&(0, position / BLOCK_TOKENS)], position % BLOCK_TOKENS);
            let end = step.chunk_starts[chunk] + step.chunk_lengths[chunk];
            for position in step.chunk_starts[chunk]..end {
                self.kv.insert(place(position), tokens.next().unwrap().try_into().unwrap_or(slot.sampled));
            }
            if step.pooled_slots.contains(&slot.admission.slot) {
                let pooling = slot.admission.pooling.unwrap();
                let token = |position| self.kv[&place(position)];
                let values = pool(pooling, step.chunk_starts[chunk]..end, slot.admission.prompt_tokens, token);
                result.pooled.push(values.into_iter().flat_map(f32::to_le_bytes).collect());
            }
            let first_draft = end - step.chunk_drafts.get(chunk).unwrap_or(&0);
            for end in (first_draft..=end).filter(|_| step.chunk_samples[chunk]) {
                if end == first_draft {
                    result.accepted.push(0);
                } else if self.kv[&place(end - 1)] == slot.sampled {
                    *result.accepted.last_mut().unwrap() += 1;
                } else {
                    break;
                }
                let prompt = slot.admission.prompt_tokens;
                let skip = u32::from(prompt > 1 && self.kv[&place(0)] == BOS);
                let token = self.kv[&place(skip + (end - prompt) % (prompt - skip))];
                let letter = slot.admission.adapter.map(|adapter| self.letters[&(adapter, pb::Tier::Device)]);
                slot.sampled = match char::from_u32(token) {
                    Some('*') => letter.map_or(token, u32::from),
                    Some('?') => UNSPELT,
                    _ => token,
                };
                if token == u32::from('~') && slot.admission.grammar.is_some() {
                    result.grammar_errors.insert(result.tokens.len() as u32, "the grammar is too complex".to_owned());
                }
                let sampling = slot.admission.sampling.as_ref().unwrap();
                let luck = if sampling.temperature > 0.0 { (sampling.seed % 4) as f32 / 8.0 } else { 0.0 };
                let logprob = if token == u32::from('!') { f32::NAN } else { -0.5 - luck };
                add_entry(&mut result, slot.sampled, logprob, sampling.alternatives);
            }
        }
        for scoring in step.scorings {
            scoring.targets.iter().for_each(|&target| add_entry(&mut result, target, -1.5, scoring.alternatives));
            result.ranks.extend(scoring.targets.iter().map(|&target| if target == u32::from('z') { 40 } else { 1 }));
        }
        result
    }
}

fn pool(pooling: pb::Pooling, chunk: Range<u32>, prompt_tokens: u32, token: impl Fn(u32) -> u32) -> Vec<f32> {
    let labels = |position| match char::from_u32(token(position)) {
        Some('A'..='Z') => [0.0, 2.0, 0.0],
        Some('0'..='9') => [0.0, 0.0, 2.0],
        Some('!') => [f32::NAN; 3],
        _ => [2.0, 0.0, 0.0],
    };
    let rows = pooling.start..prompt_tokens;
    let sum = |weight: fn(u32) -> u32| {
        let sums = rows.clone().fold((0, 0), |(tokens, ones), it| (tokens + weight(it) * token(it), ones + weight(it)));
        vec![sums.0 as f32, sums.1 as f32, 0.0, 0.0]
    };
    match pooling.kind() {
        Kind::Labels => (chunk.start.max(pooling.start)..chunk.end).flat_map(labels).collect(),
        _ if chunk.end < prompt_tokens => Vec::new(),
        Kind::Sum => sum(|_| 1),
        Kind::WeightedSum => sum(|position| position + 1),
        Kind::Max => vec![rows.clone().map(&token).max().unwrap() as f32, 1.0, 0.0, 0.0],
    }
}

fn add_entry(result: &mut pb::StepResult, token: u32, logprob: f32, alternatives: u32) {
    result.tokens.push(token);
    result.logprobs.push(logprob);
    result.alternative_counts.push(alternatives);
    result.alternative_tokens.extend(token..token + alternatives);
    result.alternative_logprobs.extend((0..alternatives).map(|place| logprob - place as f32));
}

#[tonic::async_trait]
impl pb::shard_server::Shard for FakeShard {
    type StartStream = BoxStream<'static, Result<pb::StartEvent, Status>>;
    type RunStream = BoxStream<'static, Result<pb::Report, Status>>;

    async fn probe(&self, _: Request<pb::ProbeRequest>) -> Result<Response<pb::Device>, Status> {
        Err(Status::unimplemented("the launcher's call"))
    }

    async fn start(&self, _: Request<pb::StartRequest>) -> Result<Response<Self::StartStream>, Status> {
        Err(Status::unimplemented("the launcher's call"))
    }

    async fn add_vocabulary(&self, request: Request<pb::Vocabulary>) -> Result<Response<pb::Added>, Status> {
        let vocabulary = request.into_inner();
        self.state.lock().unwrap().vocabularies.insert(vocabulary.handle, vocabulary);
        Ok(Response::new(pb::Added::default()))
    }

    async fn add_grammar(&self, request: Request<pb::Grammar>) -> Result<Response<pb::Added>, Status> {
        if request.get_ref().json_schema.contains("slow") {
            self.slow_compiles.subscribe().wait_for(|&allowed| allowed > 0).await.unwrap();
            self.slow_compiles.send_modify(|allowed| *allowed -= 1);
        }
        let (grammar, mut state) = (request.into_inner(), self.state.lock().unwrap());
        assert!(state.vocabularies.contains_key(&grammar.vocabulary), "no such vocabulary");
        if grammar.json_schema.contains("\"not\"") {
            return Err(Status::invalid_argument("Unimplemented keys: [\"not\"]"));
        }
        let needs_check = [&grammar.json_schema, &grammar.grammars].iter().any(|text| text.contains("uniqueItems"));
        state.grammars.insert(grammar.handle, grammar);
        Ok(Response::new(pb::Added { needs_check }))
    }

    async fn check_json(&self, request: Request<pb::JsonText>) -> Result<Response<pb::Verdict>, Status> {
        let text = request.into_inner().text;
        let breach = if text.contains("[1, 1]") { "it repeats an item" } else { "" }.to_owned();
        self.state.lock().unwrap().checked.push(text);
        Ok(Response::new(pb::Verdict { breach }))
    }

    async fn run(&self, commands: Request<Streaming<pb::Command>>) -> Result<Response<Self::RunStream>, Status> {
        let shard = self.clone();
        let mut reports = Box::pin(commands.into_inner().filter_map(move |command| {
            let shard = shard.clone();
            async move {
                let report = shard.execute(command.ok()?.command?).await.transpose()?;
                Some(report.map(|report| pb::Report { report: Some(report) }))
            }
        }));
        // Python's gRPC server sends no headers before its first report either.
        let first = reports.next().await;
        Ok(Response::new(stream::iter(first).chain(reports).boxed()))
    }
}
