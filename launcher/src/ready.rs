//! Tells the operator where the server is and how to call it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde_json::json;

use crate::config::Config;
use crate::console::ANNOUNCEMENT;

const MAX_ADAPTERS_SHOWN: usize = 3;

pub fn announce(address: SocketAddr, config: &Config) {
    let url = url(address);
    tracing::info!(target: ANNOUNCEMENT, "Ready at {url}");
    if config.address.is_loopback {
        tracing::info!("Only this machine can reach it. `--hostname 0.0.0.0` lets others");
    } else if !config.router.keys.are_required() {
        tracing::warn!("Anyone who can reach port {} can use the server; set `--api-key`", address.port());
    }
    tracing::info!("Playground: {url}/ui");
    let key = if config.router.keys.are_required() { r#" -H "Authorization: Bearer $API_KEY""# } else { "" };
    tracing::info!("Try: {}{key}", curl(&url, &config.example_prompt, None));
    for adapter in config.router.preloaded_adapters.iter().take(MAX_ADAPTERS_SHOWN) {
        tracing::info!("With an adapter: {}{key}", curl(&url, &config.example_prompt, Some(&adapter.name)));
    }
}

/// An address that a client on this machine can connect to, which 0.0.0.0 is not everywhere.
fn url(mut address: SocketAddr) -> String {
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    format!("http://{address}")
}

fn curl(url: &str, prompt: &str, adapter: Option<&str>) -> String {
    let mut body = json!({"inputs": prompt, "parameters": {"max_new_tokens": 32}});
    if let Some(adapter) = adapter {
        body["parameters"]["adapter_id"] = adapter.into();
    }
    let quoted = body.to_string().replace('\'', r"'\''");
    let url = if url.contains('[') { format!("-g '{url}/generate'") } else { format!("{url}/generate") };
    format!("curl {url} -H 'Content-Type: application/json' -d '{quoted}'")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_address_is_shown_as_loopback() {
        assert_eq!(url("0.0.0.0:3000".parse().unwrap()), "http://127.0.0.1:3000");
        assert_eq!(url("[::]:3000".parse().unwrap()), "http://[::1]:3000");
        assert_eq!(url("192.0.2.7:80".parse().unwrap()), "http://192.0.2.7:80");
    }

    #[test]
    fn an_adapter_name_survives_the_shell() {
        let name = r#"./it's "$HOME" `here`"#;
        let script = format!(r#"curl() {{ printf %s "$5"; }}; {}"#, curl("http://127.0.0.1:3000", "Hello", Some(name)));
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        let body: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(body["parameters"]["adapter_id"], name);
    }
}
