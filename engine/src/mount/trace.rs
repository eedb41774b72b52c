//! A span for each call, named as OpenTelemetry's messaging conventions ask.

use callboard_core::{Layers, publish::Interceptor};
use tracing::{Instrument, Level, field::Empty};

use crate::{Context, HandlerOutcome, Middleware, Next, Outcome};

pub(crate) const TARGET: &str = "callboard::delivery";

/// The outermost middleware. There is none, and so no cost, unless something wants the spans.
pub(crate) fn layers(protocol: &'static str) -> Layers {
    let mut layers = Layers::default();
    if tracing::span_enabled!(target: TARGET, Level::INFO) {
        layers.push(Spans(protocol));
    }
    layers
}

/// What a publisher passes messages through: with `otel` the trace context, and then `layers`.
pub(crate) fn publishing(layers: &Layers) -> Interceptor {
    #[cfg(feature = "otel")]
    let layers = &w3c::layers().around(layers);
    layers.clone().into_interceptor()
}

struct Spans(&'static str);

impl Middleware for Spans {
    async fn handle(&self, ctx: &Context<'_>, next: Next<'_>) -> HandlerOutcome {
        let span = tracing::info_span!(
            target: TARGET,
            "process",
            messaging.system = self.0,
            messaging.operation.name = "process",
            "messaging.operation.type" = "process",
            messaging.destination.name = ?Plain(ctx.subject()),
            messaging.destination.subscription.name = ctx.subscription(),
            messaging.message.id = ctx.message().id(),
            messaging.batch.message_count = Some(ctx.batch().len() as i64).filter(|it| *it > 1),
            callboard.attempt = i64::from(ctx.attempt()),
            "error.type" = Empty,
            otel.name = Empty,
            otel.kind = cfg!(feature = "otel").then_some("consumer"),
            otel.status_code = Empty,
        );
        if span.is_disabled() {
            return next.run().await;
        }
        #[cfg(feature = "otel")]
        w3c::adopt(&span, ctx);
        let mut mark = ErrorMark(&span, Some("interrupted"));
        let outcome = next.run().instrument(span.clone()).await;
        mark.1 = outcome.outcomes().iter().find_map(|outcome| match outcome {
            Outcome::Failed(_) => Some("failed"),
            Outcome::Rejected(_) => Some("rejected"),
            Outcome::Undecodable(_) => Some("undecodable"),
            _ => None,
        });
        outcome
    }
}

/// Text from a message, which must not steer a terminal that shows the log.
struct Plain<'a>(&'a str);

impl std::fmt::Debug for Plain<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&callboard_core::one_line(self.0, 1024))
    }
}

/// Marks the span with its error when dropped, which a panic and a timeout also do.
struct ErrorMark<'a>(&'a tracing::Span, Option<&'static str>);

impl Drop for ErrorMark<'_> {
    fn drop(&mut self) {
        if let Some(error) = self.1 {
            self.0.record("error.type", error);
            self.0.record(
                "otel.status_code",
                cfg!(feature = "otel").then_some("error"),
            );
        }
    }
}

#[cfg(feature = "otel")]
mod w3c {
    use std::collections::HashMap;

    use opentelemetry::{propagation::TextMapPropagator, trace::TraceContextExt};
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use super::Layers;
    use crate::{Context, Message, Middleware};

    const HEADERS: [&str; 2] = ["traceparent", "tracestate"];

    fn carried_by(message: &Message) -> HashMap<String, String> {
        let value = |name: &str| Some((name.to_owned(), message.headers.get_str(name)?.to_owned()));
        HEADERS.into_iter().filter_map(value).collect()
    }

    /// Makes the span a child of its message's trace. A batch has many, so it links to them.
    pub(super) fn adopt(span: &Span, ctx: &Context<'_>) {
        span.record("otel.name", format!("process {}", ctx.subscription()));
        let root = opentelemetry::Context::new();
        for received in ctx.batch() {
            let sender = TraceContextPropagator::new()
                .extract_with_context(&root, &carried_by(&received.message));
            match ctx.batch().len() {
                // It fails if no layer exports spans.
                1 => drop(span.set_parent(sender)),
                _ => span.add_link(sender.span().span_context().clone()),
            }
        }
    }

    pub(super) fn layers() -> Layers {
        let mut layers = Layers::default();
        layers.push(Carrier);
        layers
    }

    /// Gives an outgoing message the current span's context, or else that of its cause.
    struct Carrier;

    impl Middleware for Carrier {
        fn publish(&self, message: &mut Message, cause: Option<&Message>) -> Result<(), String> {
            if message.headers.get_str(HEADERS[0]).is_some() {
                return Ok(());
            }
            let mut headers = HashMap::new();
            TraceContextPropagator::new().inject_context(&Span::current().context(), &mut headers);
            if headers.is_empty() {
                headers.extend(cause.into_iter().flat_map(carried_by));
            }
            for (name, value) in headers.into_iter().filter(|(_, value)| !value.is_empty()) {
                message.headers.insert(name, value);
            }
            Ok(())
        }
    }
}
