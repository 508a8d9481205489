//! From the name in a request to a version whose packed file stays on disk for as long as the request lives.
//!
//! `naming` says what the request means, unless the `store` has a record of that name. The `resolver` has the loader's
//! answer. `updates` writes to the store, and `tidy` frees what an update leaves behind.

mod files;
mod listing;
mod merge;
mod naming;
mod nearest;
mod resolver;
mod store;
mod tidy;
mod updates;
mod versions;

use std::sync::Arc;

use lorax_scheduler::AdapterHandle;

pub use self::listing::Listed;
pub use self::merge::{Merge, Recipe, SignMethod, Strategy};
use self::naming::Part;
pub use self::naming::{AdapterChoice, Reference};
use self::resolver::Resolver;
pub use self::store::{Draft, IfTaken, Store};
pub use self::updates::Checked;
pub use self::versions::{PackedAdapter, Version};
use crate::caller::{Caller, Tenant};
use crate::error::{Error, Kind, Quoted, Result};
pub use crate::settings::BASE_MODEL;
use crate::stats::Histogram;
use crate::{AdapterSource, LoaderClient, OperatorAdapter, Secret, Settings, blocking, pb};

/// A request's hold on its adapter.
#[derive(Clone)]
pub struct Lease {
    pub reference: Arc<Reference>,
    pub packed: Arc<PackedAdapter>,
}

pub struct Adapters {
    /// In seconds since 1970.
    pub started: u64,
    settings: Arc<Settings>,
    shard: pb::ShardInfo,
    resolver: Arc<Resolver>,
    store: Option<Store>,
}

/// Comes once, before the model is loaded. A later fault in the directory fails only the requests that need it.
/// Blocks on the file system.
pub fn prepare_state_dir(settings: &Settings) -> Result<(), String> {
    settings.state_dir.as_deref().map_or(Ok(()), |path| Store::at(path).prepare(settings.allow_adapter_updates))
}

pub fn too_large(name: &str, pages: u32, shard: &pb::ShardInfo) -> Error {
    let size = |pages: u32| bytesize::ByteSize(u64::from(pages) * shard.page_bytes);
    let message = format!(
        "adapter {} needs {}, but the whole pool is {} and must also hold KV; use a smaller adapter, or raise \
         `--pool-memory`",
        Quoted(name),
        size(pages),
        size(shard.device_pages)
    );
    Error::new(Kind::AdapterFailed, message)
}

