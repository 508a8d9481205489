//! The file of results, in OpenAI's form. It is only appended to, a whole line at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FlockOperation, flock};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::input::{Fault, Place, trimmed};

const ID_PREFIX: &str = "batch_req_";
const RESULT_START: &[u8] = br#"{"id":"batch_req_"#;

pub struct Output {
    pub path: PathBuf,
    file: File,
    /// What an earlier run or an editor left at the end, to be mended once the file is known to be this batch's.
    end: End,
}

enum End {
    Whole,
    LacksNewline,
    /// A result from this offset on was being written when the run was killed.
    Torn(u64),
}

/// A result that an earlier run wrote.
pub struct Earlier {
    pub number: u64,
    pub digest: u64,
    pub has_custom_id: bool,
    pub failed: bool,
}

#[derive(Serialize)]
pub struct Response {
    pub status_code: u16,
    pub request_id: String,
    pub body: Box<RawValue>,
}

#[derive(Serialize)]
struct Written<'a> {
    id: String,
    custom_id: Option<&'a RawValue>,
    response: Option<Response>,
    error: Option<Error>,
}

#[derive(Serialize)]
struct Error {
    code: &'static str,
    message: String,
    line: u64,
}

impl Output {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display();
        let is_special = path.metadata().is_ok_and(|it| !it.is_file());
        ensure!(!is_special, "{name} is not a regular file; name one, since a later run resumes from it");
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {name}"))?;
        // Any other error means that the file system has no locks, as some network ones have not.
        let is_taken = flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(rustix::io::Errno::WOULDBLOCK);
        ensure!(!is_taken, "another run is writing {name}; wait for it, or name another file");
        Ok(Self { path: path.to_owned(), file, end: End::Whole })
    }

    /// Call it once, before `mend`.
    pub fn scan(&mut self, mut visit: impl FnMut(Earlier) -> Result<()>) -> Result<()> {
        let (mut reader, mut bytes, mut offset) = (BufReader::new(&self.file), Vec::new(), 0);
        for number in 1u64.. {
            bytes.clear();
            if reader.read_until(b'\n', &mut bytes)? == 0 {
                break;
            }
            let is_whole = bytes.ends_with(b"\n");
            self.end = if is_whole { End::Whole } else { End::LacksNewline };
            match Earlier::parse(trimmed(&bytes)) {
                Some(earlier) => visit(earlier)?,
                None if trimmed(&bytes).is_empty() => {}
                None if !is_whole && is_torn(&bytes) => self.end = End::Torn(offset),
                None => bail!(
                    "line {number} of {} is not a result of `run-batch`; name a new file for the results, or remove \
                     that line",
                    self.path.display()
                ),
            }
            offset += bytes.len() as u64;
        }
        Ok(())
    }

    pub fn mend(&self) -> Result<()> {
        match self.end {
            End::Whole => Ok(()),
            End::LacksNewline => (&self.file).write_all(b"\n"),
            End::Torn(offset) => self.file.set_len(offset),
        }
        .with_context(|| self.unwritable())
    }

    pub fn write(
        &self,
        place: Place,
        custom_id: Option<&RawValue>,
        response: Option<Response>,
        fault: Option<Fault>,
    ) -> Result<()> {
        let id = format!("{ID_PREFIX}{}_{:016x}", place.number, place.digest);
        let error = fault.map(|Fault { code, message }| Error { code, message, line: place.number });
        let mut line = serde_json::to_vec(&Written { id, custom_id, response, error })?;
        // A server may indent its JSON. Inside a string, a line break is always escaped.
        line.retain(|byte| !b"\r\n".contains(byte));
        line.push(b'\n');
        (&self.file).write_all(&line).with_context(|| self.unwritable())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().with_context(|| self.unwritable())
    }

    fn unwritable(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

/// After a power cut, a file's end may also read as zeros.
fn is_torn(line: &[u8]) -> bool {
    line.iter().zip(RESULT_START).all(|(byte, expected)| byte == expected || *byte == 0)
}

impl Earlier {
    fn parse(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Read {
            id: String,
            custom_id: Option<IgnoredAny>,
            error: Option<IgnoredAny>,
        }
        let Read { id, custom_id, error } = serde_json::from_slice(line).ok()?;
        let (number, digest) = id.strip_prefix(ID_PREFIX)?.split_once('_')?;
        let (number, digest) = (number.parse().ok()?, u64::from_str_radix(digest, 16).ok()?);
        Some(Self { number, digest, has_custom_id: custom_id.is_some(), failed: error.is_some() })
    }
}
