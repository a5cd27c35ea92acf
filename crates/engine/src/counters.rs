//! Where the ledger keeps what a limit or a budget has counted.

use ledger::{Digest, Digester, Key, Span};
use policy::{Period, Scope, Window};

use crate::case::Case;

/// All that a counter can be `per`.
#[derive(Clone, Copy)]
pub(crate) struct Whose<'a> {
    pub(crate) tenant: &'a str,
    pub(crate) user: &'a str,
    /// The agent if it has no id, and the id.
    pub(crate) conversation: [&'a str; 2],
    pub(crate) agent: &'a str,
    pub(crate) client: &'a str,
    pub(crate) tool: &'a str,
    /// That of the user's conversations.
    pub(crate) tag: Digest,
}

impl<'a> Whose<'a> {
    pub(crate) fn of(Case { call, conversation, .. }: &'a Case) -> Self {
        let (caller, tag) = (call.caller, conversation.key.tag);
        Self {
            tenant: &caller.tenant,
            user: &caller.user,
            conversation: conversation.parts(),
            agent: &caller.agent,
            client: call.client(),
            tool: call.tool,
            tag,
        }
    }

    /// The key depends on the owner, the kind and the scope, and not on any amount: what was spent survives an edit.
    pub(crate) fn key(&self, kind: &str, owner: [&str; 2], per: &[Scope]) -> Key {
        let mut name = Digester::default();
        let mut add = |parts: &[&str]| parts.iter().for_each(|part| name.part(part.as_bytes()));
        add(&[kind]);
        add(&owner);
        for scope in per {
            match scope {
                Scope::Tenant => add(&["tenant", self.tenant]),
                Scope::User => add(&["user", self.user]),
                Scope::Conversation => add(&["conversation", self.conversation[0], self.conversation[1]]),
                Scope::Agent => add(&["agent", self.agent]),
                Scope::Client => add(&["client", self.client]),
                Scope::Tool => add(&["tool", self.tool]),
            }
        }
        let name = name.finish();
        // What belongs to one user lies with that user's conversations. Anything wider is spread out.
        Key { tag: if per.contains(&Scope::User) { self.tag } else { name }, name }
    }
}

pub(crate) fn owner<'a>(policy: &'a str, name: &'a str, shared: Option<&'a str>) -> [&'a str; 2] {
    shared.map_or([policy, name], |shared| ["", shared])
}

pub(crate) fn span(window: Window) -> Span {
    match window {
        Window::Sliding(length) => Span::Sliding(length.as_millis() as u64),
        Window::Calendar(Period::Day) => Span::Calendar(ledger::Period::Day),
        Window::Calendar(Period::Month) => Span::Calendar(ledger::Period::Month),
    }
}
