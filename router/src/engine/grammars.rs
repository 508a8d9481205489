//! Has the shard compile grammars and check JSON, and decides how long it keeps the grammars.

use std::collections::BTreeSet;
use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::try_join_all;
use serde_json::Value;
use tokio::sync::mpsc::WeakUnboundedSender;
use tonic::{Code, Status};

use super::Message;
use crate::caller::Tenant;
use crate::error::{Error, Kind, Result};
use crate::fairness::{Cache, Line, Party, Room};
use crate::text::{Encoded, Input, Overflow, Text};
use crate::tools::grammar::{Budget, MAX_BYTES, Rules, Source, too_large};
use crate::{ShardClient, blocking, pb};

/// These outlive their requests. A vocabulary's tables take tens of megabytes in the shard.
const CACHED_VOCABULARIES: usize = 8;
const CACHED_GRAMMARS: usize = 64;
/// Each takes a core, and one of the shard's gRPC threads.
const COMPILES_AT_ONCE: usize = 2;
const CHECKS_AT_ONCE: usize = 2;

/// Compiled for one vocabulary.
pub struct Grammar {
    handle: Handle,
    pub(super) end_tokens: Vec<u32>,
    /// The answer's JSON Schema, if the grammar cannot hold all of it.
    pub checked_schema: Option<String>,
}

impl Grammar {
    pub(super) fn id(&self) -> u64 {
        self.handle.id
    }
}

/// Something in the shard, which forgets it when this is dropped.
struct Handle {
    id: u64,
    inbox: WeakUnboundedSender<Message>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(inbox) = self.inbox.upgrade() {
            let _ = inbox.send(Message::Forget(self.id));
        }
    }
}

/// A tokenizer's key, size and end tokens, and the special tokens that a grammar may spell.
type VocabularyKey = (String, u32, Vec<u32>, BTreeSet<u32>);
/// The rules as JSON, and whether they are a list of grammars.
type RulesKey = (String, bool, Option<Budget>);

pub struct Grammars {
    shards: Shards,
    /// The requests that wait for a schema to be compiled. One whose grammar is cached takes no place and no turn.
    waiting: Room,
    turns: Line,
    checks: Line,
    vocabularies: Cache<VocabularyKey, Handle>,
    /// Tenants share none, or the time of a request would tell whether another has sent the same tools or schema.
    grammars: Cache<(Tenant, VocabularyKey, RulesKey), Grammar>,
}

#[derive(Clone)]
struct Shards {
    clients: Vec<ShardClient>,
    inbox: WeakUnboundedSender<Message>,
    handles_issued: Arc<AtomicU64>,
}

impl Grammars {
    pub(super) fn new(clients: Vec<ShardClient>, inbox: WeakUnboundedSender<Message>, max_waiting: usize) -> Self {
        let refusal = "too many requests are waiting for their JSON Schemas to be compiled; retry later, or raise \
                       `--max-concurrent-requests`";
        Self {
            shards: Shards { clients, inbox, handles_issued: Arc::default() },
            waiting: Room::new(max_waiting, refusal),
            turns: Line::new(COMPILES_AT_ONCE),
            checks: Line::new(CHECKS_AT_ONCE),
            vocabularies: Cache::new(CACHED_VOCABULARIES),
            grammars: Cache::new(CACHED_GRAMMARS),
        }
    }

    pub async fn compile(&self, party: Party, text: Arc<Text>, source: Source) -> Result<Arc<Grammar>> {
        let end_tokens = text.end_tokens.clone();
        if end_tokens.is_empty() {
            return Err(Error::invalid(
                "structured output needs an end token, and the model names none; set `eos_token_id` in its \
                 generation_config.json",
            ));
        }
        let markers =
            source.markers.iter().flat_map(|markers| markers.names()).filter_map(|name| text.tokenizer.id_of(name));
        let markers: BTreeSet<_> = markers.filter(|&id| text.tokenizer.special_name(id).is_some()).collect();
        let vocabulary_key = (text.tokenizer.key().to_owned(), text.vocab_size, end_tokens, markers.clone());
        let (Rules::Schema(rules) | Rules::List(rules)) = &source.rules;
        let rules = (json_of(rules)?, matches!(source.rules, Rules::List(_)), source.budget);
        let key = (party.tenant, vocabulary_key.clone(), rules);
        if let Some(grammar) = self.grammars.find(party, &key) {
            return Ok(grammar);
        }
        let compile = async {
            let add_vocabulary = self.shards.clone().add_vocabulary(text.clone(), markers);
            let vocabulary = self.vocabularies.get(party, vocabulary_key, &self.turns, add_vocabulary).await?;
            let add_grammar = self.shards.clone().add_grammar(vocabulary, text, key.2.clone(), source.answer_schema);
            self.grammars.get(party, key, &self.turns, add_grammar).await
        };
        self.waiting.wait_for(party, compile).await
    }

