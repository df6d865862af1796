"""A server on the official SDK. With a port it serves /json/mcp and /sse/mcp, and else stdio."""

import asyncio
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer


def build():
    server, barrier = MCPServer("official", log_level="WARNING"), asyncio.Barrier(4)

    @server.tool()
    async def echo(message: str, ctx: Context) -> str:
        # In the modern era, the reply is a stream only if something comes before it.
        await ctx.session.send_progress_notification("echo", 1, related_request_id=ctx.request_id)
        return f"Echo: {message}"

    @server.tool()
    async def meet(message: str) -> str:
        """Answers once four calls are in flight."""
        await barrier.wait()
        return f"Echo: {message}"

    return server


async def serve(port):
    as_json, as_events = build(), build()
    apps = {
        "json": as_json.streamable_http_app(streamable_http_path="/json/mcp", json_response=True),
        "sse": as_events.streamable_http_app(streamable_http_path="/sse/mcp"),
    }

    async def app(scope, receive, send):
        await apps[scope["path"].split("/")[1]](scope, receive, send)

    options = {"lifespan": "off", "log_level": "warning", "timeout_graceful_shutdown": 1}
    config = uvicorn.Config(app, host="127.0.0.1", port=port, **options)
    async with as_json.session_manager.run(), as_events.session_manager.run():
        await uvicorn.Server(config).serve()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]))) if sys.argv[1:] else build().run()
