//! Makes a sub-agent's token from its parent's. It can only do less.

use api::{Entry, record::Event};
use policy::Kind;
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::{Call, Engine, Revision, case::Case, entries};

pub struct Delegation {
    /// The new head of the `act` chain.
    pub actor: Map<String, Value>,
    pub scopes: Option<Vec<String>>,
    pub tools: Option<Vec<String>>,
    pub share: Option<Share>,
}

impl Delegation {
    /// An actor of whom there is only the parent's word.
    pub fn actor_named(name: &str) -> Result<Map<String, Value>, Undelegable> {
        match name {
            _ if name.len() > 256 => Err(Undelegable::Invalid("a sub-agent's name has at most 256 bytes".into())),
            _ => Ok(Map::from_iter([("sub".into(), if name.is_empty() { "sub-agent" } else { name }.into())])),
        }
    }
}

pub enum Share {
    Tokens(u64),
    /// Of what is left of the parent's tightest budget.
    Percent(f64),
}

pub struct Delegated {
    pub token: String,
    pub expires: u64,
    pub scopes: Vec<String>,
    pub tokens: Option<u64>,
}

pub enum Undelegable {
    Scope(String),
    Invalid(String),
    Unavailable,
}

impl Engine {
    /// `parent`'s tool and arguments mean nothing.
    pub async fn delegate(
        &self,
        revision: &Revision,
        parent: &Call<'_>,
        asked: Delegation,
    ) -> Result<Delegated, Undelegable> {
        let (policy, mut heir, id) = (&revision.policy, parent.caller.heir(), Uuid::now_v7().simple().to_string());
        let mut told = vec![format!("to {}", asked.actor.get("sub").unwrap_or_default())];
        heir.delegate_to(asked.actor);
        if heir.delegation_depth > policy.identity.max_delegation_depth {
            return Err(Undelegable::Invalid(format!(
                "a token may be delegated {} times at most",
                policy.identity.max_delegation_depth
            )));
        }
        if heir
            .conversation
            .as_deref()
            .zip(parent.conversation)
            .is_some_and(|(bound, asked)| !bound.is_empty() && bound != asked)
        {
            return Err(Undelegable::Invalid("the subject token is bound to another conversation".into()));
        }
        (heir.client, heir.conversation) =
            (Some(parent.client().into()), heir.conversation.or(parent.conversation.map(Into::into)));

        if let Some(scopes) = asked.scopes {
            if let Some(wider) = scopes.iter().find(|scope| !heir.scopes.contains(scope)) {
                return Err(Undelegable::Scope(format!("the subject token lacks the scope `{wider:.100}`")));
            }
            told.push(format!("with the scopes [{}]", scopes.join(", ")));
            heir.inherited.scopes.extend(heir.scopes.extract_if(.., |scope| !scopes.contains(scope)));
        }
        if let Some(tools) = asked.tools {
            let is_listed = |pattern: &&String| {
                policy.tools().iter().any(|tool| !tool.kind.is_relayed() && policy::globs_overlap(pattern, &tool.name))
            };
            if let Some(unlisted) = tools.iter().find(|pattern| !is_listed(pattern)) {
                return Err(Undelegable::Invalid(format!("the policy has no tool `{unlisted:.100}`")));
            }
            let is_inherited = |pattern: &&String| {
                heir.inherited.tools.iter().all(|own| own.iter().any(|own| policy::globs_overlap(pattern, own)))
            };
            if let Some(wider) = tools.iter().find(|pattern| !is_inherited(pattern)) {
                return Err(Undelegable::Scope(format!("the subject token lacks the tool `{wider:.100}`")));
            }
            told.push(format!("with the tools [{}]", tools.join(", ")));
            heir.inherited.tools.push(tools);
        }
        let tokens = match asked.share {
            None => None,
            Some(Share::Tokens(tokens)) => heir.inherited.shares.iter().map(|(_, own)| *own).chain([tokens]).min(),
            Some(Share::Percent(percent)) if !(0.0..=100.0).contains(&percent) => {
                return Err(Undelegable::Invalid("a share of the budget lies between 0% and 100%".into()));
            }
            Some(Share::Percent(percent)) => {
                Some((self.least_left(revision, parent).await? as f64 * percent / 100.0) as u64)
            }
        };
        told.extend(tokens.map(|tokens| format!("with a budget of {tokens}")));
        heir.inherited.shares.extend(tokens.map(|tokens| (id.clone(), tokens.min(ledger::MAX_AMOUNT))));

        let token = revision.keys.mint(&heir, &id).map_err(|error| Undelegable::Invalid(error.to_string()))?;
        let entry = Entry {
            text: revision.masker.excerpt(&told.join(", "), 2000).0.into_owned(),
            ..entries::of("delegation", revision, parent)
        };
        self.records.keep(Event::Entry(entry)).map_err(|_| Undelegable::Unavailable)?;
        Ok(Delegated { token, expires: heir.expires, scopes: heir.scopes, tokens })
    }

    async fn least_left(&self, revision: &Revision, parent: &Call<'_>) -> Result<u64, Undelegable> {
        let mut left = Vec::new();
        for model in revision.policy.tools().iter().filter(|tool| tool.kind == Kind::Model) {
            let call = Call { tool: &model.name, arguments: "{}", ..*parent };
            let found = self.tokens_left(&Case::open(revision, &call, self.max_json_depth, None)).await;
            left.extend(found.map_err(|it| {
                if it.retryable { Undelegable::Unavailable } else { Undelegable::Invalid(it.message) }
            })?);
        }
        left.into_iter()
            .min()
            .ok_or_else(|| Undelegable::Invalid("the subject has no budget to share; give `budget` in tokens".into()))
    }
}
