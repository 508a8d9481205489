//! clap reads flags' variables from the real environment, so those are tested on the binary, in `tests/`.

use lorax_router::{AdapterSource, OperatorAdapter, Secret};

use super::*;

fn parse_with(line: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let args = ["lorax-launcher"].into_iter().chain(line.split_whitespace()).map(OsString::from);
    match parse(args, &variables.iter().copied().collect()).map_err(|error| error.to_string())? {
        Invocation::Serve(config) => Ok(*config),
        _ => panic!("`{line}` should serve"),
    }
}

fn config(line: &str) -> Config {
    parse_with(line, &[]).unwrap()
}

fn refusal(line: &str) -> String {
    parse_with(line, &[]).unwrap_err()
}

#[test]
fn the_defaults_serve_the_small_model_to_this_machine_on_port_3000() {
    command().debug_assert();
    let config = parse_with("", &[("HOME", "/home/ann"), ("HOSTNAME", "pod-7")]).unwrap();
    assert_eq!((config.address.hostname.as_str(), config.address.port), ("127.0.0.1", 3000));
    assert_eq!(config.model.id, "HuggingFaceTB/SmolLM2-135M-Instruct");
    assert_eq!(config.loader.cache_dir, "/home/ann/.cache/lorax");
    assert_eq!(config.shard.dtype, None);
    let expected = lorax_router::Settings {
        cache_dir: Some(config.loader.cache_dir.into()),
        allowed_hosts: Some(vec![]),
        ..lorax_router::Settings::new(config.model.id)
    };
    assert_eq!(format!("{:?}", config.router), format!("{expected:?}"));
    assert!(config.notices.is_empty());
}

#[test]
fn vllms_spellings_mean_the_same_as_ours() {
    let theirs = config(
        "--model a/b --host ::1 --max-model-len 99 --gpu-memory-utilization 0.5 --tensor-parallel-size 1 \
         --max-num-batched-tokens 64 --enforce-eager --dtype half",
    );
    let ours = config(
        "--model-id a/b --hostname ::1 --max-total-tokens 99 --cuda-memory-fraction 0.5 --num-shard 1 \
         --max-batch-prefill-tokens 64 --eager --dtype float16",
    );
    assert_eq!(format!("{theirs:?}"), format!("{ours:?}"));
}

#[test]
fn a_format_of_calls_or_reasoning_that_is_not_read_is_refused() {
    let named = config("--enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3");
    assert_eq!(named.router.call_format, Some(lorax_router::CallFormat::QwenXml));
    assert!(refusal("--tool-call-parser jamba").contains("possible values: hermes"));
    assert!(refusal("--reasoning-parser hunyuan_a13b").contains("possible values"));
}

#[test]
fn the_chat_template_is_read_from_its_file_and_its_variables_from_json() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}{{ messages }}").unwrap();
    let line = format!("--chat-template {} --default-chat-template-kwargs {{\"a\":1}}", file.path().display());
    let settings = config(&line).router;
    assert_eq!(
        (settings.chat_template.as_deref(), &settings.chat_template_kwargs["a"]),
        (Some("{{ messages }}"), &1.into())
    );
    assert!(refusal("--chat-template /absent.jinja").contains("a Jinja file"));
    assert!(refusal("--default-chat-template-kwargs {\"tools\":[]}").contains("`tools` is a field of the request"));
}

#[test]
fn limits_and_sizes_reach_the_process_that_enforces_them() {
    let config = config(
        "--max-num-seqs 3 --max-batch-prefill-tokens 64 --max-total-tokens 99 --max-batch-total-tokens 500 \
         --pool-memory 512MiB --host-cache-size 4GB --disk-cache-size 1.5gib --prefix-caching false \
         --adapter-root /a --adapter-root /b --max-best-of 5 --speculative-tokens 3",
    );
    let start = config.start_request(&Default::default(), &Default::default());
    assert_eq!((start.max_running_requests, start.max_step_tokens), (Some(3), Some(64)));
    assert_eq!(start.max_total_tokens, Some(99));
    assert_eq!((start.pool_bytes, start.host_cache_bytes), (Some(512 << 20), Some(4_000_000_000)));
    let configure = config.configure_request(&Default::default(), &Default::default());
    assert_eq!(configure.disk_cache_bytes, Some(3 << 29));
    assert_eq!(configure.adapter_roots, ["/a", "/b"]);
    assert_eq!((config.router.max_best_of, config.router.speculative_tokens), (5, 3));
    assert_eq!((config.router.max_kv_tokens, config.router.prefix_caching), (Some(500), false));
}

