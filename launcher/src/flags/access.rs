//! The flags that say who may call the server and change its adapters.

use std::path::PathBuf;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser as NonEmpty};
use clap::{ArgAction, Args};
use lorax_router::{Cors, CorsFlags, Keys, Secret, Settings};

use super::values;
use crate::environment::Environment;

#[derive(Args)]
pub struct Access {
    /// The bearer key that every route needs, but for probes, metrics and static pages. Several may be given.
    /// VLLM_API_KEY is read too
    #[arg(long, value_name = "KEY", num_args = 1..)]
    api_key: Vec<String>,
    /// The bearer key that changes adapters and lists private ones. It also works as an API key [default: updates
    /// need the API key]
    #[arg(long, value_name = "KEY")]
    admin_key: Option<String>,
    /// Let requests push, load and delete adapters. VLLM_ALLOW_RUNTIME_LORA_UPDATING is read too
    #[arg(long)]
    allow_adapter_updates: bool,
    /// Where pushed and loaded adapters are kept. Replicas of one model may share it [default: with
    /// --allow-adapter-updates, a folder for the model under lorax in XDG_STATE_HOME or ~/.local/state]
    #[arg(long, value_name = "DIR", value_parser = NonEmpty::new())]
    state_dir: Option<String>,
    /// The largest body of a push
    #[arg(long, value_name = "SIZE", default_value = "16GiB", value_parser = values::size)]
    max_upload_size: u64,
    /// An origin whose pages may call the server; repeat it or use commas for more [default: any]
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    cors_allow_origin: Vec<String>,
    /// A method that such pages may use [default: GET, POST]
    #[arg(long, value_name = "METHOD", value_delimiter = ',')]
    cors_allow_method: Vec<String>,
    /// A header that they may send [default: content-type, authorization]
    #[arg(long, value_name = "HEADER", value_delimiter = ',')]
    cors_allow_header: Vec<String>,
    /// A header of the answer that they may read
    #[arg(long, value_name = "HEADER", value_delimiter = ',')]
    cors_expose_header: Vec<String>,
    /// Let them send cookies. It needs --cors-allow-origin
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(default_value = "false", num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    cors_allow_credentials: bool,
}

impl Access {
    /// Fills in its part of `settings`.
    pub fn apply(
        self,
        settings: Settings,
        environment: &Environment,
        notices: &mut Vec<String>,
    ) -> Result<Settings, String> {
        // A deployment that comes from vLLM must not lose its key in silence.
        let api_keys =
            if self.api_key.is_empty() { Vec::from_iter(environment.text("VLLM_API_KEY")) } else { self.api_key };
        let keys = Keys {
            api: api_keys.iter().map(|text| key("api-key", text)).collect::<Result<_, _>>()?,
            admin: self.admin_key.map(|text| key("admin-key", &text)).transpose()?,
        };
        let allow_adapter_updates =
            self.allow_adapter_updates || environment.is_true("VLLM_ALLOW_RUNTIME_LORA_UPDATING");
        let state_dir = match self.state_dir.map(PathBuf::from) {
            None if allow_adapter_updates => Some(default_state_dir(&settings.model_id, environment)?),
            given => given,
        };
        match (&state_dir, allow_adapter_updates) {
            (_, true) if keys.api.is_empty() && keys.admin.is_none() => {
                notices.push("Anyone who can reach the server can change its adapters; set `--admin-key`".to_owned());
            }
            (Some(folder), false) if !folder.is_dir() => {
                notices.push("`--state-dir` does not exist, and only `--allow-adapter-updates` creates it".to_owned());
            }
            _ => {}
        }
        let cors = Cors::new(&CorsFlags {
            origins: self.cors_allow_origin,
            methods: self.cors_allow_method,
            headers: self.cors_allow_header,
            exposed_headers: self.cors_expose_header,
            credentials: self.cors_allow_credentials,
        })?;
        Ok(Settings {
            keys,
            allow_adapter_updates,
            state_dir,
            max_upload_bytes: self.max_upload_size,
            cors,
            ..settings
        })
    }
}

/// Not a value parser, since clap would print a value that it refuses.
fn key(flag: &str, text: &str) -> Result<Secret, String> {
    // A key that was put in a Secret with `echo` ends in a newline.
    let key = text.trim();
    if key.is_empty() || !key.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
        return Err(format!(
            "`--{flag}` is empty, or cannot be sent in a header; give printable ASCII, or leave it out"
        ));
    }
    Ok(Secret::new(key))
}

/// One for each model, since an adapter means nothing to another.
fn default_state_dir(model_id: &str, environment: &Environment) -> Result<PathBuf, String> {
    let states = environment.own_folder("XDG_STATE_HOME", ".local/state");
    let states = states.ok_or("there is no home folder to keep pushed adapters in; set `--state-dir`")?;
    let folder = std::fs::canonicalize(model_id).ok().filter(|path| path.is_dir());
    let model = folder.map_or_else(|| model_id.to_owned(), |path| path.display().to_string());
    Ok(states.join(format!("model--{}", model.trim_matches('/').replace('/', "--"))))
}
