//! OpenAI's routes, with the adapter in `model`.
//!
//! A route parses its own fields and the `common` ones, which become a `job::Job`. That runs the choices, and the
//! `envelope` wraps what the route's `Writer` makes of each.

mod bad_words;
pub(super) mod chat;
mod common;
mod completions;
mod constraint;
mod envelope;
mod foreign;
mod generate;
mod job;
mod leftovers;
mod prediction;
mod prompt_logprobs;
mod responses;
mod usage;

pub use self::chat::{conversation, finished_conversation};
pub use self::common::{model, refuse_leftovers};
pub use self::job::{lease, model_name};
use super::schema::openapi::Routes;

pub fn routes(routes: &mut Routes) {
    chat::routes(routes);
    completions::routes(routes);
    generate::routes(routes);
    responses::routes(routes);
}
