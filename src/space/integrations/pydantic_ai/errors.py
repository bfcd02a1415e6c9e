"""Space's errors as those that Pydantic AI's workspace contract names."""

import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from pydantic_ai.workspaces import WorkspaceUnavailableError

from space import AsyncSandbox, FailedPrecondition, InvalidRequest, NotFound, SpaceError

_ERROR_NUMBERS = {name: number for number, name in errno.errorcode.items()}
_ENDED = ("stopping", "stopped", "failed", "deleting", "deleted")


@asynccontextmanager
async def translated(sandbox: AsyncSandbox, path: str | None = None) -> AsyncIterator[None]:
    """Surrounds a call on a file, or without `path` a command. What a retry may mend passes unchanged."""
    try:
        yield
    except SpaceError as error:
        number = _ERROR_NUMBERS.get(error.details.get("reason", ""))
        if path is not None and number:
            raise OSError(number, error.message.rpartition(": ")[2], path) from error
        await require_alive(sandbox)
        if "state" in error.details and not error.retryable:  # It sleeps, and its idle policy wakes nothing.
            raise WorkspaceUnavailableError(error.message) from error
        if isinstance(error, InvalidRequest) and (path is None or "field" in error.details):
            raise ValueError(error.message) from error
        if isinstance(error, InvalidRequest | FailedPrecondition) and path is not None:
            raise OSError(error.message) from error
        raise


async def require_alive(sandbox: AsyncSandbox) -> None:
    """Raises WorkspaceUnavailableError if the server says that the sandbox has ended."""
    with suppress(SpaceError):  # Then the caller's own error says more.
        try:
            info = await sandbox.info()
        except (NotFound, InvalidRequest) as error:
            raise WorkspaceUnavailableError(f"there is no sandbox {sandbox.id!r}") from error
        if info.state in _ENDED:
            cause = f": {info.failure}" if info.failure else ""
            raise WorkspaceUnavailableError(f"the sandbox {sandbox.id} is {info.state}{cause}")
