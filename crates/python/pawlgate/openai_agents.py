"""For OpenAI Agents: `Agent(name=name, tools=guard(tools))`.

Tool guardrails, the framework's public hook, can neither change arguments nor see a failure or a cancellation. So this
replaces each tool's invoker, which takes a few private names; pyproject.toml holds the framework to tested versions.
"""

import copy
import json
from collections.abc import Iterable, Mapping
from typing import Any

from agents import FunctionTool, ItemHelpers, Tool, ToolOutputText
from agents.tool import _DEFAULT_FAILURE_HANDLED_ATTR, _FailureHandlingFunctionToolInvoker
from agents.tool_context import ToolContext

from . import _text
from ._conversation import current
from ._errors import Refused
from ._guard import Guard, Repeat

__all__ = ["guard"]


def guard(tools: Iterable[Tool], names: Mapping[str, str] | None = None) -> list[Tool]:
    """Guarded copies of function tools. `names` gives the policy's name of each tool whose own differs."""
    guarded: list[Tool] = []
    for tool in tools:
        if not isinstance(tool, FunctionTool):
            raise TypeError(
                f"`{getattr(tool, 'name', tool)}` is not a function tool, so it cannot be guarded; "
                "to use it unguarded, add it to the list that `guard` returns"
            )
        name, copied = tool.qualified_name, copy.copy(tool)
        # Twice would charge each call twice.
        if not isinstance(tool.on_invoke_tool, _Invoker):
            copied.on_invoke_tool = _Invoker(tool, (names or {}).get(name, name))
        guarded.append(copied)
    return guarded


class _Invoker(_FailureHandlingFunctionToolInvoker):
    """Only for an invoker of that class does the framework check the arguments that `needs_approval` is asked about."""

    def __init__(self, tool: FunctionTool, name: str) -> None:
        self._tool, self._name = tool, name
        inner: Any = tool.on_invoke_tool
        super().__init__(getattr(inner, "_invoke_tool_impl", inner), lambda *_: None)

    def __agents_bind_function_tool__(self, function_tool: FunctionTool) -> "_Invoker":
        return self

    async def __call__(self, ctx: ToolContext[Any], input: str) -> Any:
        try:
            begun = await current().abegin(self._name, input, tool_call_id=ctx.tool_call_id)
            if isinstance(begun, Repeat):
                return self._shown(ctx, begun.text)
            async with begun:
                return await self._run(begun, ctx, input)
        except Refused as refused:
            return self._shown(ctx, refused.sentence)

    async def _run(self, guard: Guard, ctx: ToolContext[Any], input: str) -> Any:
        if guard.changes:
            input, ctx._function_tool_arguments = json.dumps(guard.arguments), None
            ctx.tool_arguments = input
        output, is_error = await self._invoke(ctx, input)

        parts = ItemHelpers._convert_tool_output_as_structured(output) or []
        texts = [part["text"] for part in parts if part["type"] == "input_text"]
        text = "\n".join(texts) if parts else _text.of_result(output)
        cleaned = await guard.afinish(text, is_error=is_error)
        if cleaned == text:
            return output
        if len(texts) == len(parts):
            return self._shown(ctx, cleaned)
        items = zip(output if isinstance(output, list | tuple) else [output], parts, strict=True)
        return [ToolOutputText(text=cleaned), *(item for item, part in items if part["type"] != "input_text")]

    async def _invoke(self, ctx: ToolContext[Any], input: str) -> tuple[Any, bool]:
        """The output, and whether it stands for an exception: that must not satisfy `requires`."""
        invoke, failures = self._tool.on_invoke_tool, []
        if isinstance(invoke, _FailureHandlingFunctionToolInvoker):
            invoke, report = copy.copy(invoke), invoke._on_handled_error

            def note(tool: FunctionTool, error: Exception, input: str, ctx: ToolContext[Any]) -> None:
                failures.append(error)
                report(tool, error, input, ctx)

            invoke._on_handled_error = note
        return await invoke(ctx, input), bool(failures)

    def _shown(self, ctx: ToolContext[Any], text: str) -> str:
        # A sentence would not match the tool's output schema, and so end the run.
        if self._tool.output_json_schema is not None and not text.startswith("{"):
            setattr(ctx, _DEFAULT_FAILURE_HANDLED_ATTR, True)
        return text
