//! Has the shard compile JSON Schemas, and decides how long it keeps them.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::try_join_all;
use serde_json::Value;
use tokio::sync::mpsc::WeakUnboundedSender;
use tonic::{Code, Status};

use super::Message;
use crate::error::{Error, Kind, Result};
use crate::fairness::{Cache, Line, Party, Room};
use crate::text::Text;
use crate::{ShardClient, blocking, pb};

/// These outlive their requests. A vocabulary's tables take tens of megabytes in the shard.
const CACHED_VOCABULARIES: usize = 8;
const CACHED_GRAMMARS: usize = 64;
const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// Each takes a core, and one of the shard's gRPC threads.
const COMPILES_AT_ONCE: usize = 2;

/// A schema, compiled for one vocabulary.
pub struct Grammar {
    handle: Handle,
    pub(super) end_tokens: Vec<u32>,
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

/// A tokenizer's key, size and end tokens.
type VocabularyKey = (String, u32, Vec<u32>);

pub struct Grammars {
    shards: Shards,
    /// The requests that wait for a schema to be compiled. One whose grammar is cached takes no place and no turn.
    waiting: Room,
    turns: Line,
    vocabularies: Cache<VocabularyKey, Handle>,
    grammars: Cache<(VocabularyKey, String), Grammar>,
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
            vocabularies: Cache::new(CACHED_VOCABULARIES),
            grammars: Cache::new(CACHED_GRAMMARS),
        }
    }

    pub async fn compile(&self, party: Party, text: Arc<Text>, schema: &Value) -> Result<Arc<Grammar>> {
        let end_tokens = text.end_tokens.clone();
        if end_tokens.is_empty() {
            return Err(Error::invalid(
                "structured output needs an end token, and the model names none; set `eos_token_id` in its \
                 generation_config.json",
            ));
        }
        let vocabulary_key = (text.tokenizer.key().to_owned(), text.vocab_size, end_tokens.clone());
        let key = (vocabulary_key.clone(), json_of(schema)?);
        if let Some(grammar) = self.grammars.find(party, &key) {
            return Ok(grammar);
        }
        let compile = async {
            let add_vocabulary = self.shards.clone().add_vocabulary(text);
            let vocabulary = self.vocabularies.get(party, vocabulary_key, &self.turns, add_vocabulary).await?;
            let add_grammar = self.shards.clone().add_grammar(vocabulary, key.1.clone(), end_tokens);
            self.grammars.get(party, key, &self.turns, add_grammar).await
        };
        self.waiting.wait_for(party, compile).await
    }
}

/// Dropping one of these calls cancels it and drops its handle, so the shard stops the work and keeps nothing of it.
impl Shards {
    async fn add_vocabulary(mut self, text: Arc<Text>) -> Result<Handle> {
        let (handle, end_tokens) = (self.new_handle(), text.end_tokens.clone());
        let (spellings, lengths) = blocking::run(move || spell_all(&text)).await;
        let vocabulary = pb::Vocabulary { handle: handle.id, spellings, lengths, end_tokens };
        let calls = self.clients.iter_mut().map(|shard| shard.add_vocabulary(vocabulary.clone()));
        try_join_all(calls).await.map_err(explain)?;
        Ok(handle)
    }

    async fn add_grammar(
        mut self,
        vocabulary: Arc<Handle>,
        json_schema: String,
        end_tokens: Vec<u32>,
    ) -> Result<Grammar> {
        let handle = self.new_handle();
        let grammar = pb::Grammar { handle: handle.id, vocabulary: vocabulary.id, json_schema };
        try_join_all(self.clients.iter_mut().map(|shard| shard.add_grammar(grammar.clone()))).await.map_err(explain)?;
        Ok(Grammar { handle, end_tokens })
    }

    fn new_handle(&self) -> Handle {
        Handle { id: self.handles_issued.fetch_add(1, Ordering::Relaxed), inbox: self.inbox.clone() }
    }
}

fn explain(status: Status) -> Error {
    match status.code() {
        Code::InvalidArgument => Error::invalid(format!("the JSON Schema cannot be used: {}", status.message())),
        _ => Error::new(Kind::ShardFailed, format!("the shard cannot compile grammars: {}", status.message())),
    }
}

/// Stops at the limit, so a huge schema costs no more to refuse.
fn json_of(schema: &Value) -> Result<String> {
    let mut text = Cursor::new(vec![0; MAX_SCHEMA_BYTES].into_boxed_slice());
    serde_json::to_writer(&mut text, schema).map_err(|_| {
        Error::invalid(format!("the JSON Schema is over the limit of {MAX_SCHEMA_BYTES} bytes; make it smaller"))
    })?;
    Ok(String::from_utf8_lossy(&text.get_ref()[..text.position() as usize]).into_owned())
}

/// A special token gets no bytes, so a grammar never allows it.
fn spell_all(text: &Text) -> (Vec<u8>, Vec<u8>) {
    let (mut spellings, mut lengths) = (Vec::new(), Vec::new());
    for id in 0..text.vocab_size {
        let start = spellings.len();
        // An end token that is not special would otherwise be allowed inside a string, and cut it short.
        if !text.end_tokens.contains(&id) && text.tokenizer.special_name(id).is_none() {
            text.tokenizer.spell(id, &mut spellings);
        }
        lengths.extend(((spellings.len() - start) as u32).to_le_bytes());
    }
    (spellings, lengths)
}
