use api::Refusal;
use tonic::{Code, Status};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The policy's answer. Show the model its `message`.
    #[error("{}", .0.message)]
    Refused(Box<Refusal>),
    /// No enforcer answered, so the tool must not run.
    #[error("no enforcer answers: {0}")]
    Unavailable(String),
    /// The tool has run, but no enforcer took its result, which is therefore not fit to show the model.
    #[error("the tool ran, but its result could not be checked: {0}")]
    Unreported(String),
    #[error("the token is not accepted: {0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// What to tell the model in place of a result. `None` for a fault that only the program's author can mend.
    pub fn sentence(&self) -> Option<&str> {
        match self {
            Self::Refused(refusal) => Some(&refusal.message),
            Self::Unavailable(_) => {
                Some("The call did not run, because it cannot be checked right now; try again in a moment.")
            }
            Self::Unreported(_) => Some(
                "The call ran, but its result cannot be checked and is withheld; do not repeat it, and tell the user.",
            ),
            Self::Unauthenticated(_) | Self::Invalid(_) => None,
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal.into())
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let cause = std::iter::successors(std::error::Error::source(&status), |error| error.source()).last();
        let why = cause.map_or_else(|| status.message().into(), ToString::to_string);
        match status.code() {
            Code::Unauthenticated => Self::Unauthenticated(why),
            Code::InvalidArgument | Code::FailedPrecondition | Code::PermissionDenied | Code::OutOfRange => {
                Self::Invalid(why)
            }
            _ => Self::Unavailable(why),
        }
    }
}

/// For an answer that this version does not know.
pub(crate) fn unreadable() -> Error {
    Error::Unavailable("its answer cannot be read".into())
}
