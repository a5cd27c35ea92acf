//! `/oauth/token`: delegation by token exchange (RFC 8693). The subject token is the credential.

use axum::body::Body;
use engine::{Call, Delegation, Door, Share, Undelegable, Unidentified};
use foldhash::HashMap;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use serde_json::{Map, Value, json};

use crate::{CONVERSATION_HEADER, Gateway, fault::Fault, intake, json_response};

const GRANT: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const TOKEN_TYPES: [&str; 2] =
    ["urn:ietf:params:oauth:token-type:access_token", "urn:ietf:params:oauth:token-type:jwt"];
const PARAMETERS: [&str; 14] = [
    "grant_type",
    "subject_token",
    "subject_token_type",
    "actor_token",
    "actor_token_type",
    "requested_token_type",
    "scope",
    "audience",
    "resource",
    "client_id",
    "actor",
    "tools",
    "budget",
    "conversation",
];
const MAX_BODY: usize = 64 << 10;

/// OAuth's code, and a description.
struct Error(&'static str, String);

fn invalid(why: impl Into<String>) -> Error {
    Error("invalid_request", why.into())
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self(if fault.status.is_server_error() { "temporarily_unavailable" } else { "invalid_request" }, fault.message)
    }
}

impl From<Undelegable> for Error {
    fn from(why: Undelegable) -> Self {
        match why {
            Undelegable::Scope(why) => Self("invalid_scope", why),
            Undelegable::Invalid(why) => invalid(why),
            Undelegable::Unavailable => {
                Self("temporarily_unavailable", "it cannot be checked or recorded right now".into())
            }
        }
    }
}

impl Gateway {
    pub async fn exchange(&self, request: Request<Incoming>, address: &str) -> Response<Body> {
        let (status, json) = match self.delegate(request, address).await {
            Ok(token) => (StatusCode::OK, token),
            Err(Error(code, why)) => (
                if code == "temporarily_unavailable" {
                    StatusCode::SERVICE_UNAVAILABLE
                } else {
                    StatusCode::BAD_REQUEST
                },
                json!({"error": code, "error_description": why}),
            ),
        };
        let mut response = json_response(status, json.to_string());
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    }

    async fn delegate(&self, request: Request<Incoming>, address: &str) -> Result<Value, Error> {
        let ((head, body), live) = (request.into_parts(), self.live()?);
        if head.method != Method::POST {
            return Err(invalid("POST a form"));
        }
        let (body, mut form) = (intake::body(body, MAX_BODY).await?, HashMap::default());
        for (name, value) in url::form_urlencoded::parse(&body) {
            // OAuth would have these ignored, but a misspelt `tools` would then give the sub-agent all of them.
            let known = PARAMETERS.into_iter().find(|known| *known == name).ok_or_else(|| {
                invalid(format!(
                    "there is no parameter `{name:.40}`; this takes a form with `{}`",
                    PARAMETERS.join("`, `")
                ))
            })?;
            form.insert(known, value).map_or(Ok(()), |_| Err(invalid(format!("`{known}` is given twice"))))?;
        }
        let get = |name: &str| form.get(name).map(|value| value.as_ref());
        if get("grant_type") != Some(GRANT) {
            return Err(Error("unsupported_grant_type", format!("`grant_type` must be {GRANT}")));
        }
        if ["subject_token_type", "actor_token_type", "requested_token_type"]
            .into_iter()
            .filter_map(get)
            .any(|kind| !TOKEN_TYPES.contains(&kind))
        {
            return Err(invalid(format!("a token's type must be {}", TOKEN_TYPES.join(" or "))));
        }
        if get("resource").is_some() || get("audience").is_some_and(|audience| audience != identity::OWN_ISSUER) {
            return Err(Error(
                "invalid_target",
                "the token is for Pawlgate alone; narrow it with `scope` and `tools`".into(),
            ));
        }

        let identify = async |name: &str, token: &str| {
            self.engine.identify(&live.revision, Some(token.as_bytes()), Door::Route, address).await.map_err(|why| {
                match why {
                    Unidentified::Invalid(why) => invalid(format!("`{name}`: {why}")),
                    other => Fault::from(other).into(),
                }
            })
        };
        let subject =
            identify("subject_token", get("subject_token").ok_or_else(|| invalid("`subject_token` is missing"))?)
                .await?;
        let actor = match (get("actor_token"), get("actor")) {
            (Some(token), None) => {
                let actor = identify("actor_token", token).await?;
                let name = if actor.agent.is_empty() { &actor.user } else { &actor.agent };
                Map::from_iter([("sub".into(), json!(name)), ("iss".into(), json!(actor.issuer()))])
            }
            (None, name) => Delegation::actor_named(name.unwrap_or_default())?,
            _ => return Err(invalid("name the sub-agent by either `actor_token` or `actor`")),
        };
        let share = |text: &str| match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().map(Share::Percent),
            None => text.parse().ok().map(Share::Tokens),
        };
        let share = get("budget")
            .map(|text| share(text).ok_or_else(|| invalid("`budget` is a number of tokens, or a share such as `25%`")))
            .transpose()?;
        let words = |name| get(name).map(|list| Vec::from_iter(list.split_whitespace().map(String::from)));

        let conversation =
            intake::header(&head.headers, &[CONVERSATION_HEADER]).or(get("conversation")).map(engine::conversation_id);
        let parent = Call {
            conversation: conversation.as_deref(),
            about: intake::about(&head.headers),
            ..Call::new(&subject, address, Door::Route, "", "")
        };
        let asked = Delegation { actor, scopes: words("scope"), tools: words("tools"), share };
        let made = self.engine.delegate(&live.of(&parent).revision, &parent, asked).await?;
        Ok(json!({
            "access_token": made.token, "issued_token_type": get("requested_token_type").unwrap_or(TOKEN_TYPES[0]), "token_type": "Bearer",
            "expires_in": made.expires.saturating_sub(identity::unix_seconds()), "scope": made.scopes.join(" "), "budget": made.tokens,
        }))
    }
}
