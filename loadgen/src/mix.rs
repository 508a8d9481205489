//! A mix is a named set of adapters that share the requests of a trial.

use serde::Serialize;

/// The name of the mix that has no adapter.
pub const BASE: &str = "base";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mix {
    pub name: String,
    /// What requests put in `model`. Never empty.
    pub models: Vec<String>,
}

impl Mix {
    pub fn base(model: &str) -> Self {
        Self { name: BASE.into(), models: vec![model.into()] }
    }

    pub fn is_base(&self) -> bool {
        self.name == BASE
    }

    /// Reads `[NAME=]ADAPTER,...` or `[NAME=]@FILE`. A name has no slash, so a path may hold `=`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, list) = text.split_once('=').filter(|(name, _)| !name.contains('/')).unwrap_or((text, text));
        let models: Vec<String> = match list.strip_prefix('@') {
            Some(file) => std::fs::read_to_string(file)
                .map_err(|error| format!("cannot read {file} ({error}); name a file with one adapter a line"))?
                .lines()
                .map(|line| line.trim().to_owned())
                .filter(|line| !line.is_empty())
                .collect(),
            None => list.split(',').map(|adapter| adapter.trim().to_owned()).collect(),
        };
        // Servers answer an empty `model` with the base, which would look like an adapter that costs nothing.
        if name.is_empty() || models.is_empty() || models.iter().any(String::is_empty) {
            return Err("a name or an adapter is empty; write it like `support=acme/sql,acme/legal`".into());
        }
        Ok(Self { name: name.into(), models })
    }

    /// The model of each of `requests` requests: in turn, or drawn by Zipf's law with that exponent.
    pub fn assign(&self, requests: u32, zipf: Option<f64>, rng: &mut fastrand::Rng) -> Vec<&str> {
        let Some(exponent) = zipf else {
            return self.models.iter().map(String::as_str).cycle().take(requests as usize).collect();
        };
        let mut total = 0.0;
        let bounds: Vec<f64> = (1..=self.models.len())
            .map(|place| {
                total += (place as f64).powf(-exponent);
                total
            })
            .collect();
        (0..requests)
            .map(|_| {
                let draw = rng.f64() * total;
                self.models[bounds.partition_point(|&bound| bound < draw)].as_str()
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mix_without_a_name_is_named_for_its_adapters() {
        let mix = Mix::parse("runs/lr=3,acme/sql@v2").unwrap();
        assert_eq!(mix.name, "runs/lr=3,acme/sql@v2");
        assert_eq!(mix.models, ["runs/lr=3", "acme/sql@v2"]);
    }

    #[test]
    fn an_empty_adapter_is_refused() {
        for text in ["", "x=", "=a", "x=a,,b", "a,"] {
            assert!(Mix::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn zipf_popularity_falls_with_the_place_in_the_list() {
        let mix = Mix::parse("a,b,c,d").unwrap();
        let drawn = mix.assign(25_000, Some(1.0), &mut fastrand::Rng::with_seed(1));
        for (model, expected) in [("a", 12_000), ("b", 6_000), ("c", 4_000), ("d", 3_000)] {
            let seen = drawn.iter().filter(|&&drawn| drawn == model).count();
            assert!(seen.abs_diff(expected) < 300, "{model}: {seen}");
        }
    }
}
