//! Writes metrics in Prometheus's text format, or in LoRAX's JSON.

use std::fmt::Write;

use serde_json::{Map, Value, json};

use super::Histogram;

pub type Labels<'a> = &'a [(&'static str, &'a str)];

pub struct Page {
    form: Form,
    /// The metric being written.
    name: &'static str,
}

enum Form {
    Text(String),
    Json(Map<String, Value>),
}

impl Page {
    pub fn text() -> Self {
        Self { form: Form::Text(String::new()), name: "" }
    }

    pub fn json() -> Self {
        Self { form: Form::Json(Map::new()), name: "" }
    }

    pub fn finish(self) -> String {
        match self.form {
            Form::Text(text) => text,
            Form::Json(metrics) => Value::Object(metrics).to_string(),
        }
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "counter", help)
    }

    pub fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "gauge", help)
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "histogram", help)
    }

    /// One without quantiles.
    pub fn summary(&mut self, name: &'static str, help: &str, sum: u64, count: u64) {
        self.begin(name, "summary", help);
        self.sample("_sum", "", sum as f64);
        self.sample("_count", "", count as f64);
    }

    fn begin(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        self.name = name;
        match &mut self.form {
            Form::Text(text) => drop(writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}")),
            Form::Json(metrics) => drop(metrics.insert(name.to_owned(), json!({"type": kind, "data": []}))),
        }
        self
    }

    pub fn value(&mut self, value: impl Number) {
        self.sample("", "", value.as_f64());
    }

    pub fn labelled(&mut self, key: &'static str, label: &str, value: impl Number) -> &mut Self {
        self.series(&[(key, label)], value)
    }

    pub fn series(&mut self, labels: Labels, value: impl Number) -> &mut Self {
        self.sample("", &spell(labels), value.as_f64());
        self
    }

    pub fn observations(&mut self, labels: Labels, histogram: &Histogram) -> &mut Self {
        let (labels, count) = (spell(labels), histogram.count() as f64);
        let comma = if labels.is_empty() { "" } else { "," };
        for (bound, below) in histogram.buckets() {
            self.sample("_bucket", &format!("{labels}{comma}le=\"{bound}\""), below as f64);
        }
        self.sample("_bucket", &format!("{labels}{comma}le=\"+Inf\""), count);
        self.sample("_sum", &labels, histogram.sum);
        self.sample("_count", &labels, count);
        self
    }

    fn sample(&mut self, suffix: &str, labels: &str, value: f64) {
        let name = self.name;
        match &mut self.form {
            Form::Text(text) if labels.is_empty() => drop(writeln!(text, "{name}{suffix} {value}")),
            Form::Text(text) => drop(writeln!(text, "{name}{suffix}{{{labels}}} {value}")),
            Form::Json(metrics) => {
                let key = match labels {
                    "" => suffix.trim_start_matches('_').to_owned(),
                    _ => format!("{name}{suffix}{{{labels}}}"),
                };
                let data = metrics[name]["data"].as_array_mut().expect("`begin` made it");
                data.push(json!({"key": key, "value": value}));
            }
        }
    }
}

/// These three escapes are all that the format has.
fn spell(labels: Labels) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    labels.iter().map(|(key, value)| format!("{key}=\"{}\"", escape(value))).collect::<Vec<_>>().join(",")
}

/// Prometheus keeps every value as a float.
pub trait Number {
    fn as_f64(&self) -> f64;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Number for $number {
            fn as_f64(&self) -> f64 {
                *self as f64
            }
        }
    )*};
}
numbers!(u8, u32, u64, usize, f64);
