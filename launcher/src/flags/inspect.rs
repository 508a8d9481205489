//! The flags of `lorax-launcher inspect`. Each means what it means to the server.

use std::path::Path;

use clap::Args;
use clap::builder::NonEmptyStringValueParser as NonEmpty;
use lorax_router::AdapterSource;

use super::base_model::BaseModel;
use super::values;
use crate::environment::Environment;
use crate::inspect::Inspection;
use crate::python::Python;

/// Says whether an adapter fits a model, and what it holds, without a GPU or the model's weights.
#[derive(Args)]
#[command(after_help = "Exits with 0 if it fits, 1 if it does not, and 3 if it or the model could not be read.")]
pub struct InspectFlags {
    /// A folder, a Hub id, or a folder in a bucket
    #[arg(value_parser = NonEmpty::new())]
    adapter: String,
    #[command(flatten)]
    base: BaseModel,
    /// Where the adapter is [default: told from its form]
    #[arg(long, value_name = "SOURCE", value_parser = values::adapter_source)]
    adapter_source: Option<AdapterSource>,
    /// The type that it would be served in. `auto` is the one that a GPU would use
    #[arg(long, default_value = "auto", value_parser = ["auto", "bfloat16", "float16", "half", "float32"])]
    dtype: String,
    /// Where downloads are kept [default: huggingface_hub's]
    #[arg(long, value_name = "DIR", value_parser = NonEmpty::new())]
    huggingface_hub_cache: Option<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl InspectFlags {
    pub fn into_inspection(self, environment: &Environment) -> Result<Inspection, String> {
        let (model_id, revision) = self.base.id_and_revision()?;
        let folder = Path::new(&self.adapter).is_dir().then_some(AdapterSource::Local);
        let adapter_source = self.adapter_source.or(folder).unwrap_or_else(|| AdapterSource::of(&self.adapter));
        Ok(Inspection {
            request: serde_json::json!({
                "adapter": self.adapter,
                "adapter_source": adapter_source.as_str(),
                "model_id": model_id,
                "revision": revision,
                "source": self.base.source(),
                "dtype": values::dtype(&self.dtype),
                "hub_cache": self.huggingface_hub_cache,
                "json": self.json,
            }),
            hub_token: environment.hub_token(),
            python: Python::find(environment),
        })
    }
}
