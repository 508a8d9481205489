//! The router over loopback HTTP, with the real scheduler, and a fake shard and loader on Unix sockets.

mod access;
mod adapters;
mod bad_input;
mod chat;
mod completions;
mod fairness;
mod forged_turns;
mod generate;
mod grammars;
mod harness;
mod lifecycle;
mod limits;
mod logprobs;
mod memory;
mod merges;
mod openapi;
mod operations;
mod parameters;
mod pieces;
mod pushing;
mod state_dir;
mod tenants;
mod text_files;
mod tokens;
mod updates;
