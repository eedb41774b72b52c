//! What a source asks of its stream and its consumer.

use callboard_core::{BrokerError, broker::Plan};
use serde_json::Value;

use super::filters;
use crate::{
    JetStreamSubject,
    connection::{
        api::{Api, ApiError, texts},
        streams,
        streams::{Content, nanos},
    },
    source::Start,
    subject,
};

/// The stream, `None` if it is missing, and `Value::Null` if this user may only bind to a durable.
pub(super) async fn stream(
    api: &Api,
    source: &JetStreamSubject,
) -> Result<Option<Value>, BrokerError> {
    match api.stream(&source.stream).await {
        Err(error) if error.is_denied() && source.durable.is_some() => Ok(Some(Value::Null)),
        answer => answer.map_err(|error| unreadable(source, error)),
    }
}

/// The stream, which is made if it is missing and the source says so.
pub(in crate::jetstream) async fn provide(
    api: &Api,
    source: &JetStreamSubject,
    siblings: &[Plan],
) -> Result<Value, BrokerError> {
    let (name, mut info) = (&source.stream, stream(api, source).await?);
    if let (None, Some(settings)) = (&info, &source.creates) {
        let subjects = subjects_read(name, siblings);
        let made = streams::create(api, name, &subjects, settings, Content::Source).await;
        made.map_err(|error| {
            BrokerError::from(error).context(format!("cannot create stream {name:?}"))
        })?;
        info = stream(api, source).await?;
    }
    let info = info.ok_or_else(|| missing(name))?;
    suits(&info, source)?;
    Ok(info)
}

pub(in crate::jetstream) async fn durable(
    api: &Api,
    source: &JetStreamSubject,
) -> Result<Option<Value>, BrokerError> {
    let Some(name) = &source.durable else {
        return Ok(None);
    };
    let answer = api.consumer(&source.stream, name).await;
    answer.map_err(|error| unreadable(source, error))
}

fn unreadable(source: &JetStreamSubject, error: ApiError) -> BrokerError {
    BrokerError::from(error).context(format!("cannot look at stream {:?}", source.stream))
}

/// Finds what would keep `source` from opening, and changes nothing.
pub(crate) async fn check(api: &Api, source: &JetStreamSubject) -> Result<(), BrokerError> {
    let Some(stream) = stream(api, source).await? else {
        return source
            .creates
            .as_ref()
            .map(drop)
            .ok_or_else(|| missing(&source.stream));
    };
    suits(&stream, source)?;
    match durable(api, source).await? {
        Some(info) => update(api, &stream, &info, source).await.map(drop),
        None => Ok(()),
    }
}

pub(in crate::jetstream) fn missing(stream: &str) -> BrokerError {
    BrokerError::refused(format!(
        "stream {stream:?} does not exist; create it, or add `.create_stream()` to the source"
    ))
}

/// Refuses a stream that `source` cannot read, or not safely.
pub(in crate::jetstream) fn suits(
    stream: &Value,
    source: &JetStreamSubject,
) -> Result<(), BrokerError> {
    let stored = stored_subjects(stream);
    let is_stored = |read: &&String| stored.iter().any(|it| subject::overlap(it, read));
    if let Some(read) = source.subjects.iter().find(|it| !is_stored(it)) {
        return Err(BrokerError::invalid(format!(
            "stream {:?} stores {stored:?}, so {read:?} would never get a message; add that subject to the stream",
            source.stream
        )));
    }
    match source.interest_mistake() {
        Some(mistake) if stream["config"]["retention"] == "interest" => {
            Err(BrokerError::invalid(mistake))
        }
        _ => Ok(()),
    }
}

/// Patterns that every message of the stream matches.
pub(in crate::jetstream) fn stored_subjects(stream: &Value) -> Vec<&str> {
    let config = &stream["config"];
    let other_inflow = ["mirror", "sources", "subject_transform"];
    match config.is_null() || other_inflow.iter().any(|key| !config[key].is_null()) {
        true => vec![">"],
        false => texts(&config["subjects"]),
    }
}

