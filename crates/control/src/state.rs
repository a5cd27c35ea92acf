//! What the Raft group holds: all that is needed to stop calls, and to know who may, with the store down.
//! It is stored as JSON, so fields keep their names, and new ones have defaults.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    sync::Arc,
};

use api::{Halt, Operator, Scope};
use breaker::{Standing, Standings};
use identity::{KeyVersions, STATEMENT_SECONDS};
use serde::{Deserialize, Serialize};

const MAX_HALTS: usize = 10_000;
const MAX_BREAKERS: usize = 10_000;
const MAX_REVOKED_TOKENS: usize = 100_000;
/// So many halts are remembered by id, so that a provisional one is not committed twice.
const REMEMBERED_HALTS: usize = 1024;
const KEEP_CLOSED_BREAKER_MS: u64 = 86_400_000;

/// All times are in milliseconds since the Unix epoch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct State {
    /// When the group was founded. 0 until this node has heard of that.
    pub(crate) group: u64,
    /// Of the log entry that last changed it.
    pub(crate) index: u64,
    pub(crate) halts: Vec<Halt>,
    pub(crate) halt_ids: VecDeque<String>,
    /// Under each policy's name.
    pub(crate) breakers: BTreeMap<String, Standings>,
    /// Under the hash of each one's token.
    pub(crate) operators: BTreeMap<String, Operator>,
    /// Tokens that were made from the root secret under such a name before this time are void.
    pub(crate) revoked_names: BTreeMap<String, u64>,
    /// The ids of nodes, join tokens, sessions and logins, until their credentials have expired anyway.
    pub(crate) revoked_ids: BTreeMap<String, u64>,
    /// The fingerprints of agents' tokens and of operators' OIDC tokens, likewise.
    pub(crate) revoked_tokens: Arc<BTreeMap<String, u64>>,
    /// Of the issuer's keys and, added to its own count, of every policy's.
    pub(crate) rotations: u32,
    /// When each earlier version of the issuer's key stops counting.
    earlier_issuers: BTreeMap<u32, u64>,
    policy_keys: BTreeMap<String, PolicyKeys>,
    /// Until then the policies' keys from before the latest rotation are honoured.
    rotation_ends: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct PolicyKeys {
    revocations: u32,
    /// Until then the key that the revoked node held still opens permits.
    grace_ends: u64,
}

/// A log entry. It carries its time, so that every node arrives at the same state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub(crate) at_ms: u64,
    pub(crate) change: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    /// Only drops what has expired, as every change does. The first one founds the group.
    Tidy,
    /// An enforcer holds the state at this group and index. If the log has not come so far, it was restored from a
    /// backup, and takes a later group, so that enforcers heed it again.
    Overtake(u64, u64),
    Halt(Halt),
    /// If `limited`, only the halts of operators who are limited too.
    Lift {
        scope: Scope,
        limited: bool,
    },
    /// With `from_epoch`, only if the breaker has not changed since.
    Breaker {
        policy: String,
        tool: String,
        from_epoch: Option<u64>,
        state: breaker::State,
    },
    AddOperator {
        hash: String,
        operator: Operator,
    },
    RevokeOperator {
        name: String,
    },
    RevokeToken {
        fingerprint: String,
        until_ms: u64,
        limited: bool,
    },
    /// Ends a join token, a session or a login. With an `attempt`, it fails if another has been first.
    Retire {
        id: String,
        until_ms: u64,
        attempt: Option<String>,
    },
    RevokeNode {
        policy: String,
        ids: Vec<String>,
        until_ms: u64,
    },
    /// From `rotations`, so that a repeated proposal rotates once.
    Rotate {
        from: u32,
        retire_at_ms: Option<u64>,
    },
}

/// The halts that a change lifted, or why it was not made.
pub(crate) type Outcome = Result<Vec<Halt>, String>;

impl fmt::Display for Proposal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "a change at {}", self.at_ms)
    }
}

