use std::{fmt::Display, sync::Arc};

pub use api::delegate_request::Budget as Share;
use api::{
    BeginRequest, DelegateRequest, Names, ObserveRequest, ReserveRequest, begin_response, decide_request::Request,
    decide_response::Response, reserve_response,
};

use crate::{Client, Error, Guard, Output, Reservation, error::unreadable, guard::text, link::signed};

/// One conversation of one user.
#[derive(Clone)]
pub struct Conversation {
    pub(crate) client: Client,
    pub(crate) token: Arc<str>,
    pub(crate) id: Arc<str>,
}

/// A tool call. What is empty is not said.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub tool: String,
    /// A JSON object.
    pub arguments: String,
    /// Makes a write run at most once, unless the policy has a key of its own.
    pub idempotency_key: String,
    /// Why the model makes the call, for an approver and the record.
    pub reason: String,
    /// The model's own id for the call.
    pub tool_call_id: String,
    /// The W3C trace context.
    pub traceparent: String,
}

pub enum Begun {
    Run(Guard),
    /// It has run before under its idempotency key, and must not run again.
    Repeat(Output),
}

/// What a sub-agent keeps. `None` is all that its parent has.
#[derive(Clone, Debug, Default)]
pub struct Delegation {
    /// Its name.
    pub actor: String,
    pub scopes: Option<Vec<String>>,
    /// Names or globs.
    pub tools: Option<Vec<String>>,
    pub budget: Option<Share>,
}

impl Call {
    pub fn new(tool: impl Into<String>, arguments: impl ToString) -> Self {
        Self { tool: tool.into(), arguments: arguments.to_string(), ..Self::default() }
    }
}

impl Conversation {
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Takes the user's own words, which vouch for the targets that they name.
    pub async fn observe(&self, message: &str) -> Result<(), Error> {
        let request = || ObserveRequest {
            message: message.into(),
            conversation: self.id.to_string(),
            traceparent: String::new(),
        };
        let ask = || {
            self.client
                .anywhere(|link| async { Ok(link.stub().observe(signed(request(), &self.token)?).await.map(drop)?) })
        };
        self.client.patiently(ask).await
    }

    /// Asks to run a tool, and waits for any approval.
    pub async fn begin(&self, call: Call) -> Result<Begun, Error> {
        let Call { tool, arguments, idempotency_key, reason, tool_call_id, traceparent } = call;
        let (arguments, conversation) = (arguments.into(), self.id.to_string());
        let request = BeginRequest {
            tool,
            arguments,
            conversation,
            idempotency_key,
            reason,
            tool_call_id,
            traceparent,
            by_person: false,
        };
        let attempt = || {
            let (Self { client, token, .. }, request) = (self.clone(), Request::Begin(request.clone()));
            seen_through(async move {
                let Response::Begin(response) = client.anywhere(|link| link.decide(request.clone(), &token)).await?
                else {
                    return Err(unreadable());
                };
                match response.decision.ok_or_else(unreadable)? {
                    begin_response::Decision::Permit(permit) => Ok(Begun::Run(Guard::new(client, permit))),
                    begin_response::Decision::Result(it) => {
                        Ok(Begun::Repeat(Output { text: text(&it.json), is_error: it.is_error }))
                    }
                    begin_response::Decision::Refusal(refusal) => Err(refusal.into()),
                }
            })
        };
        self.client.patiently(attempt).await
    }

    /// Runs `tool` with the permitted arguments, if the call may run. Its error becomes an output with `is_error`.
    pub async fn run<F, E>(&self, call: Call, tool: impl FnOnce(String) -> F) -> Result<Output, Error>
    where
        F: Future<Output = Result<String, E>>,
        E: Display,
    {
        match self.begin(call).await? {
            Begun::Repeat(output) => Ok(output),
            Begun::Run(guard) => {
                let (result, is_error) = tool(guard.arguments.clone())
                    .await
                    .map_or_else(|error| (error.to_string(), true), |result| (result, false));
                guard.finish(result, is_error).await
            }
        }
    }

    /// Asks to call a model. `input_tokens` is an estimate on the high side.
    pub async fn reserve(
        &self,
        model: &str,
        input_tokens: u64,
        max_output_tokens: Option<u64>,
    ) -> Result<Reservation, Error> {
        let (model, conversation, max_output_tokens) =
            (model.into(), self.id.to_string(), max_output_tokens.unwrap_or(0));
        let request =
            ReserveRequest { model, input_tokens, max_output_tokens, conversation, traceparent: String::new() };
        let attempt = || {
            let (Self { client, token, .. }, request) = (self.clone(), request.clone());
            seen_through(async move {
                let response = client
                    .anywhere(|link| async { Ok(link.stub().reserve(signed(request.clone(), &token)?).await?) })
                    .await?;
                match response.into_inner().decision.ok_or_else(unreadable)? {
                    reserve_response::Decision::Reservation(reservation) => Ok(Reservation::new(client, reservation)),
                    reserve_response::Decision::Refusal(refusal) => Err(refusal.into()),
                }
            })
        };
        self.client.patiently(attempt).await
    }

    /// The same conversation for a sub-agent, with a token of at most 15 minutes.
    pub async fn delegate(&self, Delegation { actor, scopes, tools, budget }: Delegation) -> Result<Self, Error> {
        let [scopes, tools] = [scopes, tools].map(|names| names.map(|names| Names { names }));
        let request = DelegateRequest { actor, scopes, tools, budget, conversation: self.id.to_string() };
        let ask = || {
            self.client
                .anywhere(|link| async { Ok(link.stub().delegate(signed(request.clone(), &self.token)?).await?) })
        };
        Ok(Self { token: self.client.patiently(ask).await?.into_inner().token.into(), ..self.clone() })
    }
}

/// In a task of its own, so that a permit which comes after its caller has left is dropped, and so reported.
async fn seen_through<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(work).await.unwrap_or_else(|error| Err(Error::Unavailable(error.to_string())))
}
