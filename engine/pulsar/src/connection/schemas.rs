//! Fetches the schemas that entries name.

use std::sync::{Arc, Weak};

use callboard_core::Schema;
use foldhash::HashMap;
use parking_lot::Mutex;
use pulsar::proto::{self, ServerError};

use super::lookup::Lookup;
use crate::{
    protocol::{
        fault::{Fault, patiently},
        frame::command,
        schema,
    },
    source::topic,
};

/// By the full name of each topic. Its partitions share its schemas.
#[derive(Default)]
pub(super) struct Registry {
    read: Mutex<HashMap<String, Weak<TopicSchemas>>>,
    /// A version that the broker has failed to give.
    failed: Mutex<HashMap<String, u64>>,
}

/// One topic's schemas. They are kept only while it has consumers, since a topic that is deleted
/// and made again numbers its versions anew.
pub(crate) struct TopicSchemas {
    lookup: Arc<Lookup>,
    topic: String,
    by_version: tokio::sync::Mutex<HashMap<u64, Option<Schema>>>,
}

impl TopicSchemas {
    /// It fails for as long as a fetch that cost the last consumer its link does.
    pub(crate) async fn open(lookup: &Arc<Lookup>, name: &str) -> Result<Arc<Self>, Fault> {
        let topic = topic::full(topic::split(name).0);
        let failed = lookup.schemas.failed.lock().get(&topic).copied();
        let schemas = {
            let mut read = lookup.schemas.read.lock();
            read.get(&topic).and_then(Weak::upgrade).unwrap_or_else(|| {
                let schemas = Arc::new(Self {
                    lookup: lookup.clone(),
                    topic: topic.clone(),
                    by_version: Default::default(),
                });
                read.retain(|_, it| it.strong_count() > 0);
                read.insert(topic.clone(), Arc::downgrade(&schemas));
                schemas
            })
        };
        if let Some(version) = failed {
            schemas.get(version).await?;
            lookup.schemas.failed.lock().remove(&topic);
        }
        Ok(schemas)
    }

    /// `None` if the broker has no such version.
    pub(crate) async fn get(&self, version: u64) -> Result<Option<Schema>, Fault> {
        let mut by_version = self.by_version.lock().await;
        if let Some(known) = by_version.get(&version) {
            return Ok(known.clone());
        }
        let fetched = patiently(|| fetch(&self.lookup, &self.topic, Some(version))).await;
        let schema = fetched.map_err(|fault| {
            (self.lookup.schemas.failed.lock()).insert(self.topic.clone(), version);
            fault.during(format_args!("fetch version {version} of its schema"))
        })?;
        Ok(by_version.entry(version).or_insert(schema).clone())
    }
}

/// One version of a topic's schema, or the latest. `None` if there is none.
pub(crate) async fn fetch(
    lookup: &Lookup,
    topic: &str,
    version: Option<u64>,
) -> Result<Option<Schema>, Fault> {
    let answer = lookup.service().await?.request(|request_id| {
        command!(GetSchema, get_schema: proto::CommandGetSchema {
            request_id,
            topic: topic.to_owned(),
            schema_version: version.map(|it| it.to_be_bytes().into()),
        })
    });
    let answer = match answer.await {
        Err(fault) if fault.code == Some(ServerError::TopicNotFound) => return Ok(None),
        answer => answer?.get_schema_response.unwrap_or_default(),
    };
    let origin = version.map(|it| (topic.to_owned(), it));
    Ok(answer.schema.map(|it| schema::from_wire(it, origin)))
}
