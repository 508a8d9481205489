//! Refuses a setting that is given only by another route's name for it, and so would be lost.
//!
//! Front ends send one setting under several names, to suit any server. So beside ours, another name is ignored.

use crate::error::{Error, Result};
use crate::http::schema::fields::{Fields, Neutral};

/// The other name, its value that asks for nothing, and the names that work here.
pub type Misnamed = (&'static str, Neutral, &'static [&'static str]);

/// Comes before any field is taken.
pub fn refuse_misnamed(fields: &Fields, on_this_route: &[Misnamed]) -> Result<()> {
    for &(theirs, neutral, ours) in on_this_route {
        if fields.asks_for_something(theirs, neutral) && !ours.iter().any(|name| fields.has(name)) {
            return Err(Error::invalid(format!("`{theirs}` does nothing on this route; use `{}`", ours[0])));
        }
    }
    Ok(())
}
