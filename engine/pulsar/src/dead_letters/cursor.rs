//! A mount's letters in one topic or partition, for listing and replay.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use callboard_core::{
    BrokerError, ErrorKind, Headers, Message,
    broker::{BrokerFuture, BrokerSource, Found, LetterCursor, Plan, Signature},
};
use futures_util::future::try_join_all;

use super::{default_topics, is_denial, raw, reader::LetterReader};
use crate::{
    PulsarSubscription,
    client::PulsarConnection,
    connection::schemas::TopicSchemas,
    protocol::{
        chunks::Chunks,
        entry::{Entry, EntryId, Origin},
        fault::{Fault, patiently},
    },
    source::topic,
};

pub(super) const ORIGIN_HEADERS: [&str; 3] =
    ["REAL_TOPIC", "REAL_SUBSCRIPTION", "ORIGIN_MESSAGE_ID"];
/// A letter can be larger than its mount's `max_message_bytes`, which may be why it is one.
const MIN_LETTER_BYTES: usize = 128 << 20;
/// How many letters are read ahead for the other chunks of a message.
const MAX_AHEAD: usize = 10_000;

/// An entry, and the index of a message in it if it holds several.
type Key = (EntryId, Option<usize>);

struct TopicCursor {
    connection: PulsarConnection,
    topic: String,
    /// `None` before the pass has begun, and with `has_begun` if there is nothing to read.
    reader: Option<LetterReader>,
    has_begun: bool,
    /// What the mount reads. Any topic may have the letters of others too.
    source: PulsarSubscription,
    /// Empty in a default topic, whose name says as much.
    signature: Signature,
    /// A default topic of a mount that names another, so the app may have no right to it.
    is_optional: bool,
    /// Its messages came from no topic.
    is_schedule: bool,
    from: Key,
    chunks: Chunks,
    /// Read, and not yet looked into.
    ahead: VecDeque<Stored>,
    ready: VecDeque<(Key, Message)>,
    /// The entries of each letter that has been given and has several.
    entries: HashMap<EntryId, Vec<EntryId>>,
    /// For each letter that holds a batch: its size, and the members that were not removed.
    batches: HashMap<EntryId, (usize, BTreeMap<usize, Message>)>,
}

struct Stored {
    /// The first is its key.
    ids: Vec<EntryId>,
    letter: Message,
}

/// The topics and partitions that may have letters of `plan`.
pub(super) async fn open(
    connection: &PulsarConnection,
    plan: &Plan,
    source: &PulsarSubscription,
) -> Result<Vec<Box<dyn LetterCursor>>, Fault> {
    let defaults = default_topics(connection, source).await?;
    let is_schedule = plan.source.get::<PulsarSubscription>().is_none();
    let usual = match is_schedule {
        true => Signature::default().with("handler", &plan.name),
        false => Signature::default(),
    };
    let mut places = Vec::from_iter(defaults.into_iter().map(|name| (name, usual.clone())));
    let own = plan.dead_letter.as_deref().map(topic::full);
    if let Some(own) = &own
        && places.iter().all(|(name, _)| name != own)
    {
        let signature = Signature::default()
            .with("handler", &plan.name)
            .with("source", &plan.source.to_string());
        places.push((own.clone(), signature));
    }
    let mut cursors = Vec::new();
    for (name, signature) in places {
        let is_optional = own.as_ref().is_some_and(|own| *own != name);
        let topics = match patiently(|| connection.lookup.existing_partitions(&name)).await {
            Err(fault) if is_optional && is_denial(&fault) => {
                warn_of_denial(&name, &fault.text);
                continue;
            }
            topics => {
                topics.map_err(|it| it.during(format_args!("look up {:?}", topic::short(&name))))?
            }
        };
        cursors.extend(topics.into_iter().map(|topic| {
            Box::new(TopicCursor {
                connection: connection.clone(),
                topic,
                reader: None,
                has_begun: false,
                source: source.clone(),
                signature: signature.clone(),
                is_optional,
                is_schedule,
                from: Key::default(),
                chunks: Chunks::default(),
                ahead: VecDeque::new(),
                ready: VecDeque::new(),
                entries: HashMap::new(),
                batches: HashMap::new(),
            }) as _
        }));
    }
    Ok(cursors)
}

