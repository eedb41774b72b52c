//! Durations and rates as people write them.

use std::time::Duration;

use callboard_actors::Limit;
use jiff::{Span, SpanRelativeTo};

use crate::Rate;

/// `30s`, `1h 30m`, `2 days`.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    if (text.trim().strip_suffix('M')).is_some_and(|it| it.trim().parse::<f64>().is_ok()) {
        return Err(format!(
            "{text:?} could be minutes or months; write `m` for minutes, or days as in \"180d\""
        ));
    }
    let span = text.trim().to_lowercase().parse::<Span>();
    let signed = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    let duration = signed.ok().and_then(|it| it.try_into().ok());
    duration.ok_or_else(|| {
        format!("{text:?} is no duration; write one like \"500ms\", \"30s\" or \"1h 30m\"")
    })
}

/// `100/s`, `5/10m`, or `none`.
pub(crate) fn rate(text: &str) -> Result<Option<Rate>, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(None);
    }
    let help = || format!("{text:?} is no rate; write one like \"100/s\", \"5/10m\" or \"none\"");
    let (messages, per) = text.split_once('/').ok_or_else(help)?;
    let per = duration(per).or_else(|_| duration(&format!("1{}", per.trim())));
    let per = per.map_err(|_| help())?;
    let no_rate = |mistake| format!("{text:?} is no rate: {mistake}");
    let messages = Limit::RATE.parse(messages).map_err(no_rate)? as u32;
    let rate = Rate { messages, per };
    Limit::rate_mistake(rate).map_or(Ok(Some(rate)), |it| Err(no_rate(it)))
}
