//! Changes what a name means. An update is drafted, checked by the loader, and only then published.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::naming::{Part, check_length, check_source, check_visible};
use super::store::{Draft, IfTaken, Record, Remote, Store};
use super::{AdapterChoice, Adapters, Lease, Reference, unix_seconds};
use crate::caller::{Caller, Role, Tenant};
use crate::error::{Error, Kind, Quoted, Result};
use crate::{AdapterSource, blocking};

/// An update that is on disk for good and can be served, but is not yet what its name means.
pub struct Checked {
    pub lease: Lease,
    draft: Arc<Draft>,
    record: Record,
}

impl Adapters {
    pub async fn draft(&self, name: String, if_taken: IfTaken) -> Result<Arc<Draft>> {
        check_length(&name)?;
        if name.is_empty() || self.settings.names_base_model(&name) {
            return Err(Error::invalid(format!(
                "{} means the base model; give the adapter another name",
                Quoted(&name)
            )));
        }
        let is_in_flags = self.is_in_flags(&name);
        let draft = self.in_store(name.clone(), move |store, name| {
            let refused = if_taken == IfTaken::Refuse && (is_in_flags || store.record(name)?.is_some());
            (!refused).then(|| store.draft(name)).transpose()
        });
        draft.await?.map(Arc::new).ok_or_else(|| taken(&name))
    }

    /// Checks the files that have been written to the draft.
    pub async fn check(&self, tenant: Tenant, draft: Arc<Draft>) -> Result<Checked> {
        self.check_at(tenant, draft, None).await
    }

    /// Takes an adapter from where a request could name it. A folder is copied, since trainers reuse and delete theirs.
    pub async fn import(&self, caller: &Caller, draft: Arc<Draft>, id: String) -> Result<Checked> {
        check_visible(caller, &id)?;
        let tenant = caller.tenant;
        // Loading is how the operator adds to a server that fetches nothing for requests.
        let check_allowed = |source| match caller.role() {
            Some(Role::Tenant) => check_source(&id, source, &self.settings),
            _ => Ok(()),
        };
        let by_form = AdapterSource::of(&id);
        let is_bare = by_form == AdapterSource::Hub;
        if (is_bare || by_form == AdapterSource::Local) && check_allowed(AdapterSource::Local).is_ok() {
            let choice =
                AdapterChoice { id: Some(id.clone()), source: Some(AdapterSource::Local), ..Default::default() };
            let reference = choice.reference(caller, None, &self.settings)?;
            let reference = reference.ok_or_else(|| Error::invalid("`lora_path` must name an adapter"))?;
            match self.resolver.resolve_once(tenant, Arc::new(reference)).await {
                Ok((original, files)) => return self.copy(tenant, draft, &original, files).await,
                // `out/sql` is a folder if there is one, as it is for vLLM.
                Err(error) if is_bare && matches!(error.kind, Kind::AdapterNotFound | Kind::AdapterDenied) => {}
                Err(error) => return Err(error),
            }
        }
        let by_flag = self.settings.default_adapter_source.filter(|&source| is_bare && source != AdapterSource::Local);
        let source = by_flag.unwrap_or(by_form);
        check_allowed(source)?;
        let source = source.as_str().to_owned();
        self.check_at(tenant, draft, Some(Remote { source, id })).await
    }

    pub async fn delete(&self, name: String) -> Result<()> {
        if self.in_store(name.clone(), Store::remove).await? {
            tracing::info!(?name, "deleted an adapter");
            return Ok(());
        }
        let quoted = Quoted(&name);
        Err(if self.is_in_flags(&name) {
            Error::invalid(format!(
                "adapter {quoted} is named by a flag, so it cannot be removed; replace it with a push or with \
                 `load_inplace`, or restart without it"
            ))
        } else {
            Error::new(Kind::NoSuchName, format!("no adapter was pushed or loaded as {quoted}; check the name"))
        })
    }

    /// `files` is the original's folder, then what the loader read in it and found to be within the adapter roots.
    async fn copy(&self, tenant: Tenant, draft: Arc<Draft>, original: &Lease, files: Vec<PathBuf>) -> Result<Checked> {
        let changed = || {
            let message = "changed while it was being copied; load it again once it is fully written";
            Error::new(Kind::AdapterFailed, format!("adapter {} {message}", Quoted(&original.reference.name)))
        };
        self.fits(original)?;
        let target = draft.clone();
        let copied = blocking::run(move || copy_files(&files, &target)).await;
        if !copied.map_err(|error| draft.store.failure(&error))? {
            return Err(changed());
        }
        match self.check(tenant, draft).await {
            Ok(checked) if checked.record.version == original.packed.version.hash => Ok(checked),
            Err(error) if error.kind != Kind::AdapterFailed || error.may_pass => Err(error),
            _ => Err(changed()),
        }
    }

    async fn check_at(&self, tenant: Tenant, draft: Arc<Draft>, remote: Option<Remote>) -> Result<Checked> {
        // The very reference that requests will have, so that the first of them finds this answer.
        let part = Part::stored(draft.name.clone(), draft.folder.clone(), remote.clone(), &self.settings)?;
        let written = draft.clone();
        let (lease, synced) = tokio::join!(
            self.resolver.resolve(tenant, Arc::new(Reference::from(part))),
            blocking::run(move || written.sync())
        );
        synced.map_err(|error| draft.store.failure(&error))?;
        let lease = lease?;
        self.fits(&lease)?;
        self.log_other_base(&lease);
        let version = &lease.packed.version;
        let record = Record {
            name: draft.name.clone(),
            update: draft.update.clone(),
            created: unix_seconds(),
            version: version.hash.clone(),
            rank: version.rank,
            bytes: self.pool_bytes(version),
            base_model_name: version.base_model_name.clone(),
            remote,
        };
        Ok(Checked { lease, draft, record })
    }

    async fn in_store<T: Send + 'static>(
        &self,
        name: String,
        work: impl FnOnce(&Store, &str) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone().ok_or_else(|| Error::new(Kind::Forbidden, "there is no `--state-dir`"))?;
        blocking::run(move || work(&store, &name).map_err(|error| store.failure(&error))).await
    }
}

impl Checked {
    /// Returns the version. From then on every replica serves it.
    pub async fn publish(self, if_taken: IfTaken) -> Result<String> {
        blocking::run(move || {
            let Self { lease: _held, draft, record } = self;
            if !draft.publish(&record, if_taken).map_err(|error| draft.store.failure(&error))? {
                return Err(taken(&record.name));
            }
            tracing::info!(name = ?record.name, version = record.version, "stored an adapter");
            Ok(record.version)
        })
        .await
    }
}

/// Returns false if one of them has gone.
fn copy_files(files: &[PathBuf], draft: &Draft) -> io::Result<bool> {
    // The folder comes as it was named, perhaps through a link that has moved since. The config says where that led.
    let Some(folder) = files.get(1).and_then(|config| config.parent()) else { return Ok(false) };
    for path in &files[1..] {
        let (Ok(name), Ok(mut original)): (Result<&Path, _>, _) = (path.strip_prefix(folder), File::open(path)) else {
            return Ok(false);
        };
        io::copy(&mut original, &mut &*draft.create(name)?)?;
    }
    Ok(true)
}

fn taken(name: &str) -> Error {
    let name = Quoted(name);
    Error::invalid(format!("adapter {name} has already been loaded; set `load_inplace` to replace it, or unload it"))
}
