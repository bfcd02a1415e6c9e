"""Runs an MCP server, from its first message to the deletion of what it made."""

import asyncio
import logging
import signal
import sys
from typing import Any

from mcp.server import Server
from mcp.server.stdio import stdio_server

from space.client.signals import to_handle
from space.mcp import http
from space.mcp.config import ServerConfig
from space.mcp.server import create_server
from space.mcp.workspace import Workspace
from space.tasks import Tasks

MAX_STDIO_IMAGE_BYTES = 3_750_000
"""Models' APIs commonly take 5 MB of base64."""

_CANCEL_TIMEOUT_S = 5

logger = logging.getLogger(__name__)


async def serve(config: ServerConfig, endpoint: http.HttpEndpoint | None) -> signal.Signals | None:
    """Serves until the input ends or a signal arrives, and returns that signal.

    After a signal the transport is left running, and the caller must end the process: a thread that
    reads standard input cannot be cancelled.
    """
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    for number in to_handle("SIGINT", "SIGTERM", "SIGHUP"):
        if sys.platform == "win32":  # Its event loop takes no handlers.
            signal.signal(
                number, lambda got, _: loop.call_soon_threadsafe(signals.put_nowait, signal.Signals(got))
            )
        else:
            loop.add_signal_handler(number, signals.put_nowait, number)
    tasks, calls = Tasks(), Tasks()
    async with Workspace(config) as workspace:
        server = create_server(workspace, calls)
        serving = tasks.start(http.serve(server, endpoint) if endpoint else _over_stdio(server), "transport")
        signalled = tasks.start(signals.get(), "signals")
        if endpoint:
            logger.info("Serving MCP at http://%s:%d/mcp", endpoint.host, endpoint.port)
        await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
    # Commands in a sandbox that stays are killed.
    await asyncio.wait([tasks.start(calls.aclose(), "calls")], timeout=_CANCEL_TIMEOUT_S)
    if not serving.done():
        return signalled.result()
    await tasks.aclose()
    serving.result()
    return None


async def _over_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())
