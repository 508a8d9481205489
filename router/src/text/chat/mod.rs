//! Turns a conversation into a prompt, as transformers' `apply_chat_template` does.
//!
//! The base model's template is the operator's choice, and renders on a worker thread. An adapter's may be anyone's,
//! and renders in a process of its own.

mod conversation;
mod dump;
mod fitting;
mod forgery;
mod jinja;
mod methods;
mod probes;
mod rewrites;
mod sandbox;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

pub use self::conversation::{Chat, ChatDefaults};
use self::forgery::Suspect;
use self::jinja::Compiled;
use self::sandbox::Sandbox;
pub use self::sandbox::{RENDER_TEMPLATES, render_templates};
use super::files::TemplateSources;
use super::{Input, Text};
use crate::blocking::Workers;
use crate::caller::Tenant;
use crate::error::{Error, Kind, Result};
use crate::fairness::{Line, Party};
use crate::tools::Dialect;

/// Of the sandbox's processes, so that one slow template cannot take them all.
const PROCESSES_PER_TEMPLATE: usize = 2;

/// `bos_token` and the like.
pub type NamedTokens = BTreeMap<String, String>;

#[derive(Default)]
pub struct Templates {
    default: Option<Arc<Template>>,
    tool_use: Option<Arc<Template>>,
}

struct Template {
    source: String,
    file: &'static str,
    runs: Runs,
}

enum Runs {
    Here(Arc<OnceLock<Result<Compiled, Failure>>>),
    InSandbox(Line),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Failure {
    Syntax(String),
    /// By `raise_exception`.
    Refused(String),
    Failed(String),
    /// This part of the conversation would not be in the prompt.
    Drops(String),
    OverLimit,
    /// Its process crashed, or ran out of time.
    Died,
}

impl Templates {
    pub fn of_base(sources: &TemplateSources) -> Self {
        Self::new(sources, || Runs::Here(Arc::default()))
    }

    pub fn of_adapter(sources: &TemplateSources) -> Self {
        Self::new(sources, || Runs::InSandbox(Line::new(PROCESSES_PER_TEMPLATE)))
    }

    fn new(sources: &TemplateSources, runs: fn() -> Runs) -> Self {
        let template = |source| Arc::new(Template { source, file: sources.file, runs: runs() });
        Self { default: sources.default.clone().map(template), tool_use: sources.tool_use.clone().map(template) }
    }

    pub fn has_default(&self) -> bool {
        self.default.is_some()
    }

    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.default.iter().chain(&self.tool_use).map(|template| template.source.as_str())
    }

    fn choose(&self, chat: &Chat) -> Option<Arc<Template>> {
        self.tool_use.clone().filter(|_| chat.tools.is_some()).or_else(|| self.default.clone())
    }
}

pub struct Renderer {
    workers: Workers,
    sandbox: Sandbox,
    defaults: Arc<ChatDefaults>,
}

impl Renderer {
    pub fn new(workers: Workers, defaults: ChatDefaults) -> Self {
        Self { workers, sandbox: Sandbox::new(), defaults: Arc::new(defaults) }
    }

    /// The prompt has whatever special tokens it needs, so the tokenizer is to add none. Users and tools cannot write
    /// one: see `forgery`.
    pub async fn render(&self, tenant: Tenant, text: &Text, chat: Chat) -> Result<(Input, Dialect)> {
        let (party, size) = (Party::new(tenant, text.tokenizer.key()), chat.rough_size());
        let names = text.reserved_names.clone();
        let (suspect, chat) = self.workers.run(party, size, move || (Suspect::of(&chat, names), chat)).await;
        let (prompt, dialect) = self.render_text(tenant, text, chat).await?;
        let Some(suspect) = suspect else { return Ok((Input::raw(prompt, false), dialect)) };
        let (masked_chat, comparison) = self.workers.run(party, size, move || suspect.mask(prompt)).await?;
        let (masked_prompt, _) = self.render_text(tenant, text, masked_chat).await?;
        Ok((self.workers.run(party, masked_prompt.len(), move || comparison.finish(&masked_prompt)).await, dialect))
    }

    async fn render_text(&self, tenant: Tenant, text: &Text, chat: Chat) -> Result<(String, Dialect)> {
        let Some(template) = text.templates.choose(&chat) else {
            return Err(Error::invalid(
                "the model has no chat template; give it one with `--chat-template`, save one with the \
                 adapter as chat_template.jinja, or send a prompt to `/v1/completions`",
            ));
        };
        let (size, tokens, shared) = (chat.rough_size(), text.named_tokens.clone(), template.clone());
        let party = Party::new(tenant, Arc::as_ptr(&template));
        let defaults = self.defaults.clone();
        let rendered = match &template.runs {
            Runs::Here(compiled) => {
                let compiled = compiled.clone();
                let render = move || match compiled.get_or_init(|| Compiled::new(&shared.source)) {
                    Ok(compiled) => chat.render(compiled, &tokens, &defaults),
                    Err(failure) => Err(failure.clone()),
                };
                self.workers.run(party, size, render).await
            }
            Runs::InSandbox(turns) => {
                let _turn = turns.turn(party).await;
                let job = self
                    .workers
                    .run(party, size, move || sandbox::write_job(&shared.source, &tokens, &chat, &defaults))
                    .await;
                match self.sandbox.exchange(party, &job).await {
                    Some(reply) => self.workers.run(party, reply.len(), move || sandbox::read_reply(&reply)).await,
                    None => Err(Failure::Died),
                }
            }
        };
        rendered.map_err(|failure| template.explain(failure))
    }
}

impl Template {
    fn explain(&self, failure: Failure) -> Error {
        let (owner, broken, remedy) = match self.runs {
            Runs::Here(_) => ("model", Kind::Invalid, "replace it with `--chat-template`"),
            Runs::InSandbox(_) => ("adapter", Kind::AdapterFailed, "repair it, or remove it to use the base model's"),
        };
        let (kind, what) = match failure {
            Failure::Syntax(cause) => (broken, format!("cannot be read: {cause}; {remedy}")),
            Failure::Died => (broken, format!("passed the limits on its time and memory; {remedy}")),
            Failure::Refused(cause) => (Kind::Invalid, format!("refuses these messages: {cause}")),
            Failure::Failed(cause) => (Kind::Invalid, format!("fails on these messages: {cause}")),
            Failure::Drops(part) => {
                (Kind::Invalid, format!("leaves {part} out of the prompt; put its text in a `user` message"))
            }
            Failure::OverLimit => {
                (Kind::Invalid, format!("passed the limits on its time and memory; send less, or {remedy}"))
            }
        };
        Error::new(kind, format!("the {owner}'s chat template, in {}, {what}", self.file))
    }
}
