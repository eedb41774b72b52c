//! Spans, and W3C context on its way through retries, replies and dead letters.

use std::sync::Arc;

use callboard::prelude::*;
use callboard_tests::{Job, Server, Step, assert_mentions, eventually, ms};
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use parking_lot::Mutex;
use tracing_subscriber::prelude::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const SENDER: &str = "00f067aa0ba902b7";

#[derive(Clone, Debug, Default)]
struct Collector(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Collector {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let is_ours = |span: &SpanData| span.span_context.trace_id().to_string() == TRACE;
        self.0.lock().extend(batch.into_iter().filter(is_ours));
        Ok(())
    }
}

#[subscriber("jobs")]
async fn traced(job: &Job, ctx: &mut Context<'_>) -> Result<Reply<u64>, HandlerOutcome> {
    callboard_tests::Scripted::default()
        .handle(job, &(), ctx)
        .await?;
    ctx.publisher()
        .publish("out.published", &job.id)
        .await
        .map_err(HandlerOutcome::fail)?;
    Ok(Reply(job.id))
}

async fn with_no_exporter_the_context_is_passed_on() {
    let server = Server::start().await;
    server.add_stream("OUT", "out.*").await;
    let _app = server
        .run(|b| _ = b.include(traced).reply_to("out.replied"))
        .await;
    let parent = format!("00-{TRACE}-{SENDER}-01");
    server
        .send_with("jobs", &[("Traceparent", &parent)], Job::bytes(1, &[]))
        .await;
    for message in both_outputs(&server).await {
        assert_eq!(message.headers.get_str("traceparent"), Some(&*parent));
    }
}

async fn both_outputs(server: &Server) -> Vec<callboard_tests::Letter> {
    eventually(async || {
        Some(server.stored("OUT").await)
            .filter(|it| it.len() == 2)
            .ok_or("not both".into())
    })
    .await
}

#[tokio::test]
async fn one_trace_runs_through_retries_replies_and_dead_letters() {
    // First, since the subscriber is the process's and cannot be taken away again.
    with_no_exporter_the_context_is_passed_on().await;
    let collector = Collector::default();
    let provider = SdkTracerProvider::builder()
        .with_simple_exporter(collector.clone())
        .build();
    let spans = tracing_subscriber::filter::Targets::new()
        .with_target("callboard::delivery", tracing::Level::INFO);
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing_subscriber::registry()
        .with(layer)
        .with(spans)
        .init();
    let server = Server::start().await;
    server.add_stream("OUT", "out.*").await;
    let app = server
        .run(|b| _ = b.include(traced).reply_to("out.replied").backoff(ms(1)))
        .await;

    let parent = format!("00-{TRACE}-{SENDER}-01");
    let headers = [("TraceParent", &*parent), ("TRACESTATE", "shop=1")];
    let spans = async |count| {
        eventually(async || {
            Some(collector.0.lock().clone())
                .filter(|it| it.len() == count)
                .ok_or("no spans".into())
        })
        .await
    };
    server
        .send_with("jobs", &headers, Job::bytes(1, &[Step::Panic, Step::Ack]))
        .await;
    let last = spans(2).await[1].span_context.span_id();
    for message in both_outputs(&server).await {
        assert_eq!(
            message.headers.get_str("traceparent").unwrap(),
            format!("00-{TRACE}-{last}-01")
        );
        assert_eq!(message.headers.get_str("tracestate").unwrap(), "shop=1");
    }

    server
        .send_with("jobs", &headers, Job::bytes(2, &[Step::Reject]))
        .await;
    server.letters(Server::DEFAULT_STORE, 1).await;
    app.dead_letters()
        .replay(Default::default(), Default::default())
        .finished()
        .await;
    let spans = spans(4).await;
    for span in &spans {
        assert_eq!(
            (&*span.name, &span.span_kind),
            ("process traced", &SpanKind::Consumer)
        );
        assert_eq!(span.parent_span_id.to_string(), SENDER);
    }
    let failed: Vec<_> = spans
        .iter()
        .map(|it| matches!(it.status, Status::Error { .. }))
        .collect();
    assert_eq!(failed, [true, false, true, true]);
    let attributes: Vec<_> = spans[1]
        .attributes
        .iter()
        .map(|it| format!("{}={}", it.key, it.value))
        .collect();
    let expected = [
        "messaging.system=nats",
        "messaging.operation.type=process",
        "messaging.destination.name=jobs",
        "callboard.attempt=2",
    ];
    assert_mentions(attributes.join(" "), &expected);
}

#[tokio::test]
async fn success_logs_nothing_and_a_storm_is_summarised() {
    let (server, shop) = crate::stores::jetstream().await;
    let service = shop.fixed().with("FAILS_ON", "0").serve().await;
    service.take_lines();
    server.send_all("orders", 1..101, &[]).await;
    service.lines_with(100, &["billing "]).await;
    assert!(
        service
            .lines()
            .iter()
            .all(|it| it.starts_with("billing ") || it.starts_with("audit "))
    );
    for _ in 0..200 {
        server.send("orders", 0, &[]).await;
    }
    service.line(&["more failures and dead letters"]).await;
    assert!(service.lines_with(1, &["is now a dead letter"]).await.len() < 100);
}
