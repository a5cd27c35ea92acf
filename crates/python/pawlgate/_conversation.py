from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, final

from . import _native, _text
from ._errors import NoConversation
from ._guard import Guard, Repeat
from ._pending import until, wait
from ._reservation import Reservation

if TYPE_CHECKING:
    from ._client import Client

# Innermost last. It is kept here and not in the conversation, which several tasks may be in at once.
_entered: ContextVar[tuple[Conversation, ...]] = ContextVar("pawlgate.conversations", default=())


def current() -> Conversation:
    """The innermost conversation that this thread or task is in."""
    if entered := _entered.get():
        return entered[-1]
    raise NoConversation(
        "a guarded tool needs a conversation: call it within `with client.conversation(token, id):`, "
        "or in a new thread through `contextvars.copy_context().run`"
    )


@final
class Conversation:
    """One conversation of one user. Within `with` or `async with`, guarded tools are called in its name.

    Each method that asks an enforcer has a twin for asyncio, whose name begins with `a`.
    """

    def __init__(self, client: Client, token: str, id: str, message: str = "") -> None:
        self._client = client
        self._who = (token, id)
        self._message = message

    @property
    def token(self) -> str:
        return self._who[0]

    @property
    def id(self) -> str:
        return self._who[1]

    def __enter__(self) -> Conversation:
        if self._message:
            self.observe(self._message)
        return self._enter()

    async def __aenter__(self) -> Conversation:
        if self._message:
            await self.aobserve(self._message)
        return self._enter()

    def _enter(self) -> Conversation:
        self._message = ""
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        # A generator may be closed out of turn, or by another task, whose own conversation must stay.
        entered = _entered.get()
        if self in entered:
            index = len(entered) - 1 - entered[::-1].index(self)
            _entered.set(entered[:index] + entered[index + 1 :])

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def observe(self, message: str) -> None:
        """Takes the user's own words, and nothing that a tool or a model wrote."""
        wait(self._client._native.observe(self._who, _text.utf8(message)))

    async def aobserve(self, message: str) -> None:
        await until(self._client._native.observe(self._who, _text.utf8(message)))

    def begin(
        self,
        tool: str,
        arguments: Mapping[str, Any] | str,
        *,
        idempotency_key: str = "",
        reason: str = "",
        tool_call_id: str = "",
    ) -> Guard | Repeat:
        """Asks to run a tool, and waits for any approval. Raises `Refused` if it must not run.

        Args:
            tool: Its name in the policy.
            arguments: By name, or as the model's JSON.
            idempotency_key: Makes a write run at most once, unless the policy has a key of its own.
            reason: Why the model makes the call, for an approver and the record.
            tool_call_id: The model's own id for the call.
        """
        sent, pending = self._begin(tool, arguments, idempotency_key, reason, tool_call_id)
        return _begun(wait(pending), sent)

    async def abegin(
        self,
        tool: str,
        arguments: Mapping[str, Any] | str,
        *,
        idempotency_key: str = "",
        reason: str = "",
        tool_call_id: str = "",
    ) -> Guard | Repeat:
        sent, pending = self._begin(tool, arguments, idempotency_key, reason, tool_call_id)
        return _begun(await until(pending), sent)

    def _begin(
        self, tool: str, arguments: Mapping[str, Any] | str, key: str, reason: str, tool_call_id: str
    ) -> tuple[str, _native.Pending[_native.Guard | tuple[str, bool]]]:
        sent = _text.utf8(arguments if isinstance(arguments, str) else _text.of_arguments(arguments)) or "{}"
        about = (key, _text.utf8(reason), _text.utf8(tool_call_id), _traceparent())
        return sent, self._client._native.begin(self._who, _text.utf8(tool), sent, about)

    def reserve(self, model: str, input_tokens: int, max_output_tokens: int | None = None) -> Reservation:
        """Asks to call a model within the budgets. `input_tokens` is an estimate on the high side."""
        return Reservation(wait(self._client._native.reserve(self._who, model, input_tokens, max_output_tokens)))

    async def areserve(self, model: str, input_tokens: int, max_output_tokens: int | None = None) -> Reservation:
        return Reservation(await until(self._client._native.reserve(self._who, model, input_tokens, max_output_tokens)))

    def delegate(
        self,
        actor: str,
        *,
        scopes: Iterable[str] | None = None,
        tools: Iterable[str] | None = None,
        tokens: int | None = None,
        percent: float | None = None,
    ) -> Conversation:
        """The same conversation for the sub-agent `actor`, with a token of at most 15 minutes.

        Args:
            actor: Its name.
            scopes: Those that it keeps. Default: all.
            tools: Names or globs of those that it keeps. Default: all.
            tokens: A budget of its own.
            percent: Or its share of what is left of the tightest budget.
        """
        return Conversation(self._client, wait(self._delegate(actor, scopes, tools, tokens, percent)), self.id)

    async def adelegate(
        self,
        actor: str,
        *,
        scopes: Iterable[str] | None = None,
        tools: Iterable[str] | None = None,
        tokens: int | None = None,
        percent: float | None = None,
    ) -> Conversation:
        return Conversation(self._client, await until(self._delegate(actor, scopes, tools, tokens, percent)), self.id)

    def _delegate(
        self,
        actor: str,
        scopes: Iterable[str] | None,
        tools: Iterable[str] | None,
        tokens: int | None,
        percent: float | None,
    ) -> _native.Pending[str]:
        if tokens is not None and percent is not None:
            raise ValueError("give `tokens` or `percent`, and not both")
        return self._client._native.delegate(self._who, actor, _names(scopes), _names(tools), tokens, percent)


def _names(names: Iterable[str] | None) -> list[str] | None:
    # Taken letter by letter, "web.*" would keep every tool.
    if isinstance(names, str):
        return names.split()
    return None if names is None else list(names)


def _begun(decided: _native.Guard | tuple[str, bool], sent: str) -> Guard | Repeat:
    return Repeat(*decided) if isinstance(decided, tuple) else Guard(decided, sent)


def _traceparent() -> str:
    """Of the current span, in a program that uses OpenTelemetry."""
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current_span is None or not (span := current_span().get_span_context()).is_valid:
        return ""
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
