"""The SDK's persistent shells."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self, TypedDict, Unpack

from space.client import commands
from space.client.blocking import Blocking, blocking
from space.client.commands import AsyncProcess, Process
from space.client.http import Http, fields_of, once, segment
from space.client.options import CommandOptions, Duration, duration, given
from space.client.paths import guest_path
from space.client.results import Result
from space.client.sandboxes import all_pages, path_of
from space.client.transport import finish
from space.model.errors import Conflict, NotFound


class ShellOptions(TypedDict, total=False):
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    user: str | None


@dataclass(frozen=True)
class ShellInfo:
    name: str
    state: Literal["idle", "busy", "ended"]
    end_reason: str | None
    pid: int
    user: str
    is_bash: bool
    opened_at: datetime

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        return cls(**fields_of(cls, body, "opened_at"))


class AsyncShell:
    """`async with await sandbox.open_shell() as shell:` closes it on the way out."""

    def __init__(self, http: Http, sandbox_id: str, name: str) -> None:
        self.name = name
        self._http = http
        self._sandbox_id = sandbox_id
        self._path = f"{path_of(sandbox_id)}/shells/{segment(name)}"

    async def run(
        self,
        command: str,
        *,
        input: str | bytes | None = None,  # noqa: A002
        timeout: Duration | None = None,  # noqa: ASYNC109
    ) -> Result:
        """Runs a command after the shell's earlier ones. A timeout ends the command, and leaves the shell."""
        return await commands.run(self._http, self._sandbox_id, command, _options(timeout), input, self.name)

    async def stream(
        self,
        command: str,
        *,
        stdin: bool = False,
        timeout: Duration | None = None,  # noqa: ASYNC109
    ) -> AsyncProcess:
        """Returns a command that waits for its reader, so that no output is lost."""
        options = _options(timeout, stdin)
        return await commands.start(
            self._http, self._sandbox_id, command, options, attached=True, shell=self.name
        )

    async def spawn(
        self,
        command: str,
        *,
        stdin: bool = False,
        timeout: Duration | None = None,  # noqa: ASYNC109
    ) -> AsyncProcess:
        """Returns a command without waiting for its end. The shell's later commands do wait for that."""
        options = _options(timeout, stdin)
        return await commands.start(
            self._http, self._sandbox_id, command, options, attached=False, shell=self.name
        )

    async def info(self) -> ShellInfo:
        return ShellInfo.from_json(await self._http.call("GET", self._path))

    async def close(self) -> None:
        """Kills its unfinished commands, and ends it. Its background jobs keep running."""
        await self._http.delete(self._path)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # It may be gone, or its sandbox may not be running.
        with self._http.transport.shield(), suppress(NotFound, Conflict):
            await self.close()

    def __repr__(self) -> str:
        return f"<AsyncShell {self.name} of {self._sandbox_id}>"


class Shell(Blocking[AsyncShell]):
    """A shell that keeps its state between commands. As a context manager, it closes on the way out."""

    run = blocking(AsyncShell.run)
    info = blocking(AsyncShell.info)
    close = blocking(AsyncShell.close)

    def __init__(self, twin: AsyncShell) -> None:
        super().__init__(twin)
        self.name = twin.name

    def stream(self, command: str, *, stdin: bool = False, timeout: Duration | None = None) -> Process:
        """Returns a command that waits for its reader, so that no output is lost."""
        return Process(finish(self._twin.stream(command, stdin=stdin, timeout=timeout)))

    def spawn(self, command: str, *, stdin: bool = False, timeout: Duration | None = None) -> Process:
        """Returns a command without waiting for its end. The shell's later commands do wait for that."""
        return Process(finish(self._twin.spawn(command, stdin=stdin, timeout=timeout)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        finish(self._twin.__aexit__())

    def __repr__(self) -> str:
        return f"<Shell {self.name} of {self._twin._sandbox_id}>"


async def open_shell(
    http: Http, sandbox_id: str, name: str | None, **options: Unpack[ShellOptions]
) -> AsyncShell:
    body = given(options, ShellOptions.__optional_keys__)
    body["name"] = name
    if "cwd" in body:
        body["cwd"] = guest_path(body["cwd"])

    async def opened() -> AsyncShell:
        reply = await http.call("POST", f"{path_of(sandbox_id)}/shells", body, once())
        return AsyncShell(http, sandbox_id, reply["name"])

    return await http.transport.acquire(opened(), AsyncShell.close)


async def list_shells(http: Http, sandbox_id: str) -> list[ShellInfo]:
    return [ShellInfo.from_json(each) for each in await all_pages(http, f"{path_of(sandbox_id)}/shells")]


def _options(timeout: Duration | None, stdin: bool = False) -> CommandOptions:
    return {"timeout": None if timeout is None else duration(timeout), "stdin": stdin}