#[test]
fn a_bad_value_is_refused_with_its_flag_and_a_remedy() {
    for (line, flag, remedy) in [
        ("--pool-memory lots", "--pool-memory", "512MiB"),
        ("--pool-memory=-1GB", "--pool-memory", "512MiB"),
        ("--cuda-memory-fraction 90", "--cuda-memory-fraction", "at most 1"),
        ("--cuda-memory-fraction NaN", "--cuda-memory-fraction", "at most 1"),
        ("--max-num-seqs 0", "--max-num-seqs", "1.."),
        ("--max-input-length 64 --max-total-tokens 64", "--max-input-length", "below `--max-total-tokens`"),
        ("--model-id a/b@main --revision dev", "--revision", "keep one"),
        ("inspect ./sql --model-id a/b@main --revision dev", "--revision", "keep one"),
        ("--model-id s3://", "--model-id", "s3://bucket/folder"),
        ("--source pbase", "--source", "hub, s3"),
        ("--adapter-source pbase", "--adapter-source", "not supported; use `hub`"),
        ("--adapter-root az://bucket", "--adapter-root", "gs://bucket/folder"),
        ("inspect", "<ADAPTER>", "required"),
        ("--lora-modules ./sql", "--lora-modules", "name=path"),
        ("--lora-modules sql=/a sql=/b", "`sql`", "rename one"),
        ("--lora-modules sql=/a --served-model-name sql", "`sql` names both", "another name"),
        ("--lora-modules a/b=/a --model-id a/b@main", "`a/b` names both", "another name"),
        ("--lora-modules __base_model__=/a", "`__base_model__` names both", "another name"),
        ("--adapter-id a/b --served-model-name a/b", "`a/b` names both", "`--served-model-name`"),
        ("--cors-allow-origin app.example.com", "--cors-allow-origin", "https://app.example.com"),
        ("--cors-allow-header a:b", "--cors-allow-header", "such as"),
        ("--cors-allow-credentials true", "--cors-allow-origin", "list each one"),
        ("--keys-file /missing", "--keys-file", "No such file"),
        ("--allowed-host https://a.example", "--allowed-host", "llm.example.com"),
        ("--allowed-adapter-sources none,hub", "--allowed-adapter-sources", "keep one"),
        ("--allowed-adapter-sources ftp", "--allowed-adapter-sources", "`none`"),
        ("--api-key=", "--api-key", "leave it out"),
        ("--modelid x", "--modelid", "--model-id"),
        ("--otlp-endpoint https://collector:4317", "--otlp-endpoint", "TLS"),
    ] {
        let message = refusal(line);
        assert!(message.contains(flag) && message.contains(remedy), "{line}: {message}");
    }
}

#[test]
fn a_revision_follows_an_at_sign_except_in_a_path() {
    let hub = config("--model-id a/b@refs/pr/1").model;
    assert_eq!((hub.id.as_str(), hub.revision.as_deref()), ("a/b", Some("refs/pr/1")));
    let folder = config("--model-id /models/run@2").model;
    assert_eq!((folder.id.as_str(), folder.revision), ("/models/run@2", None));
}

#[test]
fn buckets_reach_the_loader_as_they_were_typed() {
    let config = config("--model-id b/run@2 --source S3 --adapter-source gcs --adapter-root s3://b/a");
    let request = config.fetch_model_request(None);
    assert_eq!((request.model_id.as_str(), request.revision, request.source.as_str()), ("b/run@2", None, "s3"));
    assert_eq!(config.loader.adapter_roots, ["s3://b/a"]);
    assert_eq!(config.router.default_adapter_source, Some(AdapterSource::Gcs));
}

#[test]
fn preloaded_adapters_take_every_form() {
    // Tests run in the crate's folder, so `src` exists.
    let line =
        r#"--preloaded-adapter-ids a/b --preloaded-adapter-ids a/b --lora-modules x=src {"name":"y","path":"/c=d"}"#;
    let adapter = |name: &str, id: &str, source| OperatorAdapter { name: name.into(), id: id.into(), source };
    let expected =
        [adapter("a/b", "a/b", None), adapter("x", "src", Some(AdapterSource::Local)), adapter("y", "/c=d", None)];
    assert_eq!(config(line).router.preloaded_adapters, expected);
}

