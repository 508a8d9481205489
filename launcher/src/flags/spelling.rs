//! Rewrites a command line of vLLM's, TRL's or SGLang's in our spelling, before clap reads it.
//!
//! Unknown flags are reported here, since clap stops at the first, and suggests flags that mean something else.

use std::ffi::OsString;

use clap::{Arg, Command};

/// Their flag, and ours.
pub const SPELLINGS: &[(&str, &str)] = &[
    ("-tp", "--num-shard"),
    ("--tp", "--num-shard"),
    ("--tp-size", "--num-shard"),
    ("-pp", "--pipeline-parallel-size"),
    ("--pp-size", "--pipeline-parallel-size"),
    ("-dp", "--data-parallel-size"),
    ("--dp", "--data-parallel-size"),
    ("--dp-size", "--data-parallel-size"),
    ("-q", "--quantize"),
    ("--model-path", "--model-id"),
    ("--context-length", "--max-total-tokens"),
    ("--max-running-requests", "--max-num-seqs"),
    ("--chunked-prefill-size", "--max-batch-prefill-tokens"),
    ("--mem-fraction-static", "--cuda-memory-fraction"),
    ("--disable-cuda-graph", "--eager"),
    ("--disable-radix-cache", "--prefix-caching=false"),
    ("--no-enable-prefix-caching", "--prefix-caching=false"),
];

/// `command` must be built. The first of `args` is the program.
pub fn respell(args: impl IntoIterator<Item = OsString>, command: &Command) -> Result<Vec<OsString>, String> {
    let mut args = args.into_iter().peekable();
    let mut line = Vec::from_iter(args.next());
    let is_serve = args.next_if(|word| word == "serve").is_some();
    let subcommand = args.peek().filter(|_| !is_serve).and_then(|word| command.find_subcommand(word));
    line.extend(subcommand.and_then(|_| args.next()));
    let command = subcommand.unwrap_or(command);

    let (mut unknown, mut models, mut values_left) = (Vec::new(), 0, 0);
    while let Some(word) = args.next() {
        if word == "--" {
            line.extend([word].into_iter().chain(args));
            break;
        }
        let Some(typed) = word.to_str().filter(|word| is_flag(word)) else {
            if values_left == 0 && is_serve {
                models += 1;
                line.push("--model-id".into());
            }
            values_left = usize::saturating_sub(values_left, 1);
            line.push(word);
            continue;
        };
        let (name, value) = typed.split_at(typed.find('=').unwrap_or(typed.len()));
        let dashed = if name.starts_with("--") { name.replace('_', "-") } else { name.to_owned() };
        let ours = SPELLINGS.iter().find(|(theirs, _)| *theirs == dashed).map_or(&*dashed, |(_, ours)| ours);
        let ours = format!("{ours}{value}");
        let Some((arg, has_value)) = find(command, &ours) else {
            // Never its value, which may be a key.
            unknown.push(describe(name, &dashed, command));
            values_left = usize::MAX;
            continue;
        };
        models += usize::from(arg.get_id() == "model_id");
        values_left = arg.get_num_args().filter(|_| !has_value).map_or(0, |range| range.max_values());
        line.push(ours.into());
    }

    if !unknown.is_empty() {
        let flags = if unknown.len() == 1 { "flag" } else { "flags" };
        return Err(format!("unknown {flags}: {}\n`--help` and docs/flags.md list the flags.", unknown.join(", ")));
    }
    if is_serve && models > 1 {
        return Err("`serve` takes one model, and was given more; keep one, and put each value after its flag".into());
    }
    match line.get(1).and_then(|word| word.to_str()) {
        Some(word) if subcommand.is_none() && !is_flag(word) && word.contains('/') => {
            Err(format!("`{word}` is no command; to serve that model, write `lorax-launcher serve {word}`"))
        }
        _ => Ok(line),
    }
}

/// `-` and `-1` are values.
fn is_flag(word: &str) -> bool {
    word.strip_prefix('-').is_some_and(|rest| rest.starts_with(|first: char| first == '-' || first.is_alphabetic()))
}

fn long_names(arg: &Arg) -> impl Iterator<Item = &str> {
    arg.get_long().into_iter().chain(arg.get_all_aliases().into_iter().flatten())
}

/// The flag, and whether the word holds its value too.
fn find<'a>(command: &'a Command, word: &str) -> Option<(&'a Arg, bool)> {
    let mut args = command.get_arguments();
    if let Some(long) = word.strip_prefix("--") {
        let name = long.split('=').next()?;
        return Some((args.find(|arg| long_names(arg).any(|known| known == name))?, name != long));
    }
    let mut letters = word.chars().skip(1);
    let (short, rest) = (letters.next(), letters.collect::<String>());
    // vLLM's `-ep` and `-pcp` are flags of their own, and not ours with a value.
    let is_theirs = (1..=2).contains(&rest.len()) && rest.bytes().all(|byte| byte.is_ascii_lowercase());
    Some((args.find(|arg| arg.get_short() == short && !is_theirs)?, !rest.is_empty()))
}

/// Suggests a flag only for what is surely a slip of the fingers.
fn describe(typed: &str, dashed: &str, command: &Command) -> String {
    let name = dashed.trim_start_matches('-').to_lowercase();
    let allowed = match name.len() {
        ..4 => 0,
        4..12 => 1,
        _ => 2,
    };
    let known = command.get_arguments().flat_map(long_names).map(|known| (strsim::osa_distance(&name, known), known));
    match known.min().filter(|(distance, _)| *distance <= allowed) {
        Some((_, known)) => format!("`{typed}` (did you mean `--{known}`?)"),
        None => format!("`{typed}`"),
    }
}
