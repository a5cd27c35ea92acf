"""An MCP server on the official SDK. Usage: server.py PORT"""

import sys

import anyio
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("shop", log_level="WARNING")


@server.tool()
async def refund(amount: int, context: Context) -> dict[str, int]:
    await context.report_progress(1, 2)
    print(f"refunded {amount}", flush=True)
    return {"paid": amount}


@server.tool()
def wipe() -> str:
    return "gone"


anyio.run(lambda: server.run_streamable_http_async(host="127.0.0.1", port=int(sys.argv[1])))
