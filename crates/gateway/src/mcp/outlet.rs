//! A request is answered with plain JSON, unless another message comes first: then the answer becomes a stream of
//! events. Only then does the work get a task of its own, which a client that stops reading cannot hold up for long.

use std::{convert::Infallible, future::poll_fn, pin::Pin, sync::Arc, task::Poll};

use axum::body::Body;
use bytes::Bytes;
use content::json::Object;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use ledger::Address;
use parking_lot::Mutex;
use upstream::mcp::wire;

use tokio::sync::mpsc;

use super::{Answer, Context};
use crate::pipe::{BACKLOG, STALLED};

type Work = crate::Persistent<Answer>;

/// What a message to a request at another node begins with, if it is the last.
pub(super) const LAST: u8 = b'!';

#[derive(Clone)]
pub(super) struct Outlet(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    takes_stream: bool,
    /// Events that are ready to send.
    ready: Vec<u8>,
    /// It ends the response, though the work goes on.
    early: Option<Bytes>,
    has_ended: bool,
    /// The later request that has taken the work over, and its id.
    heir: Option<(Address, String)>,
}

impl Outlet {
    pub(super) fn new(headers: &HeaderMap) -> Self {
        let mut accepted = headers.get_all(header::ACCEPT).into_iter().filter_map(|value| value.to_str().ok());
        Self(Arc::new(Mutex::new(State {
            takes_stream: accepted.any(|kinds| kinds.contains("text/event-stream")),
            ..State::default()
        })))
    }

    pub(super) fn takes_stream(&self) -> bool {
        self.0.lock().takes_stream
    }

    pub(super) fn push(&self, context: &Context, message: &[u8]) {
        let mut state = self.0.lock();
        match &state.heir {
            Some((address, _)) => context.post(*address, message),
            None if state.takes_stream && !state.has_ended => state.add(message),
            None => {}
        }
    }

    /// Starts the stream, or keeps it open.
    pub(super) fn beat(&self) {
        self.0.lock().ready.extend(b":\n\n");
    }

    /// Answers the request that now has the work. What follows is for [`Self::pass_to`].
    pub(super) fn end_early(&self, context: &Context, message: String) {
        let (_, message) = self.finish(context, (StatusCode::OK, message.into()));
        let mut state = self.0.lock();
        state.early = (!std::mem::replace(&mut state.has_ended, true)).then_some(message);
    }

    pub(super) fn has_ended(&self) -> bool {
        self.0.lock().has_ended
    }

    pub(super) fn pass_to(&self, address: Address, id: String) {
        self.0.lock().heir = Some((address, id));
    }

    pub(super) fn finish(&self, context: &Context, answer: Answer) -> Answer {
        let heir = self.0.lock().heir.take();
        if let Some((address, id)) = heir {
            let mut message = Object::parse(str::from_utf8(&answer.1).unwrap_or_default()).unwrap_or_default();
            message.set("id", id);
            context.post(address, &[&[LAST], message.text().as_bytes()].concat());
        }
        answer
    }

    pub(super) async fn respond(self, mut work: Work) -> Response<Body> {
        let body = match self.drive(&mut work).await {
            Some(answer) if self.0.lock().ready.is_empty() => return super::into_response(answer),
            Some(answer) => self.take(Some(answer)).into(),
            None => {
                let (sender, mut pieces) = mpsc::channel(BACKLOG);
                tokio::spawn(self.stream(work, sender));
                Body::from_stream(futures_util::stream::poll_fn(move |context| {
                    pieces.poll_recv(context).map(|it| it.map(Ok::<_, Infallible>))
                }))
            }
        };
        let mut response = Response::new(body);
        for (name, value) in
            [("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")]
        {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn stream(self, mut work: Work, client: mpsc::Sender<Bytes>) {
        loop {
            let answer = tokio::select! {
                biased;
                () = client.closed() => return,
                answer = self.drive(&mut work) => answer,
            };
            let is_last = answer.is_some();
            if client.send_timeout(self.take(answer), STALLED).await.is_err() || is_last {
                return;
            }
        }
    }

    fn take(&self, last: Option<Answer>) -> Bytes {
        let mut state = self.0.lock();
        last.filter(|(_, message)| !message.is_empty()).into_iter().for_each(|(_, message)| state.add(&message));
        std::mem::take(&mut state.ready).into()
    }

    /// Runs `work` until it has its answer, or there are events to send.
    async fn drive(&self, work: &mut Work) -> Option<Answer> {
        poll_fn(|context| match (Pin::new(&mut *work).poll(context), &mut *self.0.lock()) {
            (_, State { early: Some(message), .. }) => Poll::Ready(Some((StatusCode::OK, message.clone()))),
            (Poll::Pending, state) if !state.ready.is_empty() => Poll::Ready(None),
            (poll, _) => poll.map(Some),
        })
        .await
    }
}

impl State {
    fn add(&mut self, message: &[u8]) {
        self.ready.extend(b"event: message\ndata: ");
        self.ready.extend(wire::on_one_line(message));
        self.ready.extend(b"\n\n");
    }
}
