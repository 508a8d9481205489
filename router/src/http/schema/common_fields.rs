//! The fields that mean the same in LoRAX's API and in OpenAI's.

use std::ops::Bound::{Excluded, Included, Unbounded};

use lorax_scheduler::CacheSalt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::{FieldType, Fields, refuse_unknown};
use crate::Secret;
use crate::adapters::AdapterChoice;
use crate::caller::sha256;
use crate::error::{Error, Result};
use crate::http::failure::Api;
use crate::pipeline::request::SamplingOptions;

pub fn adapter(fields: &mut Fields, id: Option<String>) -> Result<AdapterChoice> {
    let source = "Where the adapter is: `hub`, `local`, `s3` or `gcs`. By default the flags say, or the id's form.";
    let token = "For fetching a private adapter. By default, a bearer token that starts with `hf_`.";
    let source = fields.take::<String>("adapter_source", source)?.filter(|it| !it.is_empty()).map(|it| it.parse());
    Ok(AdapterChoice {
        id,
        source: source.transpose().map_err(|error| Error::invalid(format!("`adapter_source`: {error}")))?,
        api_token: fields.take::<String>("api_token", token)?.map(Secret::new),
        merge: None,
    })
}

pub fn cache_salt(fields: &mut Fields) -> Result<Option<CacheSalt>> {
    let about = "A secret. Cached prefixes are shared only among requests that have the same one, and the same key.";
    Ok(fields.take::<String>("cache_salt", about)?.filter(|salt| !salt.is_empty()).map(|salt| {
        let digest = sha256(&salt);
        CacheSalt(std::array::from_fn(|index| digest[index]))
    }))
}

pub fn sampling(fields: &mut Fields) -> Result<SamplingOptions> {
    let share = (Excluded(0.0), Included(1.0));
    Ok(SamplingOptions {
        temperature: fields.number("temperature", 0.0.., "Divides the logits. 0 is always greedy.")?,
        top_p: fields.number("top_p", share, "Keeps the likeliest tokens that make up this share.")?,
        typical_p: fields.number("typical_p", share, "Keeps the most typical tokens that make up this share.")?,
        repetition_penalty: fields.number(
            "repetition_penalty",
            (Excluded(0.0), Unbounded),
            "Above 1, makes the tokens of prompt and output less likely, as in transformers.",
        )?,
        frequency_penalty: fields.number(
            "frequency_penalty",
            -2.0..=2.0,
            "Taken from a token's logit for each time that it is in the output.",
        )?,
        presence_penalty: fields.number(
            "presence_penalty",
            -2.0..=2.0,
            "Taken from the logit of each token that is in the output.",
        )?,
        ..SamplingOptions::default()
    })
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    Text,
    JsonObject,
    JsonSchema,
}

impl FieldType for Format {
    const EXPECTED: &'static str = "`text`, `json_object` or `json_schema`";
}

impl FieldType for Map<String, Value> {
    const EXPECTED: &'static str = "an object";
}

/// The JSON Schema that the output must obey. Either API accepts it where the other puts it.
pub fn response_format(fields: &mut Fields, api: Api) -> Result<Option<Value>> {
    let is_absent = !fields.has("response_format");
    let mut format = fields.object("response_format", "Makes the output JSON.")?;
    let kind = format.take("type", "With `text`, the output is free, whatever the schema.")?;
    let kind = format.required("type", kind.or(is_absent.then_some(Format::Text)), Format::EXPECTED)?;

    let (is_free, about) = match api {
        Api::Native => (format.is_null("schema"), "A JSON Schema. Left out, any object; null, free text."),
        _ => (false, "A JSON Schema, where LoRAX has it. By default, any object."),
    };
    let is_wrapped = format.has("json_schema");
    let plain = format.take::<Map<_, _>>("schema", about)?;
    let mut wrapper = format.object("json_schema", "The schema, where OpenAI has it. It is always strict.")?;
    let wrapped = wrapper.take::<Map<_, _>>("schema", "A JSON Schema. By default, any object.")?;
    for name in ["name", "description", "strict"] {
        wrapper.take_value(name, "Ignored.", || json!({}));
    }
    // A schema that is misplaced or misspelt must not turn into "any object".
    refuse_unknown(&[&format, &wrapper], &[("value", "schema")])?;

    match (plain, wrapped) {
        _ if kind == Format::Text || (is_free && !is_wrapped) => Ok(None),
        (Some(_), Some(_)) => Err(format.must_be("schema", "left out when `json_schema` has one")),
        (Some(schema), _) | (_, Some(schema)) => Ok(Some(schema.into())),
        _ if api == Api::OpenAi && kind == Format::JsonSchema && !is_wrapped => {
            Err(format.must_be("json_schema", "an object that holds `schema`"))
        }
        _ => Ok(Some(json!({"type": "object"}))),
    }
}
