//! Decides which adapter a request means, where it is, and which token goes with it.

use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};

use super::merge::{Merge, Recipe};
use super::store::{Entry, Record, Remote, Store};
use crate::caller::Caller;
use crate::error::{Error, Kind, Quoted, Result};
use crate::settings::BASE_MODEL;
use crate::{AdapterSource, OperatorAdapter, Secret, Settings, pb};

const MAX_ID_BYTES: usize = 4096;
const MAX_TOKEN_BYTES: usize = 4096;
/// What a request said about its adapter.
#[derive(Default)]
pub struct AdapterChoice {
    pub id: Option<String>,
    pub merge: Option<Merge>,
    pub source: Option<AdapterSource>,
    pub api_token: Option<Secret>,
}

/// All that the loader's answer depends on, so requests with equal references may share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reference {
    /// What the request called it. For a merge, its parts' names joined by commas.
    pub name: String,
    /// One, unless there is a recipe.
    pub(super) parts: Vec<Part>,
    pub(super) recipe: Option<Recipe>,
}

/// One adapter at its source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Part {
    pub name: String,
    pub id: String,
    pub source: AdapterSource,
    pub token: Option<Token>,
    pub trusted: bool,
    /// The update that it stands for, if its name is in the store.
    pub stored: Option<Stored>,
}

#[derive(Clone, Debug, Eq)]
pub(super) struct Stored {
    pub folder: PathBuf,
    /// What the loader must find there. `None` for an update that is being checked, and for a remote adapter.
    version: Option<String>,
}

/// A folder has one version, so the answer that checked an update also serves the first request for it.
impl PartialEq for Stored {
    fn eq(&self, other: &Self) -> bool {
        self.folder == other.folder
    }
}

impl Hash for Stored {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.folder.hash(state);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Token {
    Caller(Secret),
    Operator(Secret),
}

impl AdapterChoice {
    /// `None` is the base model. `bearer` is from the `Authorization` header.
    pub(super) fn reference(
        self,
        caller: &Caller,
        bearer: Option<Secret>,
        settings: &Settings,
    ) -> Result<Option<Reference>> {
        let (ids, recipe) = match (self.id.filter(|id| !id.is_empty()), self.merge) {
            (Some(_), Some(_)) => return Err(Error::invalid("give `adapter_id` or `merged_adapters`, not both")),
            (None, Some(Merge { ids, recipe })) => (ids, recipe),
            (Some(id), None) if id == BASE_MODEL => return Ok(None),
            (Some(id), None) => (vec![id], None),
            (None, None) if settings.default_adapter.as_ref().is_some_and(|it| !caller.may_use(&it.name)) => {
                let message = "this key may not use the default adapter; name an adapter, or `__base_model__`";
                return Err(Error::new(Kind::AdapterDenied, message));
            }
            (None, None) => {
                return Ok(settings.default_adapter.as_ref().map(|it| Part::of_operator(it, settings).into()));
            }
        };
        // OpenAI clients always send some bearer value, which is often a key to something else.
        let bearer = bearer.filter(|token| token.expose().starts_with("hf_"));
        let is_foreign = |token: &Secret| !token.expose().is_empty() && !settings.keys.contains(token);
        let token = self.api_token.into_iter().chain(bearer).find(is_foreign);
        if token.as_ref().is_some_and(|token| token.expose().len() > MAX_TOKEN_BYTES) {
            return Err(Error::invalid(format!("the token has more than {MAX_TOKEN_BYTES} bytes")));
        }
        let part = |id: String| {
            check_length(&id)?;
            check_visible(caller, &id)?;
            let named = Part::named_by_operator(&id, self.source, settings);
            Ok(named.unwrap_or_else(|| Part::of_caller(id, self.source, token.clone(), settings)))
        };
        let parts = ids.into_iter().map(part).collect::<Result<Vec<_>>>()?;
        let name = parts.iter().map(|part| part.name.as_str()).collect::<Vec<_>>().join(",");
        Ok(Some(Reference { name, parts, recipe }))
    }
}

pub(super) fn check_source(id: &str, source: AdapterSource, settings: &Settings) -> Result<()> {
    if settings.allowed_adapter_sources.as_ref().is_none_or(|allowed| allowed.contains(&source)) {
        return Ok(());
    }
    // A bare name is most likely a misspelt one.
    let kind = if AdapterSource::of(id) == AdapterSource::Hub { Kind::AdapterNotFound } else { Kind::AdapterDenied };
    let (id, source) = (Quoted(id), source.as_str());
    let message = format!(
        "there is no adapter {id} on this server, and its `--allowed-adapter-sources` leaves out `{source}`; see \
         `/v1/models`"
    );
    Err(Error::new(kind, message))
}

pub(super) fn check_length(id: &str) -> Result<()> {
    if id.len() > MAX_ID_BYTES {
        return Err(Error::invalid(format!("the adapter id has {} bytes; the limit is {MAX_ID_BYTES}", id.len())));
    }
    Ok(())
}

/// Comes before any look at the id, so the answer is the same whether or not another tenant has such an adapter.
pub(super) fn check_visible(caller: &Caller, id: &str) -> Result<()> {
    if caller.may_use(id) {
        return Ok(());
    }
    Err(Error::new(
        Kind::AdapterNotFound,
        format!("there is no adapter {}; check the id, or see `/v1/models`", Quoted(id)),
    ))
}

impl Reference {
    /// Of its parts. A name may itself hold a comma.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|part| part.name.as_str())
    }

