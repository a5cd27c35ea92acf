//! One enforcer, and the `Decide` stream to it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use api::{
    DecideRequest, decide_request::Request, decide_response::Response, enforcer_service_client::EnforcerServiceClient,
};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use crate::{Error, error::unreadable};

/// An enforcer reads no further than 256 requests. Calls that wait for a slot must leave room to report those that hold one.
const BEGINS_ON_STREAM: usize = 192;
/// A larger request goes by itself: one over the enforcer's limit would end the stream for all.
const LARGEST_ON_STREAM: usize = 64 << 10;
/// A call may wait for long, so a frozen enforcer is found by pings and not by a deadline.
const PING: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Link {
    pub(crate) url: String,
    stub: EnforcerServiceClient<Channel>,
    stream: Mutex<Option<Stream>>,
    begins: Semaphore,
}

type Stream = (mpsc::UnboundedSender<DecideRequest>, Arc<Mutex<Waiting>>);

#[derive(Default)]
struct Waiting {
    serial: u64,
    answers: HashMap<u64, oneshot::Sender<Result<Response, Error>>>,
    has_ended: bool,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `message`, from the holder of `token`.
pub(crate) fn signed<T>(message: T, token: &str) -> Result<tonic::Request<T>, Error> {
    if token.is_empty() {
        return Ok(tonic::Request::new(message));
    }
    let mut bearer =
        api::Bearer::new(token).map_err(|_| Error::Unauthenticated("it holds characters that no token has".into()))?;
    Ok(tonic::service::Interceptor::call(&mut bearer, tonic::Request::new(()))?.map(|()| message))
}

impl Link {
    pub(crate) fn new(url: &str, tls_ca: &[u8]) -> Result<Self, Error> {
        let endpoint = Endpoint::from_shared(url.trim().to_owned())
            .ok()
            .filter(|it| matches!(it.uri().scheme_str(), Some("http" | "https")));
        let mut endpoint = endpoint.ok_or_else(|| {
            Error::Invalid(format!("`{url}` is not a URL; write one such as `http://127.0.0.1:7400`"))
        })?;
        if endpoint.uri().scheme_str() == Some("https") {
            let own = (!tls_ca.is_empty()).then(|| Certificate::from_pem(tls_ca));
            let config = ClientTlsConfig::new().timeout(PING_TIMEOUT).ca_certificates(own);
            let has_system_roots = !rustls_native_certs::load_native_certs().certs.is_empty();
            let configured = endpoint.tls_config(if has_system_roots { config.with_native_roots() } else { config });
            endpoint = configured.map_err(|error| Error::Invalid(format!("TLS cannot be set up: {error:?}")))?;
        }
        let channel = endpoint
            .connect_timeout(PING_TIMEOUT)
            .http2_keep_alive_interval(PING)
            .keep_alive_timeout(PING_TIMEOUT)
            .connect_lazy();
        let stub = EnforcerServiceClient::new(channel).max_decoding_message_size(usize::MAX);
        Ok(Self { url: url.into(), stub, stream: Mutex::default(), begins: Semaphore::new(BEGINS_ON_STREAM) })
    }

    pub(crate) fn stub(&self) -> EnforcerServiceClient<Channel> {
        self.stub.clone()
    }

    pub(crate) async fn decide(&self, request: Request, token: &str) -> Result<Response, Error> {
        let room = matches!(request, Request::Begin(_)).then(|| self.begins.try_acquire().ok());
        let goes_alone = request.encoded_len() > LARGEST_ON_STREAM || matches!(room, Some(None));
        match request {
            Request::Begin(begin) if goes_alone => {
                Ok(Response::Begin(self.stub().begin(signed(begin, token)?).await?.into_inner()))
            }
            Request::Finish(finish) if goes_alone => {
                Ok(Response::Finish(self.stub().finish(finish).await?.into_inner()))
            }
            request => match self.send(request, token).await.map_err(|_| unreadable())?? {
                Response::Error(error) => Err(Status::new(error.code.into(), error.message).into()),
                response => Ok(response),
            },
        }
    }

    fn send(&self, request: Request, token: &str) -> oneshot::Receiver<Result<Response, Error>> {
        let (mut stream, (sender, answer)) = (lock(&self.stream), oneshot::channel());
        stream.take_if(|(_, waiting)| lock(waiting).has_ended);
        let (requests, waiting) = stream.get_or_insert_with(|| self.open());
        let mut waiting = lock(waiting);
        waiting.serial += 1;
        let id = waiting.serial;
        if !waiting.has_ended {
            waiting.answers.insert(id, sender);
            requests.send(DecideRequest { id, token: token.trim().into(), request: Some(request) }).ok();
        }
        answer
    }

    fn open(&self) -> Stream {
        let ((requests, outgoing), waiting) = (mpsc::unbounded_channel(), Arc::<Mutex<Waiting>>::default());
        let (mut stub, shared) = (self.stub(), Arc::clone(&waiting));
        tokio::spawn(async move {
            let read = async {
                let mut answers = stub.decide(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
                while let Some(answer) = answers.message().await? {
                    let waiter = lock(&shared).answers.remove(&answer.id);
                    waiter.and_then(|waiter| waiter.send(answer.response.ok_or_else(unreadable)).ok());
                }
                Ok(())
            };
            let error = read.await.err().unwrap_or_else(|| Error::Unavailable("it has stopped".into()));
            let mut waiting = lock(&shared);
            waiting.has_ended = true;
            waiting.answers.drain().for_each(|(_, waiter)| _ = waiter.send(Err(error.clone())));
        });
        (requests, waiting)
    }
}
