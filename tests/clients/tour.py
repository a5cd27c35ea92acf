"""Prints what the official Python client gets for each step. Usage: tour.py auto|legacy STEPS TARGET

STEPS is a JSON list of [method, params]. TARGET is JSON too: {url, token}, or {command, args}.
"""

import json
import sys

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client


async def sample(context, params):
    text = types.TextContent(type="text", text="sampled")
    return types.CreateMessageResult(role="assistant", model="m", content=text)


async def elicit(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ann"})


async def main(mode, steps, target):
    steps, target, seen = json.loads(steps), json.loads(target), []
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {target.get('token')}"}, timeout=120)
    if "url" in target:
        transport = streamable_http_client(target["url"], http_client=http)
    else:
        transport = stdio_client(StdioServerParameters(**target))

    async def on_progress(done, total, message):
        seen.append(done)

    async with http, Client(transport, mode=mode, sampling_callback=sample, elicitation_callback=elicit) as client:
        methods = {
            "listTools": client.list_tools,
            "listPrompts": client.list_prompts,
            "listResources": client.list_resources,
            "listResourceTemplates": client.list_resource_templates,
            "callTool": lambda name, arguments: client.call_tool(name, arguments, progress_callback=on_progress),
            "getPrompt": client.get_prompt,
            "readResource": client.read_resource,
            "complete": lambda ref, argument: client.complete(types.PromptReference(**ref), argument),
        }
        for method, params in steps:
            result = await methods[method](**params)
            seen.append(result.model_dump(mode="json", by_alias=True, exclude_unset=True))
    print(json.dumps(seen))


anyio.run(main, *sys.argv[1:])
