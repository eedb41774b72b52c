//! Reading a stream by offset, with no durable and no acknowledgements.

mod mark;
mod ordered;
mod reader;

use std::{rc::Rc, time::UNIX_EPOCH};

use callboard_core::{
    BrokerError,
    broker::{BrokerFuture, Offset, Plan, Reader, Resume, Seekable},
};
use serde_json::Value;

use self::reader::StreamReader;
pub(crate) use self::{
    mark::{Extent, Mark, Standing, time_of},
    ordered::Ordered,
};
use super::consumer::{Consumer, config, filters, stored_subjects};
use crate::{
    JetStreamSubject, Retention,
    connection::{account::Account, api::Api, link::Link},
    source::Start,
};

pub(crate) struct SeekableStream {
    api: Api,
    /// Messages come through this.
    link: Rc<Link>,
    source: JetStreamSubject,
    /// Whether the source names every subject of the stream, so that any gap is a loss.
    reads_all: bool,
    /// The end of the stream at start-up.
    latest: Mark,
}

/// What its logs are named after.
pub(crate) fn name(source: &JetStreamSubject) -> String {
    let durable = source.durable.as_deref().unwrap_or_default();
    format!("{}/{durable}", source.stream)
}

/// Finds what would keep `source` from being read by offset, and changes nothing.
pub(crate) async fn check(api: &Api, source: &JetStreamSubject) -> Result<(), BrokerError> {
    let name = &source.stream;
    if source.durable.is_none() {
        return Err(BrokerError::invalid(
            "its place is kept in a log, which needs a name that stays; add `.durable(..)` to the source",
        ));
    }
    let stream = api.stream(name).await.map_err(|error| {
        BrokerError::from(error).context(format!("cannot look at stream {name:?}"))
    })?;
    let has_limits = match (&stream, &source.creates) {
        (Some(stream), _) => {
            config::suits(stream, source)?;
            stream["config"]["retention"] == "limits"
        }
        (None, Some(settings)) => settings.retention == Retention::Limits,
        (None, None) => return Err(config::missing(name)),
    };
    if !has_limits {
        return Err(BrokerError::invalid(format!(
            "stream {name:?} removes messages as they are acknowledged, and partitions and entities \
             acknowledge none; read a stream with limits retention, which may have this one as its \
             source, or keep keys in order without `partitions`"
        )));
    }
    Ok(())
}

async fn rehearse(api: &Api, source: &JetStreamSubject) -> Result<(), BrokerError> {
    let (stream, durable) = (
        &source.stream,
        source.durable.as_deref().unwrap_or_default(),
    );
    // The host's client does not report a refusal.
    if api.link.is_own {
        api.permits(&format!("STREAM.MSG.GET.{stream}")).await?;
        api.permits(&format!("CONSUMER.INFO.{stream}.{durable}"))
            .await?;
        Ordered::new(api, &api.link, stream, source.subjects.clone())
            .rehearse()
            .await?;
    }
    Ok(())
}

/// What else can be learnt without writing.
pub(crate) async fn review(
    api: &Api,
    source: &JetStreamSubject,
    siblings: &[Plan],
) -> Result<(), BrokerError> {
    let name = &source.stream;
    if let (Some(settings), None) = (&source.creates, api.stream(name).await?) {
        let (account, subjects) = (
            Account::of(api).await,
            config::subjects_read(name, siblings),
        );
        if let Some(cause) = account.refuses_stream(name, &subjects, settings).await {
            return Err(BrokerError::refused(format!(
                "stream {name:?} cannot be made: {cause}"
            )));
        }
    }
    rehearse(api, source).await
}

