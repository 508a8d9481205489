//! The flags of `lorax-launcher run-batch`. It takes the server's too, for the server that it starts.

use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, Error, FromArgMatches};
use lorax_loadgen::Endpoint;

use super::{server_config, server_flags, usage_error, values};
use crate::batch::{Job, Server};
use crate::config::Log;
use crate::environment::Environment;

/// The server that a batch starts has an address and a key of its own.
const NOT_FOR_OWN_SERVER: [&str; 6] = ["hostname", "port", "api_key", "admin_key", "metrics_key", "keys_file"];

/// Runs an OpenAI batch file, and resumes where an earlier run stopped.
#[derive(Args)]
#[command(after_help = "\
Without --url it starts a private server, and takes that server's flags, such as --model and --lora-modules.
Exits with 0 once every line has a result, which may be an error.")]
struct BatchFlags {
    /// The requests: on each line, a JSON object with `custom_id`, `url` and `body`
    #[arg(long, short, value_name = "FILE")]
    input_file: PathBuf,
    /// Where the results go. Lines that already have a result there are not run again
    #[arg(long, short, value_name = "FILE")]
    output_file: PathBuf,
    /// The address of a running server. Give its key as --api-key or API_KEY [default: start one]
    #[arg(long)]
    url: Option<String>,
    /// Requests open at once
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    concurrency: u32,
    /// Stop if no line is answered for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 3600, value_parser = values::positive())]
    timeout: u32,
}

/// `server` has the server's flags.
pub fn command(server: Command) -> Command {
    BatchFlags::augment_args(server.mut_args(|arg| arg.hide(true)).next_help_heading(None))
}

pub fn job(matches: &ArgMatches, environment: &Environment) -> Result<Job, Error> {
    let BatchFlags { input_file, output_file, url, concurrency, timeout } = BatchFlags::from_arg_matches(matches)?;
    let (concurrency, timeout) = (concurrency as usize, Duration::from_secs(timeout.into()));
    let flags = server_flags("run-batch");
    let typed = flags
        .get_arguments()
        .filter(|arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine))
        .map(|arg| (arg.get_id().as_str(), format!("`--{}`", arg.get_long().unwrap_or_default())));
    let (server, log) = match url {
        Some(url) => {
            let unused = typed.filter(|(id, _)| !["api_key", "json_output"].contains(id));
            let unused: Vec<_> = unused.map(|(_, flag)| flag).collect();
            if !unused.is_empty() {
                let unused = unused.join(", ");
                return Err(usage_error(format!("with `--url` no server is started, so leave out {unused}")));
            }
            let key = matches.get_one::<String>("api_key").cloned().or_else(|| environment.text("VLLM_API_KEY"));
            let log = Log { json: matches.get_flag("json_output"), ..Log::default() };
            let endpoint = Endpoint::new(&url, key.as_deref().map(str::trim), timeout);
            (Server::Running(endpoint.map_err(|error| usage_error(format!("{error:#}")))?), log)
        }
        None => {
            let mut config = server_config(matches, environment)?;
            if config.download_only {
                return Err(usage_error("with `--download-only` no batch could run; leave it out".to_owned()));
            }
            config.notices.extend(typed.filter(|(id, _)| NOT_FOR_OWN_SERVER.contains(id)).map(|(_, flag)| {
                format!("{flag} has no effect: the batch's server is private. To use a running one, give `--url`")
            }));
            let log = config.log;
            (Server::Own(Box::new(config)), log)
        }
    };
    Ok(Job { input: input_file, output: output_file, concurrency, timeout, server, log })
}
