//! PostgreSQL's inbox and outbox, between two topics.

use std::time::{Duration, UNIX_EPOCH};

use callboard::{
    Schema, SchemaKind,
    postgres::{SCHEMA, sqlx},
    prelude::*,
};
use callboard_tests::{Job, Scripted, Topic, health};
use test_brokers::Postgres;

#[subscriber]
async fn forward(job: &Job, _tx: Tx) -> Reply<Job> {
    Reply(job.clone())
}

#[tokio::test]
async fn messages_keep_their_keys_and_schema_and_a_repeat_is_skipped() {
    let (input, output) = (Topic::fresh("inbox"), Topic::fresh("outbox"));
    let (postgres, reader) = (Postgres::start(), Scripted::default());
    let database = Database::new(postgres.url());
    let pool = database.pool().unwrap();
    sqlx::raw_sql(SCHEMA).execute(&pool).await.unwrap();
    let app = Engine::new(AppInfo::new("test", "1"))
        .with_database(database.clone())
        .with_broker(PulsarBroker::new(input.broker.url()), |b| {
            b.include(forward)
                .source(input.source())
                .reply_to(&*output.name);
            b.include(reader.on(output.source())).name("reader");
        });
    let app = app.start().await.unwrap();
    let job = |id| Job { id, steps: vec![] };
    for id in [1, 2] {
        let publish = app.publisher().publish(&*input.name, &job(id));
        publish.id("same").key("k").await.unwrap();
    }
    health(&app, |it| it.counts.duplicates == 1).await;

    let (mut connection, time) = (
        pool.acquire().await.unwrap(),
        UNIX_EPOCH + Duration::from_secs(9),
    );
    let schema =
        Schema::json(r#"{"type":"record","name":"Job","fields":[{"name":"id","type":"long"}]}"#);
    reader.wait_for(1).await;
    let to = Destination::topic(&*output.name).schema(schema);
    let publish = database.publish(&mut connection, to, &job(3));
    publish
        .ordering_key([0, 255])
        .event_time(time)
        .await
        .unwrap();

    let seen = reader.wait_for(2).await;
    assert_eq!(reader.ids(), [1, 3]);
    assert_eq!(seen[0].message.key(), Some(&b"k"[..]));
    assert_eq!(seen[1].message.key(), Some(&[0, 255][..]));
    let details = seen[1].message.details.as_ref().unwrap();
    assert_eq!(details.event_time, Some(9000));
    assert_eq!(
        details.schema.as_ref().map(Schema::kind),
        Some(SchemaKind::Json)
    );
}