    /// For a merge, that of its first part.
    pub fn source(&self) -> AdapterSource {
        self.parts[0].source
    }

    pub fn is_merge(&self) -> bool {
        self.recipe.is_some()
    }

    pub fn has_callers_token(&self) -> bool {
        self.parts.iter().any(|part| matches!(part.token, Some(Token::Caller(_))))
    }

    pub(super) fn stored_folders(&self) -> impl Iterator<Item = &Path> {
        self.parts.iter().filter_map(|part| Some(&*part.stored.as_ref()?.folder))
    }

    pub(super) fn is_local(&self) -> bool {
        self.parts.iter().all(|part| part.source == AdapterSource::Local)
    }

    /// Refuses a part that is neither stored nor in flags, unless its source is allowed.
    pub(super) fn check_sources(&self, settings: &Settings) -> Result<()> {
        let mut fetched = self.parts.iter().filter(|part| !part.trusted && part.stored.is_none());
        fetched.try_for_each(|part| check_source(&part.id, part.source, settings))
    }

    /// Whether it is read from stored folders alone, which never change.
    pub(super) fn is_immutable(&self) -> bool {
        self.is_local() && self.parts.iter().all(|part| part.stored.is_some())
    }

    /// Puts each name that the store has in the place of what it would otherwise mean, unless the request gave
    /// another `source`. Blocks on the file system.
    pub(super) fn as_stored(&self, store: &Store, source: Option<AdapterSource>, settings: &Settings) -> Result<Self> {
        let mut reference = self.clone();
        for part in &mut reference.parts {
            let unreadable = |error| {
                let message = format!("cannot look up adapter {}: {}", Quoted(&part.name), store.failure(&error));
                Error::new(Kind::AdapterFailed, message)
            };
            let name = Quoted(&part.name);
            // A path or a URL says by itself where it is.
            let is_placed = source.is_some() || AdapterSource::of(&part.name) != AdapterSource::Hub;
            match store.look_up(&part.name).map_err(unreadable)? {
                Entry::Stored(record) => {
                    let stored = Part::of_record(record, store, settings)?;
                    if source.is_none_or(|source| source == stored.source) {
                        *part = stored;
                    }
                }
                Entry::Deleted if !part.trusted && !is_placed => {
                    let message = format!(
                        "adapter {name} has been deleted; store it again, or set `adapter_source` to fetch another of \
                         that name"
                    );
                    return Err(Error::new(Kind::AdapterNotFound, message));
                }
                Entry::Former if !part.trusted && !is_placed => {
                    let message = format!(
                        "adapter {name} was stored before this start, and the state directory no longer has it; restore \
                         the directory, store it again, or set `adapter_source` to fetch another of that name"
                    );
                    return Err(Error::new(Kind::AdapterNotFound, message));
                }
                Entry::Lost if source.is_none_or(|source| source == AdapterSource::Local) => {
                    let message = format!(
                        "adapter {name} was stored, but the state directory has lost its record; restore the \
                         directory, or push or delete the adapter"
                    );
                    return Err(Error::new(Kind::AdapterFailed, message));
                }
                Entry::Deleted | Entry::Former | Entry::Lost | Entry::Unknown => {}
            }
        }
        Ok(reference)
    }

