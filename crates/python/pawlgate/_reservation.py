from __future__ import annotations

from typing import final

from . import _native
from ._pending import until, wait


@final
class Reservation:
    """Tokens set aside for one request to a model. If its `with` block ends before `settle`, all stay charged."""

    def __init__(self, native: _native.Reservation) -> None:
        self._native = native

    @property
    def model(self) -> str:
        """The one to call, which is another if a budget has downgraded it."""
        return self._native.model

    @property
    def max_output_tokens(self) -> int:
        """The cap to send with the request."""
        return self._native.max_output_tokens

    def settle(self, *, input: int = 0, cached_input: int = 0, output: int = 0, failed: bool = False) -> int:
        """Reports what the model used, and whether its provider failed. Returns the weighted tokens charged.

        `input` is without `cached_input`, and `output` is with any reasoning.
        """
        return wait(self._native.settle(input, cached_input, output, failed))

    async def asettle(self, *, input: int = 0, cached_input: int = 0, output: int = 0, failed: bool = False) -> int:
        return await until(self._native.settle(input, cached_input, output, failed))

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *_: object) -> None:
        self._native.abandon()

    async def __aenter__(self) -> Reservation:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._native.abandon()
