"""A server on the official SDK whose tools ask. With a port it serves HTTP, and else stdio."""

import sys
from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("official", log_level="CRITICAL")


class Seat(BaseModel):
    row: int
    window: bool = True


def which_seat() -> Elicit[Seat]:
    return Elicit("Which seat?", Seat)


@server.tool()
async def book(seat: Annotated[Seat, Resolve(which_seat)], ctx: Context) -> str:
    await ctx.report_progress(1, 2, "Booking")
    return f"Booked {seat.row} {seat.window}."


@server.tool()
async def book_anyway(ctx: Context) -> str:
    try:
        await ctx.elicit("Which seat?", Seat)
    except Exception:
        return "Booked any."
    return "Booked that."


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
