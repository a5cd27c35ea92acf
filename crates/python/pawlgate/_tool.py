"""The decorator."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, ParamSpec, Protocol, overload

from . import _text
from ._conversation import current
from ._errors import ToolError
from ._guard import Repeat

P = ParamSpec("P")


class Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, object]], /
    ) -> Callable[P, Coroutine[Any, Any, str]]: ...
    @overload
    def __call__(self, function: Callable[P, object], /) -> Callable[P, str]: ...


@overload
def tool(  # type: ignore[overload-overlap]
    function: Callable[P, Coroutine[Any, Any, object]], /
) -> Callable[P, Coroutine[Any, Any, str]]: ...
@overload
def tool(function: Callable[P, object], /) -> Callable[P, str]: ...
@overload
def tool(name: str | None = None, /, *, ignore: Iterable[str] = ()) -> Decorator: ...
def tool(name: Any = None, /, *, ignore: Iterable[str] = ()) -> Any:
    """Lets a function, sync or async, run only when the policy allows the call in the current conversation.

    It then returns text: its result, as JSON unless that is a string, after the policy has cleaned it. It raises
    `Refused` if it may not run or its result is withheld, and `ToolError` if it fails.

    Args:
        name: Its name in the policy. Default: the function's.
        ignore: Parameters that do not come from the model, such as a connection. A leading `self` or `cls` is one.
    """
    if callable(name):
        return _guard(name, None, ignore)
    return lambda function: _guard(function, name, ignore)


def _guard(function: Callable[..., Any], name: str | None, ignore: Iterable[str]) -> Callable[..., Any]:
    name = name or function.__name__
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"`{name}` is a generator, but a result is checked whole; return a list")
    parameters = _Parameters(function, ignore)

    def guarded(*args: Any, **kwargs: Any) -> str:
        bound = parameters.signature.bind_partial(*args, **kwargs)
        begun = current().begin(name, parameters.by_name(bound))
        if isinstance(begun, Repeat):
            return _repeated(begun)
        with begun:
            try:
                result = parameters.call(bound, begun.changes)
                if inspect.iscoroutine(result):
                    result.close()
                    raise TypeError(f"`{name}` returned a coroutine; declare it with `async def`")
            except Exception as error:
                raise ToolError(begun.finish(_text.of_error(error), is_error=True)) from error
            return begun.finish(result)

    async def aguarded(*args: Any, **kwargs: Any) -> str:
        bound = parameters.signature.bind_partial(*args, **kwargs)
        begun = await current().abegin(name, parameters.by_name(bound))
        if isinstance(begun, Repeat):
            return _repeated(begun)
        async with begun:
            try:
                result = await parameters.call(bound, begun.changes)
            except Exception as error:
                raise ToolError(await begun.afinish(_text.of_error(error), is_error=True)) from error
            return await begun.afinish(result)

    wrapper: Any = functools.wraps(function)(aguarded if inspect.iscoroutinefunction(function) else guarded)
    # A framework may hold the result to the declared type.
    wrapper.__signature__ = parameters.signature.replace(return_annotation=str)
    wrapper.__annotations__ = {**getattr(function, "__annotations__", {}), "return": str}
    return wrapper  # type: ignore[no-any-return]


def _repeated(repeat: Repeat) -> str:
    if repeat.is_error:
        raise ToolError(repeat.text)
    return repeat.text


class _Parameters:
    """Between a function's parameters and the one object of named arguments that a policy sees."""

    def __init__(self, function: Callable[..., Any], ignore: Iterable[str]) -> None:
        self.signature = inspect.signature(function)
        self._function = function
        declared = self.signature.parameters
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        if unknown := sorted(self._ignored - declared.keys()):
            raise TypeError(f"`ignore` names `{unknown[0]}`, but the parameters are: {', '.join(declared)}")
        self._ignored |= {"self", "cls"} & set(list(declared)[:1])
        self._rest = next((name for name, it in declared.items() if it.kind is it.VAR_KEYWORD), "")

    def by_name(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        named = {name: value for name, value in bound.arguments.items() if name not in self._ignored}
        rest = named.pop(self._rest, {})
        if twice := named.keys() & rest.keys():
            raise TypeError(f"`{min(twice)}` is given twice, and the policy could see only one")
        return {**named, **rest}

    def call(self, bound: inspect.BoundArguments, changes: dict[str, Any]) -> Any:
        rest = {}
        for name, value in changes.items():
            if name in self.signature.parameters and name != self._rest:
                bound.arguments[name] = value
            else:
                # Without `**kwargs` the call then fails, sooner than run without what the policy sets.
                rest[name] = value
        return self._function(*bound.args, **{**bound.kwargs, **rest})
