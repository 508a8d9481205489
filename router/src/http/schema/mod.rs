//! Reads a body's fields, and writes the OpenAPI document by running the same parsers.

pub mod common_fields;
pub mod fields;
pub mod openapi;