fn warn_of_denial(name: &str, cause: &str) {
    tracing::warn!(
        "any letters in {:?} are left out: {cause}",
        topic::short(name)
    );
}

fn parse(key: &str) -> Option<Key> {
    let mut parts = key.splitn(3, ':');
    let id = EntryId {
        ledger: parts.next()?.parse().ok()?,
        entry: parts.next()?.parse().ok()?,
    };
    Some((id, parts.next().map(str::parse).transpose().ok()?))
}

impl TopicCursor {
    fn max_letter_bytes(&self) -> usize {
        self.source
            .max_message_bytes
            .saturating_mul(2)
            .max(MIN_LETTER_BYTES)
    }

    fn is_ours(&self, headers: &Headers) -> bool {
        let get = |name| headers.get_str(name);
        let is_read = |name| get(name).is_some_and(|it| self.is_schedule || self.source.reads(it));
        get("REAL_SUBSCRIPTION") == Some(&self.source.name)
            && is_read("REAL_TOPIC")
            // This names the partition, if the mount reads only one.
            && is_read("x-callboard-original-subject")
            && self.signature.is_on(headers)
    }

    /// Reads one more entry, unless the pass is over.
    async fn read(&mut self) -> Result<bool, BrokerError> {
        if !std::mem::replace(&mut self.has_begun, true) {
            match LetterReader::open(&self.connection, &self.source, &self.topic).await {
                Err(error) if self.is_optional && error.kind() == ErrorKind::Denied => {
                    warn_of_denial(&self.topic, &error.to_string())
                }
                reader => self.reader = reader?,
            }
        }
        let Some(reader) = &mut self.reader else {
            return Ok(false);
        };
        let Some(entry) = reader.next().await? else {
            return Ok(false);
        };
        let max_bytes = self.max_letter_bytes();
        let entries = if Chunks::is_chunk(&entry) {
            self.chunks.add(entry, max_bytes)
        } else {
            vec![entry]
        };
        // Only another client stores batches here.
        for entry in entries
            .into_iter()
            .filter(|it| it.metadata.num_messages_in_batch() <= 1)
        {
            let mut letter = None;
            let origin = Origin::new(&self.topic, self.name());
            if let Err(cause) = entry.unpack(&origin, max_bytes, |_, it| {
                letter = Some(Arc::unwrap_or_clone(it))
            }) {
                tracing::warn!("an entry of {:?} is skipped: {cause}", self.name());
            }
            if let Some(letter) = letter.filter(|it| self.is_ours(&it.headers)) {
                let ids = [entry.id].into_iter().chain(entry.other_ids).collect();
                self.ahead.push_back(Stored { ids, letter });
            }
        }
        Ok(true)
    }

    /// The message of which `stored` holds the first chunk, if the letters after it have the others.
    async fn join(
        &mut self,
        stored: &mut Stored,
        first: Entry,
    ) -> Result<Option<Entry>, BrokerError> {
        let max_bytes = self.source.max_message_bytes;
        let (uuid, mut chunks, mut places) =
            (first.metadata.uuid.clone(), Chunks::default(), Vec::new());
        let (mut ended, mut bytes) = (chunks.add(first, max_bytes), 0);
        for place in 0..MAX_AHEAD {
            while ended.is_empty() && self.ahead.len() <= place && self.read().await? {}
            let Some(next) = self
                .ahead
                .get(place)
                .filter(|_| ended.is_empty() && bytes < self.max_letter_bytes())
            else {
                break;
            };
            bytes += next.letter.payload.len();
            if let Some(chunk) =
                raw::entry_in(&next.letter, next.ids[0]).filter(|it| it.metadata.uuid == uuid)
            {
                places.push(place);
                ended = chunks.add(chunk, max_bytes);
            }
        }
        let whole = ended
            .pop()
            .filter(|it| ended.is_empty() && it.defect.is_none());
        if whole.is_some() {
            stored.ids.extend(
                places
                    .into_iter()
                    .rev()
                    .filter_map(|it| self.ahead.remove(it))
                    .flat_map(|it| it.ids),
            );
        }
        Ok(whole)
    }

