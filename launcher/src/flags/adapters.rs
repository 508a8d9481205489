//! The flags that name adapters, and say where they may come from. Their doc comments are `--help` and docs/flags.md.

use std::path::Path;

use clap::Args;
use clap::builder::NonEmptyStringValueParser as NonEmpty;
use lorax_router::{AdapterSource, OperatorAdapter};

use super::values;
use crate::environment::Environment;

/// `None` is `none`. clap would read a spelt-out `Option` as an optional value.
type AllowedSource = Option<AdapterSource>;

#[derive(Args)]
pub struct Adapters {
    /// The adapter for requests that name none
    #[arg(long, value_name = "ADAPTER")]
    adapter_id: Option<String>,
    /// Where adapters come from: `hub`, `local`, `s3` or `gcs` [default: told from the id's form]
    #[arg(long, value_name = "SOURCE", value_parser = values::adapter_source)]
    adapter_source: Option<AdapterSource>,
    /// The source for requests that give none [default: --adapter-source]
    #[arg(long, value_name = "SOURCE", value_parser = values::adapter_source)]
    default_adapter_source: Option<AdapterSource>,
    /// Adapters to fetch and check before the server is ready. Others can still be requested
    #[arg(long, value_name = "ADAPTER", num_args = 1.., value_parser = NonEmpty::new())]
    preloaded_adapter_ids: Vec<String>,
    /// Adapters to preload under a name, each as `name=path` or as JSON with `name` and `path`
    #[arg(long, value_name = "NAME=PATH", num_args = 1.., value_parser = values::lora_module)]
    lora_modules: Vec<OperatorAdapter>,
    /// SGLang's form of --lora-modules: a path, `name=path`, or JSON with `lora_name` and `lora_path`
    #[arg(long, value_name = "[NAME=]PATH", num_args = 1.., value_parser = lora_path)]
    lora_paths: Vec<OperatorAdapter>,
    /// The source of preloaded adapters [default: --adapter-source]
    #[arg(long, value_name = "SOURCE", value_parser = values::adapter_source)]
    preloaded_adapter_source: Option<AdapterSource>,
    /// A folder, or a folder in a bucket, from which requests may read adapters; repeat it for more. Adapters named in
    /// flags are always allowed [default: on loopback, the working directory and the Hub cache; never a bucket]
    #[arg(long, value_name = "DIR", value_parser = values::adapter_root)]
    pub adapter_root: Vec<String>,
    /// Where requests may have adapters fetched from: any of `local`, `hub`, `s3` and `gcs`, or `none`. Adapters that
    /// are stored or named in flags are always served [default: all]
    #[arg(long, value_name = "SOURCE", num_args = 1.., value_delimiter = ',', value_parser = values::allowed_source)]
    allowed_adapter_sources: Vec<AllowedSource>,
}

impl Adapters {
    /// `--adapter-id` may use a name from `--lora-modules`, as a request may.
    pub fn default_among(&self, preloaded: &[OperatorAdapter]) -> Option<OperatorAdapter> {
        let id = self.adapter_id.as_ref().filter(|id| !id.is_empty())?;
        let named = preloaded.iter().find(|adapter| adapter.name == *id && adapter.id != *id);
        Some(named.cloned().unwrap_or_else(|| named_by_id(id, self.adapter_source)))
    }

    pub fn source_for_requests(&self) -> Option<AdapterSource> {
        self.default_adapter_source.or(self.adapter_source)
    }

    /// `None` is all.
    pub fn allowed_sources(&self, environment: &Environment) -> Result<Option<Vec<AdapterSource>>, String> {
        let given = &self.allowed_adapter_sources;
        environment.refuse_empty("ALLOWED_ADAPTER_SOURCES", !given.is_empty())?;
        if given.contains(&None) && given.iter().any(Option::is_some) {
            return Err("`--allowed-adapter-sources` has both `none` and a source; keep one".to_owned());
        }
        Ok((!given.is_empty()).then(|| given.iter().flatten().copied().collect()))
    }

    pub fn preloaded(&self) -> Result<Vec<OperatorAdapter>, String> {
        let source = self.preloaded_adapter_source.or(self.adapter_source);
        let by_id = self.preloaded_adapter_ids.iter().map(|id| named_by_id(id, source));
        let named = self.lora_modules.iter().chain(&self.lora_paths);
        let by_name = named.map(|module| OperatorAdapter { source, ..module.clone() });
        let mut preloaded: Vec<OperatorAdapter> = Vec::new();
        for adapter in by_id.chain(by_name) {
            let adapter = local_if_a_folder(adapter);
            match preloaded.iter().find(|earlier| earlier.name == adapter.name) {
                None => preloaded.push(adapter),
                Some(earlier) if *earlier == adapter => {}
                Some(_) => return Err(format!("two preloaded adapters are named `{}`; rename one", adapter.name)),
            }
        }
        Ok(preloaded)
    }
}

fn lora_path(text: &str) -> Result<OperatorAdapter, &'static str> {
    let module = match serde_json::from_str::<serde_json::Map<_, _>>(text) {
        Ok(object) => serde_json::json!({"name": object.get("lora_name"), "path": object.get("lora_path")}).to_string(),
        Err(_) if text.contains(['=', '{']) => text.to_owned(),
        Err(_) => format!("{text}={text}"),
    };
    values::lora_module(&module).map_err(|_| r#"write a path, name=path, or {"lora_name": "...", "lora_path": "..."}"#)
}

fn named_by_id(id: &str, source: Option<AdapterSource>) -> OperatorAdapter {
    local_if_a_folder(OperatorAdapter { name: id.to_owned(), id: id.to_owned(), source })
}

/// Operators write `out/sql` for a folder, as they do for `--model-id`, though it has the form of a Hub id.
fn local_if_a_folder(adapter: OperatorAdapter) -> OperatorAdapter {
    let folder = Path::new(&adapter.id).is_dir().then_some(AdapterSource::Local);
    OperatorAdapter { source: adapter.source.or(folder), ..adapter }
}
