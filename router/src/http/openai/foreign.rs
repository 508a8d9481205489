//! Other servers' fields that would change the output. `leftovers` refuses them.
//!
//! A row applies only where no parser has taken its field. So to honour a field, take it in the route's parser.
//! A field that only tunes another, as `mirostat_tau` does `mirostat`, needs no row.

use self::Ours::{Alias, Instead, Missing, MissingBeside};
use crate::http::schema::fields::Neutral::{self, Absent, AtMost, Bool, Empty, Number, Word};

/// What this server has for such a field. Of several names, the first that the route knows is suggested.
#[derive(Clone, Copy)]
pub enum Ours {
    /// The same setting. Front ends send it under every name that they know, so beside ours, theirs is ignored.
    Alias(&'static [&'static str]),
    /// Another way to ask for it.
    Instead(&'static [&'static str]),
    Missing,
    /// Nothing, but theirs matters only when this field of ours is given.
    MissingBeside(&'static str),
}

const MAX_TOKENS: Ours = Alias(&["max_completion_tokens", "max_tokens", "max_output_tokens"]);
const REPETITION_PENALTY: Ours = Alias(&["repetition_penalty"]);
const LOGPROBS: Ours = Alias(&["top_logprobs", "logprobs"]);
const JSON: Ours = Instead(&["response_format"]);
const REGEX: Ours = Instead(&["structured_outputs.regex"]);
const GRAMMAR: Ours = Instead(&["structured_outputs.grammar", "response_format"]);
const THINKING: Ours = Instead(&["chat_template_kwargs.enable_thinking"]);
const THINKING_BUDGET: Ours = Instead(&["thinking_token_budget"]);
const BIAS: Ours = Instead(&["logit_bias"]);

