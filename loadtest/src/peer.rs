//! Another product, as a target.

use std::{str::FromStr, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use http_body_util::{BodyExt, Full};
use tonic::{body::Body, transport::Channel};
use tower::ServiceExt;
use url::Url;

use crate::client::{Http, Request, Tls, require_success};

#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) name: String,
    pub(crate) url: Url,
    /// The first is its own, and the others are behind it.
    pub(crate) processes: Vec<u32>,
    pub(crate) body: Option<Arc<[u8]>>,
}

impl FromStr for Peer {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut name, mut url, mut processes, mut body) = (None, None, Vec::new(), None);
        for part in text.split(',') {
            match part.split_once('=') {
                Some(("name", value)) => name = Some(value.into()),
                Some(("url", value)) => url = Some(value.parse()?),
                Some(("pid", value)) => processes.push(value.parse()?),
                Some(("body", file)) => {
                    body = Some(std::fs::read(file).with_context(|| format!("cannot read {file}"))?.into())
                }
                _ => bail!("`{part}` is not name=, url=, pid= or body="),
            }
        }
        for process in &processes {
            ensure!(crate::usage::resident_megabytes(*process).is_some(), "there is no process {process}");
        }
        Ok(Self { name: name.context("it needs name=")?, url: url.context("it needs url=")?, processes, body })
    }
}

/// Sends one body again and again: JSON, or to a `grpc:` URL an encoded message.
pub(crate) enum Asker {
    Json(Http, String),
    Grpc(Channel, String, bytes::Bytes),
}

impl Asker {
    pub(crate) async fn connect(url: &Url, body: &[u8], tls: &Tls) -> Result<Self> {
        Ok(match url.as_str().strip_prefix("grpc:") {
            Some(rest) => {
                let frame = [&[0], (body.len() as u32).to_be_bytes().as_slice(), body].concat();
                Self::Grpc(tls.channel(&format!("http:{rest}").parse()?).await?, url.path().into(), frame.into())
            }
            None => Self::Json(Http::connect(url, tls).await?, String::from_utf8(body.into())?),
        })
    }

    pub(crate) async fn ask(&mut self, request: &Request<'_>) -> Result<()> {
        match self {
            Self::Json(http, body) => require_success(&http.post(None, request, "", body).await?).map(drop),
            Self::Grpc(channel, path, frame) => {
                let request = ::http::Request::post(path.as_str())
                    .header("content-type", "application/grpc")
                    .header("te", "trailers");
                let response = channel.oneshot(request.body(Body::new(Full::new(frame.clone())))?).await?;
                let body = response.into_body().collect().await?;
                ensure!(
                    body.trailers().and_then(|it| it.get("grpc-status")).is_some_and(|status| status == "0"),
                    "the peer answers with an error"
                );
                Ok(())
            }
        }
    }
}
