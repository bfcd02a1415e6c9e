"""Inspect's contract for a sandbox provider."""

import asyncio
import errno
import re
import shlex
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from space import AsyncClient, AsyncSandbox, InvalidRequest, NotFound, ServiceUnavailable, SpaceError
from space.integrations.environments import FileTooLarge, Service, ServiceDown, UnknownUser
from space.integrations.environments.service import CANNOT_RUN
from space.integrations.inspect_ai.config import SpaceSandboxConfig, needs_metadata
from space.integrations.inspect_ai.runs import LABEL, SAMPLE_KEY, Run, Sample, in_own_task
from space.model.text import printable

T = TypeVar("T")

_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
_DEFAULT_MAX_SANDBOXES = 32
_FILE_TIMEOUT_S = 600
_NO_RESPONSE_S = 120
"""How long after a command's own timeout the wait for its result ends, as when its sandbox is paused."""
_NOT_EXECUTABLE = re.compile(r"(space: |OCI runtime exec failed: .*exec: ).*permission denied.*\s*", re.I)

# Inspect passes what `task_init` binds on to later calls of it, to the samples and to `task_cleanup`.
_run: ContextVar[Run | None] = ContextVar("space_run", default=None)


@sandboxenv(name="space")
class SpaceSandboxEnvironment(SandboxEnvironment):
    def __init__(self, service: Service, sample: Sample) -> None:
        super().__init__()
        self._service = service
        self._sample = sample

    @property
    def sandbox(self) -> AsyncSandbox:
        """The SDK's sandbox, for checkpoints, forks and policies. Services under Docker share one."""
        return self._service.sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return list(_FILES)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SpaceSandboxConfig:
        return SpaceSandboxConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return _DEFAULT_MAX_SANDBOXES

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        run = _current_run()
        try:
            if not needs_metadata(config):
                await in_own_task(run.prepare(config, {}))
        except BaseException:
            if run.is_unused:  # Inspect calls no `task_cleanup` for it.
                with anyio.CancelScope(shield=True):
                    await run.end(deletes=False)
            raise
        run.is_unused = False

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sample = await in_own_task(_current_run().start(task_name, config, metadata))
        services = sample.running.services
        return {name: cls(services[name], sample) for name in (sample.default, *services)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for sample in {each.as_type(cls)._sample for each in environments.values()}:
            # A failure must not cost the sample its score, and `task_cleanup` tries again.
            with anyio.CancelScope(shield=True), suppress(SpaceError):
                await sample.run.delete(sample)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        if not (run := _run.get()) or run.is_over:
            return
        with anyio.CancelScope(shield=True):
            kept = await run.end(deletes=cleanup)
        if kept:
            print("\nSpace sandboxes that were not cleaned up:")
            for sample in kept:
                for name, service in sample.running.services.items():
                    print(f"  sample {printable(sample.id)}, {name}: {shlex.join(service.shell_command())}")
            print("Delete them with: inspect sandbox cleanup space [SANDBOX_ID]\n")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:  # noqa: A002
        try:
            async with AsyncClient() as client:
                labels = dict(LABEL)
                if id is not None:
                    found = (await (await client.connect(id)).info()).metadata
                    if SAMPLE_KEY not in found:
                        raise InvalidRequest(f"Inspect did not create {printable(id)}; use `space rm`")
                    labels[SAMPLE_KEY] = str(found[SAMPLE_KEY])
                deleted = await client.delete_many(metadata=labels)
        except SpaceError as error:
            raise SystemExit(f"space: {error.message}") from None
        print("\n".join(f"Deleted {each}" for each in deleted) or "Inspect has left no sandboxes.")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,  # noqa: A002
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,  # noqa: ASYNC109
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """There is no retry, since the SDK resumes a broken stream, and no local process to throttle."""
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        running = self._service.run(
            cmd, input=input, cwd=cwd, env=env, user=user, timeout=timeout, max_output_bytes=limit
        )
        result = await _call(running, timeout + _NO_RESPONSE_S if timeout else None)
        if result.status == "timed_out":
            output = result.stdout + result.stderr
            raise SandboxTimeoutError(
                f"Command timed out after {timeout} seconds", output or None, reason="command"
            )
        if result.exit_code == CANNOT_RUN and _NOT_EXECUTABLE.fullmatch(result.stderr[:5000]):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(not result.exit_code, result.exit_code, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _check_user(user)
        await _call(self._service.write(file, contents, user=user), _FILE_TIMEOUT_S)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check_user(user)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            content = await _call(self._service.read(file, user=user, max_bytes=limit), _FILE_TIMEOUT_S)
        except FileTooLarge:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        try:
            state = (await self.sandbox.info()).state
        except (NotFound, ServiceUnavailable) as error:
            raise ConnectionError(error.message) from error
        if state in ("stopped", "failed", "deleting", "deleted"):
            raise ConnectionError(f"the sandbox {self.sandbox.id} is {state}")
        ports = [
            {
                "container_port": port,
                "protocol": "tcp",
                "mappings": [{"host_ip": to.host, "host_port": to.port}],
            }
            for port, to in self._sample.forwards[self._service.name].items()
        ]
        command = shlex.join(self._service.shell_command(user))
        return SandboxConnection.model_validate({"type": "space", "command": command, "ports": ports or None})


def _current_run() -> Run:
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        raise InvalidRequest("the sandbox space needs asyncio; unset INSPECT_ASYNC_BACKEND")
    if not (run := _run.get()) or run.is_over:
        _run.set(run := Run())
    return run


async def _call(work: Coroutine[Any, Any, T], timeout_s: float | None) -> T:
    """Raises the errors that Inspect shows to the model, in place of failing the sample."""
    try:
        with anyio.move_on_after(timeout_s):
            return await in_own_task(work)
    except UnknownUser as error:
        raise SandboxUserUnsupportedError(error.message) from error
    except ServiceDown as error:
        raise SandboxUnavailableError(error.message) from error
    raise SandboxTimeoutError(f"The sandbox did not respond within {timeout_s} seconds", reason="no_response")


def _check_user(user: str | None) -> None:
    if user == "":
        raise SandboxUserUnsupportedError("the user must not be empty")
