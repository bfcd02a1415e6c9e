"""A running service: its commands and files, whether it is a sandbox or a container in one."""

import asyncio
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from typing import TypedDict, Unpack

from space import AsyncProcess, AsyncSandbox, Conflict, NotFound, Output, Result, SpaceError
from space.client.commands import MAX_RESULT_BYTES
from space.client.files import MAX_READ_BYTES

AnyPath = str | PathLike[str]
OnOutput = Callable[[Output], Awaitable[object]]

BUSYBOX = "/.space/bin/busybox"
CANNOT_RUN = 126
_SIGKILL = 9  # Windows has no signal.SIGKILL.


class UnknownUser(SpaceError):
    code, retryable = "unknown_user", False


class ServiceDown(SpaceError):
    code, retryable = "service_down", False


class FileTooLarge(SpaceError):
    code, retryable = "file_too_large", False


class RunOptions(TypedDict, total=False):
    input: str | bytes | None
    cwd: str | None
    env: Mapping[str, str] | None
    user: str | None
    timeout: float | None
    max_output_bytes: int
    """For each stream. The end is kept."""
    on_output: OnOutput | None


class Service(ABC):
    def __init__(
        self, name: str, sandbox: AsyncSandbox, cwd: str, ports: dict[int, int], container: str | None = None
    ) -> None:
        self.name = name
        self.sandbox = sandbox
        self.cwd = cwd
        self.ports = ports
        """For each of its `ports`, the sandbox's port that leads there."""
        self.container = container

    @abstractmethod
    async def run(self, argv: Sequence[str], **options: Unpack[RunOptions]) -> Result:
        """A timeout kills all that the command started, and a cancellation its process group.

        A command that cannot be started exits with 126 or 127.
        """

    @abstractmethod
    async def read(self, path: str, *, user: str | None = None, max_bytes: int = MAX_READ_BYTES) -> bytes:
        """It raises OSError as `open` does, and FileTooLarge."""

    @abstractmethod
    async def write(self, path: str, data: str | bytes, *, user: str | None = None) -> None:
        """Makes missing parents. It raises OSError as `open` does."""

    @abstractmethod
    async def upload(self, source: AnyPath, destination: str) -> None:
        """Copies a file or a directory to that very path, as root."""

    @abstractmethod
    async def download(self, source: str, destination: AnyPath, *, exclude: Iterable[str] = ()) -> None:
        """Copies a file or a directory out, as root. Nothing lands or links outside `destination`."""

    @abstractmethod
    async def stop(self) -> None: ...

    @abstractmethod
    def shell_command(self, user: str | None = None) -> list[str]:
        """The command with which a person gets a shell in it."""

    def _absolute(self, path: str | None) -> str:
        return posixpath.join(self.cwd, path) if path else self.cwd

    @contextmanager
    def _while_up(self) -> Iterator[None]:
        try:
            yield
        except (Conflict, NotFound) as error:
            if error.details.get("reason", "").isupper():  # An errno's name, so it is about a file.
                raise
            raise ServiceDown(f"the service {self.name} is not running: {error.message}") from error


async def follow(process: AsyncProcess, options: RunOptions) -> Result:
    """Feeds a command, and returns its result with the end of its output."""
    limit, on_output = options.get("max_output_bytes", MAX_RESULT_BYTES), options.get("on_output")
    kept, is_cut = {"stdout": bytearray(), "stderr": bytearray()}, False
    data, failures = options.get("input"), list[SpaceError]()
    feeding = None if data is None else asyncio.ensure_future(_feed(process, data, failures))
    try:
        async for output in process:
            stream = kept[output.stream]
            stream += output.data
            if len(stream) > limit:
                del stream[: len(stream) - limit]
                is_cut = True
            if on_output:
                await on_output(output)
        result = await process.wait()
        if failures and result.status == "signaled":
            raise failures[0]
    except BaseException:
        with suppress(SpaceError):
            await process.signal(_SIGKILL)  # As under Docker, the daemons that it has started live on.
        raise
    finally:
        if feeding and feeding.cancel():
            await asyncio.wait([feeding])
        await process.detach()
    return replace(
        result,
        truncated=result.truncated or is_cut,
        stdout_bytes=bytes(kept["stdout"]),
        stderr_bytes=bytes(kept["stderr"]),
    )


async def _feed(process: AsyncProcess, data: str | bytes, failures: list[SpaceError]) -> None:
    """A failure does not matter if the command has ended by itself."""
    try:
        await process.write(data)
        await process.close_stdin()
    except SpaceError as error:
        failures.append(error)
        with suppress(SpaceError):
            await process.kill()  # It would wait for the rest for ever.


def refused(message: str) -> Result:
    return Result(CANNOT_RUN, "exited", None, False, b"", f"{message}\n".encode(errors="replace"))
