//! More flags that do nothing here, from the command lines in the docs of vLLM, TRL and SGLang.
//!
//! Unlike those in `inert`, they have no variables: SEED or CONFIG is most likely set for another program.

use super::inert::Flag::{Switch, Value, ValueBut, Values};
use super::inert::Group;

pub const NOTICED: &[Group] = &[
    Group {
        flags: &[
            Value("max-loras-per-batch"),
            Value("max-loaded-loras"),
            Value("lora-eviction-policy"),
            Values("lora-target-modules"),
        ],
        reason: "adapters of any number, on any modules, share one pool with KV",
    },
    Group {
        flags: &[Value("lora-backend"), Value("attention-backend"), Switch("disable-custom-all-reduce")],
        reason: "kernels are chosen for the device",
    },
    Group {
        flags: &[Value("compilation-config"), Switch("no-enforce-eager")],
        reason: "CUDA graphs are on unless `--eager` is given",
    },
    Group {
        flags: &[Value("block-size"), Value("swap-space")],
        reason: "the pool's pages are sized for the model, and a preempted request is computed again",
    },
    Group { flags: &[Switch("async-scheduling")], reason: "each step is sent before the last one ends" },
    Group {
        flags: &[Value("distributed-executor-backend"), Switch("enable-expert-parallel")],
        reason: "shards are processes on this machine, and use tensor parallelism",
    },
    Group {
        flags: &[Value("speculative-config")],
        reason: "drafts need no model or method, and `--speculative-tokens` caps them",
    },
    Group {
        flags: &[Value("weight-transfer-config")],
        reason: "a trainer's adapter is loaded by its path or pushed, and whole weights are not taken",
    },
    Group { flags: &[Switch("enable-scale-out")], reason: "the routes that trainers call are always served" },
    Group { flags: &[Value("scheduling-policy")], reason: "tenants and adapters always take turns fairly" },
    Group {
        flags: &[Value("max-logprobs")],
        reason: "a request may always ask for up to 32 alternatives, and never for more",
    },
    Group {
        flags: &[Value("limit-mm-per-prompt"), Switch("language-model-only")],
        reason: "only the language model is loaded",
    },
    Group {
        flags: &[
            Switch("enable-log-requests"),
            Switch("disable-log-requests"),
            Switch("no-enable-log-requests"),
            Switch("disable-log-stats"),
        ],
        reason: "prompts and running statistics are never logged",
    },
    Group {
        flags: &[Value("log-level"), Value("uvicorn-log-level"), Switch("disable-uvicorn-access-log")],
        reason: "the variable LOG_LEVEL sets what is logged",
    },
    Group {
        flags: &[Switch("enable-metrics"), Switch("enable-prompt-tokens-details"), Switch("enable-request-id-headers")],
        reason: "metrics, cached tokens and request ids are always reported",
    },
];

pub const REFUSED: &[Group] = &[
    Group { flags: &[ValueBut("seed", &["0"])], reason: "the server has no seed; give `seed` in each request" },
    Group {
        flags: &[ValueBut("pipeline-parallel-size", &["1"])],
        reason: "there is no pipeline parallelism; split the model with `--tensor-parallel-size`",
    },
    Group {
        flags: &[ValueBut("data-parallel-size", &["1"])],
        reason: "a server holds one copy of the model; start a server for each copy",
    },
    Group {
        flags: &[
            ValueBut("load-format", &["auto", "safetensors", "hf"]),
            ValueBut("config-format", &["auto", "hf"]),
            ValueBut("tokenizer-mode", &["auto", "hf"]),
            ValueBut("model-impl", &["auto", "vllm"]),
        ],
        reason: "a model is read from its Hugging Face files, and run by this server's own code; remove it",
    },
    Group {
        flags: &[Value("tokenizer"), Value("hf-overrides"), Value("rope-scaling")],
        reason: "the model's own files are used; serve a folder that has the tokenizer or config.json that you want",
    },
    Group {
        flags: &[Value("override-generation-config")],
        reason: "defaults come from the model's generation_config.json; edit that, or give them in each request",
    },
    Group {
        flags: &[ValueBut("lora-dtype", &["auto"])],
        reason: "adapters have the type that `--dtype` gives; remove it",
    },
    Group {
        flags: &[ValueBut("cpu-offload-gb", &["0"])],
        reason: "the weights stay on the GPU; serve a quantised checkpoint, or add GPUs with `--tensor-parallel-size`",
    },
    Group {
        flags: &[ValueBut("chat-template-content-format", &["auto"])],
        reason: "each chat template is tried, and is given strings or lists of parts as it needs; remove it",
    },
    Group {
        flags: &[Value("pooler-config")],
        reason: "pooling follows the model's sentence-transformers files; edit those, or give `normalize` and `dimensions` in each request",
    },
    Group { flags: &[Switch("return-tokens-as-token-ids")], reason: "ask for token ids in each request instead" },
    Group {
        flags: &[Switch("return-sampling-mask")],
        reason: "no sampling masks are returned; remove it, and train without top-k and top-p",
    },
    Group { flags: &[Switch("enable-sleep-mode")], reason: "the server cannot give up its GPU; stop it instead" },
    Group {
        flags: &[Value("ssl-keyfile"), Value("ssl-certfile")],
        reason: "the server speaks plain HTTP; put a proxy with TLS in front of it",
    },
    Group { flags: &[Value("config")], reason: "no file of settings is read; give them as flags or variables" },
];

pub fn has(long: &str) -> bool {
    NOTICED.iter().chain(REFUSED).flat_map(|group| group.flags).any(|flag| flag.name() == long)
}
