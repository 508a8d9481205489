//! Counts of tokens, written as vLLM takes them.

/// `None` is `auto`. clap would read a spelt-out `Option` as an optional value.
pub type Length = Option<u32>;

const UNITS: [(char, f64); 4] = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1_048_576.0)];

pub fn at_least<const LEAST: u32>(text: &str) -> Result<Length, String> {
    if text == "-1" || text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let scaled = |(suffix, unit): &(char, f64)| Some((text.strip_suffix(*suffix)?.parse::<f64>().ok()? * unit).round());
    let tokens = UNITS.iter().find_map(scaled).or_else(|| text.parse::<u32>().ok().map(f64::from));
    match tokens.filter(|tokens| (f64::from(LEAST)..=f64::from(u32::MAX)).contains(tokens)) {
        Some(tokens) => Ok(Some(tokens as u32)),
        None => Err(format!("give {LEAST} or more tokens, such as 4096, 8k (8,000) or 8K (8,192), or `auto`")),
    }
}
