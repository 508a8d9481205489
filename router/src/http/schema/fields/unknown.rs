//! What is said of a field that no parser has taken.

use super::Fields;
use crate::error::{Error, Quoted, Result};
use crate::http::schema::openapi::Notes;

/// Words that are a letter away from one of our fields, and that clients use for other things.
const OTHER_WORDS: [&str; 4] = ["mode", "modes", "speed", "step"];
/// No field's name is longer, so a longer one need not be compared.
const MAX_NAME_BYTES: usize = 64;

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
        let near =
            known().map(|(known, _)| known).filter(|known| is_misspelling(name, known) || spelt_alike(name, known));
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
        || ["model", "adapter_id"].iter().any(|right| is_near_miss(&name, right))
}

/// The same but for case and separators, as `maxTokens` and `max_tokens` are.
pub fn spelt_alike(name: &str, other: &str) -> bool {
    name.len() <= MAX_NAME_BYTES && letters(name).eq(letters(other))
}

/// Whether `name` was surely meant to be `right`. It is strict enough to refuse a request on.
pub fn is_near_miss(name: &str, right: &str) -> bool {
    let allowed = match right.len() {
        ..4 => 0,
        4..11 => 1,
        _ => 2,
    };
    name.len() <= MAX_NAME_BYTES
        && !OTHER_WORDS.contains(&name)
        && letters(name).count().abs_diff(letters(right).count()) <= allowed
        && strsim::osa_distance(&letters(name).collect::<String>(), &letters(right).collect::<String>()) <= allowed
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|letter| !matches!(letter, '_' | '-' | ' ')).map(|letter| letter.to_ascii_lowercase())
}

/// Loose, since it only chooses what to suggest.
fn is_misspelling(name: &str, right: &str) -> bool {
    let allowed = (right.len() / 4).max(1);
    // Lengths first, so that a huge name costs nothing.
    name.len().abs_diff(right.len()) <= allowed && strsim::osa_distance(&name.to_ascii_lowercase(), right) <= allowed
}