pub fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Adapters {
    pub fn new(settings: Arc<Settings>, loader: LoaderClient, shard: pb::ShardInfo, store: Option<Store>) -> Arc<Self> {
        let resolver = Resolver::new(loader, settings.max_concurrent_requests);
        Arc::new(Self { started: unix_seconds(), settings, shard, resolver, store })
    }

    /// `None` is the base model. `bearer` is from the `Authorization` header.
    pub async fn lease(
        self: &Arc<Self>,
        caller: &Caller,
        choice: AdapterChoice,
        bearer: Option<Secret>,
    ) -> Result<Option<Lease>> {
        let (source, id) = (choice.source, choice.id.clone());
        let leased = match choice.reference(caller, bearer, &self.settings) {
            Ok(Some(reference)) => self.lease_current(caller.tenant, reference, source).await.map(Some),
            Ok(None) => Ok(None),
            Err(error) => Err(error),
        };
        match (leased, id.filter(|id| source.is_none() && !self.settings.names_base_model(id))) {
            (Err(mut error), Some(id)) if error.kind == Kind::AdapterNotFound => {
                let (adapters, caller) = (self.clone(), caller.clone());
                error.message += &blocking::run(move || adapters.what_works(&caller, &id)).await;
                Err(error)
            }
            (leased, _) => leased,
        }
    }

    /// For an id that names nothing. It offers only what `/v1/models` shows this caller. Blocks on the file system.
    fn what_works(&self, caller: &Caller, id: &str) -> String {
        let adapters = self.models(caller).unwrap_or_default();
        let base = self.settings.served_model_names.first().unwrap_or(&self.settings.model_id);
        let known = adapters.keys().chain(&self.settings.served_model_names).chain([base]);
        match nearest::nearest(id, known.map(String::as_str)) {
            Some(name) => format!(". Did you mean {}?", Quoted(name)),
            None => format!(". The base model is {}", Quoted(base)),
        }
    }

    /// Fetches and checks an adapter that a flag names.
    pub async fn preload(&self, adapter: &OperatorAdapter) -> Result<Lease> {
        let lease =
            self.lease_current(Tenant::KEYLESS, Part::of_operator(adapter, &self.settings).into(), None).await?;
        if lease.reference.stored_folders().next().is_some() {
            let name = Quoted(&adapter.name);
            tracing::warn!("adapter {name} is the one in the state directory; delete it to get the flag's");
        }
        self.fits(&lease).map(|()| lease)
    }

    /// Leases again what was leased before, which rebuilds a deleted packed adapter. That is the server's own work.
    pub async fn resolve(&self, reference: Arc<Reference>) -> Result<Lease> {
        self.resolver.resolve(Tenant::KEYLESS, reference).await
    }

    /// The names that lead to these versions, the most recently used first.
    pub fn names_of(&self, wanted: impl Fn(AdapterHandle) -> bool) -> Vec<(Arc<Reference>, AdapterHandle)> {
        self.resolver.names_of(wanted)
    }

    /// How long the loader took for each answer.
    pub fn fetch_times(&self) -> Histogram {
        self.resolver.call_times()
    }

    /// `source` is the one that the request gave.
    async fn lease_current(&self, tenant: Tenant, asked: Reference, source: Option<AdapterSource>) -> Result<Lease> {
        let asked = Arc::new(asked);
        let mut reference = self.look_up(&asked, source).await?;
        loop {
            reference.check_sources(&self.settings)?;
            let mut error = match self.resolver.resolve(tenant, reference.clone()).await {
                Ok(lease) => {
                    self.log_other_base(&lease);
                    return Ok(lease);
                }
                Err(error) => error,
            };
            // An update may have removed the folder after its record was read.
            let failed = std::mem::replace(&mut reference, self.look_up(&asked, source).await?);
            if failed == reference {
                if reference == asked {
                    error.message += self.hint(&asked, source, error.kind).await.unwrap_or_default();
                }
                return Err(error);
            }
        }
    }

    async fn look_up(&self, asked: &Arc<Reference>, source: Option<AdapterSource>) -> Result<Arc<Reference>> {
        let Some(store) = self.store.clone() else { return Ok(asked.clone()) };
        let (asked, settings) = (asked.clone(), self.settings.clone());
        blocking::run(move || asked.as_stored(&store, source, &settings).map(Arc::new)).await
    }

    /// What the loader, which knows no names, cannot say about an id that failed.
    async fn hint(&self, asked: &Arc<Reference>, source: Option<AdapterSource>, kind: Kind) -> Option<&'static str> {
        if self.settings.names_base_model(&asked.name) {
            return Some(". That is this server's base model, which answers to the id `__base_model__`");
        }
        if !matches!(kind, Kind::AdapterNotFound | Kind::AdapterDenied) {
            return None;
        }
        if source.is_none() {
            let is_unknown = kind == Kind::AdapterNotFound && self.store.is_some();
            return is_unknown.then_some(". No adapter is stored under that name either");
        }
        let is_in_flags = asked.parts.iter().any(|part| !part.trusted && self.is_in_flags(&part.name));
        let is_named = is_in_flags || self.look_up(asked, None).await.is_ok_and(|stored| stored != *asked);
        is_named.then_some(". The server has an adapter of that name from another source; leave out `adapter_source`")
    }

    /// It is served all the same, as PEFT would: a base is often named by a mirror or by a folder on the trainer's disk.
    fn log_other_base(&self, Lease { reference, packed }: &Lease) {
        let (version, served) = (&packed.version, &self.settings.model_id);
        let Some(named) = &version.base_model_name else { return };
        version.base_is_logged.call_once(|| {
            let last_part = |id: &str| id.trim_end_matches('/').rsplit('/').next().map(str::to_lowercase);
            if last_part(named) != last_part(served) && !self.settings.names_base_model(named) {
                let adapter = (!reference.has_callers_token()).then_some(reference.name.as_str());
                tracing::warn!(
                    adapter,
                    version = version.hash,
                    base_model_name = named,
                    "an adapter names another base model than {served}; it is served, so check its answers"
                );
            }
        });
    }

    fn is_in_flags(&self, name: &str) -> bool {
        self.settings.operator_adapters().any(|adapter| adapter.name == name)
    }

    fn fits(&self, lease: &Lease) -> Result<()> {
        let pages = lease.packed.version.adapter.pages;
        if pages >= self.shard.device_pages {
            return Err(too_large(&lease.reference.name, pages, &self.shard));
        }
        Ok(())
    }

    fn pool_bytes(&self, version: &Version) -> u64 {
        u64::from(version.adapter.pages) * self.shard.page_bytes
    }
}
