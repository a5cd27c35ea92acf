//! Budgets as operators see them. The ledger's keys are hashes, so each budget has a roster of its holders.

use std::sync::Arc;

use api::{BudgetQuery, Holder};
use foldhash::HashSet;
use ledger::{DAY_MS, Digest, Key, Op, Span, Step};
use policy::{Allowance, Budget, Kind, Period, Policy, Scope, Window};

use super::purse::Purse;
use crate::{
    Engine,
    case::Case,
    conversation,
    counters::{self, Whose},
};

const MAX_ROWS: usize = 1000;
const UNKNOWN: Allowance = Allowance { tokens: u64::MAX, hard_stop: u64::MAX, per_step: None };

impl Engine {
    pub(super) fn enrol(&self, case: &Case, budget: &Budget, whose: &Whose, purse: &Purse) {
        let minute = (case.at_us / 60_000_000).to_string();
        let news = Digest::of(&[purse.key.name.as_str(), &minute, &purse.allowance.tokens.to_string()]);
        if case.given.is_none() && self.budgets.enrolled.get(&news).is_none() {
            self.budgets.enrolled.insert(news, ());
            let keep_ms = match purse.span {
                Span::Sliding(ms) | Span::Total([ms]) => ms + DAY_MS,
                Span::Calendar(_) => 32 * DAY_MS,
            };
            let member = serde_json::to_string(&(holder(budget, whose).parts(), purse.allowance)).unwrap_or_default();
            self.ledger.note_later(crate::steps::fresh([(
                roster(&case.revision.policy, budget),
                Op::Enrol { member, keep_ms },
            )]));
        }
    }

    /// Lists budgets, after any grant. The error is for the operator.
    pub async fn budgets(&self, policy: &Policy, query: &BudgetQuery) -> Result<Vec<api::Budget>, String> {
        let mut wanted = query.holder.clone().unwrap_or_default();
        wanted.conversation = conversation::shortened(&wanted.conversation).into();
        let mut rows = Vec::new();
        for budget in policy.budgets.iter().filter(|budget| query.name.is_empty() || budget.name == query.name) {
            let named = with_whose(&wanted, |whose| holder(budget, whose));
            let is_whole = budget.per.iter().all(|&scope| {
                scope == Scope::Agent
                    || !field(&named, scope).is_empty()
                    || scope == Scope::Conversation && !named.agent.is_empty()
            });
            let purse_of = |holder: &Holder, allowance| {
                with_whose(holder, |whose| Purse::new(&policy.name, budget, whose, allowance))
            };
            let members = self.ledger.roster(&roster(policy, budget), 0).await.map_err(|error| error.to_string())?;
            let known =
                members.iter().filter_map(|member| serde_json::from_str::<([String; 6], Allowance)>(member).ok());
            let known = Vec::from_iter(known.map(|(parts, allowance)| (Holder::of(parts), allowance)));

            if query.grant > 0 {
                if named != wanted || !is_whole && known.iter().all(|(holder, _)| *holder != wanted) {
                    return Err(format!("name the holder of `{}` by {}", budget.name, flags(budget)));
                }
                let purse = purse_of(&named, UNKNOWN);
                let ops = vec![(purse.grants(), Op::Amend { span: purse.span, at_ms: 0, back: 0, more: query.grant })];
                self.ledger
                    .apply(&Arc::new(Step { id: Digest::of(&[&query.grant_id]), ops }))
                    .await
                    .map_err(|error| error.to_string())?;
            }

            let is_wanted =
                |holder: &Holder| {
                    holder.parts().iter().zip(wanted.parts()).all(|(own, wanted)| {
                        *own == wanted || query.grant == 0 && (own.is_empty() || wanted.is_empty())
                    })
                };
            let mut seen = HashSet::default();
            let shows_named =
                is_whole && (query.grant > 0 || !budget.per.contains(&Scope::Agent) || !named.agent.is_empty());
            let holders = known
                .into_iter()
                .filter(|(holder, _)| is_wanted(holder))
                .chain(shows_named.then(|| (named.clone(), UNKNOWN)));
            let holders = Vec::from_iter(holders.filter(|(holder, _)| seen.insert(holder.clone())));
            let mut own = Vec::new();
            for holders in holders.chunks(100) {
                let purses = Vec::from_iter(
                    holders.iter().map(|(holder, last)| purse_of(holder, budget.fixed_allowance().unwrap_or(*last))),
                );
                let standings = self.standings(&purses).await.map_err(|_| "the ledger does not answer")?;
                for (((holder, _), purse), standing) in holders.iter().zip(purses).zip(standings) {
                    let tokens = Some(purse.allowance.tokens).filter(|_| purse.allowance != UNKNOWN);
                    own.extend((standing.used > 0 || standing.granted > 0 || *holder == named).then(|| api::Budget {
                        policy: policy.name.clone(),
                        name: budget.name.clone(),
                        holder: Some(holder.clone()),
                        span: span_name(budget.window),
                        tokens,
                        hard_stop:
                            Some(purse.allowance.hard_stop).filter(|&stop| tokens.is_some_and(|tokens| stop > tokens)),
                        granted: standing.granted,
                        spent: standing.spent(),
                        reserved: standing.used - standing.spent(),
                        left: tokens.map(|tokens| (tokens + standing.granted).saturating_sub(standing.used)),
                    }));
                }
            }
            own.sort_by_key(|row| row.left);
            rows.extend(own.into_iter().take(MAX_ROWS));
        }
        Ok(rows)
    }
}

