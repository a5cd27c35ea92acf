"""The two ways to wait for the native module's thread."""

import asyncio
import logging
from typing import TypeVar

from ._errors import Refused
from ._native import Pending

T = TypeVar("T")

_log = logging.getLogger("pawlgate")


def wait(pending: Pending[T]) -> T:
    """Blocks, without the GIL."""
    try:
        return pending.wait()
    except Refused as refused:
        # An adapter turns this into a sentence for the model, so nobody else would hear of an outage.
        if refused.detail:
            _log.warning("%s", refused.detail)
        raise


async def until(pending: Pending[T]) -> T:
    """Leaves the event loop free. If it is cancelled, a permit that comes all the same is reported as abandoned."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        if not ready.done():
            ready.set_result(None)

    try:
        if pending.notify(lambda: loop.call_soon_threadsafe(wake)):
            await ready
    except BaseException:
        pending.cancel()
        raise
    return wait(pending)
