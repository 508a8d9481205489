//! How each family writes reasoning and calls. The parser, the grammars and the writer all work from these descriptions.
//!
//! The strings are patterns. Whitespace stands for any whitespace or none, `NAME` for a function's name, `KEY` for an
//! argument's name, and `…` for a few characters that carry no meaning here. Everything else stands for itself.

use serde::{Deserialize, Serialize};

pub const NAME: &str = "NAME";
pub const KEY: &str = "KEY";
pub const SKIP: &str = "…";
/// Gemma 4's quotation mark. There are no escapes between two of them.
pub const GEMMA_QUOTE: &str = "<|\"|>";

/// One way to write calls: `open`, the calls with `between` them, and `close`. A call is `head`, arguments and `tail`.
#[derive(Clone, Copy)]
pub struct Syntax {
    pub open: &'static str,
    pub head: &'static str,
    pub arguments: Arguments,
    pub tail: &'static str,
    /// `None` if the model ends its turn after one call.
    pub between: Option<&'static str>,
    pub close: &'static str,
    /// `open` could be ordinary text, so it counts only at the start of an answer or after another call.
    pub leading: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arguments {
    /// A JSON object.
    Json,
    /// The same, inside an object that also holds the name. That object's fields are read in any order.
    Wrapped { key: &'static str },
    /// `a=1, b="x"`
    Python,
    /// `a:1,b:<|"|>x<|"|>`, sorted by key.
    Gemma,
    /// Strings have no quotes, so a value's type comes from the schema. `padding` is on both sides of a value.
    Tags { open: &'static str, padding: &'static str, close: &'static str },
}

const JSON: Syntax =
    Syntax { open: "", head: NAME, arguments: Arguments::Json, tail: "", between: None, close: "", leading: false };
const WRAPPED: Syntax = Syntax {
    head: r#"{"name": "NAME", "arguments": "#,
    arguments: Arguments::Wrapped { key: "arguments" },
    tail: "}",
    ..JSON
};
const WRAPPED_LIST: Syntax = Syntax { between: Some(", "), close: "]", ..WRAPPED };
const PYTHON_LIST: Syntax = Syntax { head: "NAME(", arguments: Arguments::Python, tail: ")", ..WRAPPED_LIST };
const IN_TOOL_CALL_TAGS: Syntax = Syntax {
    open: "<tool_call>\n",
    between: Some("\n</tool_call>\n<tool_call>\n"),
    close: "\n</tool_call>",
    ..WRAPPED
};

const LLAMA_JSON: Syntax = Syntax {
    head: r#"{"name": "NAME", "parameters": "#,
    arguments: Arguments::Wrapped { key: "parameters" },
    between: Some("; "),
    leading: true,
    ..WRAPPED
};
const LLAMA_TAGGED: Syntax = Syntax { open: "<|python_tag|>", leading: false, ..LLAMA_JSON };
const LLAMA_FUNCTION: Syntax = Syntax { open: "<function=", head: "NAME>", close: "</function>", ..JSON };
const LLAMA_PYTHON: Syntax = Syntax { open: "[", leading: true, ..PYTHON_LIST };
const LLAMA_TAGGED_PYTHON: Syntax = Syntax { open: "<|python_tag|>[", ..PYTHON_LIST };

const MISTRAL_LIST: Syntax = Syntax { open: "[TOOL_CALLS] [", ..WRAPPED_LIST };
const MISTRAL_ARGS: Syntax = Syntax { open: "[TOOL_CALLS]", head: "NAME[ARGS]", between: Some("[TOOL_CALLS]"), ..JSON };

const QWEN_XML: Syntax = Syntax {
    head: "<function=NAME>",
    arguments: Arguments::Tags { open: "\n<parameter=KEY>", padding: "\n", close: "</parameter>" },
    tail: "\n</function>",
    ..IN_TOOL_CALL_TAGS
};
const MUSE: Syntax = Syntax {
    open: " to=",
    head: "NAME<|message|><atem:function_calls>\n<atem:invoke name=\"NAME\">",
    arguments: Arguments::Tags { open: "\n<atem:parameter name=\"KEY\">", padding: "", close: "</atem:parameter>" },
    tail: "\n</atem:invoke>",
    between: Some("\n</atem:function_calls><|eom|><|start|>assistant to="),
    close: "\n</atem:function_calls>",
    leading: true,
};

/// Read from every model, since an adapter may have been trained on one of these whatever its template says.
pub const COMMON: &[Syntax] = &[
    IN_TOOL_CALL_TAGS,
    Syntax { open: "<tool_call>\n[", close: "]\n</tool_call>", ..WRAPPED_LIST },
    LLAMA_JSON,
    LLAMA_TAGGED,
    LLAMA_FUNCTION,
    MISTRAL_LIST,
    MISTRAL_ARGS,
    Syntax { head: "NAME[CALL_ID]…[ARGS]", ..MISTRAL_ARGS },
    Syntax { head: NAME, ..MISTRAL_ARGS },
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallFormat {
    #[default]
    Hermes,
    QwenXml,
    Llama,
    Pythonic,
    MistralList,
    Mistral,
    Phi,
    Olmo,
    Lfm,
    Gemma,
    Glm,
    Harmony,
    Muse,
}

impl CallFormat {
    /// With the names that `--tool-call-parser` takes, which are vLLM's where it has one.
    pub const ALL: [(Self, &[&str]); 13] = [
        (Self::Hermes, &["hermes", "granite4"]),
        (Self::QwenXml, &["qwen3_xml", "qwen3_coder"]),
        (Self::Llama, &["llama3_json", "llama4_json"]),
        (Self::Pythonic, &["pythonic", "llama4_pythonic"]),
        (Self::MistralList, &["mistral"]),
        (Self::Mistral, &["mistral_args"]),
        (Self::Phi, &["phi4_mini_json", "granite"]),
        (Self::Olmo, &["olmo3"]),
        (Self::Lfm, &["lfm2"]),
        (Self::Gemma, &["gemma4"]),
        (Self::Glm, &["glm45", "glm47"]),
        (Self::Harmony, &["openai"]),
        (Self::Muse, &["muse_glimmer"]),
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|(_, names)| names.contains(&name)).map(|(format, _)| format)
    }

    /// The syntax that the family's template writes, and that a forced call has.
    pub fn syntax(self) -> &'static Syntax {
        &self.syntaxes()[0]
    }

    /// That one, and then others that its models also write.
    pub fn syntaxes(self) -> &'static [Syntax] {
        match self {
            Self::Hermes => &[IN_TOOL_CALL_TAGS],
            Self::QwenXml => {
                &[QWEN_XML, Syntax { open: "<function=", head: "NAME>", between: None, close: "", ..QWEN_XML }]
            }
            Self::Llama => &[LLAMA_JSON, LLAMA_TAGGED, LLAMA_FUNCTION, LLAMA_PYTHON, LLAMA_TAGGED_PYTHON],
            Self::Pythonic => &[LLAMA_PYTHON, LLAMA_TAGGED_PYTHON],
            Self::MistralList => &[MISTRAL_LIST],
            Self::Mistral => &[MISTRAL_ARGS],
            Self::Phi => &[
                Syntax { open: "<|tool_call|>[", close: "]<|/tool_call|>", ..WRAPPED_LIST },
                Syntax { open: "<|tool_call|>[", ..WRAPPED_LIST },
                Syntax { open: "functools[", ..WRAPPED_LIST },
                Syntax { open: "[", leading: true, ..WRAPPED_LIST },
            ],
            Self::Olmo => {
                &[Syntax { open: "<function_calls>", between: Some("\n"), close: "</function_calls>", ..PYTHON_LIST }]
            }
            Self::Lfm => &[Syntax { open: "<|tool_call_start|>[", close: "]<|tool_call_end|>", ..PYTHON_LIST }],
            Self::Gemma => &[Syntax {
                open: "<|tool_call>",
                head: "call:NAME{",
                arguments: Arguments::Gemma,
                tail: "}",
                between: Some("<tool_call|><|tool_call>"),
                close: "<tool_call|>",
                leading: false,
            }],
            Self::Glm => &[Syntax {
                head: NAME,
                arguments: Arguments::Tags {
                    open: "\n<arg_key>KEY</arg_key>\n<arg_value>",
                    padding: "",
                    close: "</arg_value>",
                },
                tail: "\n</tool_call>",
                between: Some("\n<tool_call>"),
                open: "<tool_call>",
                ..JSON
            }],
            Self::Harmony => &[
                Syntax {
                    open: " to=functions.",
                    head: "NAME<|channel|>commentary json<|message|>",
                    leading: true,
                    ..JSON
                },
                Syntax {
                    open: "<|channel|>commentary to=functions.",
                    head: "NAME <|constrain|>json<|message|>",
                    ..JSON
                },
                Syntax { open: " to=functions.", head: "NAME<|channel|>…<|message|>", leading: true, ..JSON },
                Syntax { open: "<|channel|>…to=functions.", head: "NAME…<|message|>", ..JSON },
            ],
            Self::Muse => &[
                MUSE,
                Syntax {
                    open: "<atem:function_calls>",
                    head: "\n<atem:invoke name=\"NAME\">",
                    between: Some(""),
                    leading: false,
                    ..MUSE
                },
            ],
        }
    }
}

/// How reasoning is set apart from the answer.
pub struct Thought {
    pub open: &'static str,
    pub close: &'static str,
    pub channels: Option<Channels>,
}

/// For a model that writes its reasoning, each call and its answer as separate messages. `Thought::close` ends each.
pub struct Channels {
    /// Begins every message but the first.
    pub next: &'static str,
    /// The headers of text for the user. A grammar writes the first.
    pub answer: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ThoughtFormat {
    #[default]
    Think,
    Mistral,
    Gemma,
    Harmony,
    Muse,
}

impl ThoughtFormat {
    pub const ALL: [Self; 5] = [Self::Harmony, Self::Muse, Self::Gemma, Self::Mistral, Self::Think];

