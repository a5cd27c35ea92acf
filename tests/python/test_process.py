"""Cancellation, threads, forks and exit."""

import asyncio
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pawlgate
from enforcer import DEADLINE

lookup = pawlgate.tool("lookup")(lambda value: value)


@pawlgate.tool("lookup")
async def alookup(value):
    return value


def test_a_cancelled_tool_has_an_unknown_outcome(conversation, enforcer):
    @pawlgate.tool
    async def mail():
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    with conversation, pytest.raises(asyncio.CancelledError):
        asyncio.run(mail())
    assert enforcer.records(conversation.id)[0]["outcome"]["status"] == "unknown"


def test_a_call_cancelled_while_it_waits_never_runs(conversation, enforcer):
    ran = []

    @pawlgate.tool
    async def refund():
        ran.append(1)

    async def main():
        waiting = asyncio.create_task(refund())
        request = await asyncio.to_thread(enforcer.pending, conversation.id)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        await asyncio.to_thread(enforcer.command, "approvals", "approve", request["id"])
        await alookup("after")

    with conversation:
        asyncio.run(main())
    assert not ran


def test_other_threads_run_while_one_waits(conversation, enforcer):
    def wait_for_a_person():
        with conversation:
            return pawlgate.tool("refund")(lambda: "refunded")()

    # With the GIL held, this thread could not approve.
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(wait_for_a_person)
        enforcer.command("approvals", "approve", enforcer.pending(conversation.id)["id"])
        assert waiting.result(DEADLINE) == "refunded"


def test_threads_and_their_event_loops_share_a_client(conversation):
    together = threading.Barrier(8, timeout=DEADLINE)

    async def several(thread):
        return await asyncio.gather(*(alookup(f"{thread}.{call}") for call in range(20)))

    def work(thread):
        with conversation:
            pawlgate.tool("lookup")(together.wait)()
            return asyncio.run(several(thread))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[f"{thread}.{call}" for call in range(20)] for thread in range(8)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_makes_its_own_calls_and_leaves_the_parents_alone(conversation, enforcer):
    def child():
        assert lookup("sync") == "sync"
        assert asyncio.run(alookup("async")) == "async"
        with pytest.raises(RuntimeError, match="another process"):
            guard.finish("from the child")

    with conversation, conversation.begin("mail", {}) as guard:
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(DEADLINE)
        assert process.exitcode == 0
        assert guard.finish("sent") == "sent"
        assert lookup("parent") == "parent"
    assert [it["outcome"]["status"] for it in enforcer.records(conversation.id, 4)] == ["ok"] * 4


def program(enforcer, conversation, call):
    text = f"""
import pawlgate, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
client = pawlgate.Client(sys.argv[1], patience={DEADLINE})
with client.conversation(*sys.argv[2:]):
    {call}
"""
    return subprocess.Popen([sys.executable, "-c", text, enforcer.url, conversation.token, conversation.id])


def test_a_program_that_exits_within_a_tool_reports_it(conversation, enforcer):
    assert program(enforcer, conversation, "pawlgate.tool('mail')(lambda: sys.exit(3))()").wait(DEADLINE) == 3
    assert enforcer.records(conversation.id)[0]["outcome"]["status"] == "unknown"


def test_ctrl_c_ends_a_wait_for_approval(conversation, enforcer):
    waiting = program(enforcer, conversation, "pawlgate.tool('refund')(lambda: sys.exit(3))()")
    try:
        enforcer.pending(conversation.id)
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait(DEADLINE) == -signal.SIGINT
    finally:
        waiting.kill()