#[test]
fn the_default_adapter_may_be_given_by_its_preloaded_name() {
    let router = config("--adapter-id org/sql --lora-modules org/sql=/tuned").router;
    assert_eq!(router.default_adapter.unwrap().id, "/tuned");
}

#[test]
fn download_only_says_that_it_leaves_adapters_out() {
    assert!(config("--download-only").notices.is_empty());
    for adapter in ["--adapter-id a/b", "--lora-modules sql=a/b"] {
        assert!(config(&format!("--download-only {adapter}")).notices[0].contains("fetches no adapters"));
    }
}

#[test]
fn a_revision_of_a_folder_gets_a_notice() {
    assert!(config("--model-id a/b --revision v2").notices.is_empty());
    assert!(config("--model-id src --revision v2").notices[0].contains("`--revision` has no effect"));
}

#[test]
fn the_adapter_source_is_the_default_of_the_other_two() {
    let router = config("--adapter-id a --preloaded-adapter-ids b --adapter-source local").router;
    assert_eq!(router.default_adapter.unwrap().source, Some(AdapterSource::Local));
    assert_eq!(router.preloaded_adapters[0].source, Some(AdapterSource::Local));
    assert_eq!(router.default_adapter_source, Some(AdapterSource::Local));
    let router = config("--adapter-source local --default-adapter-source hub").router;
    assert_eq!(router.default_adapter_source, Some(AdapterSource::Hub));
}

#[test]
fn the_first_hub_token_that_is_not_empty_wins_and_is_never_printed() {
    let variables = [("HF_API_TOKEN", ""), ("HUGGING_FACE_HUB_TOKEN", "hf_second\n"), ("HF_TOKEN", "hf_third")];
    let config = parse_with("", &variables).unwrap();
    assert_eq!(config.fetch_model_request(None).token.as_deref(), Some("hf_second"));
    assert!(!config.router.lend_hub_token);
    assert!(!format!("{config:?}").contains("hf_second"));
    assert!(parse_with("", &[("LORAX_USE_GLOBAL_HF_TOKEN", "1")]).unwrap().router.lend_hub_token);
}

#[test]
fn a_typed_hub_token_wins_and_is_never_printed() {
    for (line, token) in [("--hf-token hf_typed", "hf_typed"), ("--hf-token --eager", "hf_set")] {
        let config = parse_with(line, &[("HF_API_TOKEN", "hf_set")]).unwrap();
        assert_eq!(config.fetch_model_request(None).token.as_deref(), Some(token));
        assert!(!format!("{config:?}").contains(token));
    }
}

#[test]
fn each_way_to_ask_for_embeddings_reaches_the_loader() {
    let embeds = |line| {
        let config = config(line);
        let embeds = config.configure_request(&Default::default(), &Default::default()).embeds;
        assert_eq!(config.fetch_model_request(None).embeds, embeds);
        embeds
    };
    assert_eq!(["--convert embed", "--task embed", "--task embedding", "--runner pooling"].map(embeds), [true; 4]);
    assert_eq!(["", "--task generate", "--runner pooling --convert classify"].map(embeds), [false; 3]);
    assert!(config("--task classify").notices[0].contains("SEQ_CLS adapter"));
    assert!(refusal("--task reward").contains("possible values"));
}

