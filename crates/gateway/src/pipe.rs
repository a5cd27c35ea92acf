//! An answer that is made in a task of its own, which therefore learns when the client leaves and can still settle.

use std::{io, time::Duration};

use axum::body::Body;
use bytes::Bytes;
use engine::{Failure, Opened, Reach};
use http::{HeaderMap, Response, StatusCode};
use policy::Provider;
use tokio::sync::mpsc;

use crate::fault::Fault;

/// Pieces that wait for a slow client. Past that, the upstream waits.
pub(crate) const BACKLOG: usize = 4;
/// A client that takes no piece for this long counts as gone.
pub(crate) const STALLED: Duration = Duration::from_secs(30);

enum Piece {
    Whole(Box<Response<Body>>),
    Head(StatusCode, HeaderMap),
    Body(io::Result<Bytes>),
}

pub(crate) struct Pipe(mpsc::Sender<Piece>);

impl Pipe {
    /// A fault of `work` is answered in the shape of `provider`, or breaks off an answer that has begun.
    pub(crate) async fn respond<F>(provider: Provider, work: impl FnOnce(Self) -> F) -> Response<Body>
    where
        F: Future<Output = Result<(), Fault>> + Send + 'static,
    {
        let (sender, mut pieces) = mpsc::channel(BACKLOG);
        let (own, work) = (Self(sender.clone()), work(Self(sender)));
        tokio::spawn(async move {
            if let Err(fault) = work.await {
                own.whole(fault.into_response(provider)).await;
            }
        });
        match pieces.recv().await {
            Some(Piece::Whole(response)) => *response,
            Some(Piece::Head(status, headers)) => {
                let bytes = |piece| {
                    if let Piece::Body(bytes) = piece {
                        bytes
                    } else {
                        Err(io::Error::other("the upstream's answer broke off"))
                    }
                };
                response(
                    status,
                    headers,
                    Body::from_stream(futures_util::stream::poll_fn(move |context| {
                        pieces.poll_recv(context).map(|piece| piece.map(bytes))
                    })),
                )
            }
            _ => Fault::new(StatusCode::INTERNAL_SERVER_ERROR, "the request ended without an answer")
                .into_response(provider),
        }
    }

    pub(crate) async fn whole(&self, response: Response<Body>) {
        self.put(Piece::Whole(response.into())).await.ok();
    }

    pub(crate) async fn begin(&self, status: StatusCode, headers: HeaderMap) -> Result<(), Failure> {
        self.put(Piece::Head(status, headers)).await
    }

    pub(crate) async fn send(&self, bytes: Bytes) -> Result<(), Failure> {
        self.put(Piece::Body(Ok(bytes))).await
    }

    async fn put(&self, piece: Piece) -> Result<(), Failure> {
        self.0.send_timeout(piece, STALLED).await.map_err(|_| left())
    }

    pub(crate) async fn gone(&self) {
        self.0.closed().await;
    }

    /// A request that waits, for a slot or for a budget, gives up when its client does.
    pub(crate) async fn opened<'e>(
        &self,
        opening: impl Future<Output = Result<Opened<'e>, engine::Refusal>>,
    ) -> Result<Opened<'e>, Fault> {
        tokio::select! {
            biased;
            opened = opening => Ok(opened?),
            () = self.gone() => Err(Fault::invalid("the client has left")),
        }
    }
}

pub(crate) fn response(status: StatusCode, headers: HeaderMap, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

fn left() -> Failure {
    Failure { reach: Reach::Cancelled, detail: "the client left".into() }
}
