"""A real MCP server for the proxy's tests: mcp_server.py JOURNAL [PORT [json]]. What it does goes in the journal."""

import os
import sys
from pathlib import Path
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

server = MCPServer("test", log_level="CRITICAL")


def note(what):
    with Path(sys.argv[1]).open("a") as journal:
        journal.write(f"{what}\n")


@server.tool(structured_output=False)
def work(what: Annotated[str, Field(json_schema_extra={"x-mcp-header": "What"})]) -> str:
    note(what)
    return f"did {what}"


@server.tool()
def broken(what: str) -> str:
    note(what)
    raise ToolError("the disk is full")


@server.tool()
async def slow(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "half way")
    note("started")
    try:
        await anyio.sleep_forever()
    finally:
        note("cancelled")


class Name(BaseModel):
    name: str


@server.tool()
async def greet(ctx: Context) -> str:
    answer = await ctx.elicit("Who is it?", Name)
    return f"Hello, {answer.data.name}"


@server.tool(structured_output=False)
def settings() -> str:
    return " ".join(os.environ)


@server.resource("notes://today")
def notes() -> str:
    return "Nothing yet."


@server.prompt()
def review(code: str) -> str:
    return f"Review {code}"


if __name__ == "__main__":
    if len(sys.argv) > 2:
        server.run("streamable-http", port=int(sys.argv[2]), json_response="json" in sys.argv[3:])
    else:
        server.run()
