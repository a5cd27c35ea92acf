//! `/hooks/claude-code`: Claude Code's HTTP hooks. An answer of `{}` leaves the client's own permission prompts in force,
//! and `allow`, which would skip them, is never said.

use std::sync::Arc;

use api::KeptResult;
use axum::body::Body;
use content::json::{self, Object};
use engine::{About, Begun, Call, Code, Door, Refusal};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;

use crate::{Gateway, Live, fault::Fault, intake, json_response};

/// The client submits that as a prompt, and nothing else tells it from the user's words.
const SUB_AGENTS_ANSWER: &str = "<task-notification>";

/// The members of `hookSpecificOutput`, with their values as JSON text.
type Output = Vec<(&'static str, String)>;

impl Gateway {
    pub async fn hook(&self, request: Request<Incoming>, address: &str) -> Response<Body> {
        match self.answer_hook(request, address).await {
            Ok(json) => json_response(StatusCode::OK, json),
            Err(fault) => fault.into_response(policy::Provider::Anthropic),
        }
    }

    async fn answer_hook(&self, request: Request<Incoming>, address: &str) -> Result<String, Fault> {
        let ((head, body), live) = (request.into_parts(), self.live()?);
        self.exposure.check(&head).map_err(|why| Fault::new(StatusCode::FORBIDDEN, why))?;
        let caller = self.caller(&live, &head.headers, Door::Hook, address).await?;
        if head.method != Method::POST {
            return Err(Fault::new(StatusCode::METHOD_NOT_ALLOWED, "POST the hook's input"));
        }
        let body = intake::body(body, self.max_model_request_bytes).await?;
        let input = Object::parse(str::from_utf8(&body).map_err(|_| Fault::invalid("the input is not UTF-8"))?)
            .map_err(|error| Fault::invalid(format!("the input cannot be used: {:.200}", error.to_string())))?;
        let text = |key| input.string(key).ok_or_else(|| Fault::invalid(format!("`{key}` must be a string")));
        let (event, session) = (text("hook_event_name")?, text("session_id")?);
        let call = Call {
            conversation: Some(&session),
            about: intake::about(&head.headers),
            ..Call::new(&caller, address, Door::Hook, "", "")
        };
        let revision = &live.of(&call).revision;
        if event == "UserPromptSubmit" {
            // Half a surrogate pair makes it no text, which vouches for nothing and must not block it.
            if let Some(prompt) = input.string("prompt").filter(|prompt| !prompt.contains(SUB_AGENTS_ANSWER)) {
                self.engine.observe(revision, &call, &prompt).await?;
            }
            return Ok("{}".into());
        } else if !matches!(&*event, "PreToolUse" | "PostToolUse" | "PostToolUseFailure") {
            return Err(Fault::invalid(format!("the event `{event:.40}` is not served")));
        }

        let (name, id) = (text("tool_name")?, text("tool_use_id")?);
        let (tool, arguments) = (revision.policy.known_to_model(&name), input.borrow("tool_input").unwrap_or("{}"));
        let call = Call { tool, arguments, about: About { tool_call_id: &id, ..call.about }, ..call };
        // A server that the client reaches by itself is governed here, like a tool of the client's own.
        let own =
            url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).find(|(key, _)| key == "mcp");
        let passes_mcp = name.starts_with(&format!("mcp__{}__", own.as_ref().map_or("pawlgate", |(_, name)| name)))
            && revision.policy.tool(tool).is_some_and(|tool| tool.upstream.is_some());
        let mut output = match &*event {
            "PreToolUse" if arguments.len() > self.max_request_bytes => decision(
                "deny",
                &format!("The arguments may have at most {} bytes; make a smaller call.", self.max_request_bytes),
            ),
            "PreToolUse" if passes_mcp && self.leave_to_mcp(&live, &call).await => Vec::new(),
            "PreToolUse" => self.before_tool(&live, &call).await.unwrap_or_else(|refusal| {
                decision("deny", &format!("{} (Pawlgate: {})", refusal.message, refusal.rule))
            }),
            _ if passes_mcp => Vec::new(),
            "PostToolUse" => {
                self.after_tool(&live, &call, input.borrow("tool_response").unwrap_or("null"), false).await
            }
            // The client takes nothing in place of an error, so this only settles the call.
            _ => (self.after_tool(&live, &call, input.borrow("error").unwrap_or("null"), true).await, Vec::new()).1,
        };
        if output.is_empty() {
            return Ok("{}".into());
        }
        output.insert(0, ("hookEventName", json::quote(&event)));
        let members = Vec::from_iter(output.iter().map(|(key, value)| format!(r#""{key}":{value}"#)));
        Ok(format!(r#"{{"hookSpecificOutput":{{{}}}}}"#, members.join(",")))
    }

    /// Unless it is bound to be refused: `/mcp` charges the call, and can hold it, repeat its result or fall back.
    async fn leave_to_mcp(&self, live: &Arc<Live>, call: &Call<'_>) -> bool {
        let live = self.active.ready_for(live, call).await;
        let found = self.engine.check(&live.revision, call).await;
        let is_open = |refusal: Refusal| {
            matches!(refusal.code, Code::ApprovalPending | Code::IdempotencyConflict | Code::BreakerOpen)
        };
        let is_left = found.allowed || found.refusal.is_some_and(is_open);
        if is_left {
            let handoff = self.engine.handoff(&live.revision, call, &mut engine::Journey::default()).await;
            self.engine
                .announce(&live.revision, &handoff.as_ref().map_or(Call { ..*call }, |it| it.complete(call)), None)
                .await;
        }
        is_left
    }

    async fn before_tool(&self, live: &Arc<Live>, call: &Call<'_>) -> Result<Output, Refusal> {
        let (ticket, arguments, live) = match self.begin(live, call).await? {
            (Begun::Permitted(ticket, arguments), live) => (ticket, arguments, live),
            (Begun::Repeat(kept), _) => {
                let result = content::lossy(&kept.payload);
                return Ok(decision(
                    "deny",
                    &format!("This call has run already; do not repeat it. Its result was: {result}"),
                ));
            }
        };
        if !self.engine.await_hook(&live.revision, call, &ticket).await {
            self.engine.abandon(&live.revision, *ticket).await;
            return Err(Refusal::unavailable("ledger"));
        }
        let mut output = match ticket.questions.as_slice() {
            [] => Vec::new(),
            rules => decision("ask", &format!("Pawlgate asks for your approval ({})", rules.join(", "))),
        };
        output.extend((arguments != call.arguments).then_some(("updatedInput", arguments)));
        Ok(output)
    }

    /// The client takes only an output of the tool's own shape, so a structure stays one.
    async fn after_tool(&self, live: &Arc<Live>, call: &Call<'_>, response: &str, is_error: bool) -> Output {
        let (revision, text) = (&live.of(call).revision, json::string(response));
        let payload = text.as_deref().unwrap_or(response);
        let result = KeptResult::raw(payload.to_owned(), is_error);
        let cleaned = match self.engine.hear_hook(revision, call).await {
            Some(ticket) => {
                self.engine.finish(revision, ticket, result).await.map(|cleaned| content::lossy(&cleaned).into())
            }
            None => Ok(revision
                .clean_history(revision.policy.tool(call.tool), call.tool, payload)
                .unwrap_or(payload.into())),
        };
        let output = match cleaned {
            Ok(cleaned) if cleaned == payload || text.is_none() && !json::is_structure(response) => return Vec::new(),
            Ok(cleaned) if text.is_some() => json::quote(&cleaned),
            Ok(cleaned) if json::is_structure(&cleaned) => cleaned,
            Ok(sentence) | Err(Refusal { message: sentence, .. }) => withheld(response, &sentence),
        };
        vec![("updatedToolOutput", output)]
    }
}

fn decision(verdict: &str, reason: &str) -> Output {
    vec![("permissionDecision", json::quote(verdict)), ("permissionDecisionReason", json::quote(reason))]
}

/// `response` with `sentence` for its longest text, and nothing for the others but those that say what shape it has.
fn withheld(response: &str, sentence: &str) -> String {
    let is_text = |scalar: &json::Scalar| {
        let is_tag = scalar.path.last().is_some_and(|key| key == "type" || key == "mode") && !scalar.json.contains(' ');
        scalar.is_string() && !scalar.is_key && !is_tag
    };
    let mut longest = None;
    json::walk(response, |scalar| (longest = longest.max(is_text(&scalar).then_some(scalar.json.len())), None).1);
    let replace = |scalar: json::Scalar| {
        is_text(&scalar)
            .then(|| json::quote(longest.take_if(|longest| *longest == scalar.json.len()).map_or("", |_| sentence)))
    };
    json::walk(response, replace).unwrap_or_else(|| json::quote(sentence))
}