    pub fn thought(self) -> &'static Thought {
        match self {
            Self::Think => &Thought { open: "<think>\n", close: "\n</think>", channels: None },
            Self::Mistral => &Thought { open: "[THINK]", close: "[/THINK]", channels: None },
            Self::Gemma => &Thought { open: "<|channel>thought\n", close: "\n<channel|>", channels: None },
            Self::Harmony => &Thought {
                open: "<|channel|>analysis…<|message|>",
                close: "<|end|>",
                channels: Some(Channels {
                    next: "<|start|>assistant",
                    answer: &[
                        "<|channel|>final<|message|>",
                        "<|channel|>final <|constrain|>…<|message|>",
                        "<|channel|>commentary<|message|>",
                    ],
                }),
            },
            Self::Muse => &Thought {
                open: " to=self<|message|>",
                close: "<|eom|>",
                channels: Some(Channels {
                    next: "<|start|>assistant",
                    answer: &[" to=user<|message|>", "<|message|>", " to=…<|message|>"],
                }),
            },
        }
    }
}

impl Thought {
    /// The marker alone, with no whitespace around it.
    pub fn opener(&self) -> String {
        self.open.trim().replace(SKIP, "")
    }

    pub fn closer(&self) -> &'static str {
        self.close.trim()
    }

