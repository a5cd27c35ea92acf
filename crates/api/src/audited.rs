use crate::{Audited, Decision, Version};

impl Audited {
    pub fn at_us(&self) -> i64 {
        match self {
            Self { decision: Some(it), .. } => it.at_us,
            Self { entry: Some(it), .. } => it.at_us,
            Self { change: Some(it), .. } => it.at_us,
            Self { outcome, .. } => outcome.as_ref().map_or(0, |it| it.at_us),
        }
    }

    pub fn alerts(&self) -> impl Iterator<Item = &String> {
        self.decision.iter().flat_map(|it| &it.alerts).chain(self.outcome.iter().flat_map(|it| &it.alerts))
    }

    /// Its tenant, user, agent and conversation.
    pub fn whose(&self) -> [&str; 4] {
        match self {
            Self { decision: Some(it), .. } => [&it.tenant, &it.user, &it.agent, &it.conversation],
            Self { entry: Some(it), .. } => [&it.tenant, &it.user, &it.agent, &it.conversation],
            Self { change, .. } => [change.as_ref().map_or("", |it| &it.tenant), "", "", ""],
        }
    }

    /// [`Self::whose`], as far as it tells conversations apart: the agent counts only where there is no id.
    pub fn conversation(&self) -> [&str; 4] {
        let [tenant, user, agent, id] = self.whose();
        [tenant, user, if id.is_empty() { agent } else { "" }, id]
    }
}

impl crate::ExportAuditRequest {
    /// For the calls and entries of the conversation that has this tenant, user, agent and id.
    pub fn of_conversation([tenant, user, agent, id]: [&str; 4]) -> Self {
        let [tenant, user, agent, conversation] =
            [tenant, user, if id.is_empty() { agent } else { "" }, id].map(String::from);
        Self {
            tenant,
            user,
            agent,
            conversation,
            without_conversation: id.is_empty(),
            entries: true,
            ..Self::default()
        }
    }
}

impl Decision {
    pub fn trace(&self) -> &[u8] {
        if self.trace_id.is_empty() { &self.call_id } else { &self.trace_id }
    }

    pub fn was_let_through(&self) -> bool {
        self.code.is_empty() || self.observed
    }
}

impl crate::Entry {
    /// Whether it bears on later calls.
    pub fn is_replayed(&self) -> bool {
        matches!(self.kind.as_str(), "message" | "resume")
    }
}

impl Version {
    pub fn is_candidate(&self) -> bool {
        self.shadow || self.canary_percent > 0
    }

    /// Of a candidate, in words.
    pub fn stage(&self) -> Option<String> {
        match self.canary_percent {
            0 => self.shadow.then(|| "in shadow".into()),
            percent => Some(format!("on canary for {percent}% of conversations")),
        }
    }
}
