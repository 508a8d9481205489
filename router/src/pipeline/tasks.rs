//! Which of generating, embedding and classifying a model does, and what is said when it is asked for another.

use std::sync::Arc;

use super::Service;
use crate::adapters::Lease;
use crate::error::{Error, Quoted, Result};
use crate::pb::Head;
use crate::pb::head::Kind;

impl Service {
    /// `None` is the base model.
    pub fn head<'a>(&'a self, adapter: Option<&'a Lease>) -> &'a Arc<Head> {
        adapter.map_or(&self.base_head, |lease| &lease.packed.version.head)
    }

    pub fn check_generates(&self, adapter: Option<&Lease>) -> Result<()> {
        if self.shard.headless || self.head(adapter).headless {
            Err(self.wrong_task(adapter, "generate"))
        } else {
            Ok(())
        }
    }

    /// `task` ends the sentence "it cannot". The message says what it can do, and where.
    pub fn wrong_task(&self, adapter: Option<&Lease>, task: &str) -> Error {
        let who = adapter.map_or("the base model".to_owned(), |it| format!("adapter {}", Quoted(&it.reference.name)));
        let embeds = "a model that sentence-transformers saved or a FEATURE_EXTRACTION adapter, or start the server \
                      with `--convert embed`";
        let reason = match &self.head(adapter).kind {
            Some(Kind::Classifier(classifier)) if classifier.per_token => {
                "is a TOKEN_CLS adapter; send `inputs` and `parameters.adapter_id` to `/classify`".to_owned()
            }
            Some(Kind::Classifier(_)) => "is a SEQ_CLS adapter; send `input` and `model` to `/classify`".to_owned(),
            Some(Kind::CannotEmbed(cause)) if task == "embed" => format!("cannot be used: {cause}"),
            _ if task == "generate" => {
                "has no language-model head; send texts to `/v1/embeddings`, or use a model that has one".to_owned()
            }
            _ if task == "embed" => format!("was not made for embeddings; use {embeds}"),
            _ => {
                "has no classifier's head; name a SEQ_CLS adapter in `model`, or with `inputs`, a TOKEN_CLS adapter in \
                  `parameters.adapter_id`"
                    .to_owned()
            }
        };
        // The log keeps the words before the colon.
        Error::invalid(format!("this model cannot {task}: {who} {reason}"))
    }
}
