use std::{error::Error, time::Duration};

use bytes::Bytes;
use engine::{Failure, Reach};
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Node and uvicorn close an idle connection after 5 s. A write sent just as they do has an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// An HTTP client that follows no redirect and repeats no request that may have left.
#[derive(Clone)]
pub(crate) struct Http {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    pub(crate) max_body: usize,
}

impl Http {
    pub(crate) fn new(max_body: usize, extra_roots: &[u8]) -> Result<Self, rustls::Error> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        // A machine without root certificates can still reach plain HTTP.
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(extra_roots).flatten());
        let tls = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().wrap_connector(tcp);
        Ok(Self {
            client: Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .build(connector),
            max_body,
        })
    }

    /// Reading the body fails once it is longer than the limit on results.
    pub(crate) async fn send(
        &self,
        method: Method,
        url: &Uri,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response<Body>, Failure> {
        let mut request = Request::new(Full::new(body));
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (method, url.clone(), headers);
        match self.client.request(request).await {
            Ok(response) => Ok(response.map(|body| Body(body, self.max_body))),
            Err(error) => Err(failure(if error.is_connect() { Reach::NotSent } else { Reach::Unknown }, &error)),
        }
    }
}

/// With how much more of it may be read.
pub struct Body(Incoming, usize);

impl Body {
    pub async fn whole(mut self) -> Result<Bytes, Failure> {
        let mut pieces = Pieces::expecting(&self.0);
        while let Some(chunk) = self.chunk().await? {
            pieces.push(chunk);
        }
        Ok(pieces.join())
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let frame = self.0.frame().await.transpose().map_err(|error| failure(Reach::Unknown, &error))?;
        let chunk = frame.map(|frame| frame.into_data().unwrap_or_default());
        self.1 = self.1.checked_sub(chunk.as_ref().map_or(0, Bytes::len)).ok_or_else(too_large)?;
        Ok(chunk)
    }

    /// For a stream that has no end. Its reader must bound each message.
    pub fn renew(&mut self, max: usize) {
        self.1 = max;
    }

    /// How much more may be read.
    pub fn room(&self) -> usize {
        self.1
    }

    /// Reads the rest in the background, so that the connection can be used again.
    pub fn discard(mut self) {
        tokio::spawn(tokio::time::timeout(Duration::from_secs(1), async move {
            while let Ok(Some(_)) = self.chunk().await {}
        }));
    }
}

/// Gathers a body. Pieces are copied once there are two, since each may hold on to a whole read buffer.
pub struct Pieces {
    first: Bytes,
    all: Vec<u8>,
    expected: usize,
}

impl Pieces {
    pub fn expecting(body: &Incoming) -> Self {
        let expected = hyper::body::Body::size_hint(body).lower().min(256 << 10) as usize;
        Self { first: Bytes::new(), all: Vec::new(), expected }
    }

    pub fn size(&self) -> usize {
        self.first.len() + self.all.len()
    }

    pub fn push(&mut self, piece: Bytes) {
        if self.size() == 0 {
            self.first = piece;
        } else if !piece.is_empty() {
            self.all.reserve(self.expected.saturating_sub(self.all.len()));
            [std::mem::take(&mut self.first), piece].iter().for_each(|piece| self.all.extend_from_slice(piece));
        }
    }

    pub fn join(self) -> Bytes {
        if self.all.is_empty() { self.first } else { self.all.into() }
    }
}

/// What a status other than success says of a request.
pub fn reach(status: StatusCode) -> Reach {
    match status.as_u16() {
        // From a proxy in front of it, which cannot know what the server did.
        502 | 504 => Reach::Unknown,
        500.. => Reach::Faulted,
        429 => Reach::Busy,
        _ => Reach::Rejected,
    }
}

pub(crate) fn too_large() -> Failure {
    Failure::unknown("its answer is larger than --max-result-size")
}

fn failure(reach: Reach, error: &(dyn Error + 'static)) -> Failure {
    let causes: Vec<_> = std::iter::successors(Some(error), |&error| error.source()).map(ToString::to_string).collect();
    Failure { reach, detail: causes.join(": ") }
}
