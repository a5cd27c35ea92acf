use crate::{Holder, Scope};

impl Scope {
    pub fn fields(&self) -> [(&'static str, &String); 6] {
        let Self { policy, tool, agent, tenant, user, conversation } = self;
        [
            ("tool", tool),
            ("agent", agent),
            ("tenant", tenant),
            ("user", user),
            ("conversation", conversation),
            ("policy", policy),
        ]
    }

    /// Such as ``tool `refund`, tenant `acme` ``.
    pub fn describe(&self) -> String {
        describe(self.fields().into_iter().map(|(field, value)| (field, value.as_str())), "everything")
    }
}

impl Holder {
    /// In the order of a policy's scopes.
    pub const NAMES: [&str; 6] = ["tenant", "user", "conversation", "agent", "client", "model"];

    pub fn of([tenant, user, conversation, agent, client, model]: [String; 6]) -> Self {
        Self { tenant, user, conversation, agent, client, model }
    }

    pub fn parts(&self) -> [&str; 6] {
        [&self.tenant, &self.user, &self.conversation, &self.agent, &self.client, &self.model]
    }

    pub fn describe(&self) -> String {
        describe(Self::NAMES.into_iter().zip(self.parts()), "all")
    }
}

fn describe<'a>(fields: impl Iterator<Item = (&'a str, &'a str)>, otherwise: &str) -> String {
    let named: Vec<_> =
        fields.filter(|(_, value)| !value.is_empty()).map(|(field, value)| format!("{field} `{value}`")).collect();
    if named.is_empty() { otherwise.into() } else { named.join(", ") }
}
