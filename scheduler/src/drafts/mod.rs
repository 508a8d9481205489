//! Guesses a request's next tokens, and how likely each guess is. `scheduler/speculation.rs` decides which are worth a row.
//!
//! A draft can only change how many tokens a step yields, never which. So nothing here bears on an answer.

mod chances;
mod drafter;
mod history;
mod index;
mod prediction;

pub(crate) use drafter::Drafter;
pub(crate) use history::Histories;
pub use prediction::Prediction;
