//! Answers in words, for the command line and the console.

use crate::{Approval, Reach};

impl Reach {
    /// `headline` is what is in force.
    pub fn describe(&self, headline: &str) -> String {
        let (reached, missed) = (self.acknowledged.len(), self.unacknowledged.len());
        let mut text = format!("{headline} in force on {reached} of {} enforcer(s).", reached + missed);
        text.extend(self.unacknowledged.iter().map(|it| format!("\n  not on {}: {}", it.node, it.reason)));
        text.extend(self.unreachable.iter().map(|url| format!("\n  The control node {url} does not answer.")));
        text
    }
}

impl Approval {
    pub fn describe_state(&self) -> String {
        let next = match self.state.as_str() {
            "pending" => format!("still waits for {}", self.waiting_for.join(", ")),
            "approved" if self.dispatch_on_approval => "is approved, and an enforcer sends it now".into(),
            "approved" => "is approved, and runs once".into(),
            state => format!("is {state}"),
        };
        format!("The call to `{}` {next}.", self.tool)
    }

    /// What the score is made of.
    pub fn describe_risk(&self) -> String {
        Vec::from_iter(self.risk_parts.iter().map(|part| format!("{} {}", part.name.replace('_', " "), part.points)))
            .join(", ")
    }
}
