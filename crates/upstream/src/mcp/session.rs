//! One user's session with a legacy server, or their process of a command.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use engine::{Failure, Reach};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{ChildStdin, ChildStdout},
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    Asker, Era, MAX_ROUNDS,
    exchange::{Answer, Channel, parse},
    hub::Hub,
    wire,
};
use crate::{process::Process, sse::Events};

const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Session {
    /// Only a process can turn out to be modern.
    pub(super) is_modern: AtomicBool,
    pub(super) transport: Transport,
    pub(super) hub: Arc<Hub>,
    requests: AtomicU64,
    is_listening: AtomicBool,
    tasks: parking_lot::Mutex<JoinSet<()>>,
}

pub(super) enum Transport {
    /// The headers hold the version, and the session's id if the server keeps sessions.
    Http {
        channel: Box<Channel>,
        headers: HeaderMap,
        credentials: parking_lot::Mutex<Arc<HeaderMap>>,
    },
    Pipe {
        process: Box<Process>,
        input: mpsc::Sender<Bytes>,
    },
}

impl Session {
    pub(super) fn new(transport: Transport, hub: Hub) -> Arc<Self> {
        let (is_modern, is_listening, tasks) = Default::default();
        Arc::new(Self { is_modern, transport, hub: Arc::new(hub), requests: AtomicU64::new(1), is_listening, tasks })
    }

    pub(super) fn of_process(
        (process, input, output): (Process, ChildStdin, ChildStdout),
        hub: Hub,
        max_bytes: usize,
    ) -> Arc<Self> {
        let (sender, unsent) = mpsc::channel(64);
        let session = Self::new(Transport::Pipe { process: Box::new(process), input: sender }, hub);
        let mut tasks = session.tasks.lock();
        tasks.spawn(write(unsent, input));
        tasks.spawn(read(Arc::downgrade(&session), output, max_bytes));
        drop(tasks);
        session
    }

    pub(super) fn era(&self) -> Era {
        if self.is_modern.load(Ordering::Relaxed) { Era::Modern } else { Era::Legacy }
    }

    pub(super) fn is_pipe(&self) -> bool {
        matches!(self.transport, Transport::Pipe { .. })
    }

    /// Whether the server keeps state for it, so that it must be one user's alone.
    pub(super) fn is_kept(&self) -> bool {
        !matches!(&self.transport, Transport::Http { headers, .. } if !headers.contains_key(wire::SESSION))
    }

    /// Several clients of one user share it, so their ids will not do.
    pub(super) fn next_id(&self) -> Option<String> {
        self.is_kept().then(|| self.requests.fetch_add(1, Ordering::Relaxed).to_string())
    }

    pub(super) fn headers(&self, current: &Arc<HeaderMap>) -> HeaderMap {
        let mut all = super::with_room(current);
        if let Transport::Http { headers, credentials, .. } = &self.transport {
            *credentials.lock() = Arc::clone(current);
            all.extend(headers.clone());
        }
        all
    }

    /// Sends a request, and passes on what comes before its answer. If this is dropped before, the server is told.
    pub(super) async fn exchange(
        self: &Arc<Self>,
        id: Option<&str>,
        headers: HeaderMap,
        body: Bytes,
        asker: &Asker<'_>,
    ) -> Result<Answer, Failure> {
        let (sender, mut inbox) =
            self.hub.enter(id.unwrap_or_default(), asker.progress_token.filter(|_| self.is_pipe()));
        let (mut underway, mut questions) = (Underway { session: self, id, is_done: false }, FuturesUnordered::new());
        let reply_headers = headers.clone();
        let mut sent = std::pin::pin!(async {
            match &self.transport {
                Transport::Http { channel, .. } => channel.exchange(headers, body, |aside| sender.send(aside)).await,
                Transport::Pipe { process, input } => {
                    let reach = if input.send(body).await.is_ok() { Reach::Unknown } else { Reach::NotSent };
                    self.hub.is_closed.subscribe().wait_for(|&is_closed| is_closed).await.ok();
                    Err(Failure {
                        reach,
                        detail: format!(
                            "its process ended, or wrote a line above --max-result-size: {}",
                            process.last_words().await
                        ),
                    })
                }
            }
        });
        let is_question = |message: &Bytes| {
            parse(message).map(|message| (message.get("method").is_some(), message.get("id").is_some()))
        };
        let is_ping = |message: &Bytes| parse(message).is_some_and(|it| it.string("method").as_deref() == Some("ping"));
        let mut asked = 0;
        let answer = loop {
            tokio::select! {
                biased;
                Some(()) = questions.next() => {}
                Some(message) = inbox.recv(), if questions.len() < MAX_ROUNDS => match is_question(&message) {
                    Some((true, true)) if !is_ping(&message) && (asked += 1, asked > MAX_ROUNDS).1 => {
                        return Err(Failure::unknown("it asks for input again and again"));
                    }
                    Some((true, true)) => questions.push(Box::pin(self.answer(message, asker, Some(reply_headers.clone())))),
                    Some((true, false)) => asker.relay.notify(message),
                    _ => break Ok(Answer { status: StatusCode::OK, session: None, body: message }),
                },
                answer = &mut sent => break answer,
            }
        };
        std::iter::from_fn(|| inbox.try_recv().ok())
            .filter(|message| is_question(message) == Some((true, false)))
            .for_each(|message| asker.relay.notify(message));
        underway.is_done = true;
        answer
    }

