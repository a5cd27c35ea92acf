use std::fs;

use testbed::{Node, Pawlgate, free_port};

use super::{Agent, Commands};

/// `pawlgate run`.
pub(crate) struct Solo {
    pub(crate) node: Node,
    pub(crate) pawlgate: Pawlgate,
}

impl Solo {
    pub(crate) fn start(policy: &str) -> Self {
        Self::start_with(super::pawlgate(), policy, &[])
    }

    pub(crate) fn start_with(pawlgate: Pawlgate, policy: &str, flags: &[&str]) -> Self {
        fs::write(pawlgate.path("policy.yaml"), policy).unwrap();
        let admin = format!("127.0.0.1:{}", free_port());
        let mut node = pawlgate.spawn(&[&["run", "policy.yaml", "--admin-listen", &admin], flags].concat()).unwrap();
        node.wait_ready().unwrap();
        Self { node, pawlgate }
    }

    /// Until the control plane has stored the schema of `tool`. `policy` ends in its rules, and `tool` has no `amout`.
    pub(crate) async fn wait_for_pin(&self, policy: &str, tool: &str) {
        let misspelt = format!("{policy}  - deny: {{tools: [{tool}], when: args.amout > 5}}");
        let is_pinned =
            async || self.pawlgate.apply(&misspelt).is_err() || self.pawlgate.run(&["policy", "rollback"]).is_err();
        super::eventually("the tools are pinned", is_pinned).await;
    }

    pub(crate) fn agent(&self, user: &str, flags: &str) -> Agent {
        Agent::new(&self.node, &self.pawlgate.token(user, flags))
    }
}
