//! A channel: a topic whose senders keep only its last half minute or so.

use std::time::Duration;

use bytes::Bytes;
use callboard_core::{BrokerError, Message, broker::Heard};
use futures_util::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::LogTopic;
use crate::{
    position::{TopicReader, acknowledge, bounds, in_time},
    protocol::{
        fault::{Fault, pause},
        place::Place,
    },
};

/// The least that is kept.
const RECENT: Duration = Duration::from_secs(15);
const WINDOW: u32 = 1000;

pub(super) struct Channel {
    topic: LogTopic,
    mark: Mutex<Option<Mark>>,
}

/// The topic's end at some time, to be acknowledged when that is no longer recent.
struct Mark {
    at: Instant,
    partition: String,
    last: Option<Place>,
}

impl Channel {
    pub(super) fn new(topic: LogTopic) -> Self {
        Self {
            topic,
            mark: Mutex::default(),
        }
    }

    pub(super) async fn send(&self, payload: Bytes) -> Result<(), BrokerError> {
        let sending = in_time(async {
            let partition = self.keep_up().await?;
            let producer = &self.topic.connection.producer;
            Ok(producer
                .send(&partition, Message::new("", payload), None)
                .await)
        });
        (sending.await).map_err(|fault| self.topic.explain("send to", fault))?
    }

    /// Now and then it makes sure of the topic and trims it. Returns the partition in use.
    async fn keep_up(&self) -> Result<String, Fault> {
        let mut mark = self.mark.lock().await;
        if let Some(mark) = mark.as_ref().filter(|it| it.at.elapsed() < RECENT) {
            return Ok(mark.partition.clone());
        }
        let (partition, durable) = self.topic.provide().await?;
        if let Some(place) = mark.as_ref().and_then(|it| it.last) {
            acknowledge(&durable, place);
        }
        let last = bounds(&durable).await?.last;
        *mark = Some(Mark {
            at: Instant::now(),
            partition: partition.clone(),
            last,
        });
        Ok(partition)
    }
}

/// Where a listener begins.
#[derive(Clone, Copy)]
enum Start {
    Recent,
    Now,
    After(Place),
}

async fn open(topic: &LogTopic, start: Start) -> Result<TopicReader, Fault> {
    let (partition, durable) = topic.provide().await?;
    let kept = bounds(&durable).await?;
    let after = match start {
        Start::Recent => kept.acknowledged,
        Start::Now => kept.last.unwrap_or(kept.acknowledged),
        Start::After(place) => place,
    };
    TopicReader::open(
        &topic.connection,
        &partition,
        &topic.subscription,
        after,
        WINDOW,
    )
    .await
}

async fn hear(topic: &LogTopic, reader: &mut TopicReader) -> Heard {
    let mut failures = 0_u32;
    loop {
        match reader.next().await {
            Ok(entry) if entry.defect.is_some() => {}
            Ok(entry) => {
                return Heard {
                    at: Duration::from_millis(entry.metadata.publish_time),
                    payload: entry.payload,
                };
            }
            Err(_) => {
                failures = failures.saturating_add(1);
                sleep(pause(failures)).await;
                match in_time(open(topic, Start::After(reader.place))).await {
                    Ok(again) => *reader = again,
                    Err(fault) => tracing::debug!("{}", topic.explain("listen to", fault)),
                }
            }
        }
    }
}

pub(super) async fn listen(
    topic: LogTopic,
    with_recent: bool,
) -> Result<LocalBoxStream<'static, Heard>, BrokerError> {
    let start = if with_recent {
        Start::Recent
    } else {
        Start::Now
    };
    let reader = in_time(open(&topic, start)).await;
    let reader = reader.map_err(|fault| topic.explain("listen to", fault))?;
    let heard = stream::unfold((topic, reader), async |(topic, mut reader)| {
        Some((hear(&topic, &mut reader).await, (topic, reader)))
    });
    Ok(heard.boxed_local())
}
