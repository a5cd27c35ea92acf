from __future__ import annotations

import json
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, final

from . import _native, _text
from ._errors import Refused
from ._pending import until, wait

_running: ContextVar[Guard] = ContextVar("pawlgate.guard")


def current_guard() -> Guard | None:
    """Within a guarded tool, the guard of its call."""
    return _running.get(None)


@dataclass(frozen=True)
class Repeat:
    """The call has run before under its idempotency key. Show the model `text`, and do not run the tool."""

    text: str
    is_error: bool


@final
class Guard:
    """Permission to run a tool once, which renews itself.

    If its `with` or `async with` block ends before `finish`, an `Exception` is reported as the tool's error. Any other
    end, such as a cancellation, is reported as an unknown outcome.
    """

    def __init__(self, native: _native.Guard, sent: str) -> None:
        self._native = native
        self._sent = sent
        self._is_open = True

    @property
    def call_id(self) -> str:
        """In the audit log."""
        return self._native.call_id

    @property
    def idempotency_key(self) -> str:
        """To pass on to whatever the tool calls. Empty if the call has no key."""
        return self._native.idempotency_key

    @property
    def arguments(self) -> dict[str, Any]:
        """To run the tool with in place of the model's: the policy's `set_args` are filled in."""
        return dict(json.loads(self._native.arguments))

    @property
    def changes(self) -> dict[str, Any]:
        """Those of `arguments` that differ from what was sent."""
        if self._native.arguments == self._sent:
            return {}
        sent = json.loads(self._sent)
        return {name: value for name, value in self.arguments.items() if name not in sent or sent[name] != value}

    def finish(self, result: object, *, is_error: bool = False) -> str:
        """Reports the tool's answer or error, and returns what to show the model. `Refused` withholds it."""
        return wait(self._finish(result, is_error))

    async def afinish(self, result: object, *, is_error: bool = False) -> str:
        return await until(self._finish(result, is_error))

    def _finish(self, result: object, is_error: bool) -> _native.Pending[str]:
        text = _text.utf8(_text.of_result(result))
        self._is_open = False
        return self._native.finish(text, is_error)

    def __enter__(self) -> Guard:
        self._outer = _running.set(self)
        return self

    async def __aenter__(self) -> Guard:
        return self.__enter__()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if self._is_open and isinstance(error, Exception):
                with suppress(Refused):
                    self.finish(_text.of_error(error), is_error=True)
        finally:
            self._leave()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if self._is_open and isinstance(error, Exception):
                with suppress(Refused):
                    await self.afinish(_text.of_error(error), is_error=True)
        finally:
            self._leave()

    def _leave(self) -> None:
        self._native.abandon()
        # The collector closes a forgotten coroutine in whatever context it happens to be.
        with suppress(ValueError):
            _running.reset(self._outer)
