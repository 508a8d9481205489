//! Connections and bodies: their limits in size and time, whatever the route.

pub mod body;
mod connections;
pub mod json;
pub mod memory;
mod write_timeout;

pub use self::connections::serve;
