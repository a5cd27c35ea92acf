//! MCP over Streamable HTTP, to servers of either era.

mod call;
mod exchange;
mod session;
pub mod wire;

use std::sync::Arc;

use bytes::Bytes;
pub use call::{Reply, Request, ToolCall};
use content::json::{self, Object};
use engine::{Failure, Reach};
use exchange::{Answer, Channel};
use http::{HeaderMap, Uri};
use identity::Caller;
use serde_json::value::RawValue;
use session::{Era, Link, Peer};

use crate::{credentials::Credentials, http::Http};

const MAX_PAGES: usize = 1000;
/// A listing must fit in a message to the control plane.
const MAX_LISTING: usize = 16 << 20;

pub struct Server {
    credentials: Credentials,
    peer: Arc<Peer>,
}

impl Server {
    pub(crate) fn new(url: Uri, credentials: Credentials, http: Http, earlier: Option<&Self>) -> Self {
        let same = earlier
            .filter(|earlier| earlier.peer.channel.url == url && earlier.credentials.written == credentials.written);
        Self {
            peer: same.map_or_else(|| Arc::new(Peer::new(Channel { http, url })), |same| Arc::clone(&same.peer)),
            credentials,
        }
    }

    /// Whether it can be reached only with a caller's own secret.
    pub fn needs_caller(&self) -> bool {
        self.credentials.depend_on_caller()
    }

    /// All of its tools, as a JSON array of their definitions.
    pub async fn list_tools(&self, caller: &Caller) -> Result<String, Failure> {
        let (mut tools, mut cursors) = (String::from("["), Vec::<String>::new());
        loop {
            let page = self.request(caller, &|_| {}, |era, id, headers| {
                let mut params = Object::default();
                cursors.last().into_iter().for_each(|cursor| params.set("cursor", cursor.as_str()));
                if era == Era::Modern {
                    params.set("_meta", wire::own_meta());
                    wire::set_modern_headers(headers, "tools/list");
                }
                wire::request(id.unwrap_or("0"), "tools/list", &params.text()).into()
            });
            let page = page.await?;
            let result = page.result()?;
            let listed = serde_json::from_str::<Vec<&RawValue>>(result.get("tools").unwrap_or_default());
            for tool in listed.map_err(|_| rejected("its answer to `tools/list` has no `tools`"))? {
                tools.extend([if tools.len() > 1 { "," } else { "" }, tool.get()]);
            }
            let next =
                result.get("nextCursor").filter(|cursor| json::string(cursor).is_some_and(|cursor| !cursor.is_empty()));
            match next {
                _ if tools.len() > MAX_LISTING => {
                    return Err(rejected("its tool definitions are larger than 16 MiB"));
                }
                None => return Ok(tools + "]"),
                Some(next) if cursors.len() == MAX_PAGES || cursors.iter().any(|seen| seen == next) => {
                    return Err(rejected(
                        "its list of tools never ends: it repeats a cursor, or has more than 1,000 pages",
                    ));
                }
                Some(next) => cursors.push(next.into()),
            }
        }
    }

    /// Sends the request that `build` makes for the server's era. In a session, which several clients
    /// of one user share, `build` is given the id to use.
    async fn request(
        &self,
        caller: &Caller,
        notify: &(dyn Fn(Bytes) + Sync),
        build: impl Fn(Era, Option<&str>, &mut HeaderMap) -> Bytes,
    ) -> Result<Answer, Failure> {
        let credentials = self.credentials.headers(caller).map_err(rejected)?;
        let send = async |link: &Link| {
            let mut headers = link.headers(&credentials);
            let body = build(link.era(), link.next_id().as_deref(), &mut headers);
            self.peer.channel.exchange(headers, body, notify, || link.headers(&credentials)).await
        };
        let link = self.peer.link(caller, &credentials).await?;
        let answer = send(&link).await?;
        if !answer.is_stranger() {
            return Ok(answer);
        }
        // The server may have restarted, forgotten the session or changed its era. If so, it has not run the request.
        self.peer.forget(caller, &link);
        let fresh = Box::pin(self.peer.link(caller, &credentials)).await?;
        if fresh.headers(&credentials) == link.headers(&credentials) {
            Ok(answer)
        } else {
            Box::pin(send(&fresh)).await
        }
    }
}

fn rejected(detail: impl Into<String>) -> Failure {
    Failure { reach: Reach::Rejected, detail: detail.into() }
}
