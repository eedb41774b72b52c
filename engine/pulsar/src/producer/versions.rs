//! The version that each schema has on the topic that is published to.

use callboard_core::Schema;
use pulsar::proto::{self, ServerError};

use crate::{
    connection::{dial::Route, lookup::Lookup, schemas::fetch},
    protocol::{fault::Fault, frame::command, schema},
};

/// How many of a source's earlier versions are given to the topic of its copies.
const EARLIER_VERSIONS: u64 = 64;
const REMEMBERED: usize = 256;

/// A topic's registry, as one producer knows it.
pub(super) struct Versions {
    /// The full name.
    topic: String,
    route: Route,
    known: Vec<(Option<Schema>, Option<u64>)>,
}

pub(super) fn is_refusal(fault: &Fault) -> bool {
    fault.code == Some(ServerError::IncompatibleSchema)
}

impl Versions {
    pub(super) fn new(topic: &str, route: Route, takes_no_schema: bool) -> Self {
        Self {
            topic: topic.to_owned(),
            route,
            known: Vec::from_iter(takes_no_schema.then_some((None, None))),
        }
    }

    pub(super) fn get(&self, schema: Option<&Schema>) -> Option<Option<u64>> {
        let known = self.known.iter().find(|it| it.0.as_ref() == schema)?;
        Some(known.1)
    }

    /// Has the broker register or refuse a schema. A copy cannot be refused, so it then gets no
    /// version.
    pub(super) async fn learn(
        &mut self,
        lookup: &Lookup,
        schema: Option<Schema>,
        is_copy: bool,
    ) -> Result<Option<u64>, Fault> {
        let version = match &schema {
            Some(schema) if is_copy => self.follow_source(lookup, schema).await?,
            None if is_copy => None,
            _ => self.register(lookup, schema.as_ref()).await?,
        };
        if self.known.len() >= REMEMBERED {
            self.known.clear();
        }
        // A topic that has got a schema may now demand one.
        self.known.retain(|it| it.0.is_some());
        self.known.push((schema, version));
        Ok(version)
    }

    /// Registers the source's versions in their order. Each then passes the compatibility check
    /// that it passed there, and gets the same number.
    async fn follow_source(&self, lookup: &Lookup, schema: &Schema) -> Result<Option<u64>, Fault> {
        let offer = async |schema: &Schema| match self.register(lookup, Some(schema)).await {
            Err(fault) if is_refusal(&fault) => Ok(None),
            version => version,
        };
        if let Some((source, version)) = schema.origin() {
            if fetch(lookup, &self.topic, Some(version)).await?.as_ref() == Some(schema) {
                return Ok(Some(version));
            }
            for earlier in version.saturating_sub(EARLIER_VERSIONS)..version {
                if let Some(earlier) = fetch(lookup, source, Some(earlier)).await? {
                    offer(&earlier).await?;
                }
            }
        }
        offer(schema).await
    }

    async fn register(
        &self,
        lookup: &Lookup,
        schema: Option<&Schema>,
    ) -> Result<Option<u64>, Fault> {
        // Not on the producer's own link, which the broker may have stopped reading.
        let answer = lookup.pool.link(&self.route).await?.request(|request_id| {
            command!(GetOrCreateSchema, get_or_create_schema: proto::CommandGetOrCreateSchema {
                request_id,
                topic: self.topic.clone(),
                schema: schema::to_wire(schema),
            })
        });
        let answer = answer.await.map_err(|mut fault| {
            // It had the topic a moment ago, so that is moving.
            if fault.code == Some(ServerError::TopicNotFound) {
                fault.code = Some(ServerError::ServiceNotReady);
            }
            fault
        })?;
        let answer = answer.get_or_create_schema_response.unwrap_or_default();
        Ok(schema::version(answer.schema_version.as_deref()))
    }
}
