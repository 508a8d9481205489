//! Settings of LoRAX and vLLM that do nothing here.
//!
//! A setting gets a notice if ignoring it changes nothing that a client can see. Any other stops the start.

use clap::builder::BoolishValueParser;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches};

use self::Flag::{Bool, Switch, Value, ValueBut, Values};
use super::{pasted, variable_name};
use crate::environment::Environment;

#[derive(Clone, Copy)]
pub enum Flag {
    Switch(&'static str),
    /// Takes `true` or `false`.
    Bool(&'static str),
    Value(&'static str),
    Values(&'static str),
    /// The second field has the values that ask for what we do anyway, and so pass without a word.
    ValueBut(&'static str, &'static [&'static str]),
}

pub struct Group {
    pub flags: &'static [Flag],
    pub reason: &'static str,
}

const NOTICED: &[Group] = &[
    Group {
        flags: &[
            Value("waiting-served-ratio"),
            Value("max-waiting-tokens"),
            Bool("eager-prefill"),
            Bool("chunked-prefill"),
            Switch("enable-chunked-prefill"),
        ],
        reason: "prompts are always split into chunks that share steps with running requests",
    },
    Group {
        flags: &[
            Switch("enable-lora"),
            Value("max-loras"),
            Value("max-lora-rank"),
            Value("max-active-adapters"),
            Value("adapter-cycle-time-s"),
            Value("adapter-memory-fraction"),
            Switch("fully-sharded-loras"),
        ],
        reason: "adapters of any rank and number share one pool with KV, and take turns fairly",
    },
    Group { flags: &[Value("max-cpu-loras")], reason: "`--host-cache-size` sets how much the host holds" },
    Group { flags: &[Value("memory-wiggle-room")], reason: "workspace is set aside before the pool is sized" },
    Group {
        flags: &[
            Switch("compile"),
            Value("compile-max-batch-size"),
            Value("compile-max-rank"),
            Value("compile-batch-size"),
            Value("max-seq-len-to-capture"),
        ],
        reason: "CUDA graphs are on unless `--eager` is given, for every rank and context length",
    },
    Group { flags: &[Switch("enable-prefix-caching")], reason: "the prefix cache is on by default" },
    Group { flags: &[Switch("enable-auto-tool-choice")], reason: "tool calls are always read" },
    Group {
        flags: &[Value("backend"), Switch("disable-custom-kernels"), Switch("disable-sgmv")],
        reason: "there is one set of kernels",
    },
    Group { flags: &[Value("validation-workers")], reason: "tokenising takes threads as it needs them" },
    Group { flags: &[Value("shard-uds-path")], reason: "sockets go in private temporary folders" },
    Group {
        flags: &[Value("master-addr"), Value("master-port")],
        reason: "shards find each other through a private file",
    },
    Group {
        flags: &[Value("speculation-max-batch-size")],
        reason: "drafts get shorter as the batch grows, down to none",
    },
    Group { flags: &[Switch("merge-adapter-weights")], reason: "`--adapter-id` is served like any other adapter" },
    Group { flags: &[Switch("trust-remote-code")], reason: "a model's own code is never run" },
    Group { flags: &[Value("predibase-api-token")], reason: "the `pbase` source is not supported" },
    Group {
        flags: &[Value("watermark-gamma"), Value("watermark-delta")],
        reason: "requests for a watermark are refused",
    },
];

const REFUSED: &[Group] = &[
    Group {
        flags: &[Value("embedding-dim")],
        reason: "an embedding has the model's width; remove it, and give `dimensions` in each request for fewer",
    },
    Group {
        flags: &[Switch("ngrok"), Value("ngrok-authtoken"), Value("ngrok-edge")],
        reason: "there is no built-in tunnel; remove it and run ngrok beside the server",
    },
];

pub const REFUSED_VARIABLES: &[(&str, &str)] = &[
    ("ROPE_SCALING", "rope scaling is read from the model's config.json; unset it and edit `rope_scaling` there"),
    ("ROPE_FACTOR", "rope scaling is read from the model's config.json; unset it and edit `rope_scaling` there"),
    ("REQUEST_LOGGER_URL", "requests are not reported to a logger; unset it"),
];

impl Flag {
    pub fn name(self) -> &'static str {
        match self {
            Switch(name) | Bool(name) | Value(name) | Values(name) | ValueBut(name, _) => name,
        }
    }

    fn arg(self) -> Arg {
        let arg = Arg::new(self.name()).long(self.name()).hide(true);
        match self {
            Switch(_) => arg.action(ArgAction::SetTrue),
            Bool(_) => arg.value_parser(BoolishValueParser::new()).num_args(0..=1).default_missing_value("true"),
            Value(_) | ValueBut(..) => arg.allow_negative_numbers(true),
            Values(_) => arg.num_args(1..),
        }
    }

    /// How the operator set it, unless they did not or asked for nothing. Never the value, which may be a key.
    fn given_as(self, matches: &ArgMatches) -> Option<String> {
        let name = self.name();
        let asks_for_something = match self {
            Switch(_) => matches.get_flag(name),
            Bool(_) | Value(_) | Values(_) => true,
            ValueBut(_, harmless) => !harmless.contains(&matches.get_one::<String>(name)?.to_lowercase().as_str()),
        };
        match matches.value_source(name).filter(|_| asks_for_something)? {
            ValueSource::EnvVariable => Some(format!("`--{name}` (from the variable {})", variable_name(name))),
            _ => Some(format!("`--{name}`")),
        }
    }
}

pub fn noticed() -> impl Iterator<Item = &'static Group> {
    NOTICED.iter().chain(pasted::NOTICED)
}

pub fn refused() -> impl Iterator<Item = &'static Group> {
    REFUSED.iter().chain(pasted::REFUSED)
}

fn flags_of(groups: impl Iterator<Item = &'static Group>) -> impl Iterator<Item = (Flag, &'static str)> {
    groups.flat_map(|group| group.flags.iter().map(|flag| (*flag, group.reason)))
}

pub fn args() -> impl Iterator<Item = Arg> {
    flags_of(noticed()).chain(flags_of(refused())).map(|(flag, _)| flag.arg())
}

/// The notices to log, or else every refusal at once, so that one edit fixes a deployment.
pub fn review(matches: &ArgMatches, environment: &Environment) -> Result<Vec<String>, String> {
    let flags = flags_of(refused())
        .filter_map(|(flag, reason)| Some(format!("{} is refused: {reason}", flag.given_as(matches)?)));
    let variables = REFUSED_VARIABLES
        .iter()
        .filter(|(name, _)| environment.get(name).is_some())
        .map(|(name, reason)| format!("the variable {name} is refused: {reason}"));
    let refusals: Vec<String> = flags.chain(variables).collect();
    if !refusals.is_empty() {
        return Err(refusals.join("\nerror: "));
    }
    let notice = |(flag, reason): (Flag, _)| Some(format!("{} has no effect: {reason}", flag.given_as(matches)?));
    Ok(flags_of(noticed()).filter_map(notice).collect())
}
