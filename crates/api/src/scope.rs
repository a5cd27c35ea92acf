use crate::Scope;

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
        let named = self.fields().into_iter().filter(|(_, value)| !value.is_empty());
        let named: Vec<_> = named.map(|(field, value)| format!("{field} `{value}`")).collect();
        if named.is_empty() { "everything".into() } else { named.join(", ") }
    }
}
