"""For Pydantic AI: `Agent(model, tools=tools, capabilities=[Pawlgate()])`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ModelRetry, RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapToolExecuteHandler
from pydantic_ai.exceptions import ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.messages import TextContent, ToolCallPart, ToolReturn, ToolReturnPart, is_multi_modal_content

from ._conversation import current
from ._errors import Refused
from ._guard import Guard, Repeat

__all__ = ["Pawlgate"]


@dataclass
class Pawlgate(AbstractCapability[Any]):
    """Guards every tool of the agent, except its output tools."""

    #: The policy's name of each tool whose own differs.
    names: Mapping[str, str] = field(default_factory=dict)

    def get_ordering(self) -> CapabilityOrdering:
        # So that each retry by another capability is a call of its own.
        return CapabilityOrdering(position="innermost")

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        name = self.names.get(call.tool_name, call.tool_name)
        try:
            begun = await current().abegin(name, call.args or {}, tool_call_id=call.tool_call_id)
            if isinstance(begun, Repeat):
                if begun.is_error:
                    raise ToolFailed(begun.text)
                return begun.text
            async with begun:
                return await _run(begun, handler, {**args, **begun.changes})
        except Refused as refused:
            # `ModelRetry` would tell the model to try again, and end the run once it has.
            raise ToolFailed(refused.sentence) from refused


async def _run(guard: Guard, handler: WrapToolExecuteHandler, args: dict[str, Any]) -> Any:
    # These exceptions carry text that the model is shown.
    try:
        result = await handler(args)
    except (ModelRetry, ToolFailed) as error:
        error.message = await guard.afinish(error.message, is_error=True)
        error.args = (error.message,)
        raise
    except ValidationError as error:
        raise ModelRetry(await guard.afinish(str(error), is_error=True)) from error
    except ToolRetryError as error:
        content = await _clean(guard, error.tool_retry.content, is_error=True)
        raise ToolRetryError(replace(error.tool_retry, content=content)) from error.__cause__
    except ToolFailedError as error:
        content = await _clean(guard, error.tool_failed.content, is_error=True)
        raise ToolFailedError(replace(error.tool_failed, content=content)) from error.__cause__

    if not isinstance(result, ToolReturn):
        return await _clean(guard, result)
    if not result.content:
        return replace(result, return_value=await _clean(guard, result.return_value))
    # An enforcer takes one text for a call, so what is sent beside the result is cleaned with it.
    beside = [result.content] if isinstance(result.content, str) else result.content
    value = result.return_value
    items = [*(value if _has_media(value) else [value]), *(_unwrapped(item) for item in beside)]  # type: ignore[misc]
    cleaned = await _clean(guard, items, is_one_value=False)
    return result if cleaned is items else replace(result, return_value=cleaned, content=None)


async def _clean(guard: Guard, value: Any, *, is_error: bool = False, is_one_value: bool = True) -> Any:
    """`value` itself if its text passes unchanged, and otherwise the cleaned text, with the pictures and files."""
    items = [value] if is_one_value and not _has_media(value) else value
    media = [item for item in items if is_multi_modal_content(item)]
    text = "\n".join(_as_shown(item) for item in items if not is_multi_modal_content(item))
    cleaned = await guard.afinish(text, is_error=is_error)
    if cleaned == text:
        return value
    return [cleaned, *media] if media else cleaned


def _has_media(value: object) -> bool:
    return isinstance(value, list | tuple) and any(map(is_multi_modal_content, value))


def _unwrapped(item: object) -> object:
    return item.content if isinstance(item, TextContent) else item


def _as_shown(value: Any) -> str:
    return value if isinstance(value, str) else ToolReturnPart("", value, "").model_response_str()
