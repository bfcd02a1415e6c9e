"""A session: one sandbox, behind the interface that the Agents SDK calls."""

import asyncio
import io
import logging
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from agents.sandbox.errors import (
    ExecNonZeroError,
    ExecTimeoutError,
    ExecTransportError,
    ExposedPortUnavailableError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
    WorkspaceStartError,
    WorkspaceStopError,
)
from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.session.pty_types import (
    PtyExecUpdate,
    clamp_pty_yield_time_ms,
    resolve_pty_write_yield_time_ms,
)
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

from space import AsyncClient, AsyncSandbox, Conflict, NotFound, SpaceError
from space.client.options import CommandOptions
from space.integrations.openai_agents import lifecycle, workspace
from space.integrations.openai_agents.commands import Commands
from space.integrations.openai_agents.lifecycle import ClientSettings
from space.integrations.openai_agents.state import SpaceSandboxSessionState

logger = logging.getLogger("space")

_ACCOUNT_TOOLS = ("groupadd", "useradd", "usermod")
_NAME_IS_TAKEN = 9


class SpaceSandboxSession(BaseSandboxSession):
    state: SpaceSandboxSessionState

    def __init__(self, state: SpaceSandboxSessionState, settings: ClientSettings) -> None:
        self.state = state
        self._settings = settings
        self._connected: AsyncSandbox | None = None
        self._resources = AsyncExitStack()
        self._env: dict[str, str] = {}
        self._ports: dict[int, ExposedPortEndpoint] = {}
        self._reading = asyncio.Lock()
        self._is_disposable = False
        """This session created the sandbox and has not been stopped, so no saved state can refer to it."""
        self._has_ended = False
        self._resumed = state.model_copy()
        """What the caller already has a state for."""
        self._handled_before = sys.exception()

    @property
    def _sandbox(self) -> AsyncSandbox:
        if not self._connected:
            raise Conflict("the session is not running; start it, or enter it with `async with`")
        return self._connected

    # Starting and ending

    async def start(self) -> None:
        try:
            await super().start()
        except BaseException:  # Nobody shuts down a session whose `async with` failed to enter.
            with suppress(SpaceError, WorkspaceStopError):
                await (self.shutdown() if self._is_disposable else self._disconnect())
            raise

    async def _ensure_backend_started(self) -> None:
        was_running, self._has_ended = bool(self._connected), False
        await self._disconnect()
        self._env = self._settings.env | await self.state.manifest.environment.resolve()
        client = await self._resources.enter_async_context(self._settings.connect())
        self._connected = await lifecycle.reattach(client, self.state)
        if was_running and not self._connected:
            raise NotFound("the sandbox was deleted while its session was running")
        self._connected = self._connected or await self._create_from_checkpoint(client)
        self._set_start_state_preserved(bool(self._connected))
        self._connected = self._connected or await self._create_anew(client)

    async def _create_from_checkpoint(self, client: AsyncClient) -> AsyncSandbox | None:
        if not self.state.checkpoint_id:
            return None
        try:
            return await self._create(client)
        except SpaceError:
            if await lifecycle.has_checkpoint(client, self.state):
                raise
            return None

    async def _create_anew(self, client: AsyncClient) -> AsyncSandbox:
        state = self.state
        if lost := state.checkpoint_id or (state.options.on_exit == "suspend" and state.sandbox_id):
            if not await state.snapshot.restorable(dependencies=self.dependencies):
                raise NotFound(f"{lost} no longer exists, and the session has no snapshot of its workspace")
            logger.warning("%s no longer exists, so the session resumes with only its workspace", lost)
        state.checkpoint_id, state.commands, state.workspace_root_ready = None, {}, False
        return await self._create(client)

    async def _create(self, client: AsyncClient) -> AsyncSandbox:
        sandbox = await lifecycle.create(client, self._settings, self.state)
        self.state.sandbox_id, self._is_disposable = sandbox.id, True
        return sandbox

    async def _prepare_backend_workspace(self) -> None:
        await workspace.make_root(self._sandbox, self._workspace_root_path())

    def _wrap_start_error(self, error: Exception) -> Exception:
        if not isinstance(error, SpaceError):
            return error
        root = self._workspace_root_path()
        return WorkspaceStartError(path=root, message=error.message, cause=error, retryable=error.retryable)

    async def running(self) -> bool:
        """A sandbox that is suspended for being idle counts, since its next use wakes it."""
        if not self._connected:
            return False
        try:
            found = (await self._connected.info()).state
        except NotFound:
            return False
        return found not in ("stopping", "stopped", "failed", "deleting", "deleted")

    async def _before_stop(self) -> None:
        if self.state.options.on_exit == "delete":
            await self.pty_terminate_all()

    async def _persist_snapshot(self) -> None:
        if not self._connected:  # It never started, or has ended.
            return
        try:
            await super()._persist_snapshot()
        except Exception as error:  # The caller's own snapshot store may raise anything.
            if self.state.options.on_exit == "delete":
                raise
            # The tar is only a fallback here, and after an error the runner would return no state at all.
            context = getattr(error, "context", "")
            logger.warning("the workspace's portable snapshot was not updated: %s %s", error, context)
        if self.state.options.on_exit == "checkpoint":
            self.state.checkpoint_id = (await self._sandbox.checkpoint(f"agents-{uuid.uuid4().hex}")).id
        self._is_disposable = False

    def _wrap_stop_error(self, error: Exception) -> Exception:
        if not isinstance(error, SpaceError):
            return error
        return WorkspaceStopError(
            path=self._workspace_root_path(),
            context={"reason": error.message},
            cause=error,
            retryable=error.retryable,
        )

    async def _before_shutdown(self) -> None:
        """The commands end with the sandbox, or are suspended with it."""

    async def _shutdown_backend(self) -> None:
        await self._disconnect()
        if self._has_ended or not self.state.sandbox_id:
            return
        is_kept = self.state.options.on_exit == "suspend" and not self._is_disposable
        try:
            async with self._settings.connect() as client:
                await lifecycle.release(client, self.state, is_kept=is_kept)
        except SpaceError as error:
            raise self._wrap_stop_error(error) from error
        self._has_ended = True
        if not is_kept:
            self.state.sandbox_id = None

    async def release(self) -> None:
        """Ends the session. A run that raises returns no state, so what only that would name is deleted.

        The runner does not say how a run ended, but it calls this from a `finally`.
        """
        await self.shutdown()
        if sys.exception() not in (None, self._handled_before):
            names = ("sandbox_id", "checkpoint_id")
            known = {
                name: None for name in names if getattr(self.state, name) == getattr(self._resumed, name)
            }
            await lifecycle.discard(self._settings, self.state.model_copy(update=known))

    async def _disconnect(self) -> None:
        self._connected, self._ports = None, {}
        await self._resources.aclose()

    # Portable snapshots

    async def persist_workspace(self) -> io.IOBase:
        skipped = self._persist_workspace_skip_relpaths()
        return await workspace.pack(self._sandbox, self._workspace_root_path(), skipped)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        await workspace.unpack(self._sandbox, self._workspace_root_path(), data)

    async def _restore_snapshot_into_workspace_on_resume(self) -> None:
        await self.provision_manifest_accounts()  # First, so that tar finds each owner by name.
        await super()._restore_snapshot_into_workspace_on_resume()

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        """A sandbox that was kept is at least as new as the tar, which would undo its processes' writes."""
        return self.state.workspace_root_ready

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    # Commands

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,  # noqa: ASYNC109
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """Space changes the user itself, so the template needs no sudo."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        with _as_exec_error(command):
            result = await self._sandbox.run(argv, **self._command_options(user, timeout))
        if result.status == "timed_out":
            raise ExecTimeoutError(command=command, timeout_s=timeout)
        if result.truncated:
            message = "the command printed more than a result can hold; send its output to a file"
            raise ExecTransportError(command=command, message=message, retryable=False)
        return ExecResult(stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=result.exit_code)

    async def _exec_internal(
        self,
        *command: str | Path,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        """The manifest's accounts are made as root, and may be ones that the template has already."""
        if command[0] not in _ACCOUNT_TOOLS:
            return await super()._exec_checked_nonzero(*command)
        result = await self.exec(*command, shell=False, user="0")
        if result.exit_code not in (0, _NAME_IS_TAKEN):
            raise ExecNonZeroError(result, command=command)
        return result

    def _command_options(self, user: str | User | None, timeout_s: float | None) -> CommandOptions:
        timeout_s = None if timeout_s is None else max(timeout_s, 0.001)
        return {"cwd": self.state.manifest.root, "env": self._env, "user": _name(user), "timeout": timeout_s}

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,  # noqa: ASYNC109
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        options = self._command_options(user, timeout)
        options["pty"] = tty
        yield_ms = clamp_pty_yield_time_ms(10_000 if yield_time_s is None else int(yield_time_s * 1000))
        with _as_exec_error(command):
            session_id = await self._commands.start(argv, options)
            return await self._commands.advance(session_id, "", yield_ms, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        yield_ms = resolve_pty_write_yield_time_ms(
            yield_time_ms=250 if yield_time_s is None else int(yield_time_s * 1000), input_empty=not chars
        )
        with _as_exec_error(["write_stdin"]):
            return await self._commands.advance(session_id, chars, yield_ms, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        for session_id in self.state.commands if self._connected else ():
            await self._commands.terminate(session_id)

    @property
    def _commands(self) -> Commands:
        return Commands(self._sandbox, self.state, self._reading)  # The runner may replace `state`.

    # Files and ports

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        return io.BytesIO(await self._read(path, user, None))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        return await self._read(path, None, max_bytes)

    async def _read(self, path: Path, user: str | User | None, length: int | None) -> bytes:
        inside = await self._validate_path_access(path)
        try:
            return await self._sandbox.files.as_user(_name(user)).read(inside.as_posix(), length=length)
        except SpaceError as error:
            if error.details.get("reason") == "ENOENT":
                raise WorkspaceReadNotFoundError(path=path, cause=error) from error
            raise WorkspaceArchiveReadError(
                path=path, context={"reason": error.message}, cause=error, retryable=error.retryable
            ) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        inside = await self._validate_path_access(path, for_write=True)
        stream = cast(IO[bytes], coerce_write_payload(path=path, data=data).stream)
        try:
            await self._sandbox.files.as_user(_name(user)).write(inside.as_posix(), stream)
        except SpaceError as error:
            raise WorkspaceArchiveWriteError(
                path=path, message=error.message, cause=error, retryable=error.retryable
            ) from error

    async def _write_with_execute_bits(
        self, path: Path, data: io.IOBase, *, execute_bits: int, checksum: str, user: str | User | None = None
    ) -> None:
        """Both steps have only the user's rights, so they need none of the SDK's care over a swapped link."""
        await self.write(path, data, user=user)
        who = "".join(
            name for name, bit in zip("ugo", (0o100, 0o010, 0o001), strict=True) if execute_bits & bit
        )
        argv = ["chmod", f"{who}+x", self.normalize_path(path, for_write=True).as_posix()]
        if not (result := await self.exec(*argv, shell=False, user=user)).ok():
            raise ExecNonZeroError(result, command=argv)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        """A port on this machine's loopback, as with Docker. It needs no DNS, and carries any TCP."""
        if port not in self._ports:
            try:
                local = await self._resources.enter_async_context(self._sandbox.ports.forward(port))
            except SpaceError as error:
                raise ExposedPortUnavailableError(
                    port=port,
                    exposed_ports=self.state.exposed_ports,
                    reason="backend_unavailable",
                    cause=error,
                ) from error
            self._ports[port] = ExposedPortEndpoint(local.host, local.port)
        return self._ports[port]


def _name(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user


@contextmanager
def _as_exec_error(command: Sequence[str | Path]) -> Iterator[None]:
    try:
        yield
    except SpaceError as error:
        raise ExecTransportError(
            command=command, message=error.message, cause=error, retryable=error.retryable
        ) from error
