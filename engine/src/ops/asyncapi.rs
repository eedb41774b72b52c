//! An app's mounts as an AsyncAPI 3 document.

use callboard_core::publish::{Address, ProducerHandle};
use callboard_nats::{Core, subject};
use schemars::{SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use crate::{
    Codec, Engine, Kind, Mount,
    mount::{MountPlan, brokers::handle_of, kinds::Selector, mistakes, schema::Schema},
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
        let (mut handles, mut servers) = (Vec::new(), Vec::new());
        for (broker, list) in brokers {
            let (scheme, address) = (broker.0.protocol(), broker.0.address());
            let (protocol, host) = address.split_once("://").unwrap_or((scheme, &address));
            let name = list.broker_name.as_deref().unwrap_or(scheme);
            servers.push(add(
                &mut document.servers,
                name,
                json!({ "host": host, "protocol": protocol }),
            ));
            handles.push(handle_of(&*broker.0, list));
        }
        for (home, (broker, list)) in brokers.iter().enumerate() {
            for mut plan in list.mounts.iter().map(|it| it.plan.clone()) {
                mistakes::resolve(&mut plan, &*broker.0, &info.name);
                document.mount(&plan, home, &handles, &servers);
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

impl Kind {
    /// Does as [`Mount::schema`].
    pub fn schema<T: schemars::JsonSchema + ?Sized>(&mut self) -> &mut Self {
        self.alone.schema::<T>();
        self
    }

    /// Does as [`Mount::reply_schema`].
    pub fn reply_schema<T: schemars::JsonSchema + ?Sized>(&mut self) -> &mut Self {
        self.alone.reply_schema::<T>();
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
    fn mount(
        &mut self,
        plan: &MountPlan,
        home: usize,
        handles: &[ProducerHandle],
        servers: &[String],
    ) {
        let codec = plan.codec();
        let reply = plan.replies.then(|| {
            let to = plan
                .reply_to
                .as_ref()
                .and_then(|it| Address::find(it, handles, home).ok());
            let broker = to.as_ref().map_or(home, |it| it.broker);
            let codec = if broker == home {
                &codec
            } else {
                &handles[broker].codec
            };
            let (name, address) = (
                format!("{}_reply", plan.name),
                to.as_ref().map(|it| &*it.name),
            );
            let mut messages = Map::new();
            for (_, it) in handlers(plan).filter(|(_, it)| it.replies) {
                let message = self.message(it.schemas.1, codec);
                add(&mut messages, &format!("{}_reply", it.name), message);
            }
            self.channel(&name, address, &servers[broker], messages)
        });
        for address in plan.source.addresses() {
            let mut messages = Map::new();
            for (selector, it) in handlers(plan) {
                if selector.is_none_or(|it| it.may_match(&plan.source, address)) {
                    let mut message = self.message(it.schemas.0, &codec);
                    selector.inspect(|it| describe(&mut message, it));
                    add(&mut messages, &it.name, message);
                }
            }
            let mut operation = json!({
                "action": "receive",
                "title": &*plan.name,
                "description": format!("Reads {}.", plan.source),
                "channel": self.channel(&plan.name, Some(address), &servers[home], messages),
            });
            if let Some(reply) = &reply {
                operation["reply"] = json!({ "channel": reply });
            }
            if let Some(group) = plan.source.get().and_then(Core::group)
                && handles[home].protocol == "nats"
            {
                operation["bindings"] = json!({ "nats": { "queue": group } });
            }
            add(&mut self.operations, &plan.name, operation);
        }
    }

    fn message(&mut self, schema: Schema, codec: &Codec) -> Value {
        let mut message = json!({});
        if let Some(schema) = schema.0 {
            message["payload"] = schema(&mut self.schemas).into();
            if let Some(content_type) = content_type(codec) {
                message["contentType"] = content_type.into();
            }
        }
        message
    }

    /// Adds a channel, and returns a reference to it. A requester's inbox has no address.
    fn channel(
        &mut self,
        name: &str,
        address: Option<&str>,
        server: &str,
        messages: Map<String, Value>,
    ) -> Value {
        // Braces would name a parameter.
        let address = address.map(|it| it.replace('{', "%7B").replace('}', "%7D"));
        let channel = json!({
            "address": address,
            "servers": [{ "$ref": format!("#/servers/{server}") }],
            "messages": messages,
        });
        json!({ "$ref": format!("#/channels/{}", add(&mut self.channels, name, channel)) })
    }
}

/// The mount's one handler, or each of its kinds.
fn handlers(plan: &MountPlan) -> impl Iterator<Item = (Option<&Selector>, &MountPlan)> {
    let kinds = plan.kinds.as_deref().unwrap_or_default().iter();
    let only = plan.kinds.is_none().then_some((None, plan));
    kinds.map(|it| (Some(&it.selector), &it.alone)).chain(only)
}

/// Says how a message of one kind is known.
fn describe(message: &mut Value, selector: &Selector) {
    message["summary"] = format!("Has {selector}.").into();
    if let Selector::Header(name, value) = selector {
        message["headers"] = json!({
            "type": "object",
            "required": [name],
            "properties": { name: { "type": "string", "const": value } },
        });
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
