import atexit
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from . import _native
from ._conversation import Conversation
from ._pending import wait

_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


class Client:
    """The enforcers of one policy. Make one for the program: threads, event loops and forks can share it."""

    def __init__(
        self,
        urls: str | Iterable[str] | None = None,
        *,
        patience: float = 5,
        approval_wait: float = 300,
        tls_ca: str | os.PathLike[str] | None = None,
    ) -> None:
        """Connects at its first request.

        Args:
            urls: A list, or one string with commas. Default: `PAWLGATE_URL`, or else `http://127.0.0.1:7400`.
            patience: Seconds for which a request is tried again, while no enforcer answers or a refusal is retryable.
            approval_wait: Seconds for which a call waits for a person, before it is refused as `approval_pending`.
            tls_ca: A PEM file of authorities to trust besides the system's.
        """
        if urls is None:
            urls = os.environ.get("PAWLGATE_URL") or "http://127.0.0.1:7400"
        listed = urls.split(",") if isinstance(urls, str) else list(urls)
        self._native = _native.Client(listed, patience, approval_wait, Path(tls_ca).read_bytes() if tls_ca else b"")
        _clients.add(self)

    def conversation(self, token: str, id: str = "", *, message: str = "") -> Conversation:
        """For `with` or `async with`.

        Args:
            token: The user's agent token, or empty where the policy admits anonymous callers.
            id: Counts unless the token names a conversation.
            message: The user's own words, which vouch for the targets that they name. Sent on entering.
        """
        return Conversation(self, token, id, message)

    def flush(self) -> None:
        """Waits for the reports of abandoned calls. A normal exit does so by itself; `os._exit` does not."""
        wait(self._native.flush())


@atexit.register
def _flush_all() -> None:
    for client in list(_clients):
        client.flush()
