//! `connect`: MCP on standard input and output, carried to an enforcer over HTTP.

use std::{
    io::Write,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use content::json::{self, Object};
use foldhash::HashMap;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use policy::Listing;
use tokio::task::{AbortHandle, JoinSet};
use upstream::{Events, mcp::wire};

const RETRY_STREAM: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The enforcer's MCP endpoint
    #[arg(default_value = "http://127.0.0.1:7400/mcp")]
    url: url::Url,
    /// An agent token
    #[arg(long)]
    token: Option<String>,
    /// The id of the conversation that the calls belong to [default: the client's own, if it sends one]
    #[arg(long, value_name = "ID")]
    conversation: Option<String>,
    /// Certificates in PEM, to trust besides the system's
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

struct Bridge {
    client: reqwest::Client,
    url: url::Url,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Those of every request, with a legacy client's session and version.
    headers: HeaderMap,
    /// To know which arguments are mirrored in headers.
    tools: Option<Listing>,
}

pub(crate) async fn execute(mut args: Args) -> Result<()> {
    if args.url.path() == "/" {
        args.url.set_path("/mcp");
    }
    let mut state = State::default();
    let token = args.token.map(|token| format!("Bearer {}", token.trim()));
    for (name, value) in [
        ("authorization", token),
        ("x-conversation-id", args.conversation),
        ("accept", Some("application/json, text/event-stream".into())),
    ] {
        value
            .map(HeaderValue::try_from)
            .transpose()
            .with_context(|| format!("that cannot be sent as `{name}`"))?
            .map(|value| state.headers.insert(name, value));
    }
    let roots = reqwest::Certificate::from_pem_bundle(&crate::tls::Roots::read(args.tls_ca.as_deref())?.0)?;
    let client = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(5))
        .tls_certs_merge(roots);
    let client = if identity::is_loopback(&args.url) { client.no_proxy() } else { client }.build()?;
    let bridge = Arc::new(Bridge { client, url: args.url, state: state.into() });

    // A thread of its own, since a read of standard input cannot be cancelled.
    let (sender, mut lines) = tokio::sync::mpsc::channel(64);
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.blocking_send(line))
    });
    let (mut tasks, mut streams, mut modern) =
        (JoinSet::new(), JoinSet::new(), HashMap::<String, AbortHandle>::default());
    while let Some(line) = lines.recv().await {
        while tasks.try_join_next().or(streams.try_join_next()).is_some() {}
        modern.retain(|_, task| !task.is_finished());
        let message = Object::parse(&line).unwrap_or_default();
        let (method, params) = (message.string("method").unwrap_or_default().into_owned(), within(&message, "params"));
        let id =
            message.get("id").filter(|_| within(&params, "_meta").get(wire::META_VERSION).is_some()).map(String::from);
        match method.as_str() {
            _ if line.trim().is_empty() => {}
            // On HTTP a modern client cancels by leaving.
            "notifications/cancelled" if let Some(task) = params.get("requestId").and_then(|id| modern.remove(id)) => {
                task.abort()
            }
            "initialize" => Arc::clone(&bridge).carry(line).await,
            "notifications/initialized" => _ = streams.spawn(Arc::clone(&bridge).listen()),
            _ => {
                let task = if method == "subscriptions/listen" { &mut streams } else { &mut tasks }
                    .spawn(Arc::clone(&bridge).carry(line));
                modern.extend(id.map(|id| (id, task)));
            }
        }
    }
    while tasks.join_next().await.is_some() {}
    Ok(())
}

