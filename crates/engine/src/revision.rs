use std::sync::Arc;

use content::Masker;
use identity::{Caller, Keyring, Rejected, Verifier};
use policy::{Catalog, Definition, Mode, Policy, Tool, Vars};

/// One version of a policy with all that goes with it. A call keeps the revision that it began under.
#[derive(Clone)]
pub struct Revision {
    pub version: u64,
    /// The version that is on canary, which may be this one. 0 if there is none.
    pub canary: u64,
    pub policy: Arc<Policy>,
    pub catalog: Catalog,
    pub keys: Arc<Keyring>,
    pub verifier: Arc<Verifier>,
    pub masker: Arc<Masker>,
}

/// Why there is no caller. It comes before the pipeline, so each door answers it as its protocol does.
#[derive(Debug)]
pub enum Unidentified {
    NoToken,
    Invalid(String),
    /// The token may be good, but that cannot be told now.
    Unavailable(String),
}

impl Revision {
    pub(crate) async fn identify(&self, token: Option<&[u8]>) -> Result<Arc<Caller>, Unidentified> {
        let Some(token) = token else {
            return self.policy.identity.anonymous.clone().ok_or(Unidentified::NoToken);
        };
        match self.verifier.verify(token).await {
            Ok(caller) => self.policy.identity.admit(caller).map_err(Unidentified::Invalid),
            Err(Rejected::Invalid(reason)) => Err(Unidentified::Invalid(reason)),
            Err(error @ Rejected::IssuerUnreachable) => Err(Unidentified::Unavailable(error.to_string())),
        }
    }

    /// The MCP definitions of the tools that `caller` could call with some arguments, in the order
    /// of the policy's upstreams and then of each upstream's own list.
    pub fn tools_for(&self, caller: &Caller, address: &str) -> Vec<String> {
        let observing = self.policy.mode == Mode::Observe;
        let client = caller.client.as_deref().unwrap_or(address);
        let mut shown = Vec::new();
        for (upstream, definition) in self.definitions() {
            let mut names = self.policy.names_of(upstream, &definition.name).peekable();
            if observing
                && names.peek().is_none()
                && self.unlisted(&definition.name).is_some_and(|(first, _)| first == upstream)
            {
                shown.push(definition.json.clone());
            }
            let is_shown = |&(name, tool): &(&str, &Tool)| {
                observing
                    || self.policy.may_show(&Vars {
                        caller,
                        client,
                        name,
                        tool,
                        args: None,
                        now_us: 0,
                        unknown: &[],
                        risk: None,
                    })
            };
            shown.extend(
                names.filter(is_shown).filter_map(|(name, tool)| tool.present(name, definition, !observing).ok()),
            );
        }
        shown
    }

    /// The first upstream that offers `name`, if the policy does not list it.
    pub(crate) fn unlisted(&self, name: &str) -> Option<(&str, &Definition)> {
        let mut upstreams = self.policy.upstreams.iter().filter(|_| self.policy.tool(name).is_none());
        upstreams.find_map(|upstream| Some((upstream.name.as_str(), self.catalog.get(&upstream.name)?.get(name)?)))
    }

    fn definitions(&self) -> impl Iterator<Item = (&str, &Definition)> {
        self.policy.upstreams.iter().flat_map(|upstream| {
            let definitions = self.catalog.get(&upstream.name).into_iter().flat_map(|listing| listing.iter());
            definitions.map(|definition| (upstream.name.as_str(), definition))
        })
    }
}
