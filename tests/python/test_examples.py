import os
import subprocess
import sys
from pathlib import Path

from enforcer import Enforcer, eventually

EXAMPLES = Path(__file__).parents[2] / "crates/python/examples"


def test_each_example_refuses_one_call_and_runs_the_approved_one(tmp_path):
    scripts = sorted(EXAMPLES.glob("*.py"))
    assert len(scripts) == 3
    with Enforcer(EXAMPLES / "policy.yaml", tmp_path) as enforcer:
        env = {**os.environ, "PAWLGATE_URL": enforcer.url, "PAWLGATE_TOKEN": enforcer.token}
        # Side by side, since most of their time goes into imports.
        runs = [subprocess.Popen([sys.executable, it], env=env, stdout=subprocess.PIPE, text=True) for it in scripts]
        approved = []

        def approve_until_all_end():
            for request in enforcer.requests():
                enforcer.command("approvals", "approve", request["id"])
                approved.append(request["tool"])
            return all(run.poll() is not None for run in runs)

        try:
            eventually(approve_until_all_end)
        finally:
            for run in runs:
                run.kill()

    for script, run in zip(scripts, runs, strict=True):
        lines = run.communicate()[0].splitlines()
        assert run.returncode == 0, script
        ran, refusal, result = lines
        assert ran == "ran: refund"
        assert "delete_account" in refusal
        assert result == "the model saw: Refunded 250.0 for order 1042."
    assert approved == ["refund"] * 3
