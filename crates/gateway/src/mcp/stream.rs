//! A request is answered with plain JSON, unless a notification comes first: then the answer becomes
//! a stream of events. The work is polled by whoever writes the response, so it needs no task of its
//! own.

use std::{convert::Infallible, future::poll_fn, pin::Pin, sync::Arc, task::Poll};

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, header};
use parking_lot::Mutex;

use super::Answer;

type Work = crate::Persistent<Answer>;

/// Events that are ready to send. `None` for a client that takes no stream.
#[derive(Clone)]
pub(super) struct Notifications(Option<Arc<Mutex<Vec<u8>>>>);

impl Notifications {
    pub(super) fn new(headers: &HeaderMap) -> Self {
        let mut accepted = headers.get_all(header::ACCEPT).into_iter().filter_map(|value| value.to_str().ok());
        Self(accepted.any(|kinds| kinds.contains("text/event-stream")).then(Arc::default))
    }

    pub(super) fn push(&self, message: &[u8]) {
        if let Some(ready) = &self.0 {
            let mut ready = ready.lock();
            ready.extend(b"event: message\ndata: ");
            // In JSON a line break can only be space between tokens.
            ready.extend(message.iter().map(|&byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte }));
            ready.extend(b"\n\n");
        }
    }

    pub(super) fn are_taken(&self) -> bool {
        self.0.is_some()
    }

    fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(|ready| ready.lock().is_empty())
    }

    fn take(&self) -> Bytes {
        self.0.as_ref().map(|ready| std::mem::take(&mut *ready.lock())).unwrap_or_default().into()
    }

    /// Runs `work` until it has its answer, or there are events to send.
    async fn drive(&self, work: &mut Work) -> Option<Answer> {
        poll_fn(|context| match Pin::new(&mut *work).poll(context) {
            Poll::Pending if !self.is_empty() => Poll::Ready(None),
            poll => poll.map(Some),
        })
        .await
    }
}

pub(super) async fn respond(notifications: Notifications, mut work: Work) -> Response<Body> {
    let body = match notifications.drive(&mut work).await {
        Some(answer) if notifications.is_empty() => return super::into_response(answer),
        Some((_, message)) => {
            notifications.push(&message);
            notifications.take().into()
        }
        None => Body::from_stream(futures_util::stream::unfold(Some((notifications, work)), |state| async {
            let (notifications, mut work) = state?;
            let answer = if notifications.is_empty() { notifications.drive(&mut work).await } else { None };
            answer.iter().for_each(|(_, message)| notifications.push(message));
            Some((Ok::<_, Infallible>(notifications.take()), answer.is_none().then_some((notifications, work))))
        })),
    };
    let mut response = Response::new(body);
    for (name, value) in
        [("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")]
    {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
