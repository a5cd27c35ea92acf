"""A real `pawlgate run`, on ports that the system chooses."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

# In seconds. Only a failing test waits so long.
DEADLINE = 120


def eventually(find):
    """The first true value that `find` returns."""
    end = time.monotonic() + DEADLINE
    while not (found := find()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return found


class Enforcer:
    def __init__(self, policy: Path, data: Path):
        self._binary, self._data = os.environ["PAWLGATE_BINARY"], data
        listen = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
        command = [self._binary, "run", policy, "--data", data, "--json", "--log", "error", *listen]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE)

    def __enter__(self):
        try:
            self.url = json.loads(self._process.stdout.readline())["enforcer"]
            self.token = self.token_of("ann")
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()

    def command(self, *words):
        command = [self._binary, *words, "--data", self._data]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=DEADLINE).stdout

    def token_of(self, user):
        return self.command("token", "--user", user, "--tenant", "acme").strip()

    def records(self, conversation, ended=1):
        """The conversation's calls that were allowed, once so many of them have an outcome."""

        def find():
            lines = self.command("audit", "export", "--conversation", conversation, "--verdict", "allow").splitlines()
            records = [record for record in map(json.loads, lines) if record.get("outcome")]
            return len(records) >= ended and records

        return eventually(find)

    def pending(self, conversation):
        """The conversation's request for approval, once it is filed."""
        return eventually(lambda: [it for it in self.requests() if it["conversation"] == conversation])[0]

    def requests(self):
        return json.loads(self.command("approvals", "list", "--json"))

    @contextmanager
    def deciding(self, conversation, decision, ran):
        """Has a person `approve` or `deny` the block's waiting call, which must not be in `ran` by then."""

        def decide():
            request, early = self.pending(conversation), list(ran)
            self.command("approvals", decision, request["id"])
            assert not early

        with ThreadPoolExecutor(1) as pool:
            decided = pool.submit(decide)
            yield
            decided.result()
