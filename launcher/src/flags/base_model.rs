//! The flags that name the base model, for the server and for `inspect`.

use std::path::Path;

use clap::Args;
use clap::builder::NonEmptyStringValueParser as NonEmpty;
use lorax_router::AdapterSource;

use super::values;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Args)]
pub struct BaseModel {
    /// The base model: a Hub id, `id@revision`, a folder, or a folder in a bucket (`s3://`, `gs://`)
    #[arg(long, visible_alias = "model", value_name = "MODEL", value_parser = values::model_id)]
    #[arg(default_value = DEFAULT_MODEL)]
    model_id: String,
    /// The model's branch, tag or commit on the Hub
    #[arg(long, value_parser = NonEmpty::new())]
    revision: Option<String>,
    /// Where the model is, if --model-id is neither a path nor a URL
    #[arg(long, default_value = "hub", value_parser = ["hub", "s3"], ignore_case = true)]
    source: String,
}

impl BaseModel {
    pub fn source(&self) -> String {
        self.source.to_lowercase()
    }

    pub fn id_and_revision(&self) -> Result<(String, Option<String>), String> {
        // A folder's name may hold an @, and a Hub id never does.
        let on_hub = AdapterSource::of(&self.model_id) == AdapterSource::Hub && self.source() == "hub";
        let is_path = !on_hub || Path::new(&self.model_id).is_dir();
        match (self.model_id.split_once('@').filter(|_| !is_path), &self.revision) {
            (None, revision) => Ok((self.model_id.clone(), revision.clone())),
            (Some((_, "")), _) => Err("`--model-id` ends in @; add a revision after it, or remove it".to_owned()),
            (Some((id, revision)), None) => Ok((id.to_owned(), Some(revision.to_owned()))),
            (Some(_), Some(_)) => {
                Err("both `--model-id` (after the @) and `--revision` give a revision; keep one".into())
            }
        }
    }
}
