//! Finds the request that a message belongs to, where it does not come on that request's own stream.

use bytes::Bytes;
use content::json::Object;
use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc, watch};

use super::{News, exchange::parse};

/// A request whose client is this many notifications behind loses the next.
const BACKLOG: usize = 4096;

pub(super) struct Hub {
    /// Oldest first.
    requests: Mutex<Vec<Entered>>,
    pub(super) is_closed: watch::Sender<bool>,
    news: broadcast::Sender<News>,
    /// With no message.
    source: News,
}

struct Entered {
    id: String,
    /// The client's, for which the server was given `id`.
    progress_token: Option<String>,
    inbox: mpsc::Sender<Bytes>,
}

impl Hub {
    pub(super) fn new(news: broadcast::Sender<News>, source: News) -> Self {
        Self { requests: Mutex::default(), is_closed: watch::Sender::new(false), news, source }
    }

    pub(super) fn enter(&self, id: &str, progress_token: Option<&str>) -> (mpsc::Sender<Bytes>, mpsc::Receiver<Bytes>) {
        let (inbox, receiver) = mpsc::channel(BACKLOG);
        self.requests.lock().push(Entered {
            id: id.into(),
            progress_token: progress_token.map(Into::into),
            inbox: inbox.clone(),
        });
        (inbox, receiver)
    }

    pub(super) fn leave(&self, id: &str) {
        self.requests.lock().retain(|request| request.id != id);
    }

    /// A question or a log message does not say which request it is for, and goes to the latest; they are all one user's.
    /// Returns a question that nobody can be asked.
    pub(super) fn route(&self, bytes: Bytes) -> Option<Bytes> {
        let (mut message, requests) = (parse(&bytes)?, self.requests.lock());
        let (method, id) = (message.string("method"), message.borrow("id"));
        let with_id = |id: &str| requests.iter().find(|request| request.id == id);
        let (request, bytes) = match (method.as_deref(), id) {
            (None, id) => (with_id(id?)?, bytes.clone()),
            (Some("notifications/progress"), None) => {
                let mut params = Object::parse(message.borrow("params")?).ok()?;
                let token = params.borrow("progressToken")?;
                let request = with_id(token).or(requests.last().filter(|last| last.progress_token.is_none()))?;
                params.set("progressToken", request.progress_token.as_deref().unwrap_or(token));
                message.set("params", params.text());
                (request, message.text().into_owned().into())
            }
            (Some(_), Some(_)) | (Some("notifications/message"), _) if let Some(last) = requests.last() => {
                (last, bytes.clone())
            }
            (Some(_), Some(_)) => return Some(bytes.clone()),
            (Some(_), None) => return (self.news.send(News { message: bytes.clone(), ..self.source.clone() }), None).1,
        };
        if id.is_some() || request.inbox.capacity() > BACKLOG / 16 {
            request.inbox.try_send(bytes).ok();
        }
        None
    }
}
