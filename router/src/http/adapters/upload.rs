//! Streams a multipart body into a draft. No more than a few chunks of it are ever in memory.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::body::{BodyDataStream, Bytes, HttpBody};
use axum::http::{HeaderMap, header};
use bytesize::ByteSize;
use futures_util::{Stream, StreamExt, stream};
use multer::{Field, Multipart};

use crate::adapters::Draft;
use crate::error::{Error, Kind, Quoted, Result};
use crate::text::TEXT_FILES;
use crate::{Settings, blocking};

/// Each field, and the file that it is stored as. The `optional` fields are under their files' own names.
pub const REQUIRED: [(&str, &str); 2] = [("config", "adapter_config.json"), ("weights", "adapter_model.safetensors")];

/// A classifier's labels, and sentence-transformers' files. Only the loader reads them.
const HEAD_FILES: [&str; 5] = [
    "config.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

pub fn optional() -> Vec<&'static str> {
    [&TEXT_FILES[..], &HEAD_FILES].concat()
}

/// The parser keeps in memory whatever is not inside a field, as all of a body with the wrong boundary is.
const MAX_UNPARSED_BYTES: u64 = 4 << 20;

/// A body whose headers are in order.
pub struct Upload {
    boundary: String,
    max_bytes: u64,
    /// For each chunk, since no time would do for the whole of every upload.
    patience: Duration,
}

impl Upload {
    pub fn begin(headers: &HeaderMap, body: &BodyDataStream, settings: &Settings) -> Result<Self> {
        let max_bytes = settings.max_upload_bytes;
        let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let boundary = content_type.and_then(|value| multer::parse_boundary(value).ok()).ok_or_else(|| {
            let message = "the body must be `multipart/form-data`, with the files in `config` and `weights`";
            Error::new(Kind::WrongContentType, message)
        })?;
        if HttpBody::size_hint(body).lower() > max_bytes {
            return Err(too_large(max_bytes));
        }
        Ok(Self { boundary, max_bytes, patience: settings.client_timeout })
    }

    pub async fn write(self, body: &mut BodyDataStream, draft: &Arc<Draft>) -> Result<()> {
        let written = AtomicU64::new(0);
        let mut fields = Multipart::new(within_limits(body, self.max_bytes, self.patience, &written), self.boundary);
        let mut seen = Vec::new();
        while let Some(field) = fields.next_field().await.map_err(explain)? {
            let name = field.name().unwrap_or_default();
            let file = file_of(name)?;
            if seen.contains(&file) {
                return Err(Error::invalid(format!("the field {} is given twice", Quoted(name))));
            }
            seen.push(file);
            write_field(field, file, draft, &written).await?;
        }
        match REQUIRED.iter().find(|(_, file)| !seen.contains(file)) {
            Some((field, file)) => Err(Error::invalid(format!("the field `{field}` is missing; send {file} in it"))),
            None => Ok(()),
        }
    }
}

fn file_of(field: &str) -> Result<&'static str> {
    let mut known = REQUIRED.into_iter().chain(optional().into_iter().map(|file| (file, file)));
    known.find(|&(name, _)| name == field).map(|(_, file)| file).ok_or_else(|| {
        let (field, optional) = (Quoted(field), optional().join("`, `"));
        Error::invalid(format!("unknown field {field}; send `config` and `weights`, and any of `{optional}`"))
    })
}

/// Receives each chunk while the one before is being written.
async fn write_field(mut field: Field<'_>, name: &'static str, draft: &Arc<Draft>, written: &AtomicU64) -> Result<()> {
    let failed = |error: io::Error| draft.store.failure(&error);
    let target = draft.clone();
    let file = blocking::run(move || target.create(Path::new(name))).await.map_err(failed)?;
    let mut next = field.chunk().await.map_err(explain)?;
    while let Some(chunk) = next {
        written.fetch_add(chunk.len() as u64, Relaxed);
        let file = file.clone();
        let (wrote, received) = tokio::join!(blocking::run(move || (&*file).write_all(&chunk)), field.chunk());
        wrote.map_err(failed)?;
        next = received.map_err(explain)?;
    }
    Ok(())
}

fn within_limits(
    body: &mut BodyDataStream,
    max_bytes: u64,
    patience: Duration,
    written: &AtomicU64,
) -> impl Stream<Item = Result<Bytes>> + Send {
    stream::try_unfold((body, 0), move |(body, mut received)| async move {
        // The parser takes all that is ready before it hands anything on.
        tokio::task::yield_now().await;
        let stalled = |_| Error::new(Kind::TimedOut, format!("the upload stalled for {patience:?}; send it again"));
        let Some(chunk) = tokio::time::timeout(patience, body.next()).await.map_err(stalled)? else {
            return Ok(None);
        };
        let chunk = chunk.map_err(|error| malformed(format!("it broke off ({error}); send it again")))?;
        if received - written.load(Relaxed) > MAX_UNPARSED_BYTES {
            return Err(malformed("it does not have the boundary that `Content-Type` names".to_owned()));
        }
        received += chunk.len() as u64;
        if received > max_bytes {
            return Err(too_large(max_bytes));
        }
        Ok(Some((chunk, (body, received))))
    })
}

fn explain(error: multer::Error) -> Error {
    match error {
        multer::Error::StreamReadFailed(cause) => {
            cause.downcast::<Error>().map_or_else(|other| malformed(other.to_string()), |ours| *ours)
        }
        // Its other messages may quote any amount of the body.
        _ => malformed("it is not whole, well-formed `multipart/form-data`".to_owned()),
    }
}

fn malformed(cause: String) -> Error {
    Error::new(Kind::Malformed, format!("the upload cannot be read: {cause}"))
}

fn too_large(max_bytes: u64) -> Error {
    let limit = ByteSize(max_bytes);
    let message =
        format!("the upload is over the limit of {limit}; send a smaller adapter, or raise `--max-upload-size`");
    Error::new(Kind::BodyTooLarge, message)
}