impl Bridge {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A request always gets an answer, or its client would wait for ever.
    async fn carry(self: Arc<Self>, line: String) {
        let message = Object::parse(&line).unwrap_or_default();
        let id = message.get("id").filter(|_| message.get("method").is_some());
        let problem = match self.send(Method::POST, self.headers(&message), line.clone(), id).await {
            Ok((StatusCode::ACCEPTED, _) | (_, true)) => return,
            Ok((status, false)) => format!("the enforcer at {} gave no answer (HTTP {status})", self.url),
            Err(error) => {
                format!("cannot reach the enforcer at {}: {:#}", self.url, anyhow::Error::from(error.without_url()))
            }
        };
        tracing::error!("{problem}");
        id.into_iter().for_each(|id| {
            print(
                wire::response(id, "error", &format!(r#"{{"code":-32603,"message":{}}}"#, json::quote(&problem)))
                    .as_bytes(),
            )
        });
    }

    async fn listen(self: Arc<Self>) {
        loop {
            let headers = self.state().headers.clone();
            if self
                .send(Method::GET, headers, String::new(), None)
                .await
                .is_ok_and(|(status, _)| status.is_client_error())
            {
                return;
            }
            tokio::time::sleep(RETRY_STREAM).await;
        }
    }

    fn headers(&self, message: &Object) -> HeaderMap {
        let (state, params, method) =
            (self.state(), within(message, "params"), message.string("method").unwrap_or_default());
        let mut headers = state.headers.clone();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(version) = within(&params, "_meta").string(wire::META_VERSION) {
            let name = wire::named_by(&method).and_then(|key| params.string(key)).map(String::from);
            let arguments = serde_json::from_str(params.get("arguments").unwrap_or("{}")).unwrap_or_default();
            let mirrored = state
                .tools
                .iter()
                .filter_map(|tools| tools.get(name.as_ref()?))
                .flat_map(|tool| wire::mirrored(tool, &arguments, |_| true));
            let all = mirrored.chain([
                (wire::VERSION, Some(version.into())),
                (wire::METHOD, Some(method.into())),
                (wire::NAME, name.clone()),
            ]);
            headers.extend(all.filter_map(|(name, value)| Some((name, wire::encode_header(&value?)?))));
        }
        headers
    }

    /// Prints what comes back. Returns the status, and whether a response was among that.
    async fn send(
        &self,
        method: Method,
        headers: HeaderMap,
        body: String,
        id: Option<&str>,
    ) -> reqwest::Result<(StatusCode, bool)> {
        let is_post = method == Method::POST;
        let mut response = self.client.request(method, self.url.clone()).headers(headers).body(body).send().await?;
        self.state()
            .headers
            .extend(response.headers().get(wire::SESSION).map(|session| (wire::SESSION, session.clone())));
        let (status, mut events, mut has_answered) = (response.status(), Events::default(), false);
        if response.headers().get(header::CONTENT_TYPE).is_none_or(|kind| kind != "text/event-stream") {
            let body = response.bytes().await?;
            return Ok((status, is_post && self.pass_on(&body, id)));
        }
        while let Some(chunk) = response.chunk().await? {
            events.feed(&chunk);
            std::iter::from_fn(|| events.take()).for_each(|event| has_answered |= self.pass_on(&event, id));
        }
        Ok((status, has_answered))
    }

    fn pass_on(&self, bytes: &[u8], id: Option<&str>) -> bool {
        let text = str::from_utf8(bytes).unwrap_or_default();
        let Ok(mut message) = Object::parse(text) else { return text.starts_with('[') && (print(bytes), true).1 };
        let (result, is_response) = (within(&message, "result"), message.get("method").is_none());
        self.state()
            .headers
            .extend(result.string("protocolVersion").and_then(|version| Some((wire::VERSION, version.parse().ok()?))));
        if let Some(tools) = result.get("tools") {
            self.state().tools = Listing::parse(tools.into()).ok();
        }
        // A request that is turned away unread is answered without its id.
        id.filter(|_| is_response).into_iter().for_each(|id| message.set("id", id));
        print(message.text().as_bytes());
        is_response
    }
}

fn within<'a>(object: &Object<'a>, key: &str) -> Object<'a> {
    object.borrow(key).and_then(|json| Object::parse(json).ok()).unwrap_or_default()
}

fn print(message: &[u8]) {
    std::io::stdout().lock().write_all(&Vec::from_iter(wire::on_one_line(message).chain([b'\n']))).ok();
}
