//! One request for approval as a state machine. Every change is a compare-and-set in the store.

use api::{Approval, Filing, Vote};
use tonic::Status;

/// How long a request stays in the store after its last effect. Its decision stays among the changes.
const KEEP_US: i64 = 7 * 86_400_000_000;
/// Past its tool's timeout by this much, a call that was sent on approval is not going to report.
const REPORT_SLACK_US: i64 = 15_000_000;

pub(crate) struct Request {
    pub(crate) approval: Approval,
    /// Without its `approval`.
    pub(crate) filing: Filing,
}

impl Request {
    /// Applies what time alone does.
    pub(super) fn age(&mut self, now_us: i64) {
        if self.is_open() && now_us >= self.approval.expires_at_us {
            self.close("expired", self.approval.expires_at_us);
        }
        if self.is_on_its_way() && now_us >= self.report_due_us() {
            self.approval.outcome = "outcome_unknown".into();
        }
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.approval.state == "pending"
    }

    pub(super) fn is_to_be_sent(&self) -> bool {
        self.approval.dispatch_on_approval && self.approval.state == "approved"
    }

    /// Whether a held call still has something to wait for.
    pub(super) fn is_awaited(&self) -> bool {
        self.is_pending() || self.is_to_be_sent() || self.is_on_its_way()
    }

    /// Whether the same call again belongs to this request, and not to a new one.
    pub(super) fn is_joinable(&self, now_us: i64) -> bool {
        now_us < self.approval.expires_at_us && (self.approval.state != "used" || self.approval.dispatch_on_approval)
    }

    /// Counts a vote for all that the request waits for and `speaks_for` accepts.
    pub(crate) fn vote(&mut self, vote: Vote, speaks_for: impl Fn(&str) -> bool) {
        self.approval.waiting_for.retain(|who| vote.approved && !speaks_for(who));
        if !vote.approved {
            self.close("denied", vote.at_us);
        } else if self.approval.waiting_for.is_empty() {
            (self.approval.state, self.approval.expires_at_us) = ("approved".into(), vote.at_us + self.expire_us());
        }
        self.approval.votes.push(vote);
    }

    pub(super) fn take(&mut self, now_us: i64) -> Result<(), Status> {
        if self.approval.state != "approved" {
            return Err(Status::aborted(format!("the request is {}", self.approval.state)));
        }
        self.filing.used_at_us = now_us;
        self.close("used", self.report_due_us());
        Ok(())
    }

    pub(super) fn due_us(&self, now_us: i64) -> i64 {
        match () {
            () if self.is_to_be_sent() => now_us,
            () if self.is_open() => self.approval.expires_at_us,
            () if self.is_on_its_way() => self.report_due_us(),
            () => self.approval.expires_at_us + KEEP_US,
        }
    }

    pub(super) fn expire_us(&self) -> i64 {
        self.filing.expire_ms.cast_signed().saturating_mul(1000)
    }

    pub(super) fn whole(&self) -> Filing {
        Filing { approval: Some(self.approval.clone()), ..self.filing.clone() }
    }

    /// For lists and notices.
    pub(crate) fn summary(&self) -> Approval {
        let mut approval = self.approval.clone();
        if approval.arguments.len() > 2048 {
            approval.arguments = format!("{}…", content::head(&approval.arguments, 2048));
        }
        approval
    }

    fn is_open(&self) -> bool {
        matches!(self.approval.state.as_str(), "pending" | "approved")
    }

    fn is_on_its_way(&self) -> bool {
        self.approval.dispatch_on_approval && self.approval.state == "used" && self.approval.outcome.is_empty()
    }

    fn report_due_us(&self) -> i64 {
        self.filing.used_at_us + self.filing.timeout_ms.cast_signed().saturating_mul(1000) + REPORT_SLACK_US
    }

    /// A retry gets the same answer for another `expire` from `at_us`.
    fn close(&mut self, state: &str, at_us: i64) {
        (self.approval.state, self.approval.expires_at_us) = (state.into(), at_us + self.expire_us());
        self.approval.waiting_for.clear();
        self.filing.call.clear();
    }
}
