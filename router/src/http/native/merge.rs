//! Reads and checks `merged_adapters`.

use crate::adapters::{BASE_MODEL, Merge, Recipe, SignMethod, Strategy};
use crate::error::Result;
use crate::http::schema::fields::{FieldType, Fields, refuse_unknown};

const MAX_ADAPTERS: usize = 32;
const SYNONYMS: &[(&str, &str)] =
    &[("adapter_ids", "ids"), ("combination_type", "merge_strategy"), ("strategy", "merge_strategy")];

impl FieldType for Strategy {
    const EXPECTED: &'static str = "one of `linear`, `ties`, `dare_linear`, `dare_ties` and `cat`";
}

impl FieldType for SignMethod {
    const EXPECTED: &'static str = "`total` or `frequency`";
}

pub fn parse_merge(parameters: &mut Fields) -> Result<Option<Merge>> {
    let is_absent = !parameters.has("merged_adapters");
    let mut fields = parameters.object("merged_adapters", "Adapters to merge, in place of `adapter_id`.")?;
    let ids = fields.list::<String>("ids", 1..=MAX_ADAPTERS, "adapter ids", "Each is named as in `adapter_id`.")?;
    let weights = fields.list::<f64>("weights", 1..=MAX_ADAPTERS, "numbers", "One for each id.")?;
    let strategy: Strategy = fields.take("merge_strategy", "By default `linear`.")?.unwrap_or_default();
    let density =
        fields.number("density", 0.0.., "The share of weights that `ties` and the `dare` strategies keep.")?;
    let sign_method = fields.take("majority_sign_method", "How signs are voted on. By default `total`.")?;
    refuse_unknown(&[&fields], SYNONYMS)?;

    let ids = ids.or(is_absent.then(Vec::new));
    let ids = fields.required("ids", ids, &format!("a list of 1 to {MAX_ADAPTERS} adapter ids"))?;
    let weights = weights.filter(|weights| weights.len() == ids.len()).or(is_absent.then(Vec::new));
    let weights = fields.required("weights", weights, "a list with one number for each of `ids`")?;
    if is_absent {
        return Ok(None);
    }
    if ids.iter().any(|id| id.is_empty() || id == BASE_MODEL) {
        return Err(fields.must_be("ids", "adapters, and one of them means the base model; leave it out"));
    }
    // LoRAX ignores the rest when there is one id. `cat` is ours, and promises the weighted sum.
    if ids.len() == 1 && strategy != Strategy::Cat {
        return Ok(Some(Merge { ids, recipe: None }));
    }
    let density = density.unwrap_or(0.0);
    if strategy.prunes() && density == 0.0 {
        return Err(fields.must_be("density", "above 0 for this strategy: it is the share of weights to keep"));
    }
    Ok(Some(Merge { ids, recipe: Some(Recipe::new(&weights, strategy, density, sign_method.unwrap_or_default())) }))
}