#[test]
fn every_flag_of_lorax_and_those_that_vllm_users_bring_is_known() {
    let lorax = "model-id revision source adapter-id adapter-source default-adapter-source preloaded-adapter-source \
        preloaded-adapter-ids dtype max-total-tokens max-input-length max-concurrent-requests max-best-of \
        max-stop-sequences cuda-memory-fraction hostname port huggingface-hub-cache weights-cache-override \
        tokenizer-config-path eager prefix-caching cors-allow-origin cors-allow-method cors-allow-header \
        cors-expose-header cors-allow-credentials json-output download-only env waiting-served-ratio \
        max-waiting-tokens eager-prefill chunked-prefill max-batch-prefill-tokens max-batch-total-tokens \
        memory-wiggle-room max-active-adapters adapter-cycle-time-s adapter-memory-fraction compile \
        compile-max-batch-size compile-max-rank compile-batch-size backend disable-custom-kernels disable-sgmv \
        validation-workers shard-uds-path sharded num-shard master-addr master-port quantize speculative-tokens \
        speculation-max-batch-size merge-adapter-weights trust-remote-code embedding-dim predibase-api-token \
        otlp-endpoint watermark-gamma watermark-delta ngrok ngrok-authtoken ngrok-edge";
    let vllm = "model host max-model-len gpu-memory-utilization tensor-parallel-size max-num-seqs \
        max-num-batched-tokens enforce-eager served-model-name quantization lora-modules api-key enable-lora \
        max-loras max-lora-rank max-cpu-loras fully-sharded-loras max-seq-len-to-capture enable-prefix-caching \
        enable-chunked-prefill chat-template download-dir";
    let command = command();
    let known: Vec<_> = command.get_arguments().filter_map(Arg::get_long_and_visible_aliases).flatten().collect();
    for name in lorax.split(' ').chain(vllm.split(' ')) {
        assert!(known.contains(&name), "{name}");
    }
}

#[test]
fn flags_that_are_not_needed_get_one_notice_each() {
    let notices = config("--compile --eager-prefill false --sharded false --num-shard 1 --max-lora-rank 64").notices;
    let named: Vec<_> = notices.iter().map(|notice| notice.split('`').nth(1).unwrap()).collect();
    assert_eq!(named, ["--eager-prefill", "--max-lora-rank", "--compile"]);
}

#[test]
fn everything_that_is_not_built_is_refused_at_once_without_its_value() {
    let line = "--embedding-dim 8 --ngrok-authtoken hunter2 --ngrok";
    let message = parse_with(line, &[("ROPE_SCALING", "linear"), ("ROPE_FACTOR", "")]).unwrap_err();
    for name in ["--embedding-dim", "--ngrok-authtoken", "--ngrok`", "ROPE_SCALING"] {
        assert!(message.contains(name), "{name}: {message}");
    }
    assert!(!message.contains("hunter2") && !message.contains("ROPE_FACTOR"), "{message}");
}

#[test]
fn the_shards_are_as_many_as_asked_for_or_else_as_the_gpus_listed() {
    let shards = |line, variables: &[(&str, &str)]| parse_with(line, variables).unwrap().shard.count;
    let three = [("HOME", "/"), ("CUDA_VISIBLE_DEVICES", "0,2,3"), ("NVIDIA_VISIBLE_DEVICES", "a,b")];
    assert_eq!(
        ["", "--tensor-parallel-size 2", "--sharded false", "--device cpu"].map(|it| shards(it, &three)),
        [3, 2, 1, 1]
    );
    assert_eq!(["a,b", "all"].map(|listed| shards("", &[("NVIDIA_VISIBLE_DEVICES", listed)])), [2, 1]);
    assert!(refusal("--sharded true").contains("`--num-shard`"));
    assert!(refusal("--sharded false --num-shard 2").contains("contradicts"));
}

#[test]
fn quantisation_is_named_as_lorax_or_vllm_name_it() {
    assert_eq!(config("--quantization gptq_marlin --dtype half").shard.quantisation.unwrap(), "gptq");
    assert_eq!(config("--quantize bitsandbytes-nf4").shard.quantisation.unwrap(), "bitsandbytes-nf4");
    assert_eq!(config("--quantization modelopt").shard.quantisation.unwrap(), "fp8");
    assert!(config("--kv-cache-dtype fp8").shard.fp8_kv && !config("--kv-cache-dtype auto").shard.fp8_kv);
    assert!(refusal("--quantize eetq").contains("`awq`"));
}

#[test]
fn the_log_level_may_be_spelt_as_python_does() {
    assert_eq!(parse_with("", &[("LOG_LEVEL", "WARNING")]).unwrap().log.level, tracing::Level::WARN);
    let config = parse_with("", &[("LOG_LEVEL", "chatty")]).unwrap();
    assert_eq!((config.log.level, config.notices.len()), (tracing::Level::INFO, 1));
}

