//! One connection to one door.

use std::{io::Write, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use api::{enforcer_service_client::EnforcerServiceClient, *};
use memchr::memmem;
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
};
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use url::{Position, Url};

use crate::{
    http, peer,
    workload::{self, TOOL},
};

const MODERN: &str = "2026-07-28";
const LEGACY: &str = "2025-11-25";
pub(crate) const OK: &str = "ok";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Door {
    /// MCP 2026-07-28
    Mcp,
    /// MCP 2025-11-25, with sessions
    McpLegacy,
    /// gRPC `Call`
    Call,
    /// gRPC `Begin`, a decision alone
    Begin,
    /// The same over a `Decide` stream
    Decide,
    /// Chat Completions, not streamed
    Model,
    /// An agent route
    Route,
}

impl Door {
    pub(crate) fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).map(|value| value.get_name().into()).unwrap_or_default()
    }

    pub(crate) fn is_grpc(self) -> bool {
        matches!(self, Self::Call | Self::Begin | Self::Decide)
    }

    pub(crate) fn reaches_upstream(self) -> bool {
        !matches!(self, Self::Begin | Self::Decide)
    }
}

/// Where calls go.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) door: Door,
    /// Connections go to each in turn. One without a path gets the door's.
    pub(crate) urls: Vec<Url>,
    pub(crate) is_pawlgate: bool,
    /// What to send in place of calls, to a peer that only decides.
    pub(crate) body: Option<Arc<[u8]>>,
    /// A result with fewer has been cut.
    pub(crate) result_bytes: usize,
    pub(crate) tls: Arc<Tls>,
}

pub(crate) struct Tls {
    authorities: Vec<u8>,
    connector: tokio_rustls::TlsConnector,
}

/// For whom, and about what, a call is made.
pub(crate) struct Request<'a> {
    pub(crate) token: &'a str,
    pub(crate) conversation: u64,
    pub(crate) order: u64,
    pub(crate) number: u64,
    pub(crate) note: &'a str,
}

pub(crate) struct Answer {
    /// [`OK`], or a refusal's.
    pub(crate) code: String,
    pub(crate) retry_after_ms: u64,
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub(crate) struct Http {
    /// `None` once the server has said that it closes it.
    stream: Option<Box<dyn Stream>>,
    url: Url,
    connector: tokio_rustls::TlsConnector,
    host: String,
    path: String,
    /// The header, with its line break.
    session: String,
    sent: Vec<u8>,
    received: Vec<u8>,
}

pub(crate) struct Grpc {
    client: EnforcerServiceClient<Channel>,
    stream: Option<(mpsc::Sender<DecideRequest>, tonic::Streaming<DecideResponse>)>,
}

pub(crate) enum Connection {
    Http(Http),
    Grpc(Box<Grpc>),
    Peer(peer::Asker),
}

impl Tls {
    /// Trusts `authorities`, in PEM, besides the system's.
    pub(crate) fn new(authorities: Vec<u8>) -> Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&authorities).flatten());
        let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        Ok(Self { authorities, connector: Arc::new(config).into() })
    }

    pub(crate) async fn channel(&self, url: &Url) -> Result<Channel> {
        let mut endpoint = Channel::from_shared(url.origin().ascii_serialization())?;
        if url.scheme() == "https" {
            let authorities = Certificate::from_pem(&self.authorities);
            endpoint = endpoint.tls_config(ClientTlsConfig::new().with_native_roots().ca_certificate(authorities))?;
        }
        Ok(endpoint.connect().await?)
    }
}

impl Target {
    pub(crate) async fn connect(&self, place: usize) -> Result<Connection> {
        let url = self.urls.get(place % self.urls.len().max(1)).context("there is no enforcer")?;
        let connected = async {
            Ok::<_, anyhow::Error>(match &self.body {
                Some(body) => Connection::Peer(peer::Asker::connect(url, body, &self.tls).await?),
                None if self.door.is_grpc() => {
                    let client =
                        EnforcerServiceClient::new(self.tls.channel(url).await?).max_decoding_message_size(usize::MAX);
                    Connection::Grpc(Grpc { client, stream: None }.into())
                }
                None => Connection::Http(Http::connect(url, &self.tls).await?),
            })
        };
        connected.await.with_context(|| format!("cannot connect to {url}"))
    }

