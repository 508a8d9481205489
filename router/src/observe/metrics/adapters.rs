//! The metrics that have an `adapter` label.

use crate::pipeline::adapter_series::{AdapterTable, Series};
use crate::stats::{Histogram, Page};

pub fn write(table: &AdapterTable, page: &mut Page) {
    let all = table.all();
    page.counter("lorax_adapter_requests_total", "Calls that reached the queue, by how they ended.");
    for (name, series) in &all {
        page.series(&[("adapter", name), ("outcome", "success")], series.successes);
        page.series(&[("adapter", name), ("outcome", "failure")], series.failures);
    }
    let mut counter = |metric, help, field: fn(&Series) -> u64| {
        page.counter(metric, help);
        for (name, series) in &all {
            page.labelled("adapter", name, field(series));
        }
    };
    counter("lorax_adapter_prompt_tokens_total", "Prompt tokens, cached ones included.", |it| it.prompt_tokens);
    counter("lorax_adapter_generated_tokens_total", "Tokens generated.", |it| it.generated_tokens);
    counter("lorax_adapter_accepted_draft_tokens_total", "Generated tokens that were drafts.", |it| it.drafts.accepted);
    counter("lorax_adapter_rejected_draft_tokens_total", "Drafts that ran in vain.", |it| it.drafts.rejected);
    let mut histogram = |metric, help, field: fn(&Series) -> &Histogram| {
        page.histogram(metric, help);
        for (name, series) in &all {
            page.observations(&[("adapter", name)], field(series));
        }
    };
    histogram("lorax_adapter_queue_seconds", "Time in the queue.", |it| &it.queue);
    histogram("lorax_adapter_time_to_first_token_seconds", "From the call's arrival.", |it| &it.first_token);
    histogram("lorax_adapter_time_between_tokens_seconds", "Gaps between tokens.", |it| &it.between_tokens);
}
