//! Writes docs/flags.md from the flags themselves.

use std::fmt::Write;

use clap::{Arg, Command};

use super::inert::{Flag, Group, REFUSED_VARIABLES, noticed, refused};
use super::spelling::SPELLINGS;
use super::{command, variable};

const INTRODUCTION: &str = "\
# Flags

<!-- Generated from launcher/src/flags by `make docs`. -->

A flag can also be set by the environment variable of its name: `--model-id` by `MODEL_ID`. The flag wins, and an
empty variable counts as unset, except that an empty key, `KEYS_FILE` or `ALLOWED_ADAPTER_SOURCES` stops the start.
A flag's second spelling is vLLM's, and has no variable. Sizes read like `512MiB`
(powers of 1,024) or `4GB` (powers of 1,000).

On SIGTERM or SIGINT the server stops taking requests, gives running ones 90 seconds and exits with status 0. A second
signal ends them at once. Bad flags give status 2, and any other failure status 1.
";

const OTHER_SPELLINGS: &str = "
## Other spellings

`lorax-launcher serve MODEL` is `lorax-launcher --model-id MODEL`. A flag's name may have underscores for its dashes.
A number of tokens may be `8k` (8,000), `8K` (8,192), or `auto` for the default.

| vLLM's or SGLang's | Means |
|---|---|
";

const VARIABLES: &str = "
## Other variables

| Variable | Meaning |
|---|---|
| `HF_API_TOKEN`, `HUGGING_FACE_HUB_TOKEN`, `HF_TOKEN` | The Hub token for the model and for adapters named in flags. \
The first that is set wins |
| `LORAX_HOSTNAME` | Stands in for `--hostname`, since containers give `HOSTNAME` another meaning |
| `LORAX_USE_GLOBAL_HF_TOKEN` | `1` lends that token to requests that bring none |
| `HF_HUB_OFFLINE` | `1` uses only what the Hub cache holds. huggingface_hub's other variables apply too |
| `AWS_*`, `S3_ENDPOINT_URL`, `R2_ACCOUNT_ID`, `PREDIBASE_MODEL_BUCKET`, `GOOGLE_*` | How buckets are reached: \
see [sources.md](sources.md#buckets) |
| `CUDA_VISIBLE_DEVICES` | The GPUs to use. Without `--num-shard`, the model is split over all that it lists |
| `NVIDIA_VISIBLE_DEVICES` | A container's GPUs. They are counted in the same way where `CUDA_VISIBLE_DEVICES` is not set |
| `OTEL_*` | OpenTelemetry's settings for `--otlp-endpoint`: see [metrics.md](metrics.md#traces) |
| `LOG_LEVEL` | `error`, `warn`, `info` (the default), `debug` or `trace` |
| `LORAX_PYTHON` | The Python that has `lorax_server`. By default, `python3` beside `lorax-launcher`, else on `PATH` |
";

pub fn render() -> String {
    let mut command = command();
    command.build();
    let mut page = INTRODUCTION.to_owned();
    let mut heading = None;
    for arg in documented(&command).filter(|arg| arg.get_help_heading().is_some()) {
        if heading != arg.get_help_heading() {
            heading = arg.get_help_heading();
            write!(page, "\n## {}\n\n| Flag | Meaning | Default |\n|---|---|---|\n", heading.unwrap()).unwrap();
        }
        page += &row(arg, variable(arg).is_none());
    }
    page += OTHER_SPELLINGS;
    page.extend(SPELLINGS.iter().map(|(theirs, ours)| format!("| `{theirs}` | `{ours}` |\n")));
    page += VARIABLES;
    page += &groups("Accepted with a notice", "These have no effect, and the log says so.", noticed());
    page +=
        &groups("Refused", "These stop the start, since ignoring them would not give what was asked for.", refused());
    for (name, reason) in REFUSED_VARIABLES {
        writeln!(page, "| `{name}` (a variable) | {reason} |").unwrap();
    }

    for subcommand in command.get_subcommands() {
        let name = subcommand.get_name();
        write!(page, "\n## `lorax-launcher {name}`\n\n{}.\n\n", subcommand.get_about().unwrap()).unwrap();
        page += "| Flag | Meaning | Default |\n|---|---|---|\n";
        page.extend(documented(subcommand).map(|arg| row(arg, false)));
    }
    page
}

fn documented(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| !arg.is_hide_set() && arg.get_id() != "help")
}

fn row(arg: &Arg, lacks_variable: bool) -> String {
    let takes_value = arg.get_action().takes_values();
    let mut names = format!("`{arg}`");
    names.extend(arg.get_short().map(|short| format!(", `-{short}`")));
    names.extend(arg.get_visible_aliases().into_iter().flatten().map(|alias| format!(", `--{alias}`")));

    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let (meaning, mut default) = match help.split_once(" [default: ") {
        Some((meaning, default)) => (meaning.to_owned(), default.trim_end_matches(']').to_owned()),
        None => (help, String::new()),
    };
    let mut sentences = vec![meaning];
    if takes_value {
        default.extend(arg.get_default_values().iter().map(|value| format!("`{}`", value.display())));
        let shown = arg.get_possible_values().into_iter().filter(|value| !value.is_hide_set());
        let choices: Vec<_> = shown.map(|value| format!("`{}`", value.get_name())).collect();
        if !choices.is_empty() && !arg.is_hide_possible_values_set() {
            sentences.push(format!("One of {}", choices.join(", ")));
        }
    }
    sentences.extend(arg.get_env().map(|name| format!("Also set by `{}`", name.display())));
    sentences.extend(lacks_variable.then(|| "It has no variable".to_owned()));
    format!("| {names} | {} | {default} |\n", sentences.join(". ").replace('|', r"\|"))
}

fn groups(title: &str, introduction: &str, groups: impl Iterator<Item = &'static Group>) -> String {
    let mut table = format!("\n## {title}\n\n{introduction}\n\n| Flags | Why |\n|---|---|\n");
    for group in groups {
        let describe = |flag: &Flag| match flag {
            Flag::ValueBut(name, harmless) => format!("`--{name}` (unless `{}`)", harmless.join("` or `")),
            _ => format!("`--{}`", flag.name()),
        };
        let names: Vec<_> = group.flags.iter().map(describe).collect();
        writeln!(table, "| {} | {} |", names.join(", "), group.reason).unwrap();
    }
    table
}
