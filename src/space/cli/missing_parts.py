"""Says what to install when a command needs more than the client's distribution has."""

from collections.abc import Iterator
from contextlib import contextmanager

from space.model.errors import HostError

_FROM_EXTRAS = ("mcp", "rich", "starlette", "typer", "uvicorn")
_SERVER_COMMANDS = ("bench", "host", "serve")


@contextmanager
def explained(commands: str | None) -> Iterator[None]:
    """`commands` is the module of the command that runs."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package == "space" or (package in _FROM_EXTRAS and commands in _SERVER_COMMANDS):
            raise HostError(
                "this needs a server on this machine, and only Space's client is installed",
                hint="To use a server elsewhere, set SPACE_API_URL and SPACE_API_KEY.\n"
                "To install the server, on Linux, run `pip install .` at the top of Space's repository.",
            ) from None
        if package in _FROM_EXTRAS:
            extra = "mcp" if commands == "mcp" else "cli"
            raise HostError(
                f"this command needs the client's extra {extra}",
                hint=f'In a checkout of Space, run: pip install "./sdk/python[{extra}]"',
            ) from None
        raise
