//! The gRPC door.

mod decide;
mod door;

use std::sync::Arc;

use api::{
    enforcer_service_server::{EnforcerService, EnforcerServiceServer, SERVICE_NAME},
    *,
};
use axum::Router;
use door::Door;
pub(crate) use door::check;
use futures_util::stream::BoxStream;
use gateway::{Gateway, Persistent};
use tonic::{Request, Response, Status, Streaming, service::Routes};

use crate::health::Health;

pub(crate) fn routes(gateway: Arc<Gateway>, health: &Health) -> anyhow::Result<Router> {
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
        let builder = builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        builder.with_service_name(SERVICE_NAME).with_service_name("grpc.health.v1.Health")
    };
    let max_request = gateway.max_request_bytes;
    let service = EnforcerServiceServer::new(Service(gateway)).max_decoding_message_size(max_request);
    let routes = Routes::new(service).add_service(health.service());
    Ok(routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?).into_axum_router())
}

struct Service(Arc<Gateway>);

impl Service {
    fn open<T>(&self, request: Request<T>) -> (Door, T) {
        let (metadata, extensions, message) = request.into_parts();
        (Door::new(Arc::clone(&self.0), metadata.into_headers(), extensions), message)
    }
}

#[tonic::async_trait]
impl EnforcerService for Service {
    type DecideStream = BoxStream<'static, Result<DecideResponse, Status>>;

    async fn begin(&self, request: Request<BeginRequest>) -> Result<Response<BeginResponse>, Status> {
        let (door, request) = self.open(request);
        door.begin(&request, None).await.map(Response::new)
    }

    async fn finish(&self, request: Request<FinishRequest>) -> Result<Response<FinishResponse>, Status> {
        let (door, request) = self.open(request);
        door.finish(request).await.map(Response::new)
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Result<Response<RenewResponse>, Status> {
        let (door, request) = self.open(request);
        door.renew(&request).await.map(Response::new)
    }

    async fn decide(&self, request: Request<Streaming<DecideRequest>>) -> Result<Response<Self::DecideStream>, Status> {
        let (door, requests) = self.open(request);
        Ok(Response::new(decide::answer(door, requests)))
    }

    async fn call(&self, request: Request<CallRequest>) -> Result<Response<CallResponse>, Status> {
        let (door, request) = self.open(request);
        Persistent::new(|persistence| async move { door.call(&request, &persistence).await }).await.map(Response::new)
    }

    async fn observe(&self, request: Request<ObserveRequest>) -> Result<Response<ObserveResponse>, Status> {
        let (door, request) = self.open(request);
        door.observe(&request).await.map(Response::new)
    }

    async fn reserve(&self, request: Request<ReserveRequest>) -> Result<Response<ReserveResponse>, Status> {
        let (door, request) = self.open(request);
        door.reserve(&request).await.map(Response::new)
    }

    async fn settle(&self, request: Request<SettleRequest>) -> Result<Response<SettleResponse>, Status> {
        let (door, request) = self.open(request);
        door.settle(request).await.map(Response::new)
    }

    async fn delegate(&self, request: Request<DelegateRequest>) -> Result<Response<DelegateResponse>, Status> {
        let (door, request) = self.open(request);
        door.delegate(request).await.map(Response::new)
    }

    async fn check(&self, request: Request<CheckRequest>) -> Result<Response<CheckResponse>, Status> {
        let (door, request) = self.open(request);
        door.check(&request).await.map(Response::new)
    }
}
