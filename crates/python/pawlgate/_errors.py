"""The native module imports `Refused` and `Unauthenticated` by these names."""


class Refused(Exception):
    """The call did not run, or its result is withheld. `str()` gives the sentence to show the model."""

    def __init__(
        self,
        sentence: str,
        code: str,
        rule: str,
        retryable: bool,
        retry_after_ms: int | None,
        approval_id: str,
        detail: str,
    ) -> None:
        # All of them, so that it can be pickled.
        super().__init__(sentence, code, rule, retryable, retry_after_ms, approval_id, detail)
        self.sentence = sentence
        self.code = code
        self.rule = rule
        self.retryable = retryable
        self.retry_after_ms = retry_after_ms
        self.approval_id = approval_id
        #: Why no enforcer answered. It names hosts, so it is not for the model.
        self.detail = detail

    def __str__(self) -> str:
        return self.sentence


class ToolError(Exception):
    """The tool failed. `str()` gives its error as the model may see it, and `__cause__` what it raised."""


class Unauthenticated(Exception):
    """The token is missing, expired, revoked or not of this policy."""


class NoConversation(RuntimeError):
    """A guarded tool was called where nothing says for whom, so it did not run."""
