//! The control port. A credential is checked before a request's body is read.

use std::sync::Arc;

use api::{
    Source, admin_service_server::AdminServiceServer, node_service_server::NodeServiceServer,
    peer_service_server::PeerServiceServer,
};
use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
    routing::get,
};
use http::{StatusCode, header};
use tonic::{Code, Status, metadata::MetadataMap, service::Routes};

use crate::{
    Control, admin,
    credentials::{self, Join, authenticate},
    nodes,
    peers::{self, Pass},
};

impl Control {
    pub fn router(self: &Arc<Self>) -> Router {
        let limit = api::MAX_CONTROL_MESSAGE;
        let grpc =
            Routes::new(AdminServiceServer::new(admin::Service(Arc::clone(self))).max_decoding_message_size(limit))
                .add_service(NodeServiceServer::new(nodes::Service(Arc::clone(self))).max_decoding_message_size(limit))
                .add_service(PeerServiceServer::new(peers::Service(Arc::clone(self))).max_decoding_message_size(limit));
        // Not tied to the store or to a quorum: a node without either must still be reachable for a halt.
        let control = Arc::clone(self);
        let ready = async move || {
            if control.has_state() {
                (StatusCode::OK, "ready\n")
            } else {
                (StatusCode::SERVICE_UNAVAILABLE, "not part of a cluster yet\n")
            }
        };
        grpc.into_axum_router()
            .merge(admin::json_routes(self))
            .route_layer(from_fn_with_state(Arc::clone(self), guard))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/openapi.json", get(async || ([(header::CONTENT_TYPE, "application/json")], api::openapi())))
            .fallback(async || admin::json_error(&Status::not_found("there is no such path; /openapi.json lists them")))
    }
}

async fn guard(State(control): State<Arc<Control>>, mut request: Request, next: Next) -> Response {
    let (path, metadata) = (request.uri().path().to_owned(), MetadataMap::from_headers(request.headers().clone()));
    let checked = match path.as_str() {
        "/pawlgate.v1.NodeService/Register" => authenticate::<Join>(&control.root, &metadata).map(drop),
        _ if path.starts_with("/pawlgate.v1.NodeService/") => {
            authenticate::<credentials::Node>(&control.root, &metadata).map(drop)
        }
        _ if path.starts_with("/pawlgate.v1.PeerService/") => authenticate::<Pass>(&control.root, &metadata).map(drop),
        _ => {
            let token = metadata.get("authorization").map(|value| api::bearer_token(value.as_bytes()));
            control.identify(token).await.map(|actor| drop(request.extensions_mut().insert(actor)))
        }
    };
    if let Some(status) = checked.as_ref().err().filter(|status| status.code() == Code::Unauthenticated) {
        control
            .audit
            .note_stranger(request.extensions().get::<Source>().map_or("", |source| &source.0), status.message());
    }
    match checked {
        Ok(()) => next.run(request).await,
        Err(status) if path.starts_with("/api/") => admin::json_error(&status),
        Err(status) => status.into_http::<Body>(),
    }
}