impl SeekableStream {
    pub(crate) async fn open(
        api: &Api,
        link: Rc<Link>,
        source: &JetStreamSubject,
        siblings: &[Plan],
    ) -> Result<Self, BrokerError> {
        check(api, source).await?;
        let stream = config::provide(api, source, siblings).await?;
        let named: Vec<_> = source.subjects.iter().map(String::as_str).collect();
        let others = filters::beyond(&[">"], &named, &stored_subjects(&stream));
        let opened = Self {
            api: api.clone(),
            link,
            source: source.clone(),
            // A mirror has gaps where its filter left messages out.
            reads_all: others.is_empty() && stream["config"]["mirror"].is_null(),
            latest: Extent::of(api, &source.stream).await?.end(),
        };
        // What this user may not do shows now, and not once it owns a partition.
        api.patiently(async || rehearse(api, source).await).await?;
        Ok(opened)
    }

    fn ordered(&self) -> Ordered {
        let JetStreamSubject {
            stream, subjects, ..
        } = &self.source;
        Ordered::new(&self.api, &self.link, stream, subjects.clone())
    }

    /// Where a new log starts: where the durable stands, or else where it would start.
    async fn start(&self) -> Result<Mark, BrokerError> {
        let (api, source) = (&self.api, &self.source);
        let durable = config::durable(api, source).await?;
        let extent = Extent::of(api, &source.stream).await?;
        let before = async |time| extent.last_before(api, &source.stream, time).await;
        let sequence = match (durable, source.start) {
            (Some(info), _) => {
                let mut consumer = Consumer::new(api.clone(), source, Value::Null);
                consumer.learn(info);
                // One that has settled nothing yet may report zero, wherever it started.
                match (
                    consumer.ack_floor,
                    consumer.config()["deliver_policy"].as_str(),
                ) {
                    (0, Some("new")) => before(time_of(&consumer.info["created"])).await?,
                    (0, Some("by_start_time")) => {
                        before(time_of(&consumer.config()["opt_start_time"])).await?
                    }
                    (floor, _) => floor,
                }
            }
            (None, Start::Earliest) => 0,
            (None, Start::Latest) => return Ok(self.latest),
            (None, Start::Sequence(first)) => first - 1,
            (None, Start::Time(time)) => {
                let time = time.duration_since(UNIX_EPOCH).unwrap_or_default();
                before(time.as_nanos() as u64).await?
            }
        };
        Ok(extent.mark(sequence.max(extent.first - 1)))
    }
}

impl Seekable for SeekableStream {
    fn name(&self) -> String {
        name(&self.source)
    }

    fn origin(&self) -> Option<String> {
        Some(self.source.stream.to_string())
    }

    fn resume(&self, _: u32, offset: Option<Offset>) -> BrokerFuture<'_, Resume> {
        Box::pin(async move {
            let Some(offset) = offset else {
                return Ok(Resume::After(self.start().await?.into()));
            };
            let (stream, mark) = (&self.source.stream, Mark::from(offset));
            let extent = Extent::of(&self.api, stream).await?;
            Ok(match extent.standing(&self.api, stream, mark).await? {
                Standing::Holds(_) | Standing::Ahead => Resume::After(offset),
                Standing::Remade => Resume::Anew(format!(
                    "stream {stream:?} was made again after it had been read through sequence {}, \
                     so it is read from its beginning",
                    mark.sequence
                )),
                Standing::Rewound(end) => {
                    tracing::error!(
                        "stream {stream:?} has lost its messages after sequence {}, as after a \
                         power cut or a restore, and is read on from there",
                        end.sequence
                    );
                    Resume::After(end.into())
                }
            })
        })
    }

    fn end(&self, _: Option<u32>, after: Offset) -> BrokerFuture<'_, Offset> {
        Box::pin(async move {
            let next = Mark::from(after).sequence + 1;
            let sequence = Extent::of(&self.api, &self.source.stream).await?.last;
            // A reader takes seconds to move past other subjects' messages.
            let has_more = sequence >= next
                && (self.reads_all || self.ordered().first_from(next).await?.is_some());
            Ok(if has_more {
                Mark { sequence, time: 0 }.into()
            } else {
                after
            })
        })
    }

    fn reader(&self, _: Option<u32>, after: Offset, _: bool) -> Box<dyn Reader> {
        let link = self.link.clone();
        StreamReader::start(self.ordered(), link, after.into(), self.reads_all)
    }
}