#[test]
fn keys_may_come_as_vllm_takes_them_and_are_never_printed() {
    let keys = |line| {
        let config = parse_with(line, &[("VLLM_API_KEY", "hunter1\n")]).unwrap();
        assert!(!format!("{config:?}").contains("hunter"));
        ["hunter1", "hunter2", "hunter3"].map(|key| config.router.keys.contains(&Secret::new(key)))
    };
    assert_eq!(keys(""), [true, false, false]);
    assert_eq!(keys("--api-key hunter2 hunter3 --admin-key hunter4"), [false, true, true]);
    let message = refusal("--admin-key hunteré");
    assert!(message.contains("--admin-key") && !message.contains("hunter"), "{message}");
}

#[test]
fn updates_bring_a_state_directory_for_the_model_and_a_warning_if_anyone_may_make_them() {
    assert_eq!(config("").router.state_dir, None);
    let variables = [("HOME", "/home/ann"), ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")];
    let open = parse_with("--model-id a/b@main", &variables).unwrap();
    assert_eq!(open.router.state_dir.unwrap(), std::path::Path::new("/home/ann/.local/state/lorax/model--a--b"));
    assert!(open.router.allow_adapter_updates && open.notices[0].contains("`--admin-key`"));
    assert!(config("--allow-adapter-updates --state-dir /missing --admin-key k").notices.is_empty());
    assert!(config("--state-dir /missing").notices[0].contains("does not exist"));
}

#[test]
fn beyond_loopback_folders_need_named_roots_and_updates_need_a_key() {
    let named_only = |line| config(line).configure_request(&Default::default(), &Default::default()).named_roots_only;
    assert_eq!(["", "--host localhost", "--host [::1]", "--host 127.9.0.1"].map(named_only), [false; 4]);
    assert_eq!(["--host 0.0.0.0", "--host ::", "--host 192.0.2.7"].map(named_only), [true; 3]);

    let updates = "--host 0.0.0.0 --allow-adapter-updates --state-dir /missing";
    for line in [updates, &format!("{updates} --metrics-key k")] {
        assert!(refusal(line).contains("set `--admin-key`"));
    }
    for key in ["--admin-key k", "--api-key k", "--keys-file /dev/null"] {
        assert!(config(&format!("{updates} {key}")).router.allow_adapter_updates);
    }
}

#[test]
fn hosts_are_checked_where_a_browser_could_reach_a_server_that_needs_no_key() {
    let hosts = |line| config(line).router.allowed_hosts.map(|names| names.join(" "));
    assert_eq!(["", "--admin-key k"].map(hosts), [Some(String::new()), Some(String::new())]);
    assert_eq!(["--api-key k", "--host 0.0.0.0", "--allowed-host *"].map(hosts), [None, None, None]);
    assert_eq!(hosts("--host 0.0.0.0 --allowed-host LLM.example.:80,b").unwrap(), "llm.example b");
}

#[test]
fn an_empty_variable_that_would_restrict_the_server_stops_the_start() {
    for name in ["API_KEY", "VLLM_API_KEY", "ADMIN_KEY", "METRICS_KEY", "KEYS_FILE", "ALLOWED_ADAPTER_SOURCES"] {
        assert!(parse_with("", &[(name, "")]).unwrap_err().contains(&format!("variable {name} is set but empty")));
    }
    assert!(parse_with("", &[("VLLM_API_KEY", " \n")]).unwrap_err().contains("is empty"));
    assert!(parse_with("--api-key k", &[("API_KEY", "")]).unwrap().router.keys.are_required());
}

#[test]
fn the_allowed_sources_are_all_unless_they_are_listed() {
    let sources = |line| config(line).router.allowed_adapter_sources;
    assert_eq!(["", "--allowed-adapter-sources none"].map(sources), [None, Some(vec![])]);
    let both = Some(vec![AdapterSource::Hub, AdapterSource::S3]);
    assert_eq!(
        ["--allowed-adapter-sources hub,s3", "--allowed-adapter-sources hub s3"].map(sources),
        [both.clone(), both]
    );
}

#[test]
fn command_lines_of_vllm_trl_and_sglang_mean_what_ours_do() {
    for (theirs, ours) in [
        ("serve a/b", "--model-id a/b"),
        ("serve --port 8000 --enforce-eager a/b -tp 2", "--model-id a/b --port 8000 --eager --num-shard 2"),
        (
            "serve --model a/b --tensor_parallel_size=2 --max_model_len 8k",
            "--model a/b --num-shard 2 --max-model-len 8000",
        ),
        ("--max-model-len 8K --max-num-batched-tokens 1.5k", "--max-model-len 8192 --max-num-batched-tokens 1500"),
        ("serve a/b --max-model-len auto --max-num-batched-tokens -1 -p8000", "--model a/b --port 8000"),
        ("serve a/b --seed 0 --load-format auto --pipeline-parallel-size 1 -dp 1 --kv-cache-dtype auto", "--model a/b"),
        ("serve a/b --generation-config auto --no-enforce-eager --is-embedding", "--model a/b --convert embed"),
        ("serve a/b --chat-template-content-format auto --enable-log-requests --hf-token", "--model a/b"),
        ("serve a/b --disable-log-requests --no-enable-prefix-caching", "--model a/b --prefix-caching false"),
        (r#"serve a/b --weight-transfer-config {"backend":"nccl"} --max-logprobs -1"#, "--model a/b"),
        ("serve a/b --enable-lora --lora_modules=my_sql=/a_b", "--model a/b --lora-modules my_sql=/a_b"),
        (
            r#"--model-path a/b --tp 2 --enable-lora --lora-paths x=/x c/d {"lora_name":"y","lora_path":"/y"}
               --max-loras-per-batch 2 --lora-target-modules q_proj v_proj --log-level warning --disable-radix-cache"#,
            "--model a/b --num-shard 2 --lora-modules x=/x c/d=c/d y=/y --prefix-caching false",
        ),
    ] {
        let [theirs, ours] = [theirs, ours].map(|line| format!("{:?}", Config { notices: vec![], ..config(line) }));
        assert_eq!(theirs, ours);
    }
}

#[test]
fn a_pasted_value_that_asks_for_something_else_is_refused() {
    let message = refusal("serve a/b --seed 7 -pp 2 --load-format gguf --embedding-dim 8");
    assert!(message.contains("give `dimensions` in each request"), "{message}");
    for words in ["`seed` in each request", "no pipeline parallelism", "`--load-format` is refused"] {
        assert!(message.contains(words), "{message}");
    }
    assert!(refusal("--chat-template-content-format openai").contains("as it needs; remove it"));
    for length in ["0", "1", "8kk", "nank", "5000M"] {
        assert!(refusal(&format!("--max-model-len {length}")).contains("8K (8,192)"), "{length}");
    }
    assert!(refusal("serve a/b --model c/d").contains("one model"));
    assert!(refusal("a/b").contains("`lorax-launcher serve a/b`"));
}

#[test]
fn unknown_flags_are_listed_at_once_with_a_tip_only_for_a_slip() {
    let message = refusal("serve a/b --ep-size 2 --hf-secret=hunter2 -ep --prot 1 --decode-context-parallel-size 2");
    let listed =
        "`--ep-size`, `--hf-secret`, `-ep`, `--prot` (did you mean `--port`?), `--decode-context-parallel-size`\n";
    assert!(message.contains(listed) && !message.contains("hunter2"), "{message}");
}

#[test]
fn a_batch_takes_the_servers_flags_unless_it_is_given_a_server() {
    let args = "lorax-launcher run-batch -i in -o out --model a/b -tp 2 --port 80".split(' ').map(OsString::from);
    let Ok(Invocation::Batch(job)) = parse(args, &Environment::default()) else { panic!("it should be a batch") };
    let crate::batch::Server::Own(config) = job.server else { panic!("it should start a server") };
    assert_eq!((config.model.id.as_str(), config.shard.count), ("a/b", 2));
    assert!(config.notices[0].contains("`--port` has no effect"));
    assert!(refusal("run-batch -i in -o out --url http://a --model a/b").contains("leave out `--model-id`"));
    assert!(refusal("run-batch -i in -o out --url localhost:3000").contains("write it like http://"));
}

#[test]
fn the_models_sampling_defaults_can_be_turned_off_as_in_vllm() {
    let follows = |flags| config(flags).router.follows_generation_config;
    assert_eq!(["", "--generation-config vllm"].map(follows), [true, false]);
}

#[test]
fn the_kind_of_logprobs_is_left_to_each_request_unless_the_flag_is_given() {
    use lorax_router::LogprobsMode::{Processed, Raw};
    let flags = ["", "--logprobs-mode raw_logprobs", "--logprobs-mode processed_logprobs"];
    assert_eq!(flags.map(|flags| config(flags).router.logprobs_mode), [None, Some(Raw), Some(Processed)]);
}
