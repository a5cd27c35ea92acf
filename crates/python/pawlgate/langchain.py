"""For LangChain: `create_agent(model, tools, middleware=[Pawlgate()])`."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.types import Command

from . import _text
from ._conversation import current
from ._errors import Refused
from ._guard import Guard, Repeat

__all__ = ["Pawlgate"]

_Result = ToolMessage | Command[Any]
_MEDIA = frozenset({"image", "image_url", "audio", "input_audio", "video", "file"})


class Pawlgate(AgentMiddleware[Any, Any, Any]):
    """Guards every tool of the agent. List it last, so that it sees each call as the tool gets it, retries too."""

    def __init__(self, names: Mapping[str, str] | None = None) -> None:
        """`names` gives the policy's name of each tool whose own differs."""
        super().__init__()
        self._names = dict(names or {})

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Result]) -> _Result:
        call = request.tool_call
        try:
            begun = current().begin(self._name(request), call["args"], tool_call_id=call["id"] or "")
        except Refused as refused:
            return _message(request, refused.sentence, is_error=True)
        if isinstance(begun, Repeat):
            return _message(request, begun.text, begun.is_error)
        with begun:
            result = handler(_permitted(request, begun))
            answer = _Answer(request, result)
            try:
                answer.show(begun.finish(answer.text, is_error=answer.is_error))
            except Refused as refused:
                answer.withhold(refused)
            return result

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Result]]
    ) -> _Result:
        call = request.tool_call
        try:
            begun = await current().abegin(self._name(request), call["args"], tool_call_id=call["id"] or "")
        except Refused as refused:
            return _message(request, refused.sentence, is_error=True)
        if isinstance(begun, Repeat):
            return _message(request, begun.text, begun.is_error)
        async with begun:
            result = await handler(_permitted(request, begun))
            answer = _Answer(request, result)
            try:
                answer.show(await begun.afinish(answer.text, is_error=answer.is_error))
            except Refused as refused:
                answer.withhold(refused)
            return result

    def _name(self, request: ToolCallRequest) -> str:
        return self._names.get(request.tool_call["name"], request.tool_call["name"])


def _message(request: ToolCallRequest, text: str, is_error: bool) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error" if is_error else "success")


def _permitted(request: ToolCallRequest, guard: Guard) -> ToolCallRequest:
    call = request.tool_call.copy()
    call["args"] = {**call["args"], **guard.changes}
    return request.override(tool_call=call)


class _Answer:
    """The message that answers a call. It is changed in place, so that a `Command` around it keeps its effects."""

    def __init__(self, request: ToolCallRequest, result: object) -> None:
        self._message = _find(result, request.tool_call["id"]) or _message(request, "", is_error=False)
        content = self._message.content
        blocks = [content] if isinstance(content, str) else content
        self._media = [block for block in blocks if _is_media(block)]
        self.text = "\n".join(_text_of(block) for block in blocks if not _is_media(block))
        self.is_error = self._message.status == "error"

    def show(self, cleaned: str) -> None:
        if cleaned != self.text:
            self._message.content = [{"type": "text", "text": cleaned}, *self._media] if self._media else cleaned

    def withhold(self, refused: Refused) -> None:
        self._message.content, self._message.status = refused.sentence, "error"


def _find(result: object, tool_call_id: str | None) -> ToolMessage | None:
    match result:
        case ToolMessage():
            return result if result.tool_call_id == tool_call_id else None
        case Command():
            return _find(result.update, tool_call_id)
        case list() | tuple():
            return next(filter(None, (_find(item, tool_call_id) for item in result)), None)
        case dict():
            return _find(result.get("messages"), tool_call_id)
    return _find(messages, tool_call_id) if (messages := getattr(result, "messages", None)) else None


def _is_media(block: str | dict[str, Any]) -> bool:
    return isinstance(block, dict) and block.get("type") in _MEDIA


def _text_of(block: str | dict[str, Any]) -> str:
    return _text.of_result(
        block.get("text", block) if isinstance(block, dict) and block.get("type") == "text" else block
    )
