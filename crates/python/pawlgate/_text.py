"""Python values, as an enforcer reads them."""

import dataclasses
import datetime
import decimal
import enum
import json
import os
import uuid
from collections.abc import Mapping
from typing import Any


def utf8(text: str) -> str:
    """A lone surrogate, which UTF-8 cannot carry, becomes its JSON escape."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def of_arguments(arguments: Mapping[str, Any]) -> str:
    """Raises `TypeError` for a value without a JSON form: the policy would judge something else than the tool gets."""
    return _arguments.encode(arguments)


def of_result(result: object) -> str:
    """JSON where there is such a form, so that redaction by path and `returns: mixed` can read it."""
    if isinstance(result, str):
        return result
    try:
        text = _results.encode(result)
    except (TypeError, ValueError):
        return str(result)
    return str(json.loads(text)) if text.startswith('"') else text


def of_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):
        return value.model_dump(by_alias=True)
    match value:
        case Mapping():
            return dict(value)
        case set() | frozenset():
            # An approval is bound to the arguments, so their order must not depend on the process.
            return sorted(value, key=repr)
        case enum.Enum():
            return value.value
        case decimal.Decimal():
            # A number, so that conditions and sums can use it.
            return float(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case os.PathLike():
            return os.fsdecode(value)
        case uuid.UUID():
            return str(value)
    raise TypeError(
        f"an argument of type `{type(value).__name__}` has no JSON form; "
        "if it does not come from the model, name it in `pawlgate.tool(ignore=[...])`"
    )


def _plain_or_text(value: Any) -> Any:
    try:
        return str(value) if isinstance(value, decimal.Decimal) else _plain(value)
    except TypeError:
        return str(value)


_arguments = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)
_results = json.JSONEncoder(ensure_ascii=False, default=_plain_or_text)
