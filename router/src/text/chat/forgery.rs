//! Keeps users, tools and documents from writing special tokens or the template's markers, and so from forging a turn.
//!
//! A template may trim, slice, join or rewrite their text, so a name can be in the prompt without being in any message.
//! So the conversation is rendered a second time, with every character that could begin a name masked in their text.
//! The names in that second prompt are the template's own. If the first has no others, it is used as it is.

use std::sync::Arc;

use serde_json::Value;

use super::Chat;
use super::conversation::Message;
use crate::error::{Error, Result};
use crate::text::{Input, SpecialNames, StandIns};

const UNTRUSTED_ROLES: [&str; 4] = ["user", "tool", "function", "ipython"];
const DOCUMENTS: &str = "documents";

/// A conversation whose untrusted text has a character that could begin a name.
pub struct Suspect {
    chat: Chat,
    names: Arc<SpecialNames>,
}

/// Waits for the second prompt.
pub struct Comparison {
    prompt: String,
    stand_ins: StandIns,
    names: Arc<SpecialNames>,
}

impl Suspect {
    pub fn of(chat: &Chat, names: Arc<SpecialNames>) -> Option<Self> {
        let messages = chat.messages.iter().filter(|message| is_untrusted(message));
        let mut values = messages.flat_map(Message::values).chain(chat.variables.get(DOCUMENTS));
        let is_suspect = !chat.trusts_special_tokens && values.any(|it| has_opener(it, &names));
        is_suspect.then(|| Self { chat: chat.clone(), names })
    }

    /// `prompt` is the conversation as rendered. Gives the conversation to render next.
    pub fn mask(self, prompt: String) -> Result<(Chat, Comparison)> {
        let Self { mut chat, names } = self;
        let stand_ins = StandIns::absent_from(&prompt, &names).ok_or_else(|| {
            Error::invalid(
                "the messages hold nearly every character from U+20000 to U+2A6DF, and the server needs a few that \
                 they lack to tell their text from special tokens; send less, or set `split_special_tokens` to false",
            )
        })?;
        let fields = chat.messages.iter_mut().filter(|message| is_untrusted(message)).flatten();
        let values = fields.filter(|(name, _)| *name != "role").map(|(_, value)| value);
        values.chain(chat.variables.get_mut(DOCUMENTS)).for_each(|value| mask(value, &stand_ins));
        Ok((chat, Comparison { prompt, stand_ins, names }))
    }
}

impl Comparison {
    pub fn finish(self, masked_prompt: &str) -> Input {
        let names = &self.names;
        if names.all_in(&self.prompt).eq(names.all_in(masked_prompt)) {
            return Input::raw(self.prompt, false);
        }
        let text = self.stand_ins.keep_for_names(masked_prompt, names);
        Input { stand_ins: self.stand_ins, ..Input::raw(text, false) }
    }
}

fn is_untrusted(message: &Message) -> bool {
    UNTRUSTED_ROLES.iter().any(|&role| message["role"] == role)
}

fn has_opener(value: &Value, names: &SpecialNames) -> bool {
    match value {
        Value::String(text) => names.has_opener_in(text),
        Value::Array(items) => items.iter().any(|item| has_opener(item, names)),
        Value::Object(fields) => fields.iter().any(|(key, field)| names.has_opener_in(key) || has_opener(field, names)),
        _ => false,
    }
}

fn mask(value: &mut Value, stand_ins: &StandIns) {
    match value {
        Value::String(text) => *text = stand_ins.mask(text),
        Value::Array(items) => items.iter_mut().for_each(|item| mask(item, stand_ins)),
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| mask(field, stand_ins));
            *fields = std::mem::take(fields).into_iter().map(|(key, field)| (stand_ins.mask(&key), field)).collect();
        }
        _ => {}
    }
}
