//! What a link's task does: it writes, reads, and watches for silence.

use std::{convert::Infallible, mem, time::Duration};

use bytes::BytesMut;
use pulsar::proto::{self, BaseCommand, base_command::Type};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::sleep,
};

use super::{Arrivals, Incoming, SendResult, Shared};
use crate::{
    connection::{
        dial::Dialer,
        socket::{BUFFER, fresh_credentials, read, write},
    },
    protocol::{
        fault::Fault,
        frame::{self, Arrival, Frame, answer_in, command},
        schema,
    },
};

/// These four are in seconds.
const PING_INTERVAL: u64 = 5;
const MAX_SILENCE: u64 = 15;
/// A broker that does not read answers no ping, but by default it sends its own every 30 s.
const MAX_THROTTLED_SILENCE: u64 = 65;
const MAX_ANSWER_TIME: u64 = 30;

impl Shared {
    pub(super) async fn write(
        &self,
        mut socket: impl AsyncWrite + Unpin,
    ) -> Result<Infallible, Fault> {
        let mut output = Vec::new();
        loop {
            self.has_output.notified().await;
            mem::swap(&mut self.state.lock().output, &mut output);
            write(&mut socket, &output).await?;
            output.clear();
            output.shrink_to(BUFFER);
        }
    }

    pub(super) async fn read(
        &self,
        mut socket: impl AsyncRead + Unpin,
        mut input: BytesMut,
        dialer: &Dialer,
        arrivals: Option<&Arrivals>,
    ) -> Result<Infallible, Fault> {
        loop {
            let (mut entries, mut has_news) = (Vec::new(), false);
            while let Some(frame) = frame::take(&mut input)? {
                match frame {
                    Frame::Entry(mut arrival) => {
                        if let Some(version) = schema::version_in(&arrival.entry) {
                            self.add_schema(&mut arrival, version).await?;
                        }
                        entries.push(Incoming::Entry(arrival));
                    }
                    Frame::Receipt(it) => {
                        let id = it.message_id.as_ref().map(Into::into).unwrap_or_default();
                        self.tell(it.producer_id, (it.sequence_id, Ok(id)));
                    }
                    Frame::Command(command) if command.auth_challenge.is_some() => {
                        self.send(&fresh_credentials(dialer).await?);
                    }
                    Frame::Command(command) => match &command.active_consumer_change {
                        Some(change) => {
                            entries.push(Incoming::Active(change.consumer_id, change.is_active()))
                        }
                        None => has_news |= self.hear(command)?,
                    },
                }
            }
            if let Some(arrivals) = arrivals {
                if !entries.is_empty() {
                    let _ = arrivals.send(entries).await;
                }
                if has_news {
                    let _ = arrivals.try_send(Vec::new());
                }
            }
            self.listen(true);
            read(&mut socket, &mut input).await?;
            self.listen(false);
        }
    }

    async fn add_schema(&self, arrival: &mut Arrival, version: u64) -> Result<(), Fault> {
        let consumer = arrival.command.consumer_id;
        let schemas = (self.state.lock().attached.get(&consumer)).and_then(|it| it.schemas.clone());
        if let Some(schemas) = schemas {
            arrival.schema = schemas.get(version).await?;
        }
        Ok(())
    }

    fn tell(&self, producer: u64, result: SendResult) {
        let state = self.state.lock();
        if let Some(results) = state
            .attached
            .get(&producer)
            .and_then(|it| it.results.as_ref())
        {
            let _ = results.send(result);
        }
    }

    fn listen(&self, is_listening: bool) {
        let mut state = self.state.lock();
        state.silent_since = is_listening.then_some(state.clock);
    }

    /// Acts on a command, and says whether it closed an attachment.
    fn hear(&self, command: Box<BaseCommand>) -> Result<bool, Fault> {
        if command.r#type() == Type::Ping {
            self.send(&command!(Pong, pong: proto::CommandPong {}));
            return Ok(false);
        }
        if let Some(it) = &command.send_error {
            let fault = Fault::refusal(it.error, &it.message);
            self.tell(it.producer_id, (it.sequence_id, Err(fault)));
            return Ok(false);
        }
        let mut state = self.state.lock();
        let consumer = command.close_consumer.map(|it| it.consumer_id);
        if let Some(id) = consumer.or(command.close_producer.map(|it| it.producer_id)) {
            state.attached.remove(&id);
            return Ok(true);
        }
        let Some((id, refusal)) = answer_in(&command) else {
            return Ok(false);
        };
        match (state.requests.remove(&id), refusal) {
            (Some(request), refusal) => _ = request.answer.send(refusal.map_or(Ok(command), Err)),
            // It is about the connection itself: the refreshed credentials were refused.
            (None, Some(fault)) if id == u64::MAX => return Err(fault),
            (None, _) => {}
        }
        Ok(false)
    }

    /// Counts its own seconds, so that a process that was suspended does not blame the broker.
    pub(super) async fn watch(&self) -> Result<Infallible, Fault> {
        loop {
            sleep(Duration::from_secs(1)).await;
            let mut state = self.state.lock();
            state.clock += 1;
            let now = state.clock;
            let limit = match state.may_be_throttled {
                true => MAX_THROTTLED_SILENCE,
                false => MAX_SILENCE,
            };
            if (state.silent_since).is_some_and(|since| now - since >= limit) {
                return Err(Fault::connection(format!("silent for {limit} s")));
            }
            state.fail(
                || Fault::connection(format!("no answer came in {MAX_ANSWER_TIME} s")),
                |request| now - request.asked_at >= MAX_ANSWER_TIME,
            );
            drop(state);
            // Also while reading is held up and the broker's pings go unseen: it takes any command
            // as a sign of life.
            if now.is_multiple_of(PING_INTERVAL) {
                self.send(&command!(Ping, ping: proto::CommandPing {}));
            }
        }
    }
}
