//! Finds the name that a caller most likely meant.

/// No one mistypes a longer one, and comparing costs the product of the lengths.
const MAX_NAME_BYTES: usize = 256;

/// A name with a few letters wrong, or the same name with or without its owner, its folder or SGLang's `base:`.
pub fn nearest<'a>(asked: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    if asked.len() > MAX_NAME_BYTES {
        return None;
    }
    let typed = asked.to_lowercase();
    let distance = |name: &str| {
        let name = name.to_lowercase();
        let (typed_end, end) = (last_part(&typed), last_part(&name));
        let allowed = (typed_end.len() / 3).max(1);
        let is_near = typed_end.len().abs_diff(end.len()) <= allowed;
        let of_ends = is_near.then(|| strsim::osa_distance(typed_end, end)).filter(|&edits| edits <= allowed)?;
        Some((of_ends, strsim::osa_distance(&typed, &name)))
    };
    let others = known.filter(|name| *name != asked && name.len() <= MAX_NAME_BYTES);
    others.filter_map(|name| Some((distance(name)?, name))).min().map(|(_, name)| name)
}

fn last_part(name: &str) -> &str {
    name.rsplit(['/', ':']).find(|part| !part.is_empty()).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_is_close_is_offered() {
        let known = ["Qwen/Qwen3-8B", "sql", "acme/legal-v2", "beta/legal-v2"];
        for (asked, meant) in [
            ("slq", Some("sql")),
            ("qwen3-8b", Some("Qwen/Qwen3-8B")),
            ("Qwen/Qwen3-8B:sql", Some("sql")),
            ("bta/legal_v2", Some("beta/legal-v2")),
            ("acme/poems", None),
            ("gpt-4o", None),
            ("sql", None),
        ] {
            assert_eq!(nearest(asked, known.into_iter()), meant, "{asked}");
        }
    }
}
