//! Callboard's side.

use std::{fs, io};

use anyhow::{Result, bail};
use bytes::Bytes;
use callboard::prelude::*;
use callboard::{Compression, ProducerSettings};
use common::Usage;
use futures_util::{StreamExt, TryStreamExt, stream};

#[tokio::main]
pub async fn serve(url: &str) -> Result<()> {
    for line in io::stdin().lines() {
        let line = line?;
        let [topic, compression, count, window, file] = line.split('\t').collect::<Vec<_>>()[..]
        else {
            bail!("a malformed order");
        };
        let compression = match compression {
            "NONE" => Compression::None,
            "LZ4" => Compression::Lz4,
            other => bail!("the compression {other} is unknown"),
        };
        let text = fs::read_to_string(file)?;
        let payloads: Vec<_> = text
            .lines()
            .map(|it| Raw(Bytes::from(it.to_owned())))
            .collect();
        let broker =
            PulsarBroker::new(url).producers(ProducerSettings::new().compression(compression));
        let app = Engine::new(AppInfo::new("bench", "0.0.0")).with_broker(broker, |_| {});
        let app = app.start().await?;
        let (publisher, to) = (app.publisher(), Destination::topic(topic));
        publisher.publish(&to, &payloads[0]).await?;

        let (start, mut usage) = (Usage::now(), Usage::default());
        stream::iter(payloads.iter().cycle().take(count.parse()?))
            .map(|payload| publisher.publish(&to, payload).into_future())
            .buffer_unordered(window.parse()?)
            .try_for_each(async |_| Ok(()))
            .await?;
        usage.add_since(start);
        app.shutdown().await?;
        println!("took\t{}\t{}", usage.wall.as_nanos(), usage.cpu.as_nanos());
    }
    Ok(())
}
