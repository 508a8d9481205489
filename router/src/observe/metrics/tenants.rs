//! Requests and tokens for each key. The operator chooses the names, so their number needs no bound.

use std::collections::BTreeMap;

use super::Outcome;
use crate::pipeline::request_log::Progress;
use crate::stats::Page;

#[derive(Clone, Default)]
pub struct Tenants(BTreeMap<String, Usage>);

#[derive(Clone, Default)]
struct Usage {
    by_outcome: BTreeMap<&'static str, u64>,
    prompt_tokens: u64,
    generated_tokens: u64,
}

impl Tenants {
    /// A call that failed or was left still counts the tokens that it had by then.
    pub fn count(&mut self, tenant: &str, outcome: Outcome, progress: Option<&Progress>) {
        let usage = self.0.entry(tenant.to_owned()).or_default();
        *usage.by_outcome.entry(outcome.label()).or_default() += 1;
        if let Some(progress) = progress {
            usage.prompt_tokens += progress.prompt_tokens;
            usage.generated_tokens += progress.generated_tokens;
        }
    }

    pub fn write(&self, page: &mut Page) {
        page.counter("lorax_tenant_requests_total", "Calls that have ended, by how.");
        for (name, usage) in &self.0 {
            for (outcome, &count) in &usage.by_outcome {
                page.series(&[("tenant", name), ("outcome", outcome)], count);
            }
        }
        page.counter("lorax_tenant_prompt_tokens_total", "Prompt tokens of those calls, cached ones included.");
        for (name, usage) in &self.0 {
            page.labelled("tenant", name, usage.prompt_tokens);
        }
        page.counter("lorax_tenant_generated_tokens_total", "Tokens that those calls generated.");
        for (name, usage) in &self.0 {
            page.labelled("tenant", name, usage.generated_tokens);
        }
    }
}
