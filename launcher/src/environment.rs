//! The environment, read once. An empty variable counts as unset, since Helm charts and Compose files pass those.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use lorax_router::Secret;

#[derive(Default)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn current() -> Self {
        std::env::vars_os().collect()
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    /// For a variable that restricts the server. An empty one is most likely a secret that was not filled in, and
    /// taking it for unset would leave the server open.
    pub fn refuse_empty(&self, name: &str, is_given_otherwise: bool) -> Result<(), String> {
        if !is_given_otherwise && self.0.get(OsStr::new(name)).is_some_and(|value| value.is_empty()) {
            return Err(format!("the variable {name} is set but empty; give it a value, or unset it to do without"));
        }
        Ok(())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name).map(|value| value.to_string_lossy().into_owned())
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.get(name).map(PathBuf::from)
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.text(name).is_some_and(|value| value.trim() == "1" || value.trim().eq_ignore_ascii_case("true"))
    }

    /// Our folder under the one that an XDG variable names, or under that variable's default in the home folder.
    pub fn own_folder(&self, variable: &str, under_home: &str) -> Option<PathBuf> {
        let home = || self.path("HOME").or_else(std::env::home_dir);
        Some(self.path(variable).or_else(|| Some(home()?.join(under_home)))?.join("lorax"))
    }

    /// Variables of the Hub and of buckets that are present but empty. Their clients would take "" for a path or a key.
    pub fn empty_source_variables(&self) -> Vec<OsString> {
        let prefixes = ["HF_", "HUGGING", "AWS_", "GOOGLE_"];
        let is_theirs = |name: &OsStr| prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix));
        let empty = self.0.iter().filter(|(name, value)| value.is_empty() && is_theirs(name));
        empty.map(|(name, _)| name.clone()).collect()
    }

    pub fn hub_token(&self) -> Option<Secret> {
        ["HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN"]
            .iter()
            .filter_map(|name| self.text(name))
            .find(|token| !token.trim().is_empty())
            // A token that was put in a Secret with `echo` ends in a newline.
            .map(|token| Secret::new(token.trim()))
    }
}

impl<N: Into<OsString>, V: Into<OsString>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(variables: I) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
