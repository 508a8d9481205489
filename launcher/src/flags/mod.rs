//! The command line and the environment, parsed once into a `Config`.
//!
//! Every flag that LoRAX or vLLM users bring is known here: `honoured` has those that work, and `inert` those that
//! get a notice or a refusal. None is dropped in silence. `spelling` takes other servers' names for ours.

mod access;
mod adapters;
mod base_model;
mod batch;
mod chat;
mod doctor;
mod honoured;
mod inert;
mod inspect;
mod lengths;
#[cfg(test)]
pub mod manual;
mod pasted;
mod sharding;
mod spelling;
mod task;
#[cfg(test)]
mod tests;
mod values;

use std::ffi::OsString;

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, Error, FromArgMatches};

use self::doctor::DoctorFlags;
use self::honoured::Flags;
use self::inspect::InspectFlags;
use crate::batch::Job;
use crate::config::Config;
use crate::doctor::Visit;
use crate::environment::Environment;
use crate::inspect::Inspection;

pub enum Invocation {
    Serve(Box<Config>),
    Batch(Box<Job>),
    Doctor(Box<Visit>),
    Inspect(Box<Inspection>),
    Bench(Box<lorax_loadgen::Args>),
}

const USAGE: &str = "\
lorax-launcher [OPTIONS]
       lorax-launcher serve <MODEL> [OPTIONS]
       lorax-launcher <COMMAND>";

const AFTER_HELP: &str = "\
Most flags can be set by the variable of their name: --model-id by MODEL_ID. --hostname's is LORAX_HOSTNAME.
LoRAX's other flags, and common ones of vLLM and SGLang, get a notice or a refusal. docs/flags.md lists them.";

pub fn parse(args: impl IntoIterator<Item = OsString>, environment: &Environment) -> Result<Invocation, Error> {
    let from_variable = |arg: Arg| match variable(&arg) {
        Some(name) if environment.get(&name).is_some() => arg.env(name).hide_env(true),
        _ => arg,
    };
    // They read the server's variables, to find the same model and folders. `JSON` is too common a name.
    let like_server = |it: Command| it.mut_args(|arg| if arg.get_id() == "json" { arg } else { from_variable(arg) });
    // A batch's own flags have no variables, since URL and TIMEOUT are common names too.
    let for_batch = |it: Command| it.mut_args(|arg| if arg.is_hide_set() { from_variable(arg) } else { arg });
    let mut command = command()
        .mut_args(from_variable)
        .mut_subcommand("run-batch", for_batch)
        .mut_subcommand("doctor", like_server)
        .mut_subcommand("inspect", like_server);
    command.build();
    let args = spelling::respell(args, &command).map_err(usage_error)?;
    let matches = command.try_get_matches_from(args).map_err(|error| blame_variable(error, environment))?;
    match matches.subcommand() {
        Some(("run-batch", matches)) => Ok(Invocation::Batch(Box::new(batch::job(matches, environment)?))),
        Some(("bench", matches)) => Ok(Invocation::Bench(Box::new(lorax_loadgen::Args::from_arg_matches(matches)?))),
        Some(("inspect", matches)) => {
            let inspection = InspectFlags::from_arg_matches(matches)?.into_inspection(environment);
            Ok(Invocation::Inspect(Box::new(inspection.map_err(usage_error)?)))
        }
        Some(("doctor", matches)) => {
            Ok(Invocation::Doctor(Box::new(DoctorFlags::from_arg_matches(matches)?.into_visit(environment))))
        }
        _ => Ok(Invocation::Serve(Box::new(server_config(&matches, environment)?))),
    }
}

fn server_config(matches: &ArgMatches, environment: &Environment) -> Result<Config, Error> {
    let notices = inert::review(matches, environment).map_err(usage_error)?;
    Flags::from_arg_matches(matches)?.into_config(environment, notices).map_err(usage_error)
}

fn server_flags(name: &'static str) -> Command {
    Flags::augment_args(Command::new(name)).args(inert::args()).mut_args(|arg| match arg.get_action() {
        // So that a switch's variable may be 1, yes or on.
        ArgAction::SetTrue => arg.value_parser(BoolishValueParser::new()),
        _ => arg,
    })
}

pub fn command() -> Command {
    server_flags("lorax-launcher")
        .override_usage(USAGE)
        .subcommand(batch::command(server_flags("run-batch")))
        .subcommand(DoctorFlags::augment_args(Command::new("doctor")))
        .subcommand(InspectFlags::augment_args(Command::new("inspect")))
        .subcommand(lorax_loadgen::Args::augment_args(Command::new("bench")))
        .args_conflicts_with_subcommands(true)
        .args_override_self(true)
        .disable_help_subcommand(true)
        .version(env!("CARGO_PKG_VERSION"))
        .after_help(AFTER_HELP)
        .max_term_width(120)
}

/// The environment variable that stands in for a flag.
fn variable(arg: &Arg) -> Option<String> {
    // Shells give ENV another meaning, and HF_TOKEN has its place among the Hub's variables. vLLM reads none of the rest.
    const WITHOUT: [&str; 7] = ["env", "hf-token", "chat-template", "convert", "runner", "task", "is-embedding"];
    arg.get_long().filter(|long| !WITHOUT.contains(long) && !pasted::has(long)).map(variable_name)
}

fn variable_name(long: &str) -> String {
    // Containers set HOSTNAME to their own name.
    if long == "hostname" { "LORAX_HOSTNAME".to_owned() } else { long.replace('-', "_").to_uppercase() }
}

/// clap names the flag, which puzzles someone who typed none and has a variable such as DEVICE set for other reasons.
fn blame_variable(error: Error, environment: &Environment) -> Error {
    let text = |kind| match error.get(kind) {
        Some(ContextValue::String(text)) => Some(text.as_str()),
        _ => None,
    };
    let long = text(ContextKind::InvalidArg).and_then(|usage| usage.strip_prefix("--")?.split(' ').next());
    let Some((name, value)) = long.map(variable_name).zip(text(ContextKind::InvalidValue)) else { return error };
    if environment.text(&name).as_deref() != Some(value) {
        return error;
    }
    let rendered = error.to_string();
    let cause = rendered.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    usage_error(format!("{cause}\nThe value is that of the environment variable {name}: change or unset it."))
}

fn usage_error(message: String) -> Error {
    Error::raw(ErrorKind::ValueValidation, message + "\n")
}
