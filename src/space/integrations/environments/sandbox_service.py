"""A service that is a sandbox of its own."""

import asyncio
import errno
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Unpack

from space import AsyncProcess, AsyncSandbox, InvalidRequest, OperationFailed, Result, SpaceError
from space.client.files import MAX_READ_BYTES
from space.integrations.environments.health import HealthCheck
from space.integrations.environments.images import Image
from space.integrations.environments.service import (
    AnyPath,
    FileTooLarge,
    RunOptions,
    Service,
    UnknownUser,
    follow,
    refused,
)
from space.integrations.environments.specs import ServiceSpec
from space.model.text import printable

# A container ends with its command, and a sandbox does not. Running these would only keep it from being idle.
_KEEP_ALIVE = ("tail -f /dev/null", "sleep infinity", "sh -c sleep infinity")
_CHECK_EVERY_S = 0.5
_SHOWN_BYTES = 1000


class SandboxService(Service):
    def __init__(self, spec: ServiceSpec, sandbox: AsyncSandbox, cwd: str) -> None:
        super().__init__(spec.name, sandbox, cwd, {port: port for port in spec.ports})
        self._user = spec.user

    async def run(self, argv: Sequence[str], **options: Unpack[RunOptions]) -> Result:
        try:
            with self._translated():
                process = await self.sandbox.stream(
                    argv,
                    cwd=self._absolute(options.get("cwd")),
                    cwd_as_root=True,
                    env=options.get("env"),
                    user=options.get("user") or self._user,
                    timeout=options.get("timeout") or None,
                    stdin=options.get("input") is not None,
                )
                return await follow(process, options)
        except InvalidRequest as error:
            if not error.details.get("field", "").startswith(("cwd", "command")):
                raise
            return refused(f"cannot run the command: {error.message}")

    async def read(self, path: str, *, user: str | None = None, max_bytes: int = MAX_READ_BYTES) -> bytes:
        with self._translated(path):
            files = self.sandbox.files.as_user(user or self._user)
            content = bytearray()

            def keep(part: bytes) -> None:
                content.extend(part)
                if len(content) > max_bytes:
                    raise FileTooLarge(f"{printable(path)} is longer than {max_bytes} bytes")

            await files.read_into(self._absolute(path), keep)
            return bytes(content)

    async def write(self, path: str, data: str | bytes, *, user: str | None = None) -> None:
        with self._translated(path):
            await self.sandbox.files.as_user(user or self._user).write(self._absolute(path), data)

    async def upload(self, source: AnyPath, destination: str) -> None:
        with self._translated(destination):
            await self.sandbox.files.as_user("root").upload(source, self._absolute(destination))

    async def download(self, source: str, destination: AnyPath, *, exclude: Iterable[str] = ()) -> None:
        with self._translated(source):
            files = self.sandbox.files.as_user("root")
            await files.download(self._absolute(source), destination, exclude=exclude, outside_links=False)

    async def stop(self) -> None:
        await self.sandbox.stop()

    def shell_command(self, user: str | None = None) -> list[str]:
        user = user or self._user
        return ["space", "shell", f"--cwd={self.cwd}", *([f"--user={user}"] if user else []), self.sandbox.id]

    @contextmanager
    def _translated(self, path: str | None = None) -> Iterator[None]:
        try:
            with self._while_up():
                yield
        except SpaceError as error:
            if error.details.get("field") == "user":
                raise UnknownUser(error.message) from error
            if path is None or not (reason := error.details.get("reason", "")).isupper():
                raise
            number = getattr(errno, reason, errno.EIO)
            raise OSError(number, os.strerror(number), path) from error


async def start_service(spec: ServiceSpec, image: Image, sandbox: AsyncSandbox) -> SandboxService:
    """Starts the service's command in its new sandbox, and waits until it is healthy."""
    cwd = spec.working_dir or image.info.cwd
    if spec.working_dir:
        if not await (files := sandbox.files.as_user("root")).exists(spec.working_dir):
            await files.mkdir(spec.working_dir)
    elif not cwd:  # A container starts in the root, and a template of Space's in its user's home.
        is_own = not spec.build and image.template
        cwd = (await sandbox.files.as_user(spec.user).stat(".")).path if is_own else "/"
    service, argv, main = SandboxService(spec, sandbox, cwd or "/"), image.argv(spec), None
    if argv and argv != image.info.start_command and " ".join(argv) not in _KEEP_ALIVE:
        main = await sandbox.spawn(
            argv,
            cwd=service.cwd,
            cwd_as_root=True,
            user=spec.user,
            stdin=spec.has_stdin,
            pty=spec.has_tty or None,
        )
        await main.detach()
    if spec.health_check:
        await _wait_healthy(service, spec.health_check, main)
    await _require_not_failed(service, main)
    return service


async def _wait_healthy(service: Service, check: HealthCheck, main: AsyncProcess | None) -> None:
    """Checks more often than Docker, to notice sooner, and gives up no earlier."""
    deadline, failures = time.monotonic() + check.start_period_s + check.retries * check.interval_s, 0
    while True:
        began_at = time.monotonic()
        result = await service.run(check.argv, timeout=check.timeout_s, max_output_bytes=_SHOWN_BYTES)
        if not result.exit_code:
            return
        await _require_not_failed(service, main)
        failures += 1
        if failures >= check.retries and began_at > deadline:
            how = "timed out" if result.status == "timed_out" else f"exited with code {result.exit_code}"
            said = printable((result.stdout + result.stderr).strip(), _SHOWN_BYTES)
            raise OperationFailed(f"the service {service.name} is unhealthy: its check {how}: {said}")
        await asyncio.sleep(min(check.interval_s, _CHECK_EVERY_S))


async def _require_not_failed(service: Service, main: AsyncProcess | None) -> None:
    if main and (code := await main.poll()):
        output = await main.output(-_SHOWN_BYTES)
        said = printable((output.stdout + output.stderr).strip(), _SHOWN_BYTES)
        raise OperationFailed(f"the service {service.name} exited with code {code}: {said}")