/// Each field's name, its value that asks for nothing, and what we have for it.
pub const FOREIGN: &[(&str, Neutral, Ours)] = &[
    // OpenAI, on its other routes.
    ("max_completion_tokens", Absent, MAX_TOKENS),
    ("max_output_tokens", Absent, MAX_TOKENS),
    ("max_tokens", Absent, MAX_TOKENS),
    ("top_logprobs", Number(0.0), LOGPROBS),
    ("tools", Empty, Missing),
    ("suffix", Empty, Missing),
    ("instructions", Empty, Instead(&["system", "messages"])),
    ("reasoning", Empty, Instead(&["reasoning_effort"])),
    ("verbosity", Word("medium"), Missing),
    ("previous_response_id", Absent, Instead(&["messages"])),
    // Anthropic, Google and Mistral.
    ("system", Empty, Instead(&["instructions", "messages"])),
    ("stop_sequences", Empty, Alias(&["stop"])),
    ("thinking", Absent, THINKING),
    ("thinking_budget", Absent, THINKING_BUDGET),
    ("candidate_count", Number(1.0), Alias(&["n"])),
    ("response_schema", Absent, JSON),
    ("response_mime_type", Word("text/plain"), JSON),
    ("random_seed", Absent, Alias(&["seed"])),
    // LoRAX and TGI.
    ("apply_chat_template", Bool(false), Missing),
    ("decoder_input_details", Bool(false), Alias(&["echo"])),
    ("do_sample", Bool(true), Alias(&["temperature"])),
    ("grammar", Empty, GRAMMAR),
    ("max_new_tokens", Absent, MAX_TOKENS),
    ("merged_adapters", Absent, Missing),
    ("return_full_text", Bool(false), Alias(&["echo"])),
    ("return_k_alternatives", Number(0.0), LOGPROBS),
    ("top_n_tokens", Number(0.0), LOGPROBS),
    ("truncate", Absent, Alias(&["truncate_prompt_tokens"])),
    ("watermark", Bool(false), Missing),
    // vLLM.
    ("allowed_token_ids", Absent, Missing),
    ("guided_whitespace_pattern", Absent, Missing),
    ("include_reasoning", Bool(true), Missing),
    ("length_penalty", Number(1.0), Missing),
    ("logits_processors", Empty, Missing),
    ("logprob_token_ids", Empty, Missing),
    ("prompt_embeds", Absent, Missing),
    ("prompt_logprobs", Absent, Missing),
    ("repetition_detection", Absent, Missing),
    ("split_special_tokens", Bool(false), Missing),
    ("structural_tag", Absent, Missing),
    ("thinking_token_budget", Absent, Missing),
    ("truncation_side", Word("left"), Missing),
    ("use_beam_search", Bool(false), Missing),
    ("vllm_xargs", Empty, Missing),
    // SGLang.
    ("custom_logit_processor", Empty, Missing),
    ("ebnf", Empty, GRAMMAR),
    ("enable_thinking", Absent, THINKING),
    ("input_ids", Absent, Instead(&["prompt"])),
    ("json_schema", Absent, JSON),
    ("min_new_tokens", Number(0.0), Alias(&["min_tokens"])),
    ("no_stop_trim", Bool(false), Alias(&["include_stop_str_in_output"])),
    ("regex", Empty, REGEX),
    ("return_hidden_states", Bool(false), Missing),
    ("return_logprob", Bool(false), Alias(&["logprobs"])),
    ("sampling_seed", Absent, Alias(&["seed"])),
    ("stop_regex", Empty, Missing),
    ("top_logprobs_num", Number(0.0), LOGPROBS),
    // llama.cpp, and the servers built on it.
    ("adaptive_target", AtMost(0.0), Missing),
    ("add_bos_token", Bool(true), Alias(&["add_special_tokens"])),
    ("ban_eos_token", Bool(false), Alias(&["ignore_eos"])),
    ("banned_strings", Empty, Instead(&["bad_words"])),
    ("dry_multiplier", Number(0.0), Missing),
    ("dynatemp_range", Number(0.0), Missing),
    ("min_keep", AtMost(1.0), Missing),
    ("mirostat", Number(0.0), Missing),
    ("mirostat_mode", Number(0.0), Missing),
    ("n_cmpl", Number(1.0), Alias(&["n"])),
    ("n_indent", Number(0.0), Missing),
    ("n_predict", Number(-1.0), MAX_TOKENS),
    ("n_probs", Number(0.0), LOGPROBS),
    ("post_sampling_probs", Bool(false), Missing),
    ("reasoning_budget", Number(-1.0), THINKING_BUDGET),
    ("rep_pen", Number(1.0), REPETITION_PENALTY),
    ("repeat_last_n", Number(-1.0), MissingBeside("repetition_penalty")),
    ("repeat_penalty", Number(1.0), REPETITION_PENALTY),
    ("samplers", Empty, Missing),
    ("smoothing_factor", Number(0.0), Missing),
    ("stopping_strings", Empty, Alias(&["stop"])),
    ("temp", Absent, Alias(&["temperature"])),
    ("tfs", Number(1.0), Missing),
    ("tfs_z", Number(1.0), Missing),
    ("top_a", Number(0.0), Missing),
    ("top_n_sigma", AtMost(0.0), Missing),
    ("typical", Number(1.0), Alias(&["typical_p"])),
    ("xtc_probability", Number(0.0), Missing),
    // Ollama.
    ("format", Empty, JSON),
    ("images", Empty, Missing),
    ("num_predict", AtMost(-1.0), MAX_TOKENS),
    ("template", Empty, Missing),
    ("think", Absent, THINKING),
    // transformers.
    ("bad_words_ids", Empty, BIAS),
    ("begin_suppress_tokens", Empty, Missing),
    ("constraints", Empty, Missing),
    ("diversity_penalty", Number(0.0), Missing),
    ("dola_layers", Absent, Missing),
    ("encoder_no_repeat_ngram_size", Number(0.0), Missing),
    ("encoder_repetition_penalty", Number(1.0), Missing),
    ("eos_token_id", Empty, Alias(&["stop_token_ids"])),
    ("epsilon_cutoff", Number(0.0), Missing),
    ("eta_cutoff", Number(0.0), Missing),
    ("exponential_decay_length_penalty", Absent, Missing),
    ("force_words_ids", Empty, Missing),
    ("forced_bos_token_id", Absent, Missing),
    ("forced_eos_token_id", Absent, Missing),
    ("guidance_scale", Number(1.0), Missing),
    ("max_length", Absent, MAX_TOKENS),
    ("max_time", Absent, Missing),
    ("min_length", Number(0.0), Alias(&["min_tokens"])),
    ("no_repeat_ngram_size", Number(0.0), Missing),
    ("num_beam_groups", Number(1.0), Missing),
    ("num_beams", Number(1.0), Missing),
    ("num_return_sequences", Number(1.0), Alias(&["n"])),
    ("penalty_alpha", Number(0.0), Missing),
    ("sequence_bias", Empty, BIAS),
    ("stop_strings", Empty, Alias(&["stop"])),
    ("suppress_tokens", Empty, BIAS),
    ("token_healing", Bool(false), Missing),
    ("top_h", Absent, Missing),
    ("watermarking_config", Absent, Missing),
];

/// Objects in which other servers take their settings, and in which an adapter may be named.
pub const WRAPPERS: &[&str] = &["extra_body", "generation_config", "options", "parameters", "sampling_params"];
