"""Prints what the official Python client sees. Usage: client.py URL TOKEN auto|legacy"""

import json
import sys

import anyio
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


async def main(url: str, token: str, mode: str) -> None:
    progress: list[int] = []

    async def on_progress(done: float, total: float | None, message: str | None) -> None:
        progress.append(int(done))

    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60)
    async with http, Client(streamable_http_client(url, http_client=http), mode=mode) as client:
        tools = await client.list_tools()
        paid = await client.call_tool("refund", {"amount": 5}, progress_callback=on_progress)
        old = await client.call_tool("old", {})
        refused = await client.call_tool("refund", {"amount": 500})
        review, rows = await client.call_tool("review", {}), await client.call_tool("rows", {})
    seen = {
        "review": review.structured_content["text"].splitlines()[1],
        "rows": rows.content[0].text[:19],
        "tools": [tool.name for tool in tools.tools],
        "old": old.content[0].text,
        "paid": paid.structured_content,
        "progress": progress,
        "is_error": refused.is_error,
        "sentence": refused.content[0].text,
        "code": refused.meta["pawlgate/refusal"]["code"],
    }
    print(json.dumps(seen))


anyio.run(main, *sys.argv[1:])
