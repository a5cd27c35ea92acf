use std::task::{Context, Poll};

use identity::Caller;
use serde::{Deserialize, Serialize};

use crate::Parent;

/// One tool call, as every door presents it.
pub struct Call<'a> {
    pub caller: &'a Caller,
    /// Where the request came from.
    pub address: &'a str,
    pub door: Door,
    /// The conversation id that came with the request. One in the token goes before it.
    pub conversation: Option<&'a str>,
    pub tool: &'a str,
    /// JSON text, not yet checked.
    pub arguments: &'a str,
    /// The key that came with the request. The policy's own goes before it.
    pub idempotency_key: Option<&'a str>,
    /// The tool has asked for input, and this brings it: the id of that round, which can be used once. The door has
    /// made sure that it is the same call.
    pub continues: Option<&'a str>,
    pub about: About<'a>,
    pub attendant: &'a dyn Attendant,
}

/// What a client says of a call. It is recorded, and decides nothing.
#[derive(Clone, Copy, Default)]
pub struct About<'a> {
    /// Why the model says it makes the call.
    pub reason: &'a str,
    pub by_person: bool,
    /// The model's id for the call.
    pub tool_call_id: &'a str,
    pub parent: Option<Parent>,
    pub trace_state: &'a str,
    /// The context of the request that carried the call, where the call has one of its own.
    pub link: Option<Parent>,
    /// MCP's, unless it is `tools/call`.
    pub method: &'a str,
    pub request_id: &'a str,
    pub protocol_version: &'a str,
}

/// What a door can do for its client while a call is under way.
pub trait Attendant: Sync {
    /// The call has been waiting for approval for so many whole seconds.
    fn waiting(&self, _seconds: u64) {}

    /// Puts `question` to the user, if the client can.
    fn confirm(&self, _approval_id: &str, _question: &str) -> Confirming {
        Confirming::Unable
    }

    /// From here on the call must go on, even if its client leaves.
    fn see_through(&self) {}

    /// Ready once the client has taken the call back.
    fn poll_cancelled(&self, _: &mut Context) -> Poll<()> {
        Poll::Pending
    }
}

impl Attendant for () {}

#[derive(PartialEq)]
pub enum Confirming {
    Unable,
    /// The user is being asked while the call waits.
    Asked,
    /// The user is asked by way of the call's answer.
    WithTheAnswer,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Door {
    Mcp,
    Grpc,
    Model,
    Route,
    /// Its client can ask the user before it runs a call.
    Hook,
    /// `dispatch: on_approval`.
    Approval,
}

impl Door {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Mcp => "mcp",
            Self::Grpc => "grpc",
            Self::Model => "model",
            Self::Route => "route",
            Self::Hook => "hook",
            Self::Approval => "approval",
        }
    }
}

impl<'a> Call<'a> {
    pub fn new(caller: &'a Caller, address: &'a str, door: Door, tool: &'a str, arguments: &'a str) -> Self {
        let (conversation, idempotency_key, about) = Default::default();
        Self {
            caller,
            address,
            door,
            conversation,
            tool,
            arguments,
            idempotency_key,
            continues: None,
            about,
            attendant: &(),
        }
    }

    pub(crate) async fn cancelled(&self) {
        std::future::poll_fn(|context| self.attendant.poll_cancelled(context)).await;
    }

    pub fn client(&self) -> &'a str {
        self.caller.client.as_deref().unwrap_or(self.address)
    }
}