    /// The letters of the messages in an entry that was unreadable, if it no longer is.
    async fn unpack(&mut self, stored: &mut Stored) -> Result<Option<Vec<Message>>, BrokerError> {
        let entry = match raw::entry_in(&stored.letter, stored.ids[0]) {
            Some(chunk) if Chunks::is_chunk(&chunk) && chunk.metadata.chunk_id() == 0 => {
                self.join(stored, chunk).await?
            }
            entry => entry.filter(|it| !Chunks::is_chunk(it)),
        };
        let Some(mut entry) = entry else {
            return Ok(None);
        };
        let version = entry
            .metadata
            .schema_version
            .as_deref()
            .and_then(|it| it.try_into().ok());
        if let (Some(version), Some(source)) =
            (version, stored.letter.headers.get_str("REAL_TOPIC"))
        {
            let schemas = TopicSchemas::open(&self.connection.lookup, source).await?;
            entry.schema = schemas.get(u64::from_be_bytes(version)).await?;
        }
        Ok(raw::letters_in(
            &entry,
            &stored.letter,
            self.source.max_message_bytes,
        ))
    }

    async fn take(&mut self, mut stored: Stored) -> Result<(), BrokerError> {
        let id = stored.ids[0];
        let mut letters = self
            .unpack(&mut stored)
            .await?
            .unwrap_or_else(|| vec![stored.letter]);
        if id < self.from.0 {
            return Ok(());
        }
        if stored.ids.len() > 1 {
            self.entries.insert(id, stored.ids);
        }
        if letters.len() == 1 {
            self.ready.extend(letters.pop().map(|it| ((id, None), it)));
            return Ok(());
        }
        let members = BTreeMap::from_iter(letters.into_iter().enumerate());
        self.ready.extend(
            members
                .iter()
                .map(|(index, it)| ((id, Some(*index)), it.clone())),
        );
        self.batches.insert(id, (members.len(), members));
        Ok(())
    }

    fn remove_entries(&mut self, id: EntryId) -> Result<(), BrokerError> {
        let ids = self.entries.remove(&id).unwrap_or_else(|| vec![id]);
        self.reader.as_mut().map_or(Ok(()), |it| it.remove(&ids))
    }
}

impl LetterCursor for TopicCursor {
    fn name(&self) -> &str {
        topic::short(&self.topic)
    }

    fn seek(&mut self, key: &str) -> Option<()> {
        self.from = parse(key)?;
        Some(())
    }

    fn next(&mut self) -> BrokerFuture<'_, Option<Found>> {
        Box::pin(async {
            loop {
                if let Some(((id, index), mut message)) = self.ready.pop_front() {
                    if (id, index) < self.from {
                        continue;
                    }
                    ORIGIN_HEADERS
                        .iter()
                        .for_each(|name| _ = message.headers.remove(name));
                    let member = index.map(|it| format!(":{it}")).unwrap_or_default();
                    return Ok(Some(Found {
                        key: format!("{}:{}{member}", id.ledger, id.entry),
                        message,
                    }));
                } else if let Some(stored) = self.ahead.pop_front() {
                    self.take(stored).await?;
                } else if !self.read().await? {
                    return Ok(None);
                }
            }
        })
    }

    fn remove<'a>(&'a mut self, key: &'a str) -> BrokerFuture<'a, ()> {
        Box::pin(async move {
            let (id, index) =
                parse(key).ok_or_else(|| BrokerError::invalid(format!("{key:?} is no entry")))?;
            if let Some(index) = index {
                let Some((_, members)) = self.batches.get_mut(&id) else {
                    return Ok(());
                };
                members.remove(&index);
                if !members.is_empty() {
                    return Ok(());
                }
                self.batches.remove(&id);
            }
            self.remove_entries(id)
        })
    }

    fn close(&mut self) -> BrokerFuture<'_, ()> {
        Box::pin(async {
            // The broker cannot remove a part of a letter, so what is left of one is stored anew.
            for (id, (size, members)) in std::mem::take(&mut self.batches) {
                if members.len() < size {
                    let producer = &self.connection.producer;
                    try_join_all(Vec::from_iter(
                        members
                            .into_values()
                            .map(|it| producer.send(&self.topic, it, None)),
                    ))
                    .await?;
                    self.remove_entries(id)?;
                }
            }
            match &mut self.reader {
                Some(reader) => reader.close().await,
                None => Ok(()),
            }
        })
    }
}
