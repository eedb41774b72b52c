//! Which process answers, so that a change reaches the one that the operator saw, and in time.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::StatusCode,
    middleware::Next,
    response::Response,
};
use jiff::Timestamp;

use super::{Admin, Refusal};

/// The id of the only replica that may carry a request out.
const REPLICA_HEADER: &str = "callboard-replica";
/// When a request may no longer begin, by the service's clock. One that its client has given up on
/// can still wait in the socket of a frozen process.
pub(crate) const DEADLINE_HEADER: &str = "callboard-deadline";

pub(super) async fn guard(
    State(admin): State<Arc<Admin>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    if request
        .headers()
        .get(REPLICA_HEADER)
        .is_some_and(|id| *id != admin.app.replica.id)
    {
        let text =
            "the request reached another replica, or one that has restarted; nothing was changed";
        return Err(Refusal(StatusCode::PRECONDITION_FAILED, text.into()));
    }
    if let Some(deadline) = request.headers().get(DEADLINE_HEADER) {
        let deadline = deadline.to_str().ok().and_then(|it| it.parse().ok());
        let deadline: Timestamp = deadline.ok_or_else(|| {
            let text = format!("{DEADLINE_HEADER} must be a time like 2027-01-31T09:00:00Z");
            Refusal(StatusCode::BAD_REQUEST, text)
        })?;
        if Timestamp::now() > deadline {
            let text = "the request came after its deadline; nothing was changed";
            return Err(Refusal(StatusCode::PRECONDITION_FAILED, text.into()));
        }
    }
    Ok(next.run(request).await)
}
