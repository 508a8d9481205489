//! Parsers for single values. clap puts the flag and the value in front of their messages.

use bytesize::ByteSize;
use clap::builder::RangedI64ValueParser;
use lorax_router::{AdapterSource, OperatorAdapter};

pub fn positive() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..)
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    text.parse::<ByteSize>().map(|size| size.as_u64()).map_err(|_| "write a size such as 512MiB or 4GB")
}

pub fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| *value > 0.0 && *value <= 1.0).ok_or("give a number above 0 and at most 1")
}

/// `None` leaves the choice to the shard.
pub fn dtype(name: &str) -> Option<String> {
    match name {
        "auto" => None,
        "half" => Some("float16".to_owned()),
        _ => Some(name.to_owned()),
    }
}

/// vLLM also accepts its kernels' names. Each stands for the checkpoint format that the kernel reads.
pub fn quantisation(name: &str) -> Result<String, &'static str> {
    match name.to_lowercase().trim_end_matches("_marlin").trim_start_matches("fbgemm_") {
        method @ ("awq" | "gptq" | "fp8" | "mxfp4" | "compressed-tensors" | "bitsandbytes" | "bitsandbytes-nf4") => {
            Ok(method.to_owned())
        }
        "modelopt" => Ok("fp8".to_owned()),
        _ => Err("use `fp8` or `bitsandbytes-nf4`, or a checkpoint that was saved as `awq`, `gptq`, `modelopt`, \
                  `mxfp4`, `compressed-tensors` or `bitsandbytes`"),
    }
}

pub fn model_id(text: &str) -> Result<String, &'static str> {
    place(text).ok_or("give a Hub id, a folder, or s3://bucket/folder")
}

pub fn adapter_source(text: &str) -> Result<AdapterSource, &'static str> {
    match text.parse() {
        Ok(AdapterSource::Pbase) => Err("Predibase's service is not supported; use `hub`, `local`, `s3` or `gcs`"),
        source => source.map_err(|_| "use `hub`, `local`, `s3` or `gcs`"),
    }
}

/// `None` is `none`.
pub fn allowed_source(text: &str) -> Result<Option<AdapterSource>, &'static str> {
    match text.trim() {
        "none" => Ok(None),
        text => adapter_source(text).map(Some).map_err(|_| "use `none`, or any of `local`, `hub`, `s3` and `gcs`"),
    }
}

/// As a `Host` header is compared: in lower case, with no port and no final dot.
pub fn host_name(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let name = text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(text, |(name, _)| name);
    let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let name = (is_name || name == "*").then(|| name.trim_end_matches('.').to_ascii_lowercase());
    name.ok_or("give a host's name, such as llm.example.com, or *")
}

pub fn adapter_root(text: &str) -> Result<String, &'static str> {
    place(text).ok_or("give a folder, s3://bucket/folder or gs://bucket/folder")
}

/// `None` for no text, a URL without a bucket, or one of a scheme that is not read.
fn place(text: &str) -> Option<String> {
    let usable = match text.split_once("://") {
        Some((scheme, rest)) => ["s3", "gs"].contains(&scheme) && rest.starts_with(|c: char| c.is_ascii_alphanumeric()),
        None => !text.is_empty(),
    };
    usable.then(|| text.to_owned())
}

/// vLLM's two forms. Its `base_model_name` only labels the adapter, which is checked against the real base anyway.
pub fn lora_module(text: &str) -> Result<OperatorAdapter, &'static str> {
    let fields = if text.trim_start().starts_with('{') {
        let object: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        object["name"].as_str().map(str::to_owned).zip(object["path"].as_str().map(str::to_owned))
    } else {
        text.split_once('=').map(|(name, path)| (name.to_owned(), path.to_owned()))
    };
    fields
        .filter(|(name, path)| !name.is_empty() && !path.is_empty())
        .map(|(name, id)| OperatorAdapter { name, id, source: None })
        .ok_or(r#"write name=path, or {"name": "...", "path": "..."}"#)
}

/// LoRAX's deployments also give a bare `host:port`.
pub fn otlp_endpoint(text: &str) -> Result<String, String> {
    let url = if text.contains("://") { text.replacen("grpc://", "http://", 1) } else { format!("http://{text}") };
    let parsed =
        url.parse::<tonic::codegen::http::Uri>().ok().filter(|uri| uri.host().is_some_and(|it| !it.is_empty()));
    match parsed.as_ref().and_then(|uri| uri.scheme_str()) {
        Some("http") => Ok(url),
        Some("https") => Err("traces are sent without TLS; run a collector nearby, and let it forward them".to_owned()),
        _ => Err("give the collector's gRPC address, such as http://collector:4317".to_owned()),
    }
}
