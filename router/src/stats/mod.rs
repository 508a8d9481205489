//! Histograms, and the page that shows metrics. Nothing here knows what is measured.

pub mod histogram;
mod page;

pub use self::histogram::Histogram;
pub use self::page::Page;