    /// What is wrong with `text`, if it does not obey the schema.
    pub async fn check(&self, party: Party, json_schema: String, text: String) -> Result<Option<String>> {
        let _turn = self.checks.turn(party).await;
        let verdict = self.shards.clients[0].clone().check_json(pb::JsonText { json_schema, text }).await;
        Ok(Some(verdict.map_err(explain)?.into_inner().breach).filter(|breach| !breach.is_empty()))
    }
}

/// Dropping one of these calls cancels it and drops its handle, so the shard stops the work and keeps nothing of it.
impl Shards {
    async fn add_vocabulary(mut self, text: Arc<Text>, markers: BTreeSet<u32>) -> Result<Handle> {
        let (handle, end_tokens) = (self.new_handle(), text.end_tokens.clone());
        let (spellings, lengths) = blocking::run(move || spell_all(&text, &markers)).await;
        let vocabulary = pb::Vocabulary { handle: handle.id, spellings, lengths, end_tokens };
        let calls = self.clients.iter_mut().map(|shard| shard.add_vocabulary(vocabulary.clone()));
        try_join_all(calls).await.map_err(explain)?;
        Ok(handle)
    }

    async fn add_grammar(
        mut self,
        vocabulary: Arc<Handle>,
        text: Arc<Text>,
        (rules, is_list, budget): RulesKey,
        answer_schema: Option<Value>,
    ) -> Result<Grammar> {
        let handle = self.new_handle();
        let (json_schema, grammars) = if is_list { (String::new(), rules) } else { (rules, String::new()) };
        let budget = budget.map(|budget| thinking_budget(budget, &text)).transpose()?;
        let grammar = pb::Grammar { handle: handle.id, vocabulary: vocabulary.id, json_schema, grammars, budget };
        let calls = self.clients.iter_mut().map(|shard| shard.add_grammar(grammar.clone()));
        let needs_check = try_join_all(calls).await.map_err(explain)?.iter().any(|added| added.get_ref().needs_check);
        let schema = if is_list { answer_schema.map(|schema| schema.to_string()) } else { Some(grammar.json_schema) };
        Ok(Grammar { handle, end_tokens: text.end_tokens.clone(), checked_schema: schema.filter(|_| needs_check) })
    }

    fn new_handle(&self) -> Handle {
        Handle { id: self.handles_issued.fetch_add(1, Ordering::Relaxed), inbox: self.inbox.clone() }
    }
}

fn thinking_budget(Budget { tokens, field, opener, closer }: Budget, text: &Text) -> Result<pb::ThinkingBudget> {
    let can_be_written = |id: &u32| *id < text.vocab_size && !text.end_tokens.contains(id);
    let spell_it = |ids: &[u32]| text.tokenizer.decode(ids).trim() == closer && ids.iter().all(can_be_written);
    match text.tokenizer.encode(&Input::raw(closer, false), closer.len() + 1, Overflow::Refuse) {
        Ok(Encoded::Tokens(closing_tokens)) if spell_it(&closing_tokens) => {
            Ok(pb::ThinkingBudget { tokens, opener: opener.into(), closer: closer.into(), closing_tokens })
        }
        _ => Err(Error::invalid(format!("the model cannot write `{closer}`; leave `{field}` out"))),
    }
}

fn explain(status: Status) -> Error {
    match status.code() {
        Code::InvalidArgument => {
            Error::invalid(format!("the JSON Schema or grammar cannot be used: {}", status.message()))
        }
        _ => Error::new(Kind::ShardFailed, format!("the shard cannot compile grammars: {}", status.message())),
    }
}

/// Stops at the limit, so a huge schema costs no more to refuse.
fn json_of(schema: &Value) -> Result<String> {
    let mut text = Cursor::new(vec![0; MAX_BYTES].into_boxed_slice());
    serde_json::to_writer(&mut text, schema).map_err(|_| too_large())?;
    Ok(String::from_utf8_lossy(&text.get_ref()[..text.position() as usize]).into_owned())
}

/// A special token gets no bytes, so a grammar never allows it. But `markers` are spelt by name, as the parser sees them.
fn spell_all(text: &Text, markers: &BTreeSet<u32>) -> (Vec<u8>, Vec<u8>) {
    let (mut spellings, mut lengths) = (Vec::new(), Vec::new());
    for id in 0..text.vocab_size {
        let start = spellings.len();
        // An end token that is not special would otherwise be allowed inside a string, and cut it short.
        if !text.end_tokens.contains(&id) && (markers.contains(&id) || text.tokenizer.special_name(id).is_none()) {
            spellings.extend(text.tokenizer.spelling(id));
        }
        lengths.extend(((spellings.len() - start) as u32).to_le_bytes());
    }
    (spellings, lengths)
}
