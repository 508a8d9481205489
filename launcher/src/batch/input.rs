//! Reads the lines of a batch file, and the request in each.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::value::RawValue;

use super::digest;

/// A little more than the largest body that the server takes. No more of a line is read.
const MAX_LINE_BYTES: u64 = 17 << 20;
/// Only routes that run the model, so that a file from someone else cannot change the server's adapters.
const ROUTES: [&str; 8] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/classify",
    "/classify_batch",
    "/embed",
];
const ADAPTER_FIELDS: [&str; 4] = ["model", "adapter_id", "adapter_source", "merged_adapters"];

pub struct Input {
    pub path: PathBuf,
    file: File,
}

/// Where a line is, and what it held.
#[derive(Clone, Copy)]
pub struct Place {
    /// From 1.
    pub number: u64,
    pub offset: u64,
    pub length: u64,
    pub digest: u64,
}

pub struct Line<'a> {
    /// A string or a number, as it was written.
    pub custom_id: Option<&'a RawValue>,
    pub request: Result<Request<'a>, Fault>,
}

pub struct Request<'a> {
    pub route: &'static str,
    /// Sent as it was written, so that no number or key order changes.
    pub body: &'a RawValue,
    /// The same for requests that name the same adapter.
    pub adapter: u64,
}

pub struct Fault {
    pub code: &'static str,
    pub message: String,
}

pub const NOT_JSON: &str = "invalid_json_line";

type Object<'a> = HashMap<String, &'a RawValue>;

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = || format!("cannot read {}", path.display());
        let is_file = path.metadata().with_context(unreadable)?.is_file();
        ensure!(is_file, "{} is not a regular file; save the requests in one, since it is read twice", path.display());
        Ok(Self { path: path.to_owned(), file: File::open(path).with_context(unreadable)? })
    }

    /// Visits each line that is not blank. Call it once.
    pub fn scan(&self, mut visit: impl FnMut(Place, &[u8]) -> Result<()>) -> Result<()> {
        let (mut reader, mut bytes, mut offset) = (BufReader::new(&self.file), Vec::new(), 0);
        for number in 1.. {
            bytes.clear();
            let length = (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)? as u64;
            if length == 0 {
                break;
            }
            let skipped = if bytes.ends_with(b"\n") { 0 } else { reader.skip_until(b'\n')? as u64 };
            if !trimmed(&bytes).is_empty() {
                visit(Place { number, offset, length, digest: digest(trimmed(&bytes))[0] }, &bytes)?;
            }
            offset += length + skipped;
        }
        Ok(())
    }

    pub fn read(&self, place: Place) -> Result<Vec<u8>> {
        let mut bytes = vec![0; place.length as usize];
        let is_same = match self.file.read_exact_at(&mut bytes, place.offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => false,
            read => read.map(|()| digest(trimmed(&bytes))[0] == place.digest)?,
        };
        ensure!(is_same, "line {} of {} changed during the run", place.number, self.path.display());
        Ok(bytes)
    }
}

/// Without its line ending, or the byte order mark that some editors write.
pub fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}

impl<'a> Line<'a> {
    pub fn parse(bytes: &'a [u8]) -> Self {
        let object = match serde_json::from_slice::<Object>(trimmed(bytes)) {
            Ok(object) => object,
            Err(_) if bytes.len() as u64 == MAX_LINE_BYTES => {
                let message = format!("the line is over {} MiB; put one request on each line", MAX_LINE_BYTES >> 20);
                return Self { custom_id: None, request: Err(Fault { code: NOT_JSON, message }) };
            }
            Err(error) => {
                let cause = error.to_string().replace("line 1 column", "column");
                let message = format!("the line is not a JSON object ({cause}); write one on each line, in UTF-8");
                return Self { custom_id: None, request: Err(Fault { code: NOT_JSON, message }) };
            }
        };
        let is_id = |id: &&RawValue| id.get().starts_with(|first: char| "\"-0123456789".contains(first));
        let custom_id = object.get("custom_id").copied().filter(is_id);
        let request = match custom_id {
            Some(_) => Request::parse(&object),
            None => fault("missing_custom_id", "give the line a `custom_id`: a string that no other line has"),
        };
        Self { custom_id, request }
    }

    /// The same for equal ids, however they are escaped.
    pub fn id_digest(&self) -> Option<[u64; 2]> {
        self.custom_id.map(|id| digest(canonical(id).as_bytes()))
    }
}

impl<'a> Request<'a> {
    fn parse(line: &Object<'a>) -> Result<Self, Fault> {
        let text = |name: &str| serde_json::from_str::<String>(line.get(name)?.get()).ok();
        if line.contains_key("method") && !text("method").is_some_and(|method| method.eq_ignore_ascii_case("POST")) {
            return fault("invalid_method", "`method` must be POST");
        }
        let url = text("url").unwrap_or_default();
        let Some(route) = ROUTES.into_iter().find(|route| *route == url) else {
            return fault("invalid_url", format!("`url` must be one of {}", ROUTES.join(", ")));
        };
        let parsed = line.get("body").and_then(|&body| Some((body, serde_json::from_str::<Object>(body.get()).ok()?)));
        let Some((body, fields)) = parsed else {
            return fault("invalid_body", "`body` must be an object with the request's fields");
        };
        if fields.get("stream").is_some_and(|stream| stream.get() == "true") {
            return fault("invalid_body", "a batch cannot hold a stream; leave out `stream`");
        }
        // LoRAX's routes have these in `parameters`.
        let parameters = fields.get("parameters").and_then(|it| serde_json::from_str::<Object>(it.get()).ok());
        let fields = parameters.unwrap_or(fields);
        let adapter = ADAPTER_FIELDS.map(|name| fields.get(name).map_or_else(String::new, |value| canonical(value)));
        Ok(Self { route, body, adapter: digest(adapter.join("\n").as_bytes())[0] })
    }
}

fn canonical(value: &RawValue) -> String {
    serde_json::from_str::<String>(value.get()).map_or_else(|_| value.get().to_owned(), |text| format!("\"{text}"))
}

fn fault<T>(code: &'static str, message: impl Into<String>) -> Result<T, Fault> {
    Err(Fault { code, message: message.into() })
}
