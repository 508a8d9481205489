//! What is said of a field that no parser has taken.

use super::Fields;
use crate::error::{Error, Quoted, Result};
use crate::http::schema::openapi::Notes;

/// Refuses a field that nothing has taken, and suggests the one that was meant, from any of these levels.
/// `synonyms` pairs what other APIs call a field with its name here.
pub fn refuse_unknown(levels: &[&Fields], synonyms: &[(&str, &str)]) -> Result<()> {
    levels.iter().filter_map(|level| level.notes.as_ref()).for_each(Notes::close);
    let Some((level, name)) = levels.iter().find_map(|level| Some((level, level.unknown().next()?))) else {
        return Ok(());
    };
    let known = || levels.iter().flat_map(|level| level.known.iter().map(move |&known| (known, level.path_of(known))));
    let synonym = synonyms.iter().find(|(theirs, _)| *theirs == name).map(|(_, ours)| *ours);
    let misspelt = || {
        let near = known().map(|(known, _)| known).filter(|known| is_misspelling(name, known));
        near.min_by_key(|known| strsim::osa_distance(name, known))
    };
    let meant = synonym.or_else(misspelt).or_else(|| looks_like_adapter(name).then_some("adapter_id"));
    let remedy = match known().find(|(known, _)| Some(*known) == meant) {
        Some((_, path)) => format!("did you mean `{path}`?"),
        None => "leave it out".to_owned(),
    };
    Err(Error::invalid(format!("unknown field {}; {remedy}", Quoted(&level.path_of(name)))))
}

/// Whether a field of this name was probably meant to choose an adapter.
pub fn looks_like_adapter(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["adapt", "lora", "model"].iter().any(|word| name.contains(word))
        || ["model", "adapter_id"].iter().any(|right| is_misspelling(&name, right))
}

fn is_misspelling(name: &str, right: &str) -> bool {
    let allowed = (right.len() / 4).max(1);
    // Lengths first, so that a huge name costs nothing.
    name.len().abs_diff(right.len()) <= allowed && strsim::osa_distance(&name.to_ascii_lowercase(), right) <= allowed
}