fn roster(policy: &Policy, budget: &Budget) -> Key {
    let name = Digest::of(
        &[
            &["holders"],
            counters::owner(&policy.name, &budget.name, budget.shared.as_deref()).as_slice(),
            &[&flags(budget)],
        ]
        .concat(),
    );
    Key { tag: name, name }
}

/// As much of `whose` as `budget` tells apart.
fn holder(budget: &Budget, whose: &Whose) -> Holder {
    let part = |scope, value: &str| if budget.per.contains(&scope) { value.to_owned() } else { String::new() };
    Holder {
        tenant: part(Scope::Tenant, whose.tenant),
        user: part(Scope::User, whose.user),
        conversation: part(Scope::Conversation, whose.conversation[1]),
        agent: part(Scope::Agent, whose.agent).max(part(Scope::Conversation, whose.conversation[0])),
        client: part(Scope::Client, whose.client),
        model: part(Scope::Tool, whose.tool.trim_start_matches(Kind::Model.prefix())),
    }
}

fn with_whose<T>(
    Holder { tenant, user, conversation, agent, client, model }: &Holder,
    act: impl FnOnce(&Whose) -> T,
) -> T {
    let (conversation, tool) = (
        [if conversation.is_empty() { agent.as_str() } else { "" }, conversation],
        [Kind::Model.prefix(), model].concat(),
    );
    act(&Whose { tenant, user, conversation, agent, client, tool: &tool, tag: crate::steps::user_tag(tenant, user) })
}

fn field(holder: &Holder, scope: Scope) -> &str {
    holder.parts().get(scope as usize).copied().unwrap_or_default()
}

fn flags(budget: &Budget) -> String {
    let names = Vec::from_iter(budget.per.iter().filter_map(|&scope| Holder::NAMES.get(scope as usize).copied()));
    if names.is_empty() {
        "nothing, since it is one for all".into()
    } else {
        format!("{}, and nothing else", names.join(" and "))
    }
}

fn span_name(window: Option<Window>) -> String {
    match window {
        None => "total".into(),
        Some(Window::Calendar(Period::Day)) => "day".into(),
        Some(Window::Calendar(Period::Month)) => "month".into(),
        Some(Window::Sliding(length)) => humantime::format_duration(length).to_string(),
    }
}
