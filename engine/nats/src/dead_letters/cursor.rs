//! Dead letters in a stream, for listing and replay.

use std::collections::HashMap;

use callboard_core::{
    BrokerError, MESSAGE_ID_HEADER, Message,
    broker::{BrokerFuture, Found, LetterCursor, Plan, Signature},
};
use serde_json::{Value, json};

use super::{
    store::{AppLetters, HEADERS_AT, PAYLOAD_AT},
    stream::{letters_of, loses_letters, pattern},
};
use crate::{
    connection::{
        api::ApiError,
        stored::{Scan, Stored, add_headers},
    },
    source::copies,
};

/// How far the clocks of two servers may differ, in nanoseconds.
const SKEW: u64 = 5_000_000_000;

pub(crate) struct StreamCursor {
    name: &'static str,
    scan: Scan,
    signature: Signature,
    /// Whether the stream may also have what was published for listeners, which has no id. Those
    /// letters are in the default stream.
    has_copies: bool,
    /// The stream with the parts of oversize letters.
    parts_at: String,
    /// The parts of each such letter that has been given.
    parts: HashMap<u64, Vec<u64>>,
}

/// The streams that may have letters of `plan`.
pub(crate) async fn open(
    store: &AppLetters,
    plan: &Plan,
) -> Result<Vec<Box<dyn LetterCursor>>, ApiError> {
    let (api, default) = (&store.api, &store.stream.name);
    let signature = Signature::default()
        .with("app", &store.instance.app)
        .with("handler", &plan.name);
    let cursor = |name, stream: &str, subject: &str, info: Value, signature| {
        let last = info["state"]["last_seq"].as_u64().unwrap_or(0);
        let is_transformed = !info["config"]["subject_transform"].is_null();
        Box::new(StreamCursor {
            name,
            scan: Scan::new(
                api,
                stream,
                if is_transformed { ">" } else { subject },
                1..=last,
            ),
            signature,
            has_copies: name == "own" && loses_letters(&info["config"]).is_some(),
            parts_at: default.clone(),
            parts: HashMap::new(),
        }) as Box<dyn LetterCursor>
    };
    let info = unless_unavailable(plan, api.stream(default).await)?.unwrap_or_default();
    let subject = pattern(&letters_of(&plan.name));
    let mut cursors = vec![cursor("stream", default, &subject, info, signature.clone())];
    if let Some(subject) = &plan.dead_letter
        && let Some((stream, info)) = unless_unavailable(plan, api.stream_for(subject).await)?
    {
        // Another app of the same name may keep letters under this subject.
        let signature = signature.with("source", &plan.source.to_string());
        cursors.push(cursor("own", &stream, subject, info, signature));
    }
    Ok(cursors)
}

/// Core needs no JetStream, and without it keeps its letters in the state folder.
fn unless_unavailable<T>(
    plan: &Plan,
    answer: Result<Option<T>, ApiError>,
) -> Result<Option<T>, ApiError> {
    match answer {
        answer if plan.source.capabilities().keeps => answer,
        Err(error) if error.is_absent() => Ok(None),
        Err(ApiError::Denied(cause)) => {
            tracing::warn!(
                subscription = &*plan.name,
                "letters in streams are left out: {cause}"
            );
            Ok(None)
        }
        answer => answer,
    }
}

/// Names the letters in the default stream that belong to none of `subscriptions`.
pub(crate) async fn strays(store: &AppLetters, subscriptions: &[&str]) -> Option<String> {
    let stream = &store.stream.name;
    let counts = store.api.counts(stream, &pattern("letter.*")).await.ok()?;
    let is_mounted = |subject: &str| {
        let ends = |it: &&str| subject.ends_with(&format!(".{}", letters_of(it)));
        subscriptions.iter().any(ends)
    };
    let strays = counts.iter().filter(|(subject, _)| !is_mounted(subject));
    let strays: Vec<_> = strays
        .map(|(subject, count)| format!("{count} on {subject:?}"))
        .collect();
    (!strays.is_empty()).then(|| {
        format!(
            "stream {stream} has letters of subscriptions that this app does not mount ({}); to reach them, give a mount the old name with `.name(..)`",
            strays.join(", ")
        )
    })
}