    /// The loader knows a stored adapter by its folder, and the caller by its name.
    pub(super) fn with_names(&self, message: &str) -> String {
        let stored = self.parts.iter().filter(|part| part.stored.is_some() && part.source == AdapterSource::Local);
        stored
            .fold(message.to_owned(), |it, part| it.replace(&format!("'{}'", part.id), &Quoted(&part.name).to_string()))
    }

    pub(super) fn request(&self) -> pb::ResolveRequest {
        let Some(recipe) = &self.recipe else { return self.parts[0].request() };
        let merge = recipe.of(self.parts.iter().map(Part::request).collect());
        pb::ResolveRequest { id: self.name.clone(), merge: Some(merge), ..Default::default() }
    }
}

impl From<Part> for Reference {
    fn from(part: Part) -> Self {
        Self { name: part.name.clone(), parts: vec![part], recipe: None }
    }
}

impl Part {
    pub fn of_operator(adapter: &OperatorAdapter, settings: &Settings) -> Self {
        let source = adapter.source.unwrap_or_else(|| AdapterSource::of(&adapter.id));
        let token = settings.hub_token.clone().filter(|_| source == AdapterSource::Hub).map(Token::Operator);
        Self { name: adapter.name.clone(), id: adapter.id.clone(), source, token, trusted: true, stored: None }
    }

    pub fn of_caller(id: String, source: Option<AdapterSource>, token: Option<Secret>, settings: &Settings) -> Self {
        let source = source.or(settings.default_adapter_source).unwrap_or_else(|| AdapterSource::of(&id));
        let lent = || settings.hub_token.clone().filter(|_| settings.lend_hub_token).map(Token::Operator);
        let token = token.map(Token::Caller).or_else(lent).filter(|_| source == AdapterSource::Hub);
        Self { name: id.clone(), id, source, token, trusted: false, stored: None }
    }

    /// No token is stored, so a remote adapter is read as a caller without one would read it.
    pub fn stored(name: String, folder: PathBuf, remote: Option<Remote>, settings: &Settings) -> Result<Self> {
        let (id, source) = match remote {
            Some(Remote { id, source }) => {
                (id, source.parse().map_err(|error| Error::new(Kind::AdapterFailed, error))?)
            }
            None => (folder.display().to_string(), AdapterSource::Local),
        };
        let trusted = source == AdapterSource::Local;
        Ok(Self {
            name,
            trusted,
            stored: Some(Stored { folder, version: None }),
            ..Self::of_caller(id, Some(source), None, settings)
        })
    }

    fn of_record(record: Record, store: &Store, settings: &Settings) -> Result<Self> {
        let folder = store.folder_of(&record);
        let version = record.remote.is_none().then_some(record.version);
        let part = Self::stored(record.name, folder.clone(), record.remote, settings)?;
        // A bucket was held to the roots when it was loaded, and what is stored must go on opening.
        let trusted = part.source != AdapterSource::Hub;
        Ok(Self { trusted, stored: Some(Stored { folder, version }), ..part })
    }

    fn named_by_operator(id: &str, source: Option<AdapterSource>, settings: &Settings) -> Option<Self> {
        let operators = || settings.operator_adapters();
        let named = operators().filter(|it| it.name == id).chain(operators().filter(|it| it.id == id));
        let mut named = named.map(|it| Self::of_operator(it, settings));
        let part = named.find(|it| source.is_none_or(|source| source == it.source))?;
        Some(Self { name: id.to_owned(), ..part })
    }

    fn request(&self) -> pb::ResolveRequest {
        let expose = |token: &Token| {
            let (Token::Caller(secret) | Token::Operator(secret)) = token;
            secret.expose().to_owned()
        };
        pb::ResolveRequest {
            id: self.id.clone(),
            source: self.source.as_str().to_owned(),
            token: self.token.as_ref().map(expose),
            trusted: self.trusted,
            version: self.stored.as_ref().and_then(|stored| stored.version.clone()),
            merge: None,
        }
    }
}
