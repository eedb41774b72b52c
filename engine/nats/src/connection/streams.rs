//! Making a stream, as safe as the server and the account allow.

use std::time::Duration;

use callboard_core::MAX_DELAY;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::api::{Api, ApiError, limit};
use crate::{Retention, Storage, StreamSettings};

pub(crate) const REPLICAS: u8 = 3;
/// In the metadata of a stream of logs, the name of its app. Several names give one stream name.
pub(crate) const APP: &str = "callboard.app";
/// For a stream that must have a size, down to what a small account can reserve.
const SIZES: [i64; 4] = [1 << 30, 128 << 20, 8 << 20, 2 << 20];
const NO_PEERS: u64 = 10005;
const NOT_CLUSTERED: u64 = 10074;
/// Refusals that fewer replicas, a smaller size or other storage could mend.
const TOO_MUCH: [u64; 9] = [
    NO_PEERS,
    NOT_CLUSTERED,
    10002,
    10023,
    10028,
    10047,
    10113,
    10120,
    10122,
];
/// A cluster that has just started may not know all of its servers yet.
const PEERS_WAIT: Duration = Duration::from_secs(3);

/// What a stream is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    /// When full it drops the oldest, so it gets no size unless it must.
    Source,
    /// When full it refuses new ones, whose sources are then kept.
    Letters,
    /// It refuses more than this many.
    Delayed(u64),
    /// It keeps the last on each subject.
    Notes,
    /// When full it refuses new ones, so it too gets no size unless it must.
    Logs,
    /// What is old matters to nobody.
    Channels,
}

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.min(MAX_DELAY).as_nanos() as u64
}

/// Another replica making it first is no error.
pub(crate) async fn create(
    api: &Api,
    name: &str,
    subjects: &[&str],
    settings: &StreamSettings,
    content: Content,
) -> Result<(), ApiError> {
    let (start, mut first_refusal) = (Instant::now(), None);
    for mut config in candidates(settings, content) {
        // A disk that is merely full is no reason to keep anything in memory for good.
        let falls_back = config["storage"] == "memory" && settings.storage.is_none();
        if falls_back && may_have_disk(api).await {
            break;
        }
        config["subjects"] = subjects.into();
        if content == Content::Logs {
            config["metadata"][APP] = (*api.instance.app).into();
        }
        if let Content::Delayed(most) = content {
            (config["max_msgs"], config["discard"]) = (most.into(), "new".into());
        }
        let refusal = loop {
            match api.create_stream(name, config.clone()).await {
                Err(error) if lacks_peers(&error) && start.elapsed() < PEERS_WAIT => {
                    sleep(Duration::from_millis(250)).await;
                }
                Err(error) if TOO_MUCH.iter().any(|code| error.is(*code)) => break error,
                Err(error) => return Err(error),
                Ok(()) => {
                    // A single server's one replica is no news.
                    let is_news = api.link.has_peers.get()
                        || config["storage"] == "memory"
                        || (matches!(content, Content::Source | Content::Logs)
                            && limit(&config, "max_bytes").is_some());
                    if let Some(refusal) = first_refusal.filter(|_| is_news) {
                        tracing::warn!(
                            "stream {name:?} is made as {config}, since the server refused more: {refusal}"
                        );
                    }
                    return Ok(());
                }
            }
        };
        first_refusal.take_if(|it: &mut ApiError| it.is(NOT_CLUSTERED));
        first_refusal.get_or_insert(refusal);
    }
    Err(first_refusal.expect("there is always a candidate"))
}

async fn may_have_disk(api: &Api) -> bool {
    let Ok(list) = api.call("STREAM.LIST", &Value::Null).await else {
        return true;
    };
    let mut streams = list["streams"].as_array().into_iter().flatten();
    streams.any(|it| it["config"]["storage"] == "file")
}

/// The same code stands for peers that lack storage.
fn lacks_peers(error: &ApiError) -> bool {
    error.is(NO_PEERS) && !error.to_string().contains("insufficient")
}

/// The configurations that `settings` leaves open, from the safest on.
fn candidates(settings: &StreamSettings, content: Content) -> Vec<Value> {
    let storages = settings
        .storage
        .map_or(vec![Storage::File, Storage::Memory], |it| vec![it]);
    let replicas = (settings.replicas).map_or(1..=REPLICAS, |it| it..=it);
    let sizes: Vec<i64> = match settings.max_bytes {
        Some(size) => vec![size as i64],
        None if content == Content::Letters => SIZES.into(),
        None if matches!(content, Content::Delayed(_)) => SIZES.into(),
        None if content == Content::Notes => SIZES.map(|it| it / 8).into(),
        None if content == Content::Channels => SIZES.map(|it| it / 16).into(),
        None if content == Content::Logs => {
            [-1].into_iter().chain(SIZES.map(|it| it / 2)).collect()
        }
        // Of a round allowance, that leaves some for the letters.
        None => [-1].into_iter().chain(SIZES.map(|it| it / 4 * 3)).collect(),
    };
    let mut all = Vec::new();
    for storage in storages {
        for replicas in replicas.clone().rev() {
            all.extend(sizes.iter().map(|size| {
                json!({
                    "storage": if storage == Storage::File { "file" } else { "memory" },
                    "num_replicas": replicas,
                    "max_bytes": size,
                    "max_age": settings.max_age.map_or(0, nanos),
                    "discard": if matches!(content, Content::Letters | Content::Logs) { "new" } else { "old" },
                    "max_msgs_per_subject": if content == Content::Notes { 1 } else { -1 },
                    "retention": retention(settings),
                })
            }));
        }
    }
    all
}

fn retention(settings: &StreamSettings) -> &'static str {
    match settings.retention {
        Retention::Limits => "limits",
        Retention::Interest => "interest",
        Retention::WorkQueue => "workqueue",
    }
}

/// Why a stream takes no message now, or would never confirm one.
pub(crate) fn refuses(info: &Value) -> Option<&'static str> {
    let config = &info["config"];
    // Within a hundredth, since hardly any message fills it to the byte.
    let is_reached = |most, held: &str, slack| {
        limit(config, most).is_some_and(|it| info["state"][held].as_u64() >= Some(it - it / slack))
    };
    let is_full =
        is_reached("max_msgs", "messages", u64::MAX) || is_reached("max_bytes", "bytes", 100);
    match () {
        () if config["sealed"] == true => Some("is sealed"),
        () if config["no_ack"] == true => Some("has no_ack, and so confirms nothing"),
        () if config["discard"] == "new" && is_full => Some("is full"),
        () => None,
    }
}