impl StreamCursor {
    async fn get(
        &self,
        stream: &str,
        subject: &str,
        sequence: u64,
    ) -> Result<Option<Stored>, BrokerError> {
        let found = Stored::get(&self.scan.api, stream, subject, sequence).await?;
        Ok(found.filter(|it| it.sequence == sequence))
    }

    async fn delete(&self, stream: &str, sequence: u64) -> Result<(), BrokerError> {
        let request = json!({ "seq": sequence, "no_erase": true });
        let Err(error) = self
            .scan
            .api
            .call(&format!("STREAM.MSG.DELETE.{stream}"), &request)
            .await
        else {
            return Ok(());
        };
        // The error for a message that is gone differs between releases of the server.
        match self.get(stream, ">", sequence).await {
            Ok(None) => Ok(()),
            _ => {
                Err(BrokerError::from(error).context(format!("cannot delete from stream {stream}")))
            }
        }
    }

    /// Undoes what storing did to a letter, and says whether it is whole.
    async fn restore(
        &mut self,
        sequence: u64,
        time: u64,
        message: &mut Message,
    ) -> Result<bool, BrokerError> {
        message.headers.remove(MESSAGE_ID_HEADER);
        copies::unstamp(message);
        for header in [PAYLOAD_AT, HEADERS_AT] {
            let Some(at) = message
                .headers
                .remove(header)
                .and_then(|it| it.parse().ok())
            else {
                continue;
            };
            let stream = &self.parts_at;
            let part = self.get(stream, &pattern("part"), at).await?;
            // Parts are stored first, so a later one is another letter's, in a stream that was made again.
            let Some(part) =
                part.filter(|it| stream == &self.scan.stream || it.time <= time + SKEW)
            else {
                let letter = format!("letter {sequence} of stream {}", self.scan.stream);
                tracing::warn!(
                    "{letter} is skipped, since its part {at} in stream {stream} is gone"
                );
                return Ok(false);
            };
            self.parts.entry(sequence).or_default().push(at);
            if header == PAYLOAD_AT {
                message.payload = part.payload;
            } else {
                // After the letter's own, which a look-up then finds first.
                add_headers(&mut message.headers, &part.payload);
            }
        }
        Ok(true)
    }
}

impl LetterCursor for StreamCursor {
    fn name(&self) -> &str {
        self.name
    }

    fn seek(&mut self, key: &str) -> Option<()> {
        self.scan.next = key.parse::<u64>().ok()?.max(1);
        Some(())
    }

    fn next(&mut self) -> BrokerFuture<'_, Option<Found>> {
        Box::pin(async {
            while let Some(stored) = self.scan.next().await? {
                let mut message = Message::new(stored.subject, stored.payload);
                add_headers(&mut message.headers, &stored.headers);
                if self.signature.is_on(&message.headers)
                    && (message.id().is_some() || !self.has_copies)
                    && self
                        .restore(stored.sequence, stored.time, &mut message)
                        .await?
                {
                    let key = stored.sequence.to_string();
                    return Ok(Some(Found { key, message }));
                }
            }
            Ok(None)
        })
    }

    fn remove<'a>(&'a mut self, key: &'a str) -> BrokerFuture<'a, ()> {
        Box::pin(async move {
            let sequence = key
                .parse()
                .map_err(|_| BrokerError::invalid(format!("{key:?} is no sequence")))?;
            // The letter first, so that an interruption leaves none without its parts.
            self.delete(&self.scan.stream, sequence).await?;
            for part in self.parts.remove(&sequence).unwrap_or_default() {
                self.delete(&self.parts_at, part).await?;
            }
            Ok(())
        })
    }
}
