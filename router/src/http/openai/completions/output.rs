//! One choice of a completion.

use std::collections::BTreeMap;
use std::sync::Arc;

use lorax_scheduler::Scored;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use crate::http::openai::common::{Shape, id_label};
use crate::http::openai::envelope::{ScoreWriter, Writer, finish_reason};
use crate::http::openai::prompt_logprobs::PromptLogprobs;
use crate::pipeline::generation::Token;
use crate::text::{Read, Tokenizer, read_prompt};

pub struct Output {
    pub index: usize,
    pub tokenizer: Arc<Tokenizer>,
    /// Until the first token has come.
    pub prompt: Option<Arc<[u32]>>,
    pub echo: Option<Echo>,
    /// How many alternatives go with each token's logprob.
    pub logprobs: Option<u32>,
    pub shape: Shape,
    pub shows_specials: bool,
    /// In the text so far.
    pub characters: usize,
}

pub enum Echo {
    AsWritten(Arc<str>),
    /// For token ids, and for a text that was cut.
    Decoded,
}

impl Writer for Output {
    type Whole = Choice;
    type Delta = Choice;
    const ID_PREFIX: &'static str = "cmpl-";
    const OBJECT: &'static str = "text_completion";
    const CHUNK_OBJECT: &'static str = "text_completion";
    const PROMPT_IDS_ON_TOP: bool = false;

    fn whole(mut self, tokens: Vec<Token>) -> Choice {
        self.choice(tokens)
    }

    fn delta(&mut self, token: Token) -> Choice {
        self.choice([token])
    }
}

impl ScoreWriter for Output {
    fn scored(mut self, scores: Vec<Scored>) -> Choice {
        let mut choice = Choice { finish_reason: Some("length"), ..self.empty_choice() };
        self.add_prompt(&mut choice, scores);
        choice
    }
}

impl Output {
    fn empty_choice(&self) -> Choice {
        Choice {
            index: self.index,
            text: String::new(),
            logprobs: self.logprobs.map(|_| Logprobs::default()),
            finish_reason: None,
            token_ids: self.shape.token_ids.then(Vec::new),
            prompt_token_ids: None,
            prompt_logprobs: None,
        }
    }

    fn choice(&mut self, tokens: impl IntoIterator<Item = Token>) -> Choice {
        let mut choice = self.empty_choice();
        for mut token in tokens {
            self.add_prompt(&mut choice, token.prompt_scores.take().unwrap_or_default());
            choice.finish_reason = token.finish.as_ref().map(finish_reason);
            self.add_token(&mut choice, token);
        }
        choice
    }

    /// Only the first call adds anything.
    fn add_prompt(&mut self, choice: &mut Choice, scores: Vec<Scored>) {
        let Some(prompt) = self.prompt.take() else { return };
        choice.prompt_token_ids = self.shape.token_ids.then(|| prompt.clone());
        choice.prompt_logprobs =
            self.shape.prompt_logprobs.map(|count| PromptLogprobs::new(&self.tokenizer, &scores, count));
        choice.text = match self.echo.take() {
            Some(Echo::AsWritten(text)) => text.to_string(),
            Some(Echo::Decoded) => self.tokenizer.decode(&prompt),
            None => return,
        };
        self.characters = choice.text.chars().count();
        let Some(logprobs) = &mut choice.logprobs else { return };
        logprobs.text_offset = offsets(&self.tokenizer, &prompt, &choice.text);
        logprobs.tokens.push(self.label(prompt[0]));
        logprobs.token_logprobs.push(None);
        logprobs.top_logprobs.push(None);
        scores.into_iter().for_each(|score| logprobs.add(self, score));
    }

    fn add_token(&mut self, choice: &mut Choice, token: Token) {
        choice.text += &token.text;
        if let Some(ids) = &mut choice.token_ids {
            ids.push(token.id);
        }
        if let Some(logprobs) = &mut choice.logprobs {
            logprobs.text_offset.push(self.characters);
            self.characters += if token.special && !self.shows_specials { 0 } else { token.piece.chars().count() };
            let Token { id, logprob, alternatives, .. } = token;
            logprobs.add(self, Scored { token: id, logprob, alternatives, rank: None });
        }
    }

    /// OpenAI's name for a token that is only part of a character is `bytes:\xe2\x80`.
    fn label(&self, id: u32) -> String {
        if self.shape.id_labels {
            return id_label(id);
        }
        String::from_utf8(self.tokenizer.spelling(id)).unwrap_or_else(|error| {
            error.as_bytes().iter().fold("bytes:".to_owned(), |label, byte| label + &format!("\\x{byte:02x}"))
        })
    }
}

/// The character of `text` at which each token starts. The tokenizer may have added special tokens or a space.
fn offsets(tokenizer: &Arc<Tokenizer>, ids: &[u32], text: &str) -> Vec<usize> {
    let (mut rest, mut characters) = (text.chars(), 0);
    let offset = |Read { special, piece, .. }| {
        let written = match rest.as_str().starts_with(&piece) {
            true => &piece,
            false if special => "",
            false => piece.strip_prefix(' ').unwrap_or(&piece),
        };
        let start = characters;
        characters += rest.by_ref().take(written.chars().count()).count();
        start
    };
    read_prompt(tokenizer, ids).map(offset).collect()
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionChoice")]
pub struct Choice {
    /// The prompt's place in the list times `n`, plus the sample's number.
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    /// `stop` or `length`. In a stream, null until the choice's last chunk.
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    /// In a stream, only in the choice's first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Arc<[u32]>>,
    /// In a stream, only in the choice's first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

/// An entry for each token. A prompt's first token has no logprobs.
#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "CompletionLogprobs")]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    /// The likeliest tokens, and the token itself, likeliest first.
    #[schemars(with = "Vec<Option<BTreeMap<String, f32>>>")]
    top_logprobs: Vec<Option<Top>>,
    /// In characters.
    text_offset: Vec<usize>,
}

impl Logprobs {
    fn add(&mut self, output: &Output, Scored { token, logprob, mut alternatives, .. }: Scored) {
        // `prompt_logprobs` may have asked for more.
        alternatives.truncate(output.logprobs.unwrap_or(0) as usize);
        // lm-eval takes a token for the greedy one if its logprob equals the highest here exactly.
        alternatives.retain(|&(id, _)| id != token);
        alternatives.insert(alternatives.partition_point(|&(_, other)| other > logprob), (token, logprob));
        let mut top = Vec::with_capacity(alternatives.len());
        for (id, logprob) in alternatives {
            let label = output.label(id);
            // Of tokens that are spelt alike, the likeliest stands.
            if top.iter().all(|(other, _)| *other != label) {
                top.push((label, logprob));
            }
        }
        self.tokens.push(output.label(token));
        self.token_logprobs.push(Some(logprob));
        self.top_logprobs.push(Some(Top(top)));
    }
}

/// Written as an object, in this order.
struct Top(Vec<(String, f32)>);

impl Serialize for Top {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(label, logprob)| (label, logprob)))
    }
}
