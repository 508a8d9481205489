//! Makes sure that every message, tool, call and result of a conversation reaches the prompt.
//!
//! What a template drops can depend on where it stands: a second call, a late system message, the text beside a call.
//! So the conversation is first rendered with a numbered mark in place of each part. While a mark is missing, or the
//! template fails, the rewrites that could help are tried in turn.

use std::collections::HashSet;

use serde_json::Value;

use super::conversation::calls_of;
use super::jinja::Compiled;
use super::probes::Profile;
use super::rewrites::Rewrite::{self, *};
use super::{Chat, Failure, NamedTokens};
use crate::error::Quoted;
use crate::tools::CallFormat;

/// A mark is this and its number. Digits survive a template that changes the case of its text.
const MARK: &str = "7391046";
const MARK_DIGITS: usize = 7;
const AFTER_FAILURE: [Rewrite; 8] =
    [WholeTools, ShortIds, OneCallEach, TextApart, OneSystem, CallsAsText, ToolsAsText, NoSystem];

#[derive(Clone, Copy)]
enum Place {
    Tool(usize),
    Message(usize),
    Call(usize, usize),
}

#[derive(PartialEq)]
enum Outcome {
    /// The numbers of the marks that the prompt lacks.
    Lacks(Vec<usize>),
    Fails(Failure),
}

pub struct Fitter<'a> {
    pub template: &'a Compiled,
    pub tokens: &'a NamedTokens,
    pub profile: &'a Profile,
    pub format: CallFormat,
}

impl Fitter<'_> {
    pub fn fit(&self, chat: Chat) -> Result<Chat, Failure> {
        let is_lone_question = matches!(chat.messages.as_slice(), [only] if only["role"] == "user");
        let is_probed = is_lone_question && chat.tools.is_none() && !has_documents(&chat);
        let rewrites = if self.profile.is_legible && !is_probed { self.rewrites_for(&chat)? } else { Vec::new() };
        Ok(chat.rewritten(self.profile, self.format, &rewrites))
    }

    fn rewrites_for(&self, chat: &Chat) -> Result<Vec<Rewrite>, Failure> {
        let (marked, places) = mark(chat);
        let mut rewrites = Vec::new();
        let mut fitted = marked.clone().rewritten(self.profile, self.format, &rewrites);
        let mut outcome = self.outcome(&fitted, places.len())?;
        let mut dropped = None;
        'search: loop {
            let candidates = match &outcome {
                Outcome::Lacks(marks) if marks.is_empty() => return self.check_documents(fitted).map(|()| rewrites),
                Outcome::Lacks(marks) => {
                    dropped = Some(places[marks[0]]);
                    remedies(places[marks[0]], chat)
                }
                // A template that says that its model takes no system message is believed.
                Outcome::Fails(Failure::Refused(cause)) if cause.to_lowercase().contains("system") => {
                    &AFTER_FAILURE[..AFTER_FAILURE.len() - 1]
                }
                Outcome::Fails(_) => &AFTER_FAILURE,
            };
            for &rewrite in candidates.iter().filter(|rewrite| !rewrites.contains(rewrite)) {
                let more = [rewrites.as_slice(), &[rewrite]].concat();
                let other = marked.clone().rewritten(self.profile, self.format, &more);
                if other != fitted
                    && let new = self.outcome(&other, places.len())?
                    && new != outcome
                {
                    (rewrites, fitted, outcome) = (more, other, new);
                    continue 'search;
                }
            }
            // After nothing but failures, the conversation itself is rendered, which gives the template's own words.
            return dropped.map_or(Ok(Vec::new()), |place| Err(Failure::Drops(describe(place, chat))));
        }
    }

    fn render(&self, chat: &Chat) -> Result<String, Failure> {
        chat.render_as_is(self.template, self.tokens, self.profile.wants_parts)
    }

    fn outcome(&self, marked: &Chat, marks: usize) -> Result<Outcome, Failure> {
        match self.render(marked) {
            Ok(prompt) => {
                let numbers = prompt.split(MARK).skip(1).filter_map(|rest| rest.get(..MARK_DIGITS)?.parse().ok());
                let shown: HashSet<usize> = numbers.collect();
                Ok(Outcome::Lacks((0..marks).filter(|mark| !shown.contains(mark)).collect()))
            }
            Err(Failure::OverLimit) => Err(Failure::OverLimit),
            Err(failure) => Ok(Outcome::Fails(failure)),
        }
    }

    /// Each template has its own fields for a document, so the test is whether they change the prompt at all.
    fn check_documents(&self, mut chat: Chat) -> Result<(), Failure> {
        if !has_documents(&chat) {
            return Ok(());
        }
        let with_them = self.render(&chat);
        chat.variables.shift_remove("documents");
        if with_them == self.render(&chat) { Err(Failure::Drops("`documents`".to_owned())) } else { Ok(()) }
    }
}

fn has_documents(chat: &Chat) -> bool {
    chat.variables.get("documents").and_then(Value::as_array).is_some_and(|documents| !documents.is_empty())
}

/// The conversation with marks for its texts and in its functions' names, and the place of each mark.
fn mark(chat: &Chat) -> (Chat, Vec<Place>) {
    let (mut chat, mut places) = (chat.clone(), Vec::new());
    let mut next = |place| {
        places.push(place);
        format!("{MARK}{:0MARK_DIGITS$}", places.len() - 1)
    };
    for (index, message) in chat.messages.iter_mut().enumerate() {
        if let Some(Value::String(text)) = message.get_mut("content")
            && !text.trim().is_empty()
        {
            *text = next(Place::Message(index));
        }
        for (place, call) in calls_of(message).iter_mut().enumerate() {
            call["function"]["name"] = format!("f{}", next(Place::Call(index, place))).into();
        }
    }
    for (index, tool) in chat.tools.iter_mut().flatten().enumerate() {
        tool["function"]["name"] = format!("f{}", next(Place::Tool(index))).into();
    }
    (chat, places)
}

fn remedies(place: Place, chat: &Chat) -> &'static [Rewrite] {
    match place {
        Place::Tool(_) => &[WholeTools, ToolsAsText],
        Place::Call(..) => &[OneCallEach, TextApart, CallsAsText],
        Place::Message(index) => match chat.messages[index]["role"].as_str() {
            Some("system" | "developer") => &[OneSystem, NoSystem],
            Some("assistant") => &[TextApart, CallsAsText],
            Some("tool") => &[OneCallEach, CallsAsText],
            _ => &[OneSystem, CallsAsText, ToolsAsText],
        },
    }
}

fn describe(place: Place, chat: &Chat) -> String {
    match place {
        Place::Tool(index) => format!("`tools[{index}]`"),
        Place::Call(index, place) if chat.is_translated => {
            let name = &chat.messages[index]["tool_calls"][place]["function"]["name"];
            format!("a call of {}", Quoted(name.as_str().unwrap_or("")))
        }
        Place::Call(index, place) => format!("`messages[{index}].tool_calls[{place}]`"),
        Place::Message(index) => {
            let role = Quoted(chat.messages[index]["role"].as_str().unwrap_or(""));
            match (chat.is_translated, chat.messages[index]["role"] == "tool") {
                (true, true) => "a call's result".to_owned(),
                (true, false) => format!("a message whose role is {role}"),
                (false, _) => format!("`messages[{index}]`, whose role is {role},"),
            }
        }
    }
}
