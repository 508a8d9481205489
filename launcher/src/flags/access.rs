//! The flags that say who may call the server and change its adapters.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser as NonEmpty};
use clap::{ArgAction, Args};
use lorax_router::{Cors, CorsFlags, KeyFlags, Keys, Secret, Settings};

use super::values;
use crate::config::Address;
use crate::environment::Environment;

#[derive(Args)]
pub struct Access {
    /// The key that every route needs, but for probes and static pages. Several may be given, and they share their
    /// adapters. VLLM_API_KEY is read too
    #[arg(long, value_name = "KEY", num_args = 1..)]
    api_key: Vec<String>,
    /// The key that changes adapters, lists private ones and reads each tenant's metrics. It also works as an API key [default: updates
    /// need the API key]
    #[arg(long, value_name = "KEY")]
    admin_key: Option<String>,
    /// A TOML file of tenants, each with its key, its adapters and its limit. It is reread when it changes
    #[arg(long, value_name = "FILE", value_parser = NonEmpty::new())]
    keys_file: Option<String>,
    /// A key for scrapers, which reads all of /metrics and nothing else
    #[arg(long, value_name = "KEY")]
    metrics_key: Option<String>,
    /// Let requests push, load and delete adapters. Beyond loopback it needs a key. VLLM_ALLOW_RUNTIME_LORA_UPDATING is read too
    #[arg(long)]
    allow_adapter_updates: bool,
    /// Where pushed and loaded adapters are kept. Replicas of one model may share it [default: with
    /// --allow-adapter-updates, a folder for the model under lorax in XDG_STATE_HOME or ~/.local/state]
    #[arg(long, value_name = "DIR", value_parser = NonEmpty::new())]
    state_dir: Option<String>,
    /// The largest body of a push
    #[arg(long, value_name = "SIZE", default_value = "16GiB", value_parser = values::size)]
    max_upload_size: u64,
    /// A name by which requests without a key may reach the server, besides localhost and IP addresses; repeat it or
    /// use commas for more. `*` is any [default: none for a server on loopback that needs no key, and otherwise any]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = values::host_name)]
    allowed_host: Vec<String>,
    /// An origin whose pages may call the server; repeat it or use commas for more. `*` is any [default: none]
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    cors_allow_origin: Vec<String>,
    /// A method that such pages may use [default: GET, POST]
    #[arg(long, value_name = "METHOD", value_delimiter = ',')]
    cors_allow_method: Vec<String>,
    /// A header that they may send [default: content-type, authorization, x-api-key]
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
        address: &Address,
        environment: &Environment,
        notices: &mut Vec<String>,
    ) -> Result<Settings, String> {
        let keys = self.keys(environment)?;
        let allow_adapter_updates =
            self.allow_adapter_updates || environment.is_true("VLLM_ALLOW_RUNTIME_LORA_UPDATING");
        let state_dir = match self.state_dir.map(PathBuf::from) {
            None if allow_adapter_updates => Some(default_state_dir(&settings.model_id, environment)?),
            given => given,
        };
        match (&state_dir, allow_adapter_updates) {
            (_, true) if !keys.guard_updates() && !address.is_loopback => {
                return Err(format!(
                    "with `--allow-adapter-updates` on {}, anyone who can reach the server could replace or delete its \
                     adapters; set `--admin-key`, or listen on 127.0.0.1",
                    address.hostname
                ));
            }
            (_, true) if !keys.guard_updates() => {
                notices.push("Any program on this machine can change the adapters; set `--admin-key`".to_owned());
            }
            (Some(folder), false) if !folder.is_dir() => {
                notices.push("`--state-dir` does not exist, and only `--allow-adapter-updates` creates it".to_owned());
            }
            _ => {}
        }
        let cors_lists = [&self.cors_allow_method, &self.cors_allow_header, &self.cors_expose_header];
        if self.cors_allow_origin.is_empty() && cors_lists.iter().any(|list| !list.is_empty()) {
            notices.push("The `--cors-*` flags have no effect without `--cors-allow-origin`".to_owned());
        }
        let checks_hosts = !self.allowed_host.is_empty() || (address.is_loopback && !keys.are_required());
        let allowed_hosts = (checks_hosts && !self.allowed_host.iter().any(|name| name == "*")).then(|| {
            let own = values::host_name(&address.hostname).ok().filter(|name| name.parse::<IpAddr>().is_err());
            self.allowed_host.into_iter().chain(own).collect()
        });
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
            allowed_hosts,
            ..settings
        })
    }

    fn keys(&self, environment: &Environment) -> Result<Keys, String> {
        // A deployment that comes from vLLM must not lose its key in silence.
        let api = match &self.api_key[..] {
            [] => Vec::from_iter(environment.text("VLLM_API_KEY")),
            given => given.to_vec(),
        };
        for (variable, is_given) in [
            ("API_KEY", !api.is_empty()),
            ("VLLM_API_KEY", !api.is_empty()),
            ("ADMIN_KEY", self.admin_key.is_some()),
            ("METRICS_KEY", self.metrics_key.is_some()),
            ("KEYS_FILE", self.keys_file.is_some()),
        ] {
            environment.refuse_empty(variable, is_given)?;
        }
        Keys::new(KeyFlags {
            api: api.iter().map(|text| key("api-key", text)).collect::<Result<_, _>>()?,
            admin: self.admin_key.as_ref().map(|text| key("admin-key", text)).transpose()?,
            metrics: self.metrics_key.as_ref().map(|text| key("metrics-key", text)).transpose()?,
            file: self.keys_file.as_ref().map(PathBuf::from),
        })
    }
}

/// Not a value parser, since clap would print a value that it refuses.
fn key(flag: &str, text: &str) -> Result<Secret, String> {
    Secret::key(text).ok_or_else(|| {
        format!("`--{flag}` is empty, or cannot be sent in a header; give printable ASCII, or leave it out")
    })
}

/// One for each model, since an adapter means nothing to another.
fn default_state_dir(model_id: &str, environment: &Environment) -> Result<PathBuf, String> {
    let states = environment.own_folder("XDG_STATE_HOME", ".local/state");
    let states = states.ok_or("there is no home folder to keep pushed adapters in; set `--state-dir`")?;
    let folder = std::fs::canonicalize(model_id).ok().filter(|path| path.is_dir());
    let model = folder.map_or_else(|| model_id.to_owned(), |path| path.display().to_string());
    Ok(states.join(format!("model--{}", model.trim_matches('/').replace('/', "--"))))
}
