use policy::Fault;
use serde::{Deserialize, Serialize};

/// Why a call did not run, or did not return. Each door translates it once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub code: Code,
    /// The rule, limit or setting that refused.
    pub rule: String,
    /// One sentence that tells the model what to do next.
    pub message: String,
    /// The same call may succeed soon. Such refusals do not count toward `max_refusals`.
    pub retryable: bool,
    pub retry_after_ms: Option<u64>,
    pub approval_id: Option<String>,
    pub(crate) cause: Cause,
    /// It is what stopped its conversation.
    pub(crate) has_stopped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Cause {
    Policy,
    /// Something that a replay cannot see, such as a tool's schema or a person's denial.
    Circumstance,
    /// Such a thing that is not the conversation's doing either, and so does not count toward `max_refusals`.
    Accident,
    /// A replay lacks a value that the policy reads.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Code {
    NotAllowed,
    InvalidArguments,
    BlockedContent,
    RateLimited,
    QuotaExceeded,
    BudgetExceeded,
    LoopDetected,
    ConversationStopped,
    BreakerOpen,
    Halted,
    ApprovalPending,
    ApprovalDenied,
    QueueTimeout,
    IdempotencyConflict,
    OutcomeUnknown,
    UpstreamFailed,
    Unavailable,
}

impl Code {
    pub const ALL: [Self; 17] = [
        Self::NotAllowed,
        Self::InvalidArguments,
        Self::BlockedContent,
        Self::RateLimited,
        Self::QuotaExceeded,
        Self::BudgetExceeded,
        Self::LoopDetected,
        Self::ConversationStopped,
        Self::BreakerOpen,
        Self::Halted,
        Self::ApprovalPending,
        Self::ApprovalDenied,
        Self::QueueTimeout,
        Self::IdempotencyConflict,
        Self::OutcomeUnknown,
        Self::UpstreamFailed,
        Self::Unavailable,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::NotAllowed => "not_allowed",
            Self::InvalidArguments => "invalid_arguments",
            Self::BlockedContent => "blocked_content",
            Self::RateLimited => "rate_limited",
            Self::QuotaExceeded => "quota_exceeded",
            Self::BudgetExceeded => "budget_exceeded",
            Self::LoopDetected => "loop_detected",
            Self::ConversationStopped => "conversation_stopped",
            Self::BreakerOpen => "breaker_open",
            Self::Halted => "halted",
            Self::ApprovalPending => "approval_pending",
            Self::ApprovalDenied => "approval_denied",
            Self::QueueTimeout => "queue_timeout",
            Self::IdempotencyConflict => "idempotency_conflict",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::UpstreamFailed => "upstream_failed",
            Self::Unavailable => "unavailable",
        }
    }
}

impl Refusal {
    pub(crate) fn new(code: Code, rule: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            code,
            rule: rule.into(),
            message: message.into(),
            retryable: false,
            retry_after_ms: None,
            approval_id: None,
            has_stopped: false,
            cause: match code {
                Code::Halted | Code::BreakerOpen | Code::QueueTimeout | Code::Unavailable => Cause::Accident,
                Code::ApprovalDenied | Code::OutcomeUnknown | Code::UpstreamFailed => Cause::Circumstance,
                _ => Cause::Policy,
            },
        }
    }

    pub(crate) fn because_of(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    pub(crate) fn retry_after(self, ms: u64) -> Self {
        Self { retryable: true, retry_after_ms: Some(ms), ..self }
    }

    /// For overload: callers who are refused together must not come back together.
    pub(crate) fn retry_around(self, ms: u64) -> Self {
        self.retry_after(fastrand::u64(ms / 2..=ms + ms / 2))
    }

    pub(crate) fn no_such_tool(name: &str) -> Self {
        match name.strip_prefix(policy::Kind::Model.prefix()) {
            Some(model) => Self::new(
                Code::NotAllowed,
                "models",
                format!("The model `{model:.128}` is not served here; use one of the policy's `models`."),
            ),
            None => Self::not_a_tool(name),
        }
    }

    pub(crate) fn not_a_tool(name: &str) -> Self {
        Self::new(
            Code::NotAllowed,
            "tools",
            format!("There is no tool `{name:.128}` for you to call; use only the listed tools."),
        )
    }

    pub(crate) fn invalid(rule: impl Into<String>, problem: &str) -> Self {
        Self::new(
            Code::InvalidArguments,
            rule,
            format!("The arguments were refused ({problem}); correct them before you call again."),
        )
    }

    pub(crate) fn unevaluable(rule: &str, fault: &Fault) -> Self {
        if fault.is_unknown {
            return Self::new(Code::NotAllowed, rule, &fault.message).because_of(Cause::Unknown);
        }
        let next = if fault.in_arguments {
            "check the arguments before you call again"
        } else {
            "do not retry, and tell the user"
        };
        Self::new(
            Code::NotAllowed,
            rule,
            format!("The call is not allowed, because it cannot be checked ({}); {next}.", fault.message),
        )
    }

    pub(crate) fn stopped(rule: &str) -> Self {
        let message =
            "This conversation is stopped until an operator resumes it; call no more tools, and tell the user.";
        Self::new(Code::ConversationStopped, rule, message)
    }

    pub fn unavailable(part: &str) -> Self {
        Self::new(
            Code::Unavailable,
            part,
            "The call did not run, because it cannot be checked right now; try again in a moment.",
        )
        .retry_after(1000)
    }

    pub(crate) fn unreachable(tool: &str) -> Self {
        let message = format!("`{tool}` did not run, because its server cannot be reached; try again in a moment.");
        Self::new(Code::UpstreamFailed, "upstream", message).retry_around(1000)
    }
}

/// A wait in words, rounded up to what a model or a person can use.
pub(crate) fn spoken(ms: u64) -> String {
    match ms.div_ceil(1000) {
        ..=1 => "1 second".into(),
        seconds @ 2..=120 => format!("{seconds} seconds"),
        seconds @ 121..=7200 => format!("{} minutes", seconds.div_ceil(60)),
        seconds @ 7201..=172_800 => format!("{} hours", (seconds - 1).div_ceil(3600)),
        seconds => format!("{} days", (seconds - 1).div_ceil(86_400)),
    }
}
