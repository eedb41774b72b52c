//! Formats, and typed headers.

use callboard::{Encode, Format, Message, Outcome, prelude::*};
use callboard_tests::assert_mentions;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::test_app;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Point {
    x: i32,
}

#[subscriber("in")]
async fn double(point: &Point) -> Reply<Point> {
    Reply(Point { x: point.x * 2 })
}

#[subscriber("deep")]
async fn anything(_: &Value) {}

/// `x=1`.
struct Pair;

impl Format for Pair {
    fn decode(&self, body: &[u8]) -> Result<Value, String> {
        let (name, value) = str::from_utf8(body)
            .ok()
            .and_then(|text| text.split_once('='))
            .ok_or("no pair")?;
        Ok(
            serde_json::json!({ name: value.parse::<i32>().map_or(Value::from(value), Value::from) }),
        )
    }

    fn encode(&self, value: &Value) -> Result<Vec<u8>, String> {
        Ok(format!("x={}", value["x"]).into())
    }
}

#[tokio::test]
async fn a_fault_between_fields_is_blamed_on_none_of_them() {
    let app = test_app(|b| _ = b.include(double).reply_to("out")).await;
    app.publish_raw("in", r#"{"x": 1,}"#).await;
    assert_mentions(
        &app.dead_letters()[0].error,
        &["invalid JSON: trailing comma"],
    );
}

#[tokio::test]
async fn each_codec_reads_writes_and_names_what_is_wrong() {
    let cases: [(Codec, [&[u8]; 3], &str); 4] = [
        (
            Codec::Json,
            [b"{\"x\":2}", b"{\"x\":4}", b"{\"x\":\"a\"}"],
            "invalid JSON in field `x`",
        ),
        (
            Codec::MessagePack,
            [b"\x81\xa1x\x02", b"\x81\xa1x\x04", b"\x81\xa1x\xa1a"],
            "invalid MessagePack in field `x`",
        ),
        (
            Codec::Cbor,
            [b"\xa1ax\x02", b"\xa1ax\x04", b"\xa1axaa"],
            "invalid CBOR",
        ),
        (Pair.into(), [b"x=2", b"x=4", b"x=a"], "field `x`"),
    ];
    for (codec, [two, four, wrong], reason) in cases {
        let app = test_app(|b| {
            b.defaults().codec(codec);
            b.include(double).reply_to("out");
        })
        .await;
        app.publish_raw("in", two).await;
        app.publish_raw("in", wrong).await;
        assert_eq!(app.published("out")[0].payload, four);
        assert_mentions(&app.dead_letters()[0].error, &[reason]);
    }
}

#[tokio::test]
async fn deep_nesting_is_refused_in_every_format() {
    for (codec, open) in [
        (Codec::Json, b'['),
        (Codec::MessagePack, 0x91),
        (Codec::Cbor, 0x81),
    ] {
        let app = test_app(|b| _ = b.include(anything).codec(codec)).await;
        app.publish_raw("deep", vec![open; 100_000]).await;
        let error = app.dead_letters()[0].error.to_lowercase();
        assert!(
            error.contains("recursion") || error.contains("depth"),
            "{error}"
        );
    }
}

#[derive(Clone, PartialEq, prost14::Message)]
#[prost(prost_path = "prost14")]
struct Count {
    #[prost(uint32, tag = "1")]
    value: u32,
}

#[subscriber("in")]
async fn increment(count: &Proto<Count>) -> Reply<Proto<Count>> {
    Reply(Proto(Count {
        value: count.value + 1,
    }))
}

#[test]
fn a_null_value_is_no_empty_protobuf_message() {
    let mut message = callboard::Message::new("in", "");
    let decode =
        |it: &_| <Proto<Count> as callboard::Payload>::decode(it, &Codec::Json).map(|it| it.value);
    assert_eq!(decode(&message), Ok(0));
    message.details_mut().null_value = true;
    assert_eq!(decode(&message), Err("the value is null".into()));
}

#[tokio::test]
async fn protobuf_goes_by_the_payload_s_type() {
    let app = test_app(|b| _ = b.include(increment).reply_to("out")).await;
    app.publish_raw(
        "in",
        Proto(Count { value: 1 }).encode(&Codec::Json).unwrap(),
    )
    .await;
    app.publish_raw("in", &b"\x08"[..]).await;
    assert_eq!(app.published("out")[0].payload, b"\x08\x02"[..]);
    assert_mentions(&app.dead_letters()[0].error, &["Count.value"]);
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Meta {
    tenant_id: u32,
    note: Option<String>,
}

#[subscriber("in")]
async fn greet(_: &Raw, meta: TypedHeaders<Meta>) -> HandlerOutcome {
    HandlerOutcome::reject(format!("{} {:?}", meta.tenant_id, meta.note))
}

#[tokio::test]
async fn typed_headers_ignore_case_and_name_what_is_missing() {
    let app = test_app(|b| _ = b.include(greet)).await;
    let cases: [&[(&str, &str)]; 4] = [
        &[("TENANT-ID", "7")],
        &[("Tenant-Id", "7"), ("note", "hi")],
        &[],
        &[("tenant-id", "x")],
    ];
    for headers in cases {
        app.publish_message(Message::new("in", "").with_headers(headers.iter().copied().collect()))
            .await;
    }
    app.subscription("greet").assert_outcomes(&[
        Outcome::Rejected("7 None".into()),
        Outcome::Rejected("7 Some(\"hi\")".into()),
        Outcome::Undecodable("missing header `tenant-id`".into()),
        Outcome::Undecodable(
            "invalid header `tenant-id`: cannot parse u32: invalid digit found in string".into(),
        ),
    ]);
}
