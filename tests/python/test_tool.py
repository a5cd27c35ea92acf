"""The decorator, around a sync and an async function alike."""

import asyncio
import dataclasses
import datetime
import decimal
import functools
import inspect
import json
import pickle
import uuid
from pathlib import Path

import pytest
from opentelemetry import trace

import pawlgate
from enforcer import Enforcer


@pytest.fixture(params=["sync", "async"])
def guarded(request):
    """Decorates a plain function, or an async copy of it, and returns a plain function either way."""

    def decorate(name, function, **options):
        if request.param == "sync":
            return pawlgate.tool(name, **options)(function)

        @pawlgate.tool(name, **options)
        @functools.wraps(function)
        async def copy(*args, **kwargs):
            return function(*args, **kwargs)

        return lambda *args, **kwargs: asyncio.run(copy(*args, **kwargs))

    return decorate


def test_arguments_are_sent_by_name(guarded, conversation, enforcer):
    @dataclasses.dataclass
    class Line:
        price: decimal.Decimal
        day: datetime.date

    def lookup(db, first, /, second, *more, unused=0, **rest):
        return [first, rest["path"].name]

    line = Line(decimal.Decimal("1.5"), datetime.date(2030, 1, 2))
    with conversation:
        result = guarded("lookup", lookup, ignore=["db"])(object(), "é", line, 3, path=Path("/a/b"), tags={"y", "x"})
    assert result == '["é", "b"]'
    assert enforcer.records(conversation.id)[0]["arguments"] == {
        "first": "é",
        "second": {"price": 1.5, "day": "2030-01-02"},
        "more": [3],
        "path": "/a/b",
        "tags": ["x", "y"],
    }


def test_a_forbidden_call_does_not_run(guarded, conversation):
    ran = []
    with conversation, pytest.raises(pawlgate.Refused) as raised:
        guarded("forbidden", lambda: ran.append(1))()
    refusal = pickle.loads(pickle.dumps(raised.value))
    assert (refusal.code, refusal.rule, refusal.retryable) == ("not_allowed", "never", False)
    assert str(refusal) == refusal.sentence
    assert not ran


def test_a_person_approves_or_denies(guarded, conversation, enforcer):
    ran = []
    refund = guarded("refund", lambda amount: ran.append(amount))
    with conversation:
        with enforcer.deciding(conversation.id, "deny", ran), pytest.raises(pawlgate.Refused) as raised:
            refund(900)
        with enforcer.deciding(conversation.id, "approve", ran):
            refund(9)
    assert raised.value.code == "approval_denied"
    assert ran == [9]


def test_the_result_is_cleaned(guarded, conversation):
    with conversation:
        customer = json.loads(guarded("customer", lambda: {"name": "Bo", "ssn": "078-05-1120"})())
        assert customer["name"] == "Bo" and "1120" not in customer["ssn"]
        assert guarded("lookup", lambda: "half \ud83d")() == "half \\ud83d"


def test_an_error_is_cleaned_and_is_no_success(guarded, conversation):
    def lookup():
        raise KeyError("EMP-123456")

    with conversation:
        with pytest.raises(pawlgate.ToolError, match="KeyError") as raised:
            guarded("lookup", lookup)()
        with pytest.raises(pawlgate.Refused, match="lookup"):
            guarded("ship", lambda: None)()
    assert "123456" not in str(raised.value)
    assert isinstance(raised.value.__cause__, KeyError)


def test_the_policy_sets_arguments(guarded, conversation):
    with conversation:
        assert guarded("mine", lambda value: value)("bob") == "ann"
        assert guarded("mine", lambda value, other: value + other)(other="!") == "ann!"
        assert guarded("mine", lambda **rest: rest)() == '{"value": "ann"}'
        with pytest.raises(pawlgate.ToolError, match="value"):
            guarded("mine", lambda: "everybody's")()


def test_a_repeat_gets_the_first_answer(guarded, conversation):
    keys = []
    charge = guarded("charge", lambda value: keys.append(pawlgate.current_guard().idempotency_key) or "charged")
    with conversation:
        assert [charge(conversation.id), charge(conversation.id)] == ["charged", "charged"]
    assert len(keys) == 1 and keys[0]
    assert pawlgate.current_guard() is None


def test_nothing_runs_without_an_enforcer(guarded, dead_url, caplog):
    ran = []
    with pawlgate.Client(dead_url, patience=0).conversation(""), pytest.raises(pawlgate.Refused) as raised:
        guarded("lookup", lambda: ran.append(1))()
    assert (raised.value.code, raised.value.retryable) == ("unavailable", True)
    assert dead_url in caplog.text and dead_url not in str(raised.value)
    assert not ran


def test_a_result_that_no_enforcer_takes_is_withheld(policy, tmp_path):
    with Enforcer(policy, tmp_path) as enforcer:
        lookup = pawlgate.tool("lookup")(lambda: enforcer.kill() or "unchecked")
        with pawlgate.Client(enforcer.url).conversation(enforcer.token), pytest.raises(pawlgate.Refused) as raised:
            lookup()
    assert raised.value.code == "outcome_unknown"


def test_nothing_runs_for_nobody(guarded, client):
    ran = []
    lookup = guarded("lookup", lambda: ran.append(1))
    with pytest.raises(pawlgate.NoConversation):
        lookup()
    with client.conversation("not-a-token"), pytest.raises(pawlgate.Unauthenticated):
        lookup()
    assert not ran


def test_a_method_is_guarded_under_its_own_name(conversation):
    class Shop:
        @pawlgate.tool
        def lookup(self, order: int) -> int:
            """Finds an order."""
            return order

    with conversation:
        assert Shop().lookup(7) == "7"
    assert (Shop.lookup.__doc__, str(inspect.signature(Shop().lookup))) == ("Finds an order.", "(order: int) -> str")


def test_what_cannot_be_checked_is_an_error(conversation):
    with pytest.raises(TypeError, match="generator"):
        pawlgate.tool("lookup")(lambda: (yield))
    with pytest.raises(TypeError, match="the parameters are: db"):
        pawlgate.tool("lookup", ignore=["bd"])(lambda db: None)
    with conversation:
        with pytest.raises(TypeError, match="ignore="):
            pawlgate.tool("lookup")(lambda db: None)(object())
        with pytest.raises(TypeError, match="given twice"):
            pawlgate.tool("lookup")(lambda to, /, **rest: None)("eve", to="bob")
        with pytest.raises(pawlgate.ToolError, match="async def"):
            pawlgate.tool("lookup")(lambda: asyncio.sleep(0))()


def test_a_call_joins_the_current_trace(conversation, enforcer):
    span = trace.SpanContext(uuid.uuid4().int, 1, is_remote=False)
    with conversation, trace.use_span(trace.NonRecordingSpan(span)):
        pawlgate.tool("lookup")(lambda: None)()
    assert enforcer.records(conversation.id)[0]["trace"] == f"{span.trace_id:032x}"
