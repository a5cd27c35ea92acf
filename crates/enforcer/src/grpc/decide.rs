//! `Decide`: many requests on one stream, each answered as soon as it is ready.

use std::sync::Arc;

use api::{DecideRequest, DecideResponse, decide_request::Request, decide_response::Response};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{Status, Streaming};

use super::door::Door;

/// Past this many unanswered requests the stream is not read, and HTTP/2 holds the client back.
const MAX_IN_FLIGHT: usize = 256;

pub(super) fn answer(
    door: Door,
    requests: Streaming<DecideRequest>,
) -> BoxStream<'static, Result<DecideResponse, Status>> {
    let (gateway, door) = (Arc::clone(&door.gateway), Arc::new(door));
    // A node that stops answers what it has read, and its clients take the rest elsewhere.
    let answers = requests.take_until(async move { gateway.closing().await }).map_ok(
        move |DecideRequest { id, token, request }| {
            let door = Arc::clone(&door);
            async move {
                let token = (!token.is_empty()).then_some(token.as_bytes());
                let response = match request {
                    Some(Request::Begin(request)) => door.begin(&request, token).await.map(Response::Begin),
                    Some(Request::Finish(request)) => door.finish(request).await.map(Response::Finish),
                    Some(Request::Renew(request)) => door.renew(&request).await.map(Response::Renew),
                    None => Err(Status::invalid_argument("a request needs one of `begin`, `finish` and `renew`")),
                };
                let failed = |status: Status| {
                    Response::Error(api::Error { code: status.code().into(), message: status.message().into() })
                };
                Ok(DecideResponse { id, response: Some(response.unwrap_or_else(failed)) })
            }
        },
    );
    answers.try_buffer_unordered(MAX_IN_FLIGHT).boxed()
}
