//! What becomes of a field that no parser has taken.
//!
//! Clients send much that a server may ignore, such as `metadata`, so unknown fields pass. A field is refused if its
//! sender would get another answer than they asked for: another server's setting, a near miss of ours, or an adapter's name.

use super::foreign::{FOREIGN, Ours, WRAPPERS};
use crate::error::{Error, Quoted, Result};
use crate::http::schema::fields::{Fields, Neutral, is_near_miss, looks_like_adapter, spelt_alike};

/// Comes after every field has been taken.
pub fn refuse_leftovers(fields: &Fields) -> Result<()> {
    fields.unknown().find_map(|name| objection(fields, name)).map_or(Ok(()), |words| Err(Error::invalid(words)))
}

fn objection(fields: &Fields, name: &str) -> Option<String> {
    let quoted = Quoted(name);
    let is_ours_respelt = fields.known().any(|ours| spelt_alike(name, ours));
    if let Some(&(_, neutral, ours)) = FOREIGN.iter().find(|(theirs, ..)| !is_ours_respelt && spelt_alike(name, theirs))
    {
        let remedy = fields.asks_for_something(name, neutral).then(|| remedy(fields, ours))??;
        return Some(format!("{quoted} {remedy}"));
    }
    if !fields.asks_for_something(name, Neutral::Empty) {
        return None;
    }
    if WRAPPERS.iter().any(|wrapper| spelt_alike(name, wrapper)) {
        return Some(format!("{quoted} is not read on this route; put its fields at the top of the body"));
    }
    // `user` changes nothing, so neither does a miss of it.
    let near: Vec<_> = fields.known().filter(|&ours| ours != "user" && is_near_miss(name, ours)).collect();
    if looks_like_adapter(name) && near.iter().all(|&ours| ours == "model") {
        return Some(format!("unknown field {quoted}; name the adapter in `model`"));
    }
    let meant = near.iter().find(|ours| spelt_alike(name, ours)).or(near.first())?;
    (!fields.was_given(meant)).then(|| format!("unknown field {quoted}; did you mean `{meant}`?"))
}

/// `None` if the field may be ignored.
fn remedy(fields: &Fields, ours: Ours) -> Option<String> {
    let is_known = |path: &str| fields.known().any(|name| path.split('.').next() == Some(name));
    let paths = match ours {
        Ours::Alias(names) if names.iter().any(|name| fields.was_given(name)) => return None,
        Ours::MissingBeside(name) if !fields.was_given(name) => return None,
        Ours::Alias(paths) | Ours::Instead(paths) => paths,
        Ours::Missing | Ours::MissingBeside(_) => &[],
    };
    match paths.iter().find(|path| is_known(path)) {
        Some(path) => Some(format!("does nothing on this route; use `{}`", fields.path_of(path))),
        // A route that generates nothing, such as `/tokenize`, may be sent a whole request.
        None => is_known("temperature").then(|| "is not supported on this route; leave it out".to_owned()),
    }
}
