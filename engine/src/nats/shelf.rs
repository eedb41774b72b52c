//! Dead letters in a stream, for listing and replay.

use std::collections::HashMap;

use callboard_core::{MESSAGE_ID_HEADER, Message};
use futures_util::future::LocalBoxFuture;
use serde_json::{Value, json};

use super::{
    api::ApiError,
    letter_stream::{letters_of, loses_letters, pattern},
    letters::{HEADERS_AT, LetterStore, PAYLOAD_AT},
    stored::{Scan, Stored, add_headers},
};
use crate::{
    LetterError, copies,
    dead::{Found, Shelf, Signature},
    mount::Plan,
    source::Kind,
};

pub(super) struct StreamShelf {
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
pub(super) async fn shelves(
    store: &LetterStore,
    plan: &Plan,
) -> Result<Vec<Box<dyn Shelf>>, ApiError> {
    let (api, default) = (&store.api, &store.stream.name);
    let signature = Signature::default()
        .with("app", &store.identity.app)
        .with("handler", &plan.name);
    let shelf = |name, stream: &str, subject: &str, info: Value, signature| {
        let last = info["state"]["last_seq"].as_u64().unwrap_or(0);
        let is_transformed = !info["config"]["subject_transform"].is_null();
        Box::new(StreamShelf {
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
        }) as Box<dyn Shelf>
    };
    let info = unless_unavailable(plan, api.stream(default).await)?.unwrap_or_default();
    let subject = pattern(&letters_of(&plan.name));
    let mut shelves = vec![shelf("stream", default, &subject, info, signature.clone())];
    if let Some(subject) = &plan.dead_letter
        && let Some((stream, info)) = unless_unavailable(plan, api.stream_for(subject).await)?
    {
        // Another app of the same name may keep letters under this subject.
        let signature = signature.with("source", &plan.source.to_string());
        shelves.push(shelf("own", &stream, subject, info, signature));
    }
    Ok(shelves)
}

/// Core needs no JetStream, and without it keeps its letters in the state folder.
fn unless_unavailable<T>(
    plan: &Plan,
    answer: Result<Option<T>, ApiError>,
) -> Result<Option<T>, ApiError> {
    match answer {
        answer if !matches!(plan.source, Kind::Core(_)) => answer,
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

/// Names the letters in the default stream that belong to none of `plans`.
pub(super) async fn strays(store: &LetterStore, plans: &[&Plan]) -> Option<String> {
    let stream = &store.stream.name;
    let counts = store.api.counts(stream, &pattern("letter.*")).await.ok()?;
    let is_mounted = |subject: &str| {
        let ends = |it: &&Plan| subject.ends_with(&format!(".{}", letters_of(&it.name)));
        plans.iter().any(ends)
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

impl StreamShelf {
    async fn get(
        &self,
        stream: &str,
        subject: &str,
        sequence: u64,
    ) -> Result<Option<Stored>, String> {
        let found = Stored::get(&self.scan.api, stream, subject, sequence).await?;
        Ok(found.filter(|it| it.sequence == sequence))
    }

    async fn delete(&self, stream: &str, sequence: u64) -> Result<(), String> {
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
            _ => Err(format!("cannot delete from stream {stream}: {error}")),
        }
    }

    /// Undoes what storing did to a letter, and says whether it is whole.
    async fn restore(&mut self, sequence: u64, message: &mut Message) -> Result<bool, String> {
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
            let Some(part) = self.get(stream, &pattern("part"), at).await? else {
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

impl Shelf for StreamShelf {
    fn name(&self) -> &str {
        self.name
    }

    fn seek(&mut self, key: &str) -> Option<()> {
        self.scan.next = key.parse::<u64>().ok()?.max(1);
        Some(())
    }

    fn next(&mut self) -> LocalBoxFuture<'_, Result<Option<Found>, LetterError>> {
        Box::pin(async {
            while let Some(stored) = self.scan.next().await? {
                let mut message = Message::new(stored.subject, stored.payload);
                add_headers(&mut message.headers, &stored.headers);
                if self.signature.is_on(&message.headers)
                    && (message.id().is_some() || !self.has_copies)
                    && self.restore(stored.sequence, &mut message).await?
                {
                    let key = stored.sequence.to_string();
                    return Ok(Some(Found { key, message }));
                }
            }
            Ok(None)
        })
    }

    fn remove<'a>(&'a mut self, key: &'a str) -> LocalBoxFuture<'a, Result<(), LetterError>> {
        Box::pin(async move {
            let sequence = key.parse().map_err(|_| format!("{key:?} is no sequence"))?;
            // The letter first, so that an interruption leaves none without its parts.
            self.delete(&self.scan.stream, sequence).await?;
            for part in self.parts.remove(&sequence).unwrap_or_default() {
                self.delete(&self.parts_at, part).await?;
            }
            Ok(())
        })
    }
}
