"""`space mcp`, driven by the official client."""

import subprocess
from contextlib import asynccontextmanager, contextmanager
from unittest import mock

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.harness.server import SPACE
from tests.harness.waiting import WAIT_TIMEOUT_S

TOKEN = "a-token-for-the-tests"


class Agent:
    def __init__(self, client):
        self.client = client

    async def result(self, tool, **arguments):
        """It waits for the first sandbox, as a model is told to."""
        while True:
            result = await self.client.call_tool(tool, arguments)
            if not text_of(result).startswith("Not yet"):
                return result

    async def call(self, tool, **arguments):
        result = await self.result(tool, **arguments)
        assert not result.is_error, text_of(result)
        return text_of(result)

    async def refused(self, tool, **arguments):
        result = await self.result(tool, **arguments)
        assert result.is_error, text_of(result)
        return text_of(result)

    async def output(self, command, **arguments):
        text = await self.call("run_command", command=command, **arguments)
        assert text.startswith("Exit code 0"), text
        return text.partition("stdout:\n")[2]


def text_of(result):
    return "\n".join(part.text for part in result.content if part.type == "text")


@asynccontextmanager
async def over_stdio(server, *flags, **options):
    program = StdioServerParameters(
        command=SPACE[0], args=[*SPACE[1:], "mcp", *flags], env=server.env, cwd="/"
    )
    # The client would kill the server 4 s after it hangs up, which on a busy host cuts the clean-up short.
    with mock.patch("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", WAIT_TIMEOUT_S):
        async with Client(program, **options) as client:
            yield Agent(client)


@asynccontextmanager
async def over_http(url, **options):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=WAIT_TIMEOUT_S, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield Agent(client)


@contextmanager
def listening(server, *flags):
    """The process, and its URL."""
    argv, env = [*SPACE, "mcp", "--http", "--port", "0", *flags], server.env | {"SPACE_MCP_TOKEN": TOKEN}
    with subprocess.Popen(
        argv, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving MCP at "), line
            yield process, line.split()[-1]
        finally:
            process.terminate()
            said = process.stderr.read()
    assert "Traceback" not in said
    assert TOKEN not in said
