//! The console's files, served from the binary.

use axum::{Router, extract::OriginalUri, http::header, response::Redirect, routing::get};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 7] = [
    (
        "/console",
        "text/html; charset=utf-8",
        include_str!("console/index.html"),
    ),
    (
        "/console/style.css",
        "text/css; charset=utf-8",
        include_str!("console/style.css"),
    ),
    ("/console/api.js", SCRIPT, include_str!("console/api.js")),
    ("/console/dom.js", SCRIPT, include_str!("console/dom.js")),
    (
        "/console/letters.js",
        SCRIPT,
        include_str!("console/letters.js"),
    ),
    ("/console/main.js", SCRIPT, include_str!("console/main.js")),
    ("/console/tree.js", SCRIPT, include_str!("console/tree.js")),
];

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // The page's addresses are relative, so that it works under any prefix.
    let home = async |OriginalUri(uri): OriginalUri| {
        let folder = uri.path().rsplit('/').next().unwrap_or_default();
        Redirect::temporary(&format!("./{folder}/console").replace("//", "/"))
    };
    FILES.into_iter().fold(
        Router::new().route("/", get(home)),
        |router, (path, kind, text)| {
            router.route(
                path,
                get(async move || ([(header::CONTENT_TYPE, kind)], text)),
            )
        },
    )
}
