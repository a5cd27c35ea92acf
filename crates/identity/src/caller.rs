use std::sync::OnceLock;

use serde_json::Value;

/// Who is calling, according to a verified token and nothing else.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Caller {
    pub user: String,
    pub tenant: String,
    /// Empty if the token names none.
    pub agent: String,
    /// The token's client id.
    pub client: Option<String>,
    pub conversation: Option<String>,
    pub roles: Vec<String>,
    pub scopes: Vec<String>,
    /// The length of the token's `act` chain.
    pub delegation_depth: u32,
    pub claims: Value,
    pub inherited: crate::Inherited,
    /// Seconds since the Unix epoch.
    pub expires: u64,
    /// Tells one token from another without revealing it.
    pub fingerprint: [u8; 32],
    /// What records say of it, made at its first call: JSON, and the hashes of the claims that this hides.
    #[serde(skip)]
    pub recorded: OnceLock<(String, Vec<(String, String)>)>,
}

/// Where an outside issuer's tokens keep each fact. A name with dots may be a path into an object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClaimNames {
    pub user: Option<String>,
    pub tenant: Option<String>,
    pub agent: Option<String>,
    pub conversation: Option<String>,
    pub roles: Option<String>,
    pub scopes: Option<String>,
}

impl Caller {
    pub fn anonymous(user: &str, tenant: &str) -> Self {
        let claims = Value::Object(serde_json::Map::new());
        let fingerprint = blake3::keyed_hash(blake3::hash(tenant.as_bytes()).as_bytes(), user.as_bytes()).into();
        Self { user: user.into(), tenant: tenant.into(), claims, expires: u64::MAX, fingerprint, ..Self::default() }
    }

    /// The token's `iss`. Empty if it has none.
    pub fn issuer(&self) -> &str {
        self.claims.get("iss").and_then(Value::as_str).unwrap_or_default()
    }

    /// The token's `sub`. Empty if it has none.
    pub fn subject(&self) -> &str {
        self.claims.get("sub").and_then(Value::as_str).unwrap_or_default()
    }

    /// Who acts for the user, from the latest delegate back to the first.
    pub fn delegation(&self) -> Vec<String> {
        actors(&self.claims).map(|actor| text(actor.get("sub")).unwrap_or_default()).collect()
    }

    /// A claim that is a list of names, or one name. `None` if the token has no such claim.
    pub fn names(&self, name: &str) -> Option<Vec<String>> {
        claim(&self.claims, name).map(|found| list(Some(found), |one| vec![one.into()]))
    }

    /// Leaves `user` empty if the claims name none.
    pub(crate) fn from_claims(claims: Value, names: &ClaimNames, fingerprint: [u8; 32]) -> Result<Self, String> {
        let find = |chosen: &Option<String>, usual: &[&str]| match chosen {
            Some(name) => claim(&claims, name),
            None => usual.iter().find_map(|name| claims.get(name)),
        };
        let tenant = match (text(find(&names.tenant, &["tenant"])), &names.tenant) {
            (Some(tenant), _) => tenant,
            (None, Some(name)) => {
                return Err(format!("the token has no `{name}` claim, which names its tenant"));
            }
            (None, None) => "default".into(),
        };
        Ok(Self {
            user: text(find(&names.user, &["sub"])).unwrap_or_default(),
            tenant,
            agent: text(find(&names.agent, &["agent"])).unwrap_or_default(),
            client: text(find(&None, &["client_id", "azp"])),
            conversation: text(find(&names.conversation, &["conversation"])),
            roles: list(find(&names.roles, &["roles"]), |role| vec![role.into()]),
            scopes: list(find(&names.scopes, &["scope", "scp"]), |scopes| {
                scopes.split_whitespace().map(Into::into).collect()
            }),
            delegation_depth: actors(&claims).count() as u32,
            recorded: OnceLock::new(),
            inherited: crate::Inherited::of(&claims),
            expires: claims.get("exp").and_then(Value::as_f64).unwrap_or_default() as u64,
            fingerprint,
            claims,
        })
    }
}

fn actors(claims: &Value) -> impl Iterator<Item = &Value> {
    std::iter::successors(claims.get("act"), |actor| actor.get("act")).filter(|actor| !actor.is_null())
}

fn claim<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    claims.get(name).or_else(|| name.split('.').try_fold(claims, |value, key| value.get(key)))
}

fn text(claim: Option<&Value>) -> Option<String> {
    match claim? {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

fn list(claim: Option<&Value>, split: impl Fn(&str) -> Vec<String>) -> Vec<String> {
    match claim {
        Some(Value::String(text)) => split(text),
        Some(Value::Array(items)) => items.iter().filter_map(|item| text(Some(item))).collect(),
        _ => Vec::new(),
    }
}
