//! `pawlgate._native`: the Rust client, as the typed layer in `../pawlgate` needs it.

mod pending;
mod process;

use std::time::Duration;

use client::{Begun, Call, Conversation, Delegation, Error, Settings, Share, Usage};
use pending::Pending;
use process::{Own, runtime};
use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    import_exception,
    prelude::*,
};

import_exception!(pawlgate._errors, Refused);
import_exception!(pawlgate._errors, Unauthenticated);

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Client, Guard, Pending, Reservation};
}

#[pyclass(frozen, module = "pawlgate._native")]
struct Client {
    urls: Vec<String>,
    settings: Settings,
    own: Own<client::Client>,
}

#[pyclass(frozen, module = "pawlgate._native")]
struct Guard {
    #[pyo3(get)]
    arguments: String,
    #[pyo3(get)]
    call_id: String,
    #[pyo3(get)]
    idempotency_key: String,
    own: Own<client::Guard>,
}

#[pyclass(frozen, module = "pawlgate._native")]
struct Reservation {
    #[pyo3(get)]
    model: String,
    #[pyo3(get)]
    max_output_tokens: u64,
    own: Own<client::Reservation>,
}

#[derive(IntoPyObject)]
enum Decided {
    Run(Guard),
    Repeat((String, bool)),
}

/// A token, and a conversation's id.
type Who = (String, String);

#[pymethods]
impl Client {
    #[new]
    fn new(urls: Vec<String>, patience: f64, approval_wait: f64, tls_ca: Vec<u8>) -> PyResult<Self> {
        let seconds = |seconds| {
            Duration::try_from_secs_f64(seconds)
                .map_err(|_| PyValueError::new_err("a time is a number of seconds, 0 or more"))
        };
        let settings = Settings { patience: seconds(patience)?, approval_wait: seconds(approval_wait)?, tls_ca };
        let made = Self { urls, settings, own: Own::empty() };
        made.conversation(Who::default()).map(|_| made)
    }

    fn observe(&self, who: Who, message: String) -> PyResult<Pending> {
        let conversation = self.conversation(who)?;
        Pending::spawn(async move { conversation.observe(&message).await.map(|()| None::<bool>) })
    }

    /// `about` is the idempotency key, the reason, the model's id for the call and the trace context.
    fn begin(&self, who: Who, tool: String, arguments: String, about: [String; 4]) -> PyResult<Pending> {
        let (conversation, [idempotency_key, reason, tool_call_id, traceparent]) = (self.conversation(who)?, about);
        Pending::spawn(async move {
            Ok(
                match conversation
                    .begin(Call { tool, arguments, idempotency_key, reason, tool_call_id, traceparent })
                    .await?
                {
                    Begun::Repeat(output) => Decided::Repeat((output.text, output.is_error)),
                    Begun::Run(guard) => Decided::Run(Guard {
                        arguments: guard.arguments.clone(),
                        call_id: guard.call_id.clone(),
                        idempotency_key: guard.idempotency_key.clone(),
                        own: Own::new(guard),
                    }),
                },
            )
        })
    }

    fn reserve(&self, who: Who, model: String, input_tokens: u64, max_output_tokens: Option<u64>) -> PyResult<Pending> {
        let conversation = self.conversation(who)?;
        Pending::spawn(async move {
            let made = conversation.reserve(&model, input_tokens, max_output_tokens).await?;
            Ok(Reservation {
                model: made.model.clone(),
                max_output_tokens: made.max_output_tokens,
                own: Own::new(made),
            })
        })
    }

    fn delegate(
        &self,
        who: Who,
        actor: String,
        scopes: Option<Vec<String>>,
        tools: Option<Vec<String>>,
        tokens: Option<u64>,
        percent: Option<f64>,
    ) -> PyResult<Pending> {
        let (conversation, budget) =
            (self.conversation(who)?, tokens.map(Share::Tokens).or(percent.map(Share::Percent)));
        Pending::spawn(async move {
            Ok(conversation.delegate(Delegation { actor, scopes, tools, budget }).await?.token().to_owned())
        })
    }

    fn flush(&self) -> PyResult<Pending> {
        let client = self.own.read(Clone::clone);
        Pending::spawn(async move {
            if let Some(client) = client {
                client.flush().await;
            }
            Ok(None::<bool>)
        })
    }
}

impl Client {
    fn conversation(&self, (token, id): Who) -> PyResult<Conversation> {
        let make = || {
            let runtime = runtime()?;
            let _within = runtime.enter();
            client::Client::new(&self.urls, self.settings.clone()).map_err(exception)
        };
        self.own.read_or_make(make, |client| client.conversation(token.as_str(), id.as_str()))
    }
}

#[pymethods]
impl Guard {
    fn finish(&self, result: String, is_error: bool) -> PyResult<Pending> {
        let reported = self.own.take().ok_or_else(has_ended)?.finish(result, is_error);
        Pending::spawn(async { Ok(reported.await?.text) })
    }

    fn abandon(&self) {
        drop(self.own.take());
    }
}

#[pymethods]
impl Reservation {
    fn settle(&self, input: u64, cached_input: u64, output: u64, failed: bool) -> PyResult<Pending> {
        Pending::spawn(
            self.own
                .take()
                .ok_or_else(has_ended)?
                .settle(Usage { input, cached_input, output, estimated: false }, failed),
        )
    }

    fn abandon(&self) {
        drop(self.own.take());
    }
}

fn has_ended() -> PyErr {
    PyRuntimeError::new_err("this has been reported already, or belongs to another process")
}

/// All that has a sentence for the model is a refusal.
fn exception(error: Error) -> PyErr {
    let (sentence, detail) = (error.sentence().unwrap_or_default().to_owned(), error.to_string());
    let silence = |code: &str, retryable| client::Refusal {
        code: code.into(),
        rule: "enforcer".into(),
        retryable,
        ..Default::default()
    };
    let (refusal, detail) = match error {
        Error::Refused(refusal) => (*refusal, String::new()),
        Error::Unavailable(_) => (silence("unavailable", true), detail),
        Error::Unreported(_) => (silence("outcome_unknown", false), detail),
        Error::Unauthenticated(_) => return Unauthenticated::new_err(detail),
        Error::Invalid(_) => return PyValueError::new_err(detail),
    };
    Refused::new_err((
        sentence,
        refusal.code,
        refusal.rule,
        refusal.retryable,
        refusal.retry_after_ms,
        refusal.approval_id,
        detail,
    ))
}