/// An existing durable's configuration with what the code declares, and the changes in words.
/// `None` if there are none.
pub(super) async fn update(
    api: &Api,
    stream: &Value,
    info: &Value,
    source: &JetStreamSubject,
) -> Result<Option<(Value, String)>, BrokerError> {
    let (mut config, mut changes) = (info["config"].clone(), Vec::new());
    fits(&config, source, info["name"].as_str().unwrap_or_default())?;
    if filters::may_change(api, stream, info, source).await? {
        let (old, new) = (filters::of(&info["config"]), &source.subjects);
        changes.push(format!("its filter from {old:?} to {new:?}"));
        filters::set(&mut config, new);
    }
    for (field, value) in declared(source) {
        if config[field] != value {
            changes.push(format!("{field} from {} to {value}", config[field]));
            config[field] = value;
        }
    }
    Ok((!changes.is_empty()).then(|| (config, changes.join(", "))))
}

/// Refuses a durable that no update could make fit.
fn fits(config: &Value, source: &JetStreamSubject, durable: &str) -> Result<(), BrokerError> {
    let changes_ack_wait = source
        .ack_wait
        .is_some_and(|wait| config["ack_wait"] != nanos(wait));
    let needs = [
        (
            "ack_policy",
            config["ack_policy"] != "explicit",
            "\"explicit\"",
        ),
        (
            "deliver_subject",
            !config["deliver_subject"].is_null(),
            "none, as on a pull consumer",
        ),
        ("headers_only", config["headers_only"] == true, "false"),
        (
            "priority_groups",
            !config["priority_groups"].is_null(),
            "none",
        ),
        (
            "backoff",
            changes_ack_wait && !config["backoff"].is_null(),
            "none, as it overrides the declared ack_wait",
        ),
    ];
    let differences = needs.iter().filter(|(_, differs, _)| *differs);
    let differences: Vec<_> = differences
        .map(|(field, _, need)| format!("{field} is {} and must be {need}", config[field]))
        .collect();
    if differences.is_empty() {
        return Ok(());
    }
    Err(BrokerError::invalid(format!(
        "durable {durable:?} exists with settings that the engine will not change: {}; use another durable name, or change or delete that one",
        differences.join("; ")
    )))
}

/// The fields that the code sets, and so owns, besides the filter.
pub(super) fn declared(source: &JetStreamSubject) -> Vec<(&'static str, Value)> {
    let mut fields = Vec::new();
    fields.extend(source.ack_wait.map(|wait| ("ack_wait", nanos(wait).into())));
    fields.extend(
        source
            .max_ack_pending
            .map(|most| ("max_ack_pending", most.into())),
    );
    fields
}

pub(super) fn set_start(config: &mut Value, start: Start) {
    if let Some(fields) = config.as_object_mut() {
        fields.retain(|field, _| !field.starts_with("opt_start_"));
    }
    config["deliver_policy"] = match start {
        Start::Earliest | Start::Sequence(1) => "all",
        Start::Latest => "new",
        Start::Sequence(sequence) => {
            config["opt_start_seq"] = sequence.into();
            "by_start_sequence"
        }
        Start::Time(time) => {
            config["opt_start_time"] = jiff::Timestamp::try_from(time)
                .unwrap_or_default()
                .to_string()
                .into();
            "by_start_time"
        }
    }
    .into();
}

/// The subjects that the app reads from `stream`, less those that another one covers.
pub(in crate::jetstream) fn subjects_read<'a>(stream: &str, plans: &'a [Plan]) -> Vec<&'a str> {
    let mut subjects = Vec::new();
    for plan in plans {
        if let Some(source) = plan.source.get::<JetStreamSubject>()
            && source.stream == stream
        {
            (source.subjects.iter()).for_each(|it| subject::include(&mut subjects, &**it));
        }
    }
    subjects
}