impl State {
    pub(crate) fn apply(&mut self, index: u64, Proposal { at_ms, change }: Proposal) -> Outcome {
        (self.index, self.group) = (index, if self.group == 0 { at_ms } else { self.group });
        self.drop_expired(at_ms);
        match change {
            Change::Overtake(group, held) if (group, held) >= (self.group, index) => {
                self.group = group.saturating_add(1)
            }
            Change::Tidy | Change::Overtake(..) => {}
            Change::Halt(halt) if self.halt_ids.contains(&halt.id) => {}
            Change::Halt(halt) if self.halts.len() >= share(MAX_HALTS, halt.limited) => {
                return Err(format!("there are {} halts already; lift some", self.halts.len()));
            }
            Change::Halt(halt) => {
                self.halt_ids.truncate(REMEMBERED_HALTS - 1);
                self.halt_ids.push_front(halt.id.clone());
                self.halts.push(Halt { provisional: false, ..halt });
            }
            Change::Lift { scope, limited } => {
                return Ok(self
                    .halts
                    .extract_if(.., |halt| halt.scope.as_ref() == Some(&scope) && (halt.limited || !limited))
                    .collect());
            }
            Change::Breaker { policy, tool, from_epoch, state } => {
                let standings = self.breakers.entry(policy).or_default();
                let epoch = standings.get(&tool).map(|standing| standing.epoch);
                if from_epoch.is_some_and(|from| {
                    from != epoch.unwrap_or(0) || epoch.is_none() && standings.len() >= MAX_BREAKERS
                }) {
                    return Err("the breaker has changed since".into());
                }
                standings.insert(tool, Standing { state, epoch: index, since_ms: at_ms });
            }
            Change::AddOperator { hash, operator } => {
                if self.operators.iter().any(|(held, other)| other.name == operator.name && *held != hash) {
                    return Err(format!("`{}` has a token already; revoke it first", operator.name));
                }
                self.operators.insert(hash, operator);
            }
            Change::RevokeOperator { name } => {
                self.operators.retain(|_, operator| operator.name != name);
                self.revoked_names.insert(name, at_ms);
            }
            Change::RevokeToken { limited, .. } if self.revoked_tokens.len() >= share(MAX_REVOKED_TOKENS, limited) => {
                return Err(format!(
                    "{} live tokens are revoked already; rotate the keys, or halt their users",
                    self.revoked_tokens.len()
                ));
            }
            Change::RevokeToken { fingerprint, until_ms, .. } => {
                _ = Arc::make_mut(&mut self.revoked_tokens).insert(fingerprint, until_ms)
            }
            Change::Retire { id, attempt: Some(attempt), .. }
                if self.revoked_ids.contains_key(&id) && !self.revoked_ids.contains_key(&attempt) =>
            {
                return Err("it has been used".into());
            }
            Change::Retire { id, until_ms, attempt } => {
                self.revoked_ids.extend([id].into_iter().chain(attempt).map(|id| (id, until_ms)))
            }
            Change::RevokeNode { ids, .. } if ids.iter().all(|id| self.revoked_ids.contains_key(id)) => {}
            Change::RevokeNode { policy, ids, until_ms } => {
                self.revoked_ids.extend(ids.into_iter().map(|id| (id, until_ms)));
                let keys = self.policy_keys.entry(policy).or_default();
                *keys = PolicyKeys { revocations: keys.revocations + 1, grace_ends: at_ms + STATEMENT_SECONDS * 1000 };
            }
            Change::Rotate { from, .. } if from != self.rotations => {}
            Change::Rotate { retire_at_ms, .. } => {
                self.earlier_issuers.insert(self.issuer_version(), u64::MAX);
                self.earlier_issuers
                    .values_mut()
                    .for_each(|until| *until = retire_at_ms.unwrap_or(u64::MAX).min(*until));
                (self.rotations, self.rotation_ends) = (self.rotations + 1, at_ms + STATEMENT_SECONDS * 1000);
                self.drop_expired(at_ms);
            }
        }
        Ok(Vec::new())
    }

    /// Whether a [`Change::Tidy`] would do anything that enforcers or operators could see.
    pub(crate) fn is_untidy(&self, now_ms: u64) -> bool {
        let graces = self.policy_keys.values().map(|keys| keys.grace_ends).chain([self.rotation_ends]);
        let expiries =
            self.halts.iter().map(|it| it.expires_at_us).chain(self.operators.values().map(|it| it.expires_at_us));
        let closed =
            self.breakers.values().flat_map(|tools| tools.values()).filter(|it| it.state == breaker::State::Closed);
        let ends =
            expiries.map(|us| us.unsigned_abs() / 1000).chain(closed.map(|it| it.since_ms + KEEP_CLOSED_BREAKER_MS));
        self.group == 0
            || graces.chain(ends).chain(self.earlier_issuers.values().copied()).any(|end| (1..=now_ms).contains(&end))
    }

    pub(crate) fn issuer_version(&self) -> u32 {
        self.rotations + 1
    }

    pub(crate) fn key_versions(&self, policy: &str) -> KeyVersions {
        let keys = self.policy_keys.get(policy).cloned().unwrap_or_default();
        let current = 1 + self.rotations + keys.revocations;
        // The next issuer key is handed out early, so that no enforcer can meet a token before its key.
        let issuer =
            self.earlier_issuers.keys().copied().chain([self.issuer_version(), self.issuer_version() + 1]).collect();
        // Permits outlive a few changes of key in quick succession. Statements outlive only a plain rotation.
        let in_grace = keys.grace_ends > 0 || self.rotation_ends > 0;
        let earlier = (1..current).rev().take(if in_grace { 8 } else { 0 });
        KeyVersions {
            issuer,
            current,
            earlier: earlier.map(|version| (version, version + 1 == current && keys.grace_ends == 0)).collect(),
        }
    }

    fn drop_expired(&mut self, now_ms: u64) {
        let lasts = |until_us: i64| until_us == 0 || now_ms < until_us.unsigned_abs() / 1000;
        self.halts.retain(|halt| lasts(halt.expires_at_us));
        self.operators.retain(|_, operator| lasts(operator.expires_at_us));
        self.revoked_ids.retain(|_, until| now_ms < *until);
        self.earlier_issuers.retain(|_, until| now_ms < *until);
        if self.revoked_tokens.values().any(|&until| now_ms >= until) {
            Arc::make_mut(&mut self.revoked_tokens).retain(|_, until| now_ms < *until);
        }
        for standings in self.breakers.values_mut() {
            standings
                .retain(|_, it| it.state != breaker::State::Closed || now_ms < it.since_ms + KEEP_CLOSED_BREAKER_MS);
        }
        for end in self.policy_keys.values_mut().map(|keys| &mut keys.grace_ends).chain([&mut self.rotation_ends]) {
            *end = if now_ms < *end { *end } else { 0 };
        }
    }
}

/// Operators who are limited to some tenants cannot use up the room that the others need.
fn share(room: usize, limited: bool) -> usize {
    if limited { room / 2 } else { room }
}
