//! Pages of letters, newest first. Stores are read oldest first, so each page reads all the selected
//! letters, and keeps only its own.

use std::{collections::BTreeMap, time::SystemTime};

use axum::{
    Json,
    extract::{Path, Query},
    http::StatusCode,
};
use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Answer, App, Refusal, letters::page_size};
use crate::{Selection, StoredLetter, ops::requests::Filter};

/// A letter's place in time. Of two ids, the shorter comes first, so that 9 is before 10.
type Place = (SystemTime, usize, String);

fn place(letter: &StoredLetter) -> Place {
    (letter.time, letter.id.len(), letter.id.clone())
}

/// A page is named after its neighbour's edge, so letters that come or go do not shift it.
#[derive(Deserialize, Serialize)]
enum Page {
    Newest,
    Before(Place),
    After(Place),
}

impl Page {
    fn named(name: &str) -> Option<Self> {
        match name {
            "newest" => Some(Self::Newest),
            _ => serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(name).ok()?).ok(),
        }
    }

    fn name(&self) -> Option<String> {
        Some(BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).ok()?))
    }
}

pub(super) async fn read(
    admin: App,
    Path(name): Path<String>,
    Query(filter): Query<Filter>,
) -> Answer {
    let page = Page::named(&name).ok_or_else(|| {
        let text = "there is no such page; begin with `newest`, and follow `older` and `newer`";
        Refusal(StatusCode::NOT_FOUND, text.into())
    })?;
    let mut selection = Selection::try_from(filter)?;
    let size = page_size(selection.limit.take());
    let (mut letters, mut kept) = (admin.app.letters.list(selection), BTreeMap::new());
    let (mut newer, mut older) = (0, 0);
    while let Some(letter) = letters.recv().await? {
        let place = place(&letter);
        match &page {
            Page::Before(edge) if place >= *edge => newer += 1,
            Page::After(edge) if place <= *edge => older += 1,
            _ => drop(kept.insert(place, letter.outline())),
        }
        if kept.len() > size && matches!(page, Page::After(_)) {
            kept.pop_last();
            newer += 1;
        } else if kept.len() > size {
            kept.pop_first();
            older += 1;
        }
    }
    let (first, last) = (
        kept.keys().next().cloned(),
        kept.keys().next_back().cloned(),
    );
    Ok(Json(json!({
        "letters": Vec::from_iter(kept.values().rev()),
        "total": newer + kept.len() + older,
        "skipped": newer,
        "newer": last.filter(|_| newer > 0).and_then(|it| Page::After(it).name()),
        "older": first.filter(|_| older > 0).and_then(|it| Page::Before(it).name()),
    })))
}
