use std::sync::Arc;

use content::{Cleaner, Form, Masker};
use identity::{Caller, Keyring, Rejected, Verifier};
use policy::{Catalog, Definition, Kind, Mode, OnInjection, Policy, Returns, Tool, Vars};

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
    /// `None` in a replay.
    pub assistant: Option<Arc<dyn crate::Assistant>>,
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

    /// The MCP definitions of the tools that `caller` could call with some arguments, in the order of the policy's
    /// upstreams and then of each upstream's own list. Those that the policy itself defines come last.
    pub fn tools_for(&self, caller: &Caller, address: &str, is_halted: impl Fn(&str) -> bool) -> Vec<String> {
        let (observing, mut shown) = (self.policy.mode == Mode::Observe, Vec::new());
        let present = |name: &str, tool: &Tool, definition: &Definition| {
            (self.shows(caller, address, name, tool) && !is_halted(name))
                .then(|| tool.present(name, definition, !observing).ok())?
        };
        for upstream in &self.policy.upstreams {
            for definition in self.catalog.get(&upstream.name).into_iter().flat_map(|listing| listing.iter()) {
                let mut names = self.policy.names_of(upstream, &definition.name).peekable();
                if observing
                    && names.peek().is_none()
                    && self.unlisted(&definition.name).is_some_and(|(first, _)| first == upstream.name)
                {
                    shown.push(definition.json.clone());
                }
                shown.extend(names.filter_map(|(name, tool)| present(&name, tool, definition)));
            }
        }
        shown.extend(
            self.policy.tools().iter().filter_map(|tool| present(&tool.name, tool, &tool.recipe.as_ref()?.definition)),
        );
        shown
    }

    /// Whether `caller` could use `tool` under `name`, with some arguments.
    pub fn shows(&self, caller: &Caller, address: &str, name: &str, tool: &Tool) -> bool {
        let client = caller.client.as_deref().unwrap_or(address);
        self.policy.mode == Mode::Observe
            || self.policy.may_show(&Vars {
                caller,
                client,
                name,
                tool,
                effect: tool.effect,
                args: None,
                now_us: 0,
                unknown: &[],
                risk: None,
            })
    }

    pub fn definition<'a>(&'a self, tool: &'a Tool, name: &str) -> Option<&'a Definition> {
        let pinned = || {
            self.catalog.get(tool.upstream.as_ref().filter(|_| tool.kind == Kind::Tool)?)?.get(tool.upstream_name(name))
        };
        tool.recipe.as_ref().map(|recipe| &recipe.definition).or_else(pinned)
    }

    /// Screens and redacts what an upstream sends besides results, such as a question or an entry of a list, as each of
    /// `tools` would have it. `own` are the caller's own credentials there. `None` if nothing has changed.
    pub fn clean_aside<'a>(
        &self,
        tools: impl IntoIterator<Item = &'a Tool>,
        own: &[String],
        json: &str,
    ) -> Option<String> {
        let (credentials, mut done) = (self.masker.and(own), Vec::new());
        let mut is_new = |part: *const ()| !done.contains(&part) && (done.push(part), true).1;
        let cleaners = tools.into_iter().map(|Tool { content, returns, .. }| Cleaner {
            screen: Some(&*content.screen)
                .filter(|_| *returns != Returns::Trusted && is_new(Arc::as_ptr(&content.screen).cast())),
            only_marks: content.on_injection == OnInjection::Mark,
            redactor: content
                .redactor
                .as_ref()
                .filter(|redactor| is_new(Arc::as_ptr(redactor).cast()))
                .map(|redactor| &**redactor),
            ..Cleaner::default()
        });
        let cleaners = cleaners.chain([Cleaner { credentials: Some(&credentials), ..Cleaner::default() }]);
        let clean = |text: Option<String>, cleaner: Cleaner| {
            cleaner.clean(text.as_deref().unwrap_or(json), Form::Result, &mut Default::default()).or(text)
        };
        cleaners.fold(None, clean).filter(|_| self.policy.mode != Mode::Observe)
    }

    /// The first upstream that offers `name`, if the policy does not list it.
    pub(crate) fn unlisted(&self, name: &str) -> Option<(&str, &Definition)> {
        let mut upstreams = self
            .policy
            .upstreams
            .iter()
            .filter(|upstream| upstream.prefix.is_empty() && self.policy.tool(name).is_none());
        upstreams.find_map(|upstream| Some((upstream.name.as_str(), self.catalog.get(&upstream.name)?.get(name)?)))
    }
}