    /// The marker as the model writes it, with its whitespace.
    pub fn opening(&self) -> String {
        self.open.replace(SKIP, "")
    }

    /// All that lies between the last word of a thought and the part after it.
    pub fn ending(&self) -> String {
        match &self.channels {
            Some(channels) => [self.close, channels.next].concat(),
            None if self.close.starts_with("\n</") => [self.close, "\n\n"].concat(),
            None => self.close.to_owned(),
        }
    }
}

/// The bracketed names in some formats. A tokenizer may have them as special tokens, which the parser must then see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Markers {
    pub thought: ThoughtFormat,
    pub calls: Option<CallFormat>,
}

impl Markers {
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let Thought { open, close, channels } = self.thought.thought();
        let of_channels = channels.iter().flat_map(|channels| channels.answer.iter().copied().chain([channels.next]));
        let syntaxes = self.calls.into_iter().flat_map(|format| format.syntaxes().iter().chain(COMMON));
        let of_calls = syntaxes.flat_map(|syntax| {
            let inner = match syntax.arguments {
                Arguments::Tags { open, close, .. } => [open, close],
                Arguments::Gemma => [GEMMA_QUOTE, ""],
                _ => ["", ""],
            };
            [syntax.open, syntax.head, syntax.tail, syntax.between.unwrap_or(""), syntax.close].into_iter().chain(inner)
        });
        [*open, *close].into_iter().chain(of_channels).chain(of_calls).flat_map(bracketed)
    }
}

fn bracketed(pattern: &str) -> impl Iterator<Item = &str> {
    let starts = pattern.match_indices(['<', '[']);
    starts.filter_map(|(start, _)| pattern[start..].find(['>', ']']).map(|length| &pattern[start..=start + length]))
}
