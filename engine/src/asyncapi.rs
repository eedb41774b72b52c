//! An app's mounts as an AsyncAPI 3 document.

use callboard_core::publish::{Address, Post};
use schemars::{SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;

use crate::{
    Codec, Engine, Mount,
    broker::Family,
    mistakes,
    mount::Plan,
    schema::Schema,
    source::{Kind, Topics},
    subject,
};

impl<S> Engine<S> {
    /// Describes what the app reads and where it replies, as AsyncAPI 3.0. It connects to nothing,
    /// and shows no credentials.
    ///
    /// A `#[subscriber]` has a payload schema if its type implements `schemars::JsonSchema`; for any
    /// other handler, see [`Mount::schema`].
    pub fn asyncapi(&self) -> Value {
        let (info, brokers) = (&self.blueprint.info, &self.blueprint.brokers);
        let settings =
            SchemaSettings::draft07().with(|it| it.definitions_path = "/components/schemas".into());
        let mut document = Document {
            servers: Map::new(),
            channels: Map::new(),
            operations: Map::new(),
            schemas: settings.into_generator(),
        };
        let (mut posts, mut servers) = (Vec::new(), Vec::new());
        for (broker, roster) in brokers {
            let (family, address) = (broker.0.family(), broker.0.address());
            let (protocol, host) = address
                .split_once("://")
                .unwrap_or((family.protocol(), &address));
            let name = roster.broker_name.as_deref().unwrap_or(family.protocol());
            servers.push(add(
                &mut document.servers,
                name,
                json!({ "host": host, "protocol": protocol }),
            ));
            posts.push(Post {
                name: roster.broker_name.clone(),
                family,
                codec: roster
                    .defaults
                    .plan
                    .settings
                    .codec
                    .clone()
                    .unwrap_or_default(),
                parcels: mpsc::unbounded_channel().0,
            });
        }
        for (home, (_, roster)) in brokers.iter().enumerate() {
            let mut plans: Vec<_> = roster.mounts.iter().map(|it| it.plan.clone()).collect();
            mistakes::resolve(&mut plans, posts[home].family, &info.name, "");
            for plan in &plans {
                document.mount(plan, home, &posts, &servers);
            }
        }
        json!({
            "asyncapi": "3.0.0",
            "info": { "title": info.name, "version": info.version },
            "servers": document.servers,
            "channels": document.channels,
            "operations": document.operations,
            "components": { "schemas": document.schemas.take_definitions(true) },
        })
    }
}

impl Mount {
    /// The payload's schema in [`Engine::asyncapi`]. `#[subscriber]` finds it by itself.
    pub fn schema<T: schemars::JsonSchema + ?Sized>(&mut self) -> &mut Self {
        self.plan.schemas.0 = Schema::of::<T>();
        self
    }

    /// The same for the handler's [`Reply`](crate::Reply).
    pub fn reply_schema<T: schemars::JsonSchema + ?Sized>(&mut self) -> &mut Self {
        self.plan.schemas.1 = Schema::of::<T>();
        self
    }
}

struct Document {
    servers: Map<String, Value>,
    channels: Map<String, Value>,
    operations: Map<String, Value>,
    schemas: SchemaGenerator,
}

impl Document {
    fn mount(&mut self, plan: &Plan, home: usize, posts: &[Post], servers: &[String]) {
        let codec = plan.settings.codec.clone().unwrap_or_default();
        let reply = plan.replies.then(|| {
            let to = plan
                .reply_to
                .as_ref()
                .and_then(|it| Address::find(it, posts, home).ok());
            let broker = to.as_ref().map_or(home, |it| it.broker);
            let codec = if broker == home {
                &codec
            } else {
                &posts[broker].codec
            };
            let (name, address) = (
                format!("{}_reply", plan.name),
                to.as_ref().map(|it| &*it.name),
            );
            self.channel(&name, address, &servers[broker], plan.schemas.1, codec)
        });
        for address in addresses(&plan.source) {
            let mut operation = json!({
                "action": "receive",
                "title": &*plan.name,
                "description": format!("Reads {}.", plan.source),
                "channel": self.channel(&plan.name, Some(address), &servers[home], plan.schemas.0, &codec),
            });
            if let Some(reply) = &reply {
                operation["reply"] = json!({ "channel": reply });
            }
            if let Kind::Core(core) = &plan.source
                && let Some(group) = core
                    .group
                    .as_ref()
                    .filter(|_| posts[home].family == Family::Nats)
            {
                operation["bindings"] = json!({ "nats": { "queue": group } });
            }
            add(&mut self.operations, &plan.name, operation);
        }
    }

    /// Adds a channel with one message, and returns a reference to it. A requester's inbox has no
    /// address.
    fn channel(
        &mut self,
        name: &str,
        address: Option<&str>,
        server: &str,
        schema: Schema,
        codec: &Codec,
    ) -> Value {
        let mut message = json!({});
        if let Some(schema) = schema.0 {
            message["payload"] = schema(&mut self.schemas).into();
            if let Some(content_type) = content_type(codec) {
                message["contentType"] = content_type.into();
            }
        }
        // Braces would name a parameter.
        let address = address.map(|it| it.replace('{', "%7B").replace('}', "%7D"));
        let channel = json!({
            "address": address,
            "servers": [{ "$ref": format!("#/servers/{server}") }],
            "messages": { subject::token(name): message },
        });
        json!({ "$ref": format!("#/channels/{}", add(&mut self.channels, name, channel)) })
    }
}

/// Adds `value` under a key like `name` that is still free, and returns that key.
fn add(map: &mut Map<String, Value>, name: &str, value: Value) -> String {
    let (mut key, mut number) = (subject::token(name), 1);
    while map.contains_key(&key) {
        number += 1;
        key = format!("{}_{number}", subject::token(name));
    }
    map.insert(key.clone(), value);
    key
}

fn addresses(source: &Kind) -> Vec<&str> {
    match source {
        Kind::Bare(subject) => vec![subject],
        Kind::Core(core) => vec![&core.subject],
        Kind::JetStream(source) => source.subjects.iter().map(|it| &**it).collect(),
        Kind::Pulsar(source) => match &source.topics {
            Topics::Named(topics) => topics.iter().map(String::as_str).collect(),
            #[cfg(feature = "pulsar")]
            Topics::Matching(pattern) => vec![&pattern.text],
        },
    }
}

fn content_type(codec: &Codec) -> Option<&'static str> {
    match codec {
        Codec::Json => Some("application/json"),
        #[cfg(feature = "msgpack")]
        Codec::MessagePack => Some("application/vnd.msgpack"),
        #[cfg(feature = "cbor")]
        Codec::Cbor => Some("application/cbor"),
        _ => None,
    }
}