    /// Begins a conversation, as its door has it.
    pub(crate) async fn greet(&self, connection: &mut Connection, request: &Request<'_>) -> Result<()> {
        let (message, conversation) = (workload::message(request.order), request.conversation);
        match connection {
            Connection::Grpc(grpc) => {
                let said = ObserveRequest { message, conversation: format!("c{conversation}"), ..Default::default() };
                grpc.client.observe(signed(said, request.token)?).await?;
            }
            Connection::Http(http) if matches!(self.door, Door::Mcp | Door::McpLegacy) => {
                if self.is_pawlgate {
                    let said = format!(
                        r#"{{"hook_event_name":"UserPromptSubmit","session_id":"c{conversation}","prompt":"{message}"}}"#
                    );
                    require_success(&http.post(Some("/hooks/claude-code"), request, "", &said).await?)?;
                }
                if self.door == Door::McpLegacy {
                    http.initialize(request).await?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(crate) async fn call(&self, connection: &mut Connection, request: &Request<'_>) -> Result<Answer> {
        let refusal = match connection {
            Connection::Peer(asker) => asker.ask(request).await.map(|()| None)?,
            Connection::Grpc(grpc) => grpc
                .call(self.door, request)
                .await?
                .map(|it| Answer { retry_after_ms: it.retry_after_ms(), code: it.code }),
            Connection::Http(http) => http.call(self, request).await?,
        };
        Ok(refusal.unwrap_or(Answer { code: OK.into(), retry_after_ms: 0 }))
    }
}

impl Http {
    pub(crate) async fn connect(url: &Url, tls: &Tls) -> Result<Self> {
        let (host, path, connector) =
            (url[Position::BeforeHost..Position::AfterPort].into(), url.path().into(), tls.connector.clone());
        let stream = Some(Self::open(url, &connector).await?);
        Ok(Self {
            stream,
            url: url.clone(),
            connector,
            host,
            path,
            session: String::new(),
            sent: Vec::new(),
            received: Vec::new(),
        })
    }

    async fn open(url: &Url, connector: &tokio_rustls::TlsConnector) -> Result<Box<dyn Stream>> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let tcp = TcpStream::connect((host, url.port_or_known_default().unwrap_or(80))).await?;
        tcp.set_nodelay(true)?;
        Ok(match url.scheme() {
            "https" => Box::new(connector.connect(ServerName::try_from(host.to_owned())?, tcp).await?),
            _ => Box::new(tcp),
        })
    }

    /// To the URL's own path if it has one, or else to `usual`.
    pub(crate) async fn post(
        &mut self,
        usual: Option<&str>,
        request: &Request<'_>,
        headers: &str,
        body: &str,
    ) -> Result<http::Message<'_>> {
        let (
            Self { stream: kept, url, connector, host, path, session, sent, received },
            Request { token, conversation, .. },
        ) = (self, request);
        sent.clear();
        write!(
            sent,
            "POST {} HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {token}\r\ncontent-type: application/json\r\n\
             accept: application/json, text/event-stream\r\nx-conversation-id: c{conversation}\r\n{session}{headers}\
             content-length: {}\r\n\r\n{body}",
            usual.filter(|_| path == "/").unwrap_or(path),
            body.len()
        )?;
        let mut stream = if let Some(stream) = kept.take() { stream } else { Self::open(url, connector).await? };
        stream.write_all(sent).await?;
        stream.flush().await?;
        let answer = http::read(&mut stream, received).await?.context("the connection was closed")?;
        *kept = answer.header("connection").is_none_or(|it| !it.eq_ignore_ascii_case("close")).then_some(stream);
        Ok(answer)
    }

    /// A modern MCP request. `params` are members, each with a comma after it.
    pub(crate) async fn rpc(
        &mut self,
        request: &Request<'_>,
        method: &str,
        name: &str,
        params: &str,
    ) -> Result<http::Message<'_>> {
        let body = format!(
            r#"{{"jsonrpc":"2.0","id":{},"method":"{method}","params":{{{params}"_meta":{{"io.modelcontextprotocol/protocolVersion":"{MODERN}","io.modelcontextprotocol/clientCapabilities":{{}},"io.modelcontextprotocol/clientInfo":{{"name":"loadtest","version":"1"}}}}}}}}"#,
            request.number
        );
        self.post(
            Some("/mcp"),
            request,
            &format!("mcp-protocol-version: {MODERN}\r\nmcp-method: {method}\r\nmcp-name: {name}\r\n"),
            &body,
        )
        .await
    }

    async fn initialize(&mut self, request: &Request<'_>) -> Result<()> {
        self.session.clear();
        let hello = format!(
            r#"{{"jsonrpc":"2.0","id":0,"method":"initialize","params":{{"protocolVersion":"{LEGACY}","capabilities":{{}},"clientInfo":{{"name":"loadtest","version":"1"}}}}}}"#
        );
        let answer = self.post(Some("/mcp"), request, "", &hello).await?;
        let id = require_success(&answer)?.header("mcp-session-id").map(|id| format!("mcp-session-id: {id}\r\n"));
        self.session = format!("mcp-protocol-version: {LEGACY}\r\n{}", id.unwrap_or_default());
        require_success(
            &self.post(Some("/mcp"), request, "", r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#).await?,
        )
        .map(drop)
    }

    /// Returns any refusal.
    async fn call(&mut self, target: &Target, request: &Request<'_>) -> Result<Option<Answer>> {
        let Request { number, order, note, .. } = *request;
        let door = target.door;
        let arguments = || workload::arguments(number, order, note);
        let params = || format!(r#""name":"{TOOL}","arguments":{}"#, arguments());
        let answer = match door {
            Door::Model => {
                self.post(Some("/v1/chat/completions"), request, "", &workload::chat(number, order, note)).await
            }
            Door::Route => self.post(Some("/agent"), request, "", &arguments()).await,
            Door::McpLegacy => {
                let body =
                    format!(r#"{{"jsonrpc":"2.0","id":{number},"method":"tools/call","params":{{{}}}}}"#, params());
                self.post(Some("/mcp"), request, "", &body).await
            }
            _ => self.rpc(request, "tools/call", TOOL, &(params() + ",")).await,
        }?;
        let body = require_success(&answer)?.body;
        let whole = || (body.len() >= target.result_bytes).then_some(None).context("a result has been cut");
        if door == Door::Model || memmem::rfind(body, br#""isError":false"#).is_some() {
            return whole();
        }
        let json: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        if json.get("result").is_some_and(|result| result.get("isError") != Some(&true.into())) {
            return whole();
        }
        let field = |name: &str| json.pointer("/result/_meta/pawlgate~1refusal")?.get(name);
        let code = field("code")
            .and_then(|code| code.as_str())
            .with_context(|| format!("a call failed: {:.600}", String::from_utf8_lossy(body)))?;
        Ok(Some(Answer {
            code: code.into(),
            retry_after_ms: field("retry_after_ms").and_then(|ms| ms.as_u64()).unwrap_or(0),
        }))
    }
}

impl Grpc {
    async fn call(&mut self, door: Door, request: &Request<'_>) -> Result<Option<Refusal>> {
        let Request { token, number, order, note, conversation } = *request;
        let (tool, arguments, conversation) =
            (TOOL.into(), workload::arguments(number, order, note).into(), format!("c{conversation}"));
        if door == Door::Call {
            let call = signed(CallRequest { tool, arguments, conversation, ..Default::default() }, token)?;
            return Ok(match self.client.call(call).await?.into_inner().outcome {
                Some(call_response::Outcome::Refusal(refusal)) => Some(refusal),
                _ => None,
            });
        }
        let begin = BeginRequest { tool, arguments, conversation, ..Default::default() };
        let begun = if door == Door::Begin {
            self.client.begin(signed(begin, token)?).await?.into_inner()
        } else {
            self.decide(begin, token).await?
        };
        Ok(if let Some(begin_response::Decision::Refusal(refusal)) = begun.decision { Some(refusal) } else { None })
    }

    async fn decide(&mut self, begin: BeginRequest, token: &str) -> Result<BeginResponse> {
        let (requests, responses) = match &mut self.stream {
            Some(stream) => stream,
            none => {
                let (requests, sent) = mpsc::channel(1);
                none.insert((
                    requests,
                    self.client.decide(tokio_stream::wrappers::ReceiverStream::new(sent)).await?.into_inner(),
                ))
            }
        };
        requests
            .send(DecideRequest { id: 0, token: token.into(), request: Some(decide_request::Request::Begin(begin)) })
            .await?;
        match responses.message().await?.and_then(|it| it.response) {
            Some(decide_response::Response::Begin(begun)) => Ok(begun),
            other => bail!("a decision failed: {other:?}"),
        }
    }
}

pub(crate) fn require_success<'a, 'b>(answer: &'a http::Message<'b>) -> Result<&'a http::Message<'b>> {
    let status = String::from_utf8_lossy(answer.head.get(9..12).unwrap_or_default());
    ensure!(
        status.starts_with('2'),
        "a request got the status {status}: {:.600}",
        String::from_utf8_lossy(answer.body)
    );
    Ok(answer)
}

fn signed<T>(message: T, token: &str) -> Result<tonic::Request<T>> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse()?);
    Ok(request)
}
