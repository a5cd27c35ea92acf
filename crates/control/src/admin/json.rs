//! The admin API as JSON over HTTP: proto3's JSON mapping, around the same methods as gRPC.

use axum::{
    Json,
    body::{Body, Bytes},
    extract::State,
    response::{IntoResponse, Response},
    routing::{MethodRouter, post},
};
use futures_util::TryStreamExt;
use http::{Extensions, header};
use serde::{Serialize, de::DeserializeOwned};
use tonic::{Status, metadata::MetadataMap};

use super::{Service, Streamed};

pub(super) trait Reply<Kind> {
    fn into_http(self) -> Response;
}

pub(super) struct Whole;
pub(super) struct Lines;

impl<T: Serialize> Reply<Whole> for T {
    fn into_http(self) -> Response {
        Json(self).into_response()
    }
}

/// One message a line. A failure on the way breaks the response off, so that it cannot pass for a whole one.
impl<T: Serialize + Send + 'static> Reply<Lines> for Streamed<T> {
    fn into_http(self) -> Response {
        let lines = self.and_then(async |page| crate::peers::encode(&page).map(|json| [json, b"\n".into()].concat()));
        ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
    }
}

pub(super) fn handler<In, Out, Kind, Answer>(method: fn(Service, tonic::Request<In>) -> Answer) -> MethodRouter<Service>
where
    In: DeserializeOwned + Send + 'static,
    Out: Reply<Kind>,
    Answer: Future<Output = Result<tonic::Response<Out>, Status>> + Send + 'static,
{
    post(move |State(service), extensions: Extensions, body: Bytes| async move {
        let message = match serde_json::from_slice(if body.is_empty() { b"{}" } else { &body }) {
            Ok(message) => message,
            Err(fault) => return error(&Status::invalid_argument(format!("the request cannot be read: {fault}"))),
        };
        match method(service, tonic::Request::from_parts(MetadataMap::new(), extensions, message)).await {
            Ok(reply) => reply.into_inner().into_http(),
            Err(status) => error(&status),
        }
    })
}

pub(crate) fn error(status: &Status) -> Response {
    (api::http_status(status.code()), Json(api::Error { code: status.code().into(), message: status.message().into() }))
        .into_response()
}
