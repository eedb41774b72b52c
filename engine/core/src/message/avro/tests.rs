use apache_avro::{types::Value as Datum, writer::datum::GenericDatumWriter};
use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};

use super::{resolve::rewrite, types::Types};

fn record(fields: &Value) -> Value {
    json!({"type": "record", "name": "R", "fields": fields})
}

fn types(schema: &Value) -> Types {
    Types::parse(schema.to_string().as_bytes()).unwrap()
}

/// What `apache-avro` writes for a value.
fn bytes(schema: &Value, value: Value) -> Vec<u8> {
    let schema = apache_avro::Schema::parse(schema.clone()).unwrap();
    let datum = Datum::try_from(value).unwrap().resolve(&schema).unwrap();
    let writer = GenericDatumWriter::builder(&schema).build().unwrap();
    writer.write_value_to_vec(datum).unwrap()
}

/// A record whose one field is written as `from` and read as `to`.
fn resolve(from: Value, value: Value, to: &Value) -> Result<Vec<u8>, String> {
    let [from, to] = [&from, to].map(|it| record(&json!([{"name": "f", "type": it}])));
    rewrite(
        &bytes(&from, json!({"f": value})),
        &types(&from),
        &types(&to),
    )
}

fn colours(symbols: &[&str], default: Option<&str>) -> Value {
    let mut colours = json!({"type": "enum", "name": "Colour", "symbols": symbols});
    if let Some(default) = default {
        colours["default"] = default.into();
    }
    colours
}

#[test]
fn values_are_promoted_and_find_their_branch_and_symbol() {
    let millis = json!({"type": "long", "logicalType": "timestamp-millis"});
    let list = |items| json!({"type": "array", "items": items});
    let map = |values| json!({"type": "map", "values": values});
    for (from, value, to, expected) in [
        (json!("int"), json!(-70), json!("long"), json!(-70)),
        (json!("long"), json!(3), json!("float"), json!(3.0)),
        (json!("float"), json!(1.5), json!("double"), json!(1.5)),
        (json!("string"), json!("é"), json!("bytes"), json!("é")),
        (millis, json!(1234), json!("long"), json!(1234)),
        (json!(["null", "int"]), json!(7), json!("long"), json!(7)),
        (json!("int"), json!(7), json!(["null", "long"]), json!(7)),
        (
            json!(["null", "int"]),
            json!(null),
            json!(["int", "null"]),
            json!(null),
        ),
        (
            list("int"),
            json!([1, 2]),
            list("double"),
            json!([1.0, 2.0]),
        ),
        (
            map("int"),
            json!({"a": 1}),
            map("double"),
            json!({"a": 1.0}),
        ),
        (
            colours(&["A", "B"], None),
            json!("B"),
            colours(&["B", "A"], None),
            json!("B"),
        ),
        (
            colours(&["A", "B"], None),
            json!("A"),
            colours(&["B", "C"], Some("C")),
            json!("C"),
        ),
    ] {
        assert_eq!(resolve(from, value, &to), Ok(bytes(&to, expected)), "{to}");
    }
}

#[test]
fn what_does_not_resolve_is_an_error_that_names_the_field() {
    let time = |unit| json!({"type": "long", "logicalType": format!("timestamp-{unit}")});
    for (from, value, to, cause) in [
        (
            json!("long"),
            json!(1),
            json!("int"),
            "long cannot be read as this int",
        ),
        (
            json!(["null", "int"]),
            json!(null),
            json!("int"),
            "null cannot",
        ),
        (
            time("millis"),
            json!(1),
            time("micros"),
            "timestamp-millis was written",
        ),
        (
            colours(&["A"], None),
            json!("A"),
            colours(&["B"], None),
            "\"A\" is unknown",
        ),
    ] {
        let error = resolve(from, value, &to).unwrap_err();
        assert!(
            error.contains("field `f`") && error.contains(cause),
            "{error}"
        );
    }
}

#[test]
fn fields_are_matched_by_name_or_alias_and_filled_with_defaults() {
    let inner = json!({"type": "record", "name": "I", "fields": [{"name": "n", "type": "int"}]});
    let writer = record(&json!([
        {"name": "dropped", "type": {"type": "array", "items": inner}},
        {"name": "b", "type": "I"},
        {"name": "old", "type": "string"},
    ]));
    let mut fields = json!([
        {"name": "new", "aliases": ["old"], "type": "string"},
        {"name": "b", "type": inner},
        {"name": "c", "type": ["null", "I"], "default": null},
        {"name": "d", "type": "I", "default": {"n": 9}},
        {"name": "e", "type": {"type": "array", "items": "double"}, "default": [0.5]},
    ]);
    let body = bytes(
        &writer,
        json!({"dropped": [{"n": 1}], "b": {"n": 2}, "old": "x"}),
    );
    let expected = json!({"new": "x", "b": {"n": 2}, "c": null, "d": {"n": 9}, "e": [0.5]});
    let read = |fields: &Value| rewrite(&body, &types(&writer), &types(&record(fields)));
    assert_eq!(read(&fields), Ok(bytes(&record(&fields), expected)));
    fields[3].as_object_mut().unwrap().remove("default");
    assert!(
        read(&fields)
            .unwrap_err()
            .contains("`d`: the writer's schema lacks it")
    );
}

#[test]
fn records_of_one_shape_keep_their_branch_by_name() {
    let event = |name| json!({"type": "record", "name": name, "fields": []});
    let writer = types(&json!([
        event("java.Outer$.Paid"),
        event("java.Outer$.Refunded")
    ]));
    let reader = types(&json!([event("Refunded"), event("Paid")]));
    assert_eq!(rewrite(&[2], &writer, &reader), Ok(vec![0]));
}

#[test]
fn endless_arrays_and_nesting_are_refused() {
    let nulls = types(&json!({"type": "array", "items": "null"}));
    let itself = types(&record(&json!([{"name": "next", "type": "R"}])));
    for (schema, body) in [(nulls, &[0xfe, 0xff, 0xff, 0xff, 0x7f][..]), (itself, &[])] {
        assert!(rewrite(body, &schema, &schema).unwrap_err().contains("too"));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_datum_is_kept_whole_and_refused_when_cut_or_padded(
        numbers in vec(any::<i64>(), 0..5),
        text: String,
        cut: prop::sample::Index,
    ) {
        let schema = record(&json!([
            {"name": "numbers", "type": {"type": "array", "items": "long"}},
            {"name": "text", "type": ["null", "string"]},
        ]));
        let body = bytes(&schema, json!({"numbers": numbers, "text": text}));
        let read = |body: &[u8]| rewrite(body, &types(&schema), &types(&schema));
        prop_assert!(read(&body[..cut.index(body.len())]).is_err());
        prop_assert!(read(&[&body[..], &[0]].concat()).is_err());
        prop_assert_eq!(read(&body), Ok(body.clone()));
    }
}