    /// Sends a notification or a response.
    pub(super) async fn tell(&self, message: String, headers: Option<HeaderMap>) -> Result<(), Failure> {
        match &self.transport {
            Transport::Http { channel, .. } => channel
                .post(headers.unwrap_or_else(|| self.own_headers()), message.into())
                .await
                .map(|response| response.into_body().discard()),
            Transport::Pipe { input, .. } => {
                input.send(message.into()).await.map_err(|_| Failure::rejected("its process has ended"))
            }
        }
    }

    /// Opens the stream on which a server sends what belongs to no request, and waits a little for it.
    pub(super) async fn listen(self: &Arc<Self>) {
        if !self.is_pipe() && self.is_kept() && !self.is_listening.swap(true, Ordering::Relaxed) {
            let (opened, is_open) = tokio::sync::oneshot::channel();
            self.tasks.lock().spawn(listen(Arc::downgrade(self), opened));
            timeout(Duration::from_millis(250), is_open).await.ok();
        }
    }

    async fn answer(&self, question: Bytes, asker: &Asker<'_>, headers: Option<HeaderMap>) {
        let Some(question) = parse(&question) else { return };
        let (id, method) = (question.get("id").unwrap_or("null"), question.string("method").unwrap_or_default());
        let answer = if method == "ping" {
            Ok("{}".into())
        } else {
            asker.ask(&method, question.get("params").unwrap_or("{}")).await
        };
        self.tell(
            answer.map_or_else(
                |error| wire::response(id, "error", &error),
                |result| wire::response(id, "result", &result),
            ),
            headers,
        )
        .await
        .ok();
    }

    async fn route(&self, message: Bytes) {
        if let Some(question) = self.hub.route(message) {
            timeout(PATIENCE, self.answer(question, &Asker::nobody(), None)).await.ok();
        }
    }

    fn own_headers(&self) -> HeaderMap {
        let Transport::Http { credentials, .. } = &self.transport else { return HeaderMap::new() };
        let credentials = Arc::clone(&credentials.lock());
        self.headers(&credentials)
    }
}

struct Underway<'a> {
    session: &'a Arc<Session>,
    id: Option<&'a str>,
    is_done: bool,
}

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        self.session.hub.leave(self.id.unwrap_or_default());
        if let (Some(id), false, Ok(runtime)) = (self.id, self.is_done, tokio::runtime::Handle::try_current()) {
            let (session, message) = (
                Arc::clone(self.session),
                wire::notification("notifications/cancelled", &format!(r#"{{"requestId":{id}}}"#)),
            );
            runtime.spawn(async move { timeout(PATIENCE, session.tell(message, None)).await });
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let (Transport::Http { channel, .. }, true, Ok(runtime)) =
            (&self.transport, self.is_kept(), tokio::runtime::Handle::try_current())
        {
            let (channel, headers) = (channel.clone(), self.own_headers());
            runtime.spawn(async move {
                timeout(PATIENCE, channel.http.send(Method::DELETE, &channel.url, headers, Bytes::new()))
                    .await
                    .map(drop)
            });
        }
    }
}

/// A task of its own, so that a request which is dropped leaves no half line.
async fn write(mut unsent: mpsc::Receiver<Bytes>, mut input: ChildStdin) {
    while let Some(message) = unsent.recv().await {
        let line = Vec::from_iter(wire::on_one_line(&message).chain([b'\n']));
        if input.write_all(&line).await.is_err() {
            return;
        }
    }
}

async fn read(session: Weak<Session>, mut output: ChildStdout, max_bytes: usize) {
    let (mut lines, mut chunk) = (Events::of_lines(), vec![0; 64 << 10]);
    while let Ok(length @ 1..) = output.read(&mut chunk).await
        && lines.unfinished() <= max_bytes
        && let Some(session) = session.upgrade()
    {
        lines.feed(chunk.split_at(length).0);
        while let Some(line) = lines.take() {
            session.route(line).await;
        }
    }
    session.upgrade().map(|session| session.hub.is_closed.send_replace(true));
}

/// Until the server declines.
async fn listen(session: Weak<Session>, opened: tokio::sync::oneshot::Sender<()>) {
    let mut opened = Some(opened);
    while let Some((channel, mut headers)) = session.upgrade().and_then(|session| match &session.transport {
        Transport::Http { channel, .. } => Some((channel.clone(), session.own_headers())),
        Transport::Pipe { .. } => None,
    }) {
        headers.insert(header::ACCEPT, HeaderValue::from_static("text/event-stream"));
        let response = channel.http.send(Method::GET, &channel.url, headers, Bytes::new()).await;
        drop(opened.take());
        let route = |message| {
            let session = session.upgrade();
            async move { session?.route(message).map(Some).await }
        };
        match response {
            Ok(response) if response.status() == StatusCode::OK => channel.follow(response, route).await,
            Ok(response) if crate::reach(response.status()) == Reach::Rejected => break,
            _ => {}
        }
        sleep(PATIENCE).await;
    }
}
