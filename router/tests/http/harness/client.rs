//! What the tests read from a response.

use reqwest::header::HeaderMap;
use serde_json::Value;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Reply {
    /// Insists on JSON.
    pub async fn of(response: reqwest::Response) -> Self {
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        assert_eq!(headers["content-type"], "application/json");
        Self { status, headers, body: response.json().await.unwrap() }
    }

    #[track_caller]
    pub fn text(&self) -> &str {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body["generated_text"].as_str().or(self.body["choices"][0]["text"].as_str()).unwrap()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, words: &str) {
        let error = &self.body["error"];
        let message = error.as_str().or(error["message"].as_str()).unwrap_or_default();
        assert!(self.status == status && message.contains(words), "wanted {status} {words:?}, got {self:?}");
    }
}

pub struct Events {
    pub response: reqwest::Response,
    buffer: Vec<u8>,
}

impl Events {
    pub fn of(response: reqwest::Response) -> Self {
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Self { response, buffer: Vec::new() }
    }

    /// `[DONE]` comes as a string.
    pub async fn next(&mut self) -> Option<Value> {
        loop {
            if let Some(end) = self.buffer.windows(2).position(|pair| pair == b"\n\n") {
                let event = String::from_utf8(self.buffer.drain(..end + 2).collect()).unwrap();
                let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
                let Some(data) = field("data: ") else { continue };
                let data: Value = if data == "[DONE]" { data.into() } else { serde_json::from_str(data).unwrap() };
                assert_eq!(field("event: "), data["type"].as_str(), "an event is named after its type");
                return Some(data);
            }
            self.buffer.extend(self.response.chunk().await.unwrap()?);
        }
    }

    pub async fn rest(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}
