//! Parses the keys file that docs/tenants.md describes. No error quotes a value, since any of them may be a key.

use toml::{Table, Value};

use super::Secret;
use crate::caller::{Account, Patterns, Role, sha256};

const FIELDS: [&str; 5] = ["key", "sha256", "adapters", "updates", "max_requests"];

pub fn parse(text: &str) -> Result<Vec<Account>, String> {
    let tables: Table = text.parse().map_err(|error: toml::de::Error| {
        let line = 1 + text.bytes().take(error.span().unwrap_or_default().start).filter(|&it| it == b'\n').count();
        format!("line {line} is not valid TOML: {}", error.message())
    })?;
    let tenant = |(name, value): (&String, &Value)| {
        let table = value.as_table().ok_or("a setting stands outside any table; start each tenant with `[name]`")?;
        account(name, table).map_err(|cause| format!("[{}]: {cause}", name.escape_debug()))
    };
    tables.iter().map(tenant).collect()
}

fn account(name: &str, table: &Table) -> Result<Account, String> {
    if name.is_empty() || name.starts_with("__") || name.contains(char::is_control) {
        return Err("a tenant's name must be printable, and must not start with `__`".to_owned());
    }
    // A misspelt `adapters` would allow every adapter.
    if let Some((unknown, value)) = table.iter().find(|(field, _)| !FIELDS.contains(&field.as_str())) {
        let hint = if value.is_table() { ". Put a name that has a dot in quotes" } else { "" };
        return Err(format!("unknown setting {unknown:?}; use `{}`{hint}", FIELDS.join("`, `")));
    }
    let patterns = |field: &str| {
        let read =
            |value: &Value| value.as_array()?.iter().map(|it| it.as_str().map(str::to_owned)).collect::<Option<_>>();
        let invalid = || format!(r#"`{field}` must be a list of ids, such as ["{}/*"]"#, name.escape_debug());
        table.get(field).map(|value| read(value).map(Patterns).ok_or_else(invalid)).transpose()
    };
    let limit = |value: &Value| usize::try_from(value.as_integer()?).ok().filter(|&limit| limit > 0);
    let max_requests = table.get("max_requests").map(|it| limit(it).ok_or("`max_requests` must be 1 or more"));
    Ok(Account {
        name: name.to_owned(),
        role: Role::Tenant,
        key_digest: key_digest(table)?,
        adapters: patterns("adapters")?.unwrap_or_else(Patterns::all),
        updates: patterns("updates")?.unwrap_or_default(),
        max_requests: max_requests.transpose()?,
        open_requests: Default::default(),
    })
}

fn key_digest(table: &Table) -> Result<[u8; 32], &'static str> {
    match (table.get("key"), table.get("sha256")) {
        (Some(key), None) => {
            let key = key.as_str().and_then(Secret::key).ok_or("`key` must be printable ASCII in quotes, not empty")?;
            Ok(sha256(key.expose()))
        }
        (None, Some(hex)) => match hex.as_str().and_then(from_hex).ok_or("`sha256` must be 64 hex digits in quotes")? {
            digest if digest == sha256("") => Err("`sha256` is the hash of an empty key; hash the key itself"),
            digest => Ok(digest),
        },
        _ => Err("give either `key` or `sha256`"),
    }
}

fn from_hex(text: &str) -> Option<[u8; 32]> {
    let digits: Vec<u8> = text.trim().chars().map(|digit| Some(digit.to_digit(16)? as u8)).collect::<Option<_>>()?;
    (digits.len() == 64).then(|| std::array::from_fn(|index| digits[2 * index] << 4 | digits[2 * index + 1]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_a_windows_editor_gives_the_clean_files_tenants() {
        let [account] = &parse("\u{feff}[alice]\r\nkey = \"abc\"\r\nmax_requests = 2\r\n").unwrap()[..] else {
            panic!()
        };
        assert_eq!((&*account.name, account.key_digest, account.max_requests), ("alice", sha256("abc"), Some(2)));
        assert!(account.adapters.matches("any") && account.updates.is_empty());
    }

    #[test]
    fn a_mistake_is_named_and_the_key_is_not() {
        let empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
        for (text, words) in [
            ("[a]\nkey = hunter2", "line 2"),
            ("[a]\nkey = 'hunter2'\n[a]", "line 3"),
            ("a = 'hunter2'", "outside any table"),
            ("[a]\nkey = ' '", "[a]: `key`"),
            ("[a]\nkey = ['hunter2']", "[a]: `key`"),
            ("[a]\nadapters = []", "either"),
            ("[a]\nkey = 'hunter2'\nsha256 = 'hunter2'", "either"),
            ("[a]\nsha256 = 'hunter2'", "64 hex"),
            (&format!("[a]\nsha256 = '{empty}'"), "empty key"),
            ("[a]\nkey = 'hunter2'\nadapter = ['a/*']", "unknown setting \"adapter\""),
            ("[a.com]\nkey = 'hunter2'", "dot in quotes"),
            ("[a]\nkey = 'hunter2'\nupdates = 'a/*'", "`updates` must be a list"),
            ("[a]\nkey = 'hunter2'\nmax_requests = 0", "`max_requests`"),
            ("[__admin__]\nkey = 'hunter2'", "must not start"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(words) && !message.contains("hunter"), "{text}: {message}");
        }
    }
}
