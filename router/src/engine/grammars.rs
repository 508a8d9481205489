//! Has the shard compile JSON Schemas, and decides how long it keeps them.

use std::hash::Hash;
use std::io::Cursor;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use lorax_scheduler::GrammarId;
use lru::LruCache;
use serde_json::Value;
use tokio::sync::mpsc::WeakUnboundedSender;
use tokio::sync::{OnceCell, Semaphore};
use tonic::{Code, Status};

use super::Message;
use crate::error::{Error, Kind, Result};
use crate::text::Text;
use crate::{ShardClient, blocking, pb};

/// These outlive their requests. A vocabulary's tables take tens of megabytes in the shard.
const CACHED_VOCABULARIES: NonZeroUsize = NonZeroUsize::new(8).unwrap();
const CACHED_GRAMMARS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// Each takes a core, and one of the shard's gRPC threads.
const COMPILES_AT_ONCE: usize = 2;

/// A schema, compiled for one vocabulary.
pub struct Grammar {
    handle: Handle,
    pub(super) end_tokens: Vec<u32>,
}

impl Grammar {
    pub(super) fn id(&self) -> GrammarId {
        GrammarId(self.handle.id)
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
    shards: Vec<ShardClient>,
    inbox: WeakUnboundedSender<Message>,
    handles_issued: AtomicU64,
    turns: Arc<Semaphore>,
    vocabularies: Cache<VocabularyKey, Handle>,
    grammars: Cache<(VocabularyKey, String), Grammar>,
}

impl Grammars {
    pub(super) fn new(shards: Vec<ShardClient>, inbox: WeakUnboundedSender<Message>) -> Self {
        Self {
            shards,
            inbox,
            handles_issued: AtomicU64::new(0),
            turns: Arc::new(Semaphore::new(COMPILES_AT_ONCE)),
            vocabularies: Cache(Mutex::new(LruCache::new(CACHED_VOCABULARIES))),
            grammars: Cache(Mutex::new(LruCache::new(CACHED_GRAMMARS))),
        }
    }

    pub async fn compile(&self, text: Arc<Text>, schema: &Value) -> Result<Arc<Grammar>> {
        let end_tokens = text.end_tokens.clone();
        if end_tokens.is_empty() {
            return Err(Error::invalid(
                "structured output needs an end token, and the model names none; set `eos_token_id` in its \
                 generation_config.json",
            ));
        }
        let json_schema = json_of(schema)?;
        let key = (text.tokenizer.key().to_owned(), text.vocab_size, end_tokens.clone());
        let compile = async {
            let tables = self.vocabularies.get(key.clone(), self.add_vocabulary(text)).await?;
            let json_schema = json_schema.clone();
            let call = move |mut shards: Vec<ShardClient>, handle| async move {
                let grammar = pb::Grammar { handle, vocabulary: tables.id, json_schema };
                let added = join_all(shards.iter_mut().map(|shard| shard.add_grammar(grammar.clone()))).await;
                drop(tables);
                added
            };
            Ok(Grammar { handle: self.add(call).await?, end_tokens: end_tokens.clone() })
        };
        self.grammars.get((key.clone(), json_schema.clone()), compile).await
    }

    async fn add_vocabulary(&self, text: Arc<Text>) -> Result<Handle> {
        let end_tokens = text.end_tokens.clone();
        self.add(move |mut shards, handle| async move {
            let (spellings, lengths) = blocking::run(move || spell_all(&text)).await;
            let vocabulary = pb::Vocabulary { handle, spellings, lengths, end_tokens };
            join_all(shards.iter_mut().map(|shard| shard.add_vocabulary(vocabulary.clone()))).await
        })
        .await
    }

    /// Once begun, a call runs to its end even if its client leaves, so that `Forget` cannot overtake it.
    async fn add<F>(&self, call: impl FnOnce(Vec<ShardClient>, u64) -> F) -> Result<Handle>
    where
        F: Future<Output = Vec<tonic::Result<tonic::Response<pb::Added>>>> + Send + 'static,
    {
        let turn = self.turns.clone().acquire_owned().await;
        let handle = Handle { id: self.handles_issued.fetch_add(1, Ordering::Relaxed), inbox: self.inbox.clone() };
        let call = call(self.shards.clone(), handle.id);
        let added = tokio::spawn(async move {
            let _turn = turn;
            call.await.into_iter().try_for_each(|added| added.map(drop)).map(|()| handle)
        });
        let added = added.await.unwrap_or_else(|error| Err(Status::internal(error.to_string())));
        added.map_err(|status| match status.code() {
            Code::InvalidArgument => Error::invalid(format!("the JSON Schema cannot be used: {}", status.message())),
            _ => Error::new(Kind::ShardFailed, format!("the shard cannot compile grammars: {}", status.message())),
        })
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

/// Callers that ask for the same thing at once share the making of it. A failure is not kept.
struct Cache<K, V>(Mutex<LruCache<K, Arc<OnceCell<Arc<V>>>>>);

impl<K: Clone + Eq + Hash, V> Cache<K, V> {
    async fn get(&self, key: K, make: impl Future<Output = Result<V>>) -> Result<Arc<V>> {
        let cell = self.0.lock().unwrap().get_or_insert(key.clone(), Arc::default).clone();
        let value = cell.get_or_try_init(async || make.await.map(Arc::new)).await.cloned();
        if value.is_err() {
            self.0.lock().unwrap().pop(&key);
        }
        value
    }
}
