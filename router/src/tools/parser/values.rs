//! Turns arguments into JSON as they are written: from JSON, from Python's and Gemma's literals, and from bare text.
//!
//! Valid JSON passes unchanged, so no number is rounded. Each function gives `None` where the value breaks off.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::Reader;
use crate::tools::formats::GEMMA_QUOTE;
use crate::tools::schema::type_of;

const MAX_DEPTH: usize = 100;
const QUOTES: [&str; 5] = [GEMMA_QUOTE, "\"\"\"", "'''", "\"", "'"];

impl Reader {
    fn value(&mut self, depth: usize) -> BoxFuture<'_, Option<()>> {
        async move {
            (depth < MAX_DEPTH).then_some(())?;
            if self.input.literal("{").await {
                self.members("}", ':', depth + 1).await
            } else if self.input.literal("[").await {
                self.items("]", depth + 1).await
            } else if self.input.literal("(").await {
                self.items(")", depth + 1).await
            } else if let Some(quote) = self.opening_quote().await {
                self.string(quote).await
            } else {
                let start = self.input.at;
                let word =
                    self.input.take_while(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter)).await;
                let Some(json) = as_json(&word) else {
                    self.input.at = start;
                    return None;
                };
                self.write(json);
                Some(())
            }
        }
        .boxed()
    }

    /// An object whose opening bracket has been read.
    pub(super) async fn members(&mut self, close: &str, assign: char, depth: usize) -> Option<()> {
        self.write("{");
        let mut is_first = true;
        while self.goes_on(close, std::mem::take(&mut is_first)).await? {
            if let Some(quote) = self.opening_quote().await {
                self.string(quote).await?;
            } else {
                let key = self.input.word(|letter| letter == assign || ",(){}[]<\"".contains(letter)).await?;
                self.write(&Value::from(key.trim_end()).to_string());
            }
            let before = self.spacing().await;
            self.input.literal(assign.encode_utf8(&mut [0; 4])).await.then_some(())?;
            self.write(&format!("{before}:"));
            self.commit();
            let after = self.spacing().await;
            self.write(&after);
            self.value(depth).await?;
        }
        self.write("}");
        Some(())
    }

    async fn items(&mut self, close: &str, depth: usize) -> Option<()> {
        self.write("[");
        let mut is_first = true;
        while self.goes_on(close, std::mem::take(&mut is_first)).await? {
            self.value(depth).await?;
        }
        self.write("]");
        Some(())
    }

    /// Reads up to the next item, or past `close`. A comma before `close` is dropped.
    async fn goes_on(&mut self, close: &str, is_first: bool) -> Option<bool> {
        let before = self.spacing().await;
        self.write(&before);
        let comma = !is_first && self.input.literal(",").await;
        let after = self.spacing().await;
        if self.input.literal(close).await {
            return Some(false);
        }
        if comma {
            self.write(&format!(",{after}"));
        }
        (comma || is_first).then_some(true)
    }

    pub(super) async fn spacing(&mut self) -> String {
        self.input.take_while(|letter| " \t\r\n".contains(letter)).await
    }

    async fn opening_quote(&mut self) -> Option<&'static str> {
        for quote in QUOTES {
            if self.input.literal(quote).await {
                return Some(quote);
            }
        }
        None
    }

    async fn string(&mut self, quote: &str) -> Option<()> {
        self.write("\"");
        while !self.input.literal(quote).await {
            match self.input.next().await? {
                '\\' if quote != GEMMA_QUOTE => self.escape().await?,
                letter => self.write_text(letter.encode_utf8(&mut [0; 4])),
            }
        }
        self.write("\"");
        Some(())
    }

    /// After a backslash. As in Python, one that begins no escape stands for itself.
    async fn escape(&mut self) -> Option<()> {
        let start = self.input.at;
        let (letter, digits) = match self.input.next().await? {
            letter @ ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't') => (letter, 0),
            '\'' => {
                self.write("'");
                return Some(());
            }
            'x' => ('x', 2),
            'u' => ('u', 4),
            _ => ('?', 0),
        };
        let mut is_escape = letter != '?';
        for _ in 0..digits {
            is_escape = is_escape && self.input.next().await?.is_ascii_hexdigit();
        }
        if is_escape {
            let escape = self.input.since(start).replace('x', "u00");
            self.write(&format!("\\{escape}"));
        } else {
            self.input.at = start;
            self.write_text("\\");
        }
        Some(())
    }

    /// Adds to the string that is open.
    fn write_text(&mut self, text: &str) {
        let json = Value::from(text).to_string();
        self.write(&json[1..json.len() - 1]);
    }

    /// All the arguments of `Arguments::Tags`, and the call's tail.
    pub(super) async fn tags(&mut self, open: &str, padding: &str, close: &str, tail: &str) -> Option<()> {
        let function = self.call.function.clone()?;
        let mut comma = "";
        self.write("{");
        while let Some(key) = self.input.capture(open).await {
            self.write(&format!("{comma}{}: ", Value::from(key.as_str())));
            self.commit();
            self.input.literal(padding).await;
            self.bare_value(&function.types_of(&key), padding, close).await?;
            comma = ", ";
        }
        self.input.eat(tail).await.then(|| self.write("}"))
    }

    async fn bare_value(&mut self, types: &[&str], padding: &str, close: &str) -> Option<()> {
        let (start, padded_close) = (self.input.at, [padding, close].concat());
        let may_be_text = types.contains(&"string");
        self.spacing().await;
        if !may_be_text && self.input.peek().await.is_some_and(|letter| "[{".contains(letter)) {
            self.value(0).await?;
            return self.input.eat(&[" ", close].concat()).await.then_some(());
        }
        // Text streams. Whatever could be a value of another type that the argument may have waits for its end.
        let starts = |kind| match kind {
            "null" => "nN",
            "boolean" => "tTfF",
            "array" => "[",
            "object" => "{",
            "string" => "",
            _ => "-0123456789",
        };
        let first = self.input.peek().await?;
        let streams = may_be_text && !types.iter().any(|&kind| starts(kind).contains(first));
        self.input.at = start;
        self.write(if streams { "\"" } else { "" });
        let mut text = String::new();
        while !(self.input.literal(&padded_close).await || self.input.literal(close).await) {
            text.push(self.input.next().await?);
            if streams {
                self.write_text(&std::mem::take(&mut text));
            }
        }
        let fits = |json: &&str| {
            let kind = serde_json::from_str(json).map_or("number", |value| type_of(&value));
            !may_be_text || types.contains(&kind) || (kind == "integer" && types.contains(&"number"))
        };
        match as_json(text.trim()).filter(fits) {
            _ if streams => self.write("\""),
            Some(json) => self.write(json),
            None => self.write(&Value::from(text.as_str()).to_string()),
        }
        Some(())
    }
}

fn as_json(text: &str) -> Option<&str> {
    match text {
        "True" => Some("true"),
        "False" => Some("false"),
        "None" => Some("null"),
        _ => serde_json::from_str::<IgnoredAny>(text).is_ok().then_some(text),
    }
}
