//! Sends a span for each call, with one for each of its phases, to an OpenTelemetry collector.
//!
//! Spans are made when the call has ended. The library batches them on a thread of its own, and drops those that a
//! slow collector leaves no room for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use axum::http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{ExporterBuildError, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};

use super::Tracker;
use super::metrics::Outcome;
use crate::blocking;
use crate::pipeline::request_log::Progress;

const FLUSH_TIME: Duration = Duration::from_secs(3);

/// The caller's own span, if it sent `traceparent`.
pub struct Parent(Context);

impl Parent {
    pub fn of(headers: &HeaderMap) -> Self {
        let field = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let fields: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(field).collect();
        Self(TraceContextPropagator::new().extract_with_context(&Context::new(), &fields))
    }
}

pub struct Exporter {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    model_id: String,
}

impl Exporter {
    /// Connects when there is something to send.
    pub fn new(endpoint: &str, model_id: String) -> Result<Self, ExporterBuildError> {
        let inner = opentelemetry_otlp::SpanExporter::builder().with_tonic().with_endpoint(endpoint).build()?;
        // The library reads `OTEL_SERVICE_NAME`, and calls a service that has none `unknown_service`.
        let mut resource = Resource::builder();
        let name = Resource::builder().build().get(&"service.name".into());
        if name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
            resource = resource.with_service_name("lorax");
        }
        let collector = Collector { inner, is_failing: AtomicBool::new(false) };
        let provider =
            SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(collector).build();
        Ok(Self { tracer: provider.tracer("lorax-router"), provider, model_id })
    }

    /// Returns the trace's id, unless the sampler left it out.
    pub(super) fn export(
        &self,
        tracker: &Tracker,
        parent: &Parent,
        progress: Option<&Progress>,
        ended: Instant,
    ) -> Option<String> {
        let (arrived, now) = (tracker.log.arrived, SystemTime::now());
        let time = |at: Instant| now - (ended - at);
        let call = self.tracer.span_builder(format!("POST {}", tracker.route)).with_kind(SpanKind::Server);
        let mut call = call.with_start_time(time(arrived)).start_with_context(&self.tracer, &parent.0);
        if !call.is_recording() {
            return None;
        }
        call.set_attributes([
            KeyValue::new("http.request.method", "POST"),
            KeyValue::new("http.route", tracker.route.clone()),
            KeyValue::new("gen_ai.request.model", self.model_id.clone()),
            KeyValue::new("lorax.request_id", tracker.id.clone()),
            KeyValue::new("lorax.outcome", tracker.outcome.label()),
        ]);
        if !matches!(tracker.outcome, Outcome::Success | Outcome::Dropped) {
            call.set_status(Status::error(tracker.outcome.label()));
        }
        if let Some(progress) = progress {
            call.set_attributes([
                KeyValue::new("lorax.adapter", progress.adapter.clone()),
                KeyValue::new("gen_ai.usage.input_tokens", progress.prompt_tokens as i64),
                KeyValue::new("gen_ai.usage.output_tokens", progress.generated_tokens as i64),
            ]);
            let within = Context::new().with_remote_span_context(call.span_context().clone());
            let phase = |name: &'static str, from, to| {
                let span = self.tracer.span_builder(name).with_start_time(time(from));
                span.start_with_context(&self.tracer, &within).end_with_timestamp(time(to));
            };
            phase("validate", arrived, progress.queued);
            phase("queue", progress.queued, progress.times.map_or(ended, |times| times.started));
            if let Some(times) = progress.times {
                phase("prefill", times.started, times.first_token);
                phase("decode", times.first_token, times.last_token);
            }
        }
        let id = call.span_context().trace_id().to_string();
        call.end_with_timestamp(now);
        Some(id)
    }

    /// Sends what is waiting, and no more after that.
    pub async fn shutdown(&self) {
        let provider = self.provider.clone();
        let _ = blocking::run(move || provider.shutdown_with_timeout(FLUSH_TIME)).await;
    }
}

/// Logs an outage once.
#[derive(Debug)]
struct Collector {
    inner: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Collector {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.inner.export(batch).await;
        if let (false, Err(error)) = (self.is_failing.swap(outcome.is_err(), Relaxed), &outcome) {
            tracing::warn!("traces are being dropped ({error}); `--otlp-endpoint` must be a collector's gRPC port");
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
