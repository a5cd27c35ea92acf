#!/usr/bin/env python3
"""Measures what a guarded call from Python costs over an unguarded one. It needs the `pawlgate` package."""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pawlgate

POLICY = """
tools:
  order.note: {effect: write, returns: trusted, targets: [order_id], params: {order_id: {type: integer}}}
rules:
  - allow: {}
  - deny: {tools: [order.note], when: args.order_id < 0}
limits:
  each-user: {per: [user], calls: 100000000, window: 1h}
"""
TEXT = "The parcel was left with a neighbour. " * 5
WARM_UP = 200


def note(order_id, text):
    return text


async def anote(order_id, text):
    return text


async def measure(function, calls):
    """The microseconds of each call, sorted. One call is made at a time, and a refusal ends the run."""
    times = []
    for order_id in range(WARM_UP + calls):
        began = time.perf_counter_ns()
        result = function(order_id, TEXT)
        if not isinstance(result, str):
            await result
        times.append((time.perf_counter_ns() - began) / 1000)
    return sorted(times[WARM_UP:])


@contextlib.contextmanager
def started(binary):
    """The URL of a `pawlgate run` on loopback, and a token for it."""
    with tempfile.TemporaryDirectory() as folder:
        policy, data = Path(folder, "policy.yaml"), ["--data", Path(folder, "data")]
        policy.write_text(POLICY)
        listen = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
        command = [binary, "run", policy, *data, *listen, "--json", "--log", "error"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                url = json.loads(process.stdout.readline())["enforcer"]
                token = subprocess.check_output(
                    [binary, "token", "--user", "ann", "--tenant", "acme", *data], text=True
                )
                yield url, token.strip()
            finally:
                process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "enforcer",
        help="the `pawlgate` binary to start, or the URL of an enforcer that allows the tool `order.note`, "
        "with a token in PAWLGATE_TOKEN",
    )
    parser.add_argument("--calls", type=int, default=5000, help="for each row (default: %(default)s)")
    options = parser.parse_args()
    if options.calls < 1:
        parser.error("--calls is 1 or more")

    running = contextlib.nullcontext((options.enforcer, os.environ.get("PAWLGATE_TOKEN", "")))
    with running if "://" in options.enforcer else started(options.enforcer) as (url, token):
        client = pawlgate.Client(url)
        print("| Tool  | Added p50 µs | Added p99 µs |\n|-------|--------------|--------------|")
        for name, function in [("sync", note), ("async", anote)]:
            bare = asyncio.run(measure(function, options.calls))
            with client.conversation(token, uuid.uuid4().hex):
                guarded = asyncio.run(measure(pawlgate.tool("order.note")(function), options.calls))
            p50, p99 = (guarded[at] - bare[at] for at in (options.calls // 2, options.calls * 99 // 100))
            print(f"| {name:5} | {p50:<12.0f} | {p99:<12.0f} |")


if __name__ == "__main__":
    main()
