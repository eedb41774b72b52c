//! Callboard's side.

use std::{fs, io};

use anyhow::{Result, bail};
use bytes::Bytes;
use callboard::prelude::*;
use callboard::{Compression, ProducerSettings, Publish};
use common::Usage;
use futures_util::{StreamExt, TryStreamExt, stream};

/// How many messages one call of `Publish::all` takes.
const BULK: usize = 1000;

#[tokio::main]
pub async fn serve(url: &str, is_bulk: bool) -> Result<()> {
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
        let (count, window): (usize, usize) = (count.parse()?, window.parse()?);
        let message = |number: usize| publisher.publish(&to, &payloads[number % payloads.len()]);
        if is_bulk {
            stream::iter((0..count).step_by(BULK))
                .map(|first| Publish::all((first..count.min(first + BULK)).map(message)))
                .buffer_unordered(window / BULK)
                .map(|results| results.into_iter().try_for_each(|it| it.map(drop)))
                .try_collect::<()>()
                .await?;
        } else {
            stream::iter(0..count)
                .map(|number| message(number).into_future())
                .buffer_unordered(window)
                .try_for_each(async |_| Ok(()))
                .await?;
        }
        usage.add_since(start);
        app.shutdown().await?;
        println!("took\t{}\t{}", usage.wall.as_nanos(), usage.cpu.as_nanos());
    }
    Ok(())
}
