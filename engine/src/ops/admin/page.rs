//! The console's files, served from the binary.

use axum::{Router, extract::OriginalUri, http::header, response::Redirect, routing::get};

/// Each file's address, type and text.
macro_rules! files {
    ($($script:literal),*) => {
        &[
            ("/console", "text/html; charset=utf-8", include_str!("console/index.html")),
            ("/console/style.css", "text/css; charset=utf-8", include_str!("console/style.css")),
            $((
                concat!("/console/", $script, ".js"),
                "text/javascript; charset=utf-8",
                include_str!(concat!("console/", $script, ".js")),
            )),*
        ]
    };
}

#[rustfmt::skip]
const FILES: &[(&str, &str, &str)] = files![
    "api", "attention", "controls", "counts", "dom", "entity", "fleet", "groups", "letters", "main", 
    "partitions", "plots", "purge", "question", "replay", "replicas", "service", "subscriptions", "tune", "words"
];

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // The page's addresses are relative, so that it works under any prefix.
    let home = async |OriginalUri(uri): OriginalUri| {
        let folder = uri.path().rsplit('/').next().unwrap_or_default();
        Redirect::temporary(&format!("./{folder}/console").replace("//", "/"))
    };
    FILES.iter().copied().fold(
        Router::new().route("/", get(home)),
        |router, (path, kind, text)| {
            router.route(
                path,
                get(async move || ([(header::CONTENT_TYPE, kind)], text)),
            )
        },
    )
}
