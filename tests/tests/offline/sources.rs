//! Subject parameters, and mounting a handler on another source.

use callboard::{Cause, Source, prelude::*, testing::TestApp};
use callboard_tests::assert_mentions;
use serde::Deserialize;

use crate::{engine, nats, test_app};

#[derive(Deserialize)]
struct Place {
    shop: u8,
    tenant: String,
}

#[subscriber("tenants.{tenant}.shops.{shop}.>")]
async fn by_name(_: &u8, Path(place): Path<Place>) -> Reply<String> {
    Reply(format!("{} {}", place.tenant, place.shop))
}

#[subscriber("tenants.{tenant}.shops.{shop}.>")]
async fn in_order(_: &u8, Path((tenant, shop)): Path<(String, u8)>) -> Reply<String> {
    Reply(format!("{tenant} {shop}"))
}

#[subscriber("tenants.{tenant}.orders")]
async fn alone(
    _: &u8,
    Path(tenant): Path<String>,
    ctx: &mut Context<'_>,
) -> Result<Reply<String>, &'static str> {
    (ctx.attempt() > 1)
        .then_some(Reply(tenant))
        .ok_or("not yet")
}

#[tokio::test]
async fn a_struct_or_a_tuple_is_read_and_a_bad_token_is_a_letter() {
    let app = engine().with_broker(MemoryBroker::new(), |b| {
        b.defaults().reply_to("out");
        b.include(by_name);
        b.include(in_order);
    });
    let app = TestApp::start(app).await.unwrap();
    app.publish("tenants.größe.shops.7.orders.new", &0).await;
    app.publish("tenants.acme.shops.many.orders", &0).await;
    assert_eq!(app.published("out").payloads::<String>(), ["größe 7"; 2]);
    let letters = app.dead_letters();
    assert_eq!(letters.len(), 2);
    for letter in letters {
        assert_eq!(letter.cause, Cause::Undecodable);
        assert_mentions(&letter.error, &["shops.many", "invalid parameter"]);
    }
}

#[tokio::test]
async fn a_retry_has_the_parameters_of_its_own_subject_on_either_source() {
    let stored = JetStreamSubject::new("old.{tenant}", "OLD").and_subject("older.*.{tenant}");
    let app = test_app(|b| {
        b.defaults().out_retry("again").reply_to("out");
        b.include(alone);
        b.include(alone)
            .name("stored")
            .source(stored.durable("all"));
    })
    .await;
    for subject in ["tenants.a.orders", "old.b", "older.x.c"] {
        app.publish(subject, &0).await;
        app.advance(std::time::Duration::from_secs(60)).await;
    }
    assert_eq!(app.published("out").payloads::<String>(), ["a", "b", "c"]);
}

#[tokio::test]
async fn start_up_refuses_parameters_that_cannot_work() {
    let two = JetStreamSubject::new("a.{tenant}.{shop}", "S").and_subject("b.{tenant}");
    let cases: [(Source, &str); 8] = [
        ("a.{tenant}.{store}".into(), "the parameter `{shop}`"),
        ("a.{tenant}".into(), "exactly 2 parameters"),
        ("a.*".into(), "exactly one"),
        (two.into(), "in \"b.{tenant}\""),
        ("a.t-{tenant}".into(), "stray brace"),
        ("a.{x}.{x}".into(), "twice"),
        (CoreSubject::new("a.{x}").into(), "CoreWildcard"),
        (PulsarSubscription::new("a.{x}", "s").into(), "only NATS"),
    ];
    for (source, reason) in cases {
        let app = engine().with_broker(nats(), |b| {
            b.defaults().out_retry("again").reply_to("out");
            b.include(by_name).source(source.clone());
            b.include(in_order).source(source.clone());
            b.include(alone).source(source);
        });
        assert_mentions(TestApp::start(app).await.err().unwrap(), &[reason]);
    }
}

#[tokio::test]
async fn start_up_refuses_parameters_where_they_would_have_no_effect() {
    #[subscriber(CoreWildcard::new("a.{shop}"))]
    async fn many(_: &[u8], _: Path<u8>) {}
    #[subscriber(CoreWildcard::new("b.{shop}"))]
    async fn one(number: &u8) -> Reply<u8> {
        Reply(*number)
    }
    let app = engine().with_broker(nats(), |b| {
        b.include(many).out_retry("again");
        b.include(one)
            .reply_to("c.{shop}")
            .out_retry("d.{shop}")
            .dead_letter("e.{shop}");
    });
    let reasons = [
        "cannot take a `Path`",
        "reply_to(\"c.{shop}\") has",
        "out_retry(\"d.",
        "dead_letter(\"e.",
    ];
    assert_mentions(TestApp::start(app).await.err().unwrap(), &reasons);
}

#[subscriber]
async fn keyed(_: &u8) {}

#[tokio::test]
async fn start_up_refuses_a_token_that_cannot_be_a_key() {
    let of = |subjects: &str| {
        let mut subjects = subjects.split(' ');
        let first = JetStreamSubject::new(subjects.next().unwrap(), "S").durable("d");
        Source::from(subjects.fold(first, |source, it| source.and_subject(it)))
    };
    let start = async |source: Source, place| {
        let mount = |b: &mut Mounts| _ = b.include(keyed).source(source).by_token(place);
        TestApp::start(engine().with_broker(nats(), mount)).await
    };
    for (subjects, place, reasons) in [
        ("ledger.*", 2, ["finds no key", "wildcard is by_token(1)"]),
        ("ledger", 1, ["finds no key", "counted from 0"]),
        ("bank.ledger.{id}", 1, ["the key \"ledger\"", "by_token(2)"]),
        ("a.> a.b.*", 0, ["the key \"a\"", "by_token(1)"]),
    ] {
        assert_mentions(start(of(subjects), place).await.unwrap_err(), &reasons);
    }
    for (subjects, place) in [
        ("a.*", 1),
        ("a.>", 1),
        ("a.>", 4),
        ("a.* b.*", 0),
        ("a b.*", 1),
        ("a.b", 1),
    ] {
        start(of(subjects), place).await.unwrap();
    }
    let pulsar = PulsarBroker::new("pulsar://localhost:6650");
    let on_topic = engine().with_broker(pulsar, |b| {
        _ = b.include(keyed).source("ledger").by_token(1)
    });
    assert_mentions(TestApp::start(on_topic).await.unwrap_err(), &["`by_key()`"]);
}
