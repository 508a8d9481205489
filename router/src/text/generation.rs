//! `generation_config.json`: the end tokens, the suppressed ones, and the sampling defaults of `/v1`.
//!
//! People edit this file by hand, so `1.0` and `"1"` are read as 1. A value that cannot be read is an error, since
//! dropping it would change every answer.

use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub struct GenerationConfig {
    pub end_tokens: Vec<u32>,
    pub suppressed: Option<Vec<u32>>,
    pub defaults: GenerationDefaults,
}

/// For the fields that a `/v1` request leaves out.
#[derive(Clone, Copy, Debug, Default)]
pub struct GenerationDefaults {
    pub temperature: Option<f64>,
    pub top_k: Option<u64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
}

impl GenerationConfig {
    /// The error names the field.
    pub fn parse(fields: &Map<String, Value>) -> Result<Self, String> {
        let within = |name, expected, fits: fn(f64) -> bool| {
            read(fields, name, expected, |value| number(value).filter(|&number| fits(number)))
        };
        let share = |name| within(name, "a number from 0 to 1", |it| (0.0..=1.0).contains(&it));
        let penalty = |name| within(name, "a number from -2 to 2", |it| it.abs() <= 2.0);
        let temperature = within("temperature", "a number of at least 0", |it| it >= 0.0)?;
        let top_k = within("top_k", "a whole number of at least -1", |it| it.fract() == 0.0 && it >= -1.0)?;
        let is_greedy = read(fields, "do_sample", "true or false", flag)? == Some(false);
        let defaults = GenerationDefaults {
            temperature: if is_greedy { Some(0.0) } else { temperature },
            top_k: top_k.map(|top_k| top_k.max(0.0) as u64),
            top_p: share("top_p")?,
            min_p: share("min_p")?,
            typical_p: share("typical_p")?,
            repetition_penalty: within("repetition_penalty", "a number above 0", |it| it > 0.0)?,
            frequency_penalty: penalty("frequency_penalty")?,
            presence_penalty: penalty("presence_penalty")?,
        };
        let ids = |name| read(fields, name, "a token id or a list of them", token_ids);
        Ok(Self { end_tokens: ids("eos_token_id")?.unwrap_or_default(), suppressed: ids("suppress_tokens")?, defaults })
    }
}

fn read<T>(
    fields: &Map<String, Value>,
    name: &str,
    expected: &str,
    parse: impl Fn(&Value) -> Option<T>,
) -> Result<Option<T>, String> {
    let value = fields.get(name).filter(|value| !value.is_null());
    value.map(|value| parse(value).ok_or_else(|| format!("`{name}` must be {expected}, and is {value}"))).transpose()
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite())
}

fn flag(value: &Value) -> Option<bool> {
    let digit = || number(value).filter(|&it| it == 0.0 || it == 1.0).map(|it| it == 1.0);
    value.as_bool().or_else(|| value.as_str()?.trim().to_ascii_lowercase().parse().ok()).or_else(digit)
}

pub fn token_id(value: &Value) -> Option<u32> {
    number(value).filter(|&id| f64::from(id as u32) == id).map(|id| id as u32)
}

/// Configs give one id or a list.
pub fn token_ids(value: &Value) -> Option<Vec<u32>> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(token_id).collect()
}
