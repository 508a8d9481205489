//! Flags that come from the environment. Python is set to a missing file, so each start ends just after the port opens.

use std::process::Command;

fn launch(args: &[&str], variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_lorax-launcher"))
        .args(args)
        .env_clear()
        .envs([("LORAX_PYTHON", "/missing/python"), ("PORT", "0"), ("HOME", "/missing")])
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_variable_stands_in_for_its_flag_and_the_flag_wins() {
    assert!(launch(&[], &[("MODEL_ID", "from/variable")]).1.contains("from/variable"));
    assert!(launch(&["--model", "from/flag"], &[("MODEL_ID", "from/variable")]).1.contains("from/flag"));
}

#[test]
fn empty_variables_and_switches_that_are_off_count_as_unset() {
    let variables = [("MAX_TOTAL_TOKENS", ""), ("QUANTIZE", ""), ("EAGER", ""), ("NGROK", "0"), ("COMPILE", "false")];
    let (status, output) = launch(&[], &variables);
    assert_eq!(status, Some(1), "{output}");
    assert!(output.contains("/missing/python") && output.contains("LORAX_PYTHON"), "{output}");
    assert!(!output.contains("no effect"), "{output}");
}

#[test]
fn a_bad_or_refused_variable_is_named() {
    for (name, value) in [("DEVICE", "gpu0"), ("PORT", "tcp://web"), ("EAGER", "maybe"), ("EMBEDDING_DIM", "8")] {
        let (status, output) = launch(&[], &[(name, value)]);
        assert_eq!(status, Some(2), "{output}");
        assert!(output.contains(&format!("variable {name}")), "{output}");
    }
}

#[test]
fn the_address_is_loopback_unless_our_own_variable_says_otherwise() {
    assert!(launch(&[], &[("HOSTNAME", "pod-7")]).1.contains("Listening on 127.0.0.1:"));
    assert!(launch(&[], &[("LORAX_HOSTNAME", "127.0.0.2")]).1.contains("Listening on 127.0.0.2:"));
}

#[test]
fn an_empty_key_stops_the_start() {
    for key in ["", " \n"] {
        let (status, output) = launch(&[], &[("API_KEY", key)]);
        assert!(status == Some(2) && output.contains("empty"), "{output}");
    }
}

#[test]
fn help_shows_no_value_from_the_environment() {
    let (status, output) = launch(&["--help"], &[("API_KEY", "hunter2"), ("MODEL_ID", "hunter2")]);
    assert_eq!(status, Some(0));
    assert!(output.contains("--model-id") && !output.contains("hunter2"), "{output}");
}

#[test]
fn with_json_output_every_line_is_json_even_the_last_error() {
    let (_, output) = launch(&["--compile"], &[("JSON_OUTPUT", "1")]);
    let lines: Vec<serde_json::Value> = output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let levels: Vec<_> = lines.iter().map(|line| line["level"].as_str().unwrap()).collect();
    assert_eq!(levels, ["WARN", "INFO", "ERROR"]);
    assert!(lines[2]["message"].as_str().unwrap().contains("/missing/python"));
}

#[test]
fn common_variables_do_not_stand_in_for_flags_of_other_servers() {
    let (status, output) = launch(&["serve", "a/b"], &[("SEED", "42"), ("TASK", "train"), ("MODEL_ID", "c/d")]);
    assert!(status == Some(1) && output.contains("while a/b starts"), "{output}");
}
