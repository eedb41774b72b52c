//! Listening to a channel, through outages, elections and a stream that was made again.

use std::{collections::VecDeque, mem::take, rc::Rc, time::Duration};

use callboard_core::{BrokerError, ErrorKind, broker::Heard};
use futures_util::{StreamExt, stream, stream::LocalBoxStream};
use tokio::time::{Instant, sleep_until};

use super::stream::OwnStream;
use crate::{
    connection::link::PATIENCE,
    jetstream::seek::{Extent, Mark, Ordered, Standing},
};

/// The least time between two consumers.
const PAUSE: Duration = Duration::from_millis(250);

struct Listener {
    stream: Rc<OwnStream>,
    channel: String,
    ordered: Ordered,
    reached: Mark,
    heard: VecDeque<Heard>,
    open_at: Instant,
    /// Whether a refusal has been logged since the last message.
    has_warned: bool,
}

pub(super) async fn listen(
    stream: Rc<OwnStream>,
    channel: &str,
    with_recent: bool,
) -> Result<LocalBoxStream<'static, Heard>, BrokerError> {
    let subject = stream.provide(channel).await?;
    let mut listener = Box::new(Listener {
        ordered: stream.ordered(subject),
        stream,
        channel: channel.to_owned(),
        reached: Mark::default(),
        heard: VecDeque::new(),
        open_at: Instant::now(),
        has_warned: false,
    });
    let first = async {
        if !with_recent {
            let stream = &listener.stream;
            listener.reached = Extent::of(&stream.api, &stream.name).await?.end();
        }
        listener.ordered.open(listener.reached.sequence + 1).await
    };
    first.await.inspect_err(|_| listener.stream.doubt())?;
    let heard = stream::unfold(listener, async |mut it| Some((it.next().await, it)));
    Ok(heard.boxed_local())
}

impl Listener {
    async fn next(&mut self) -> Heard {
        loop {
            if let Some(heard) = self.heard.pop_front() {
                self.has_warned = false;
                return heard;
            }
            let Err(error) = self.receive().await else {
                continue;
            };
            self.stream.doubt();
            // An outage is reported by those whom it holds up.
            if error.kind() != ErrorKind::Unavailable && !self.has_warned {
                self.has_warned = true;
                tracing::warn!("cannot listen to channel {:?}: {error}", self.channel);
            }
        }
    }

    async fn receive(&mut self) -> Result<(), BrokerError> {
        if !self.ordered.is_open() {
            sleep_until(self.open_at).await;
            self.open_at = Instant::now() + PAUSE;
            self.stream.provide(&self.channel).await?;
            let (api, name) = (&self.stream.api, &self.stream.name);
            let extent = Extent::of(api, name).await?;
            match extent.standing(api, name, self.reached).await? {
                Standing::Holds(_) => {}
                Standing::Ahead => return Ok(()),
                Standing::Remade => self.reached = Mark::default(),
                Standing::Rewound(end) => self.reached = end,
            }
            self.ordered.open(self.reached.sequence + 1).await?;
        }
        let deadline = Instant::now() + PATIENCE;
        let received = self
            .ordered
            .receive(usize::MAX, deadline, |message, arrival| {
                let (sequence, time) = (arrival.sequence, arrival.stored_at);
                if sequence > self.reached.sequence {
                    self.reached = Mark { sequence, time };
                    self.heard.push_back(Heard {
                        at: Duration::from_nanos(time),
                        payload: take(&mut message.payload),
                    });
                }
            });
        received.await
    }
}
