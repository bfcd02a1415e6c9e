"""A service that is a container in a sandbox. Its files go through a BusyBox that every container mounts."""

import errno
import os
import re
import secrets
import shlex
import stat
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Unpack

from space import InvalidRequest, Result, SpaceError
from space.client.files import MAX_READ_BYTES
from space.integrations.environments.service import (
    BUSYBOX,
    CANNOT_RUN,
    AnyPath,
    FileTooLarge,
    RunOptions,
    Service,
    ServiceDown,
    UnknownUser,
    follow,
    refused,
)
from space.model.text import printable

_MARK = "SPACE_EXEC_ID"
_FILE_TIMEOUT_S = 600
# `docker exec` passes no signal on. Its command leads a process group, and children inherit the mark.
# It starts even if its client has ended. Until it has, the mark is in a file that containerd gives runc.
_MARKED = """
while grep -qsF "$1" /tmp/runc-process*; do sleep 0.2; done
marked() { grep -lzxF "$1" /proc/[0-9]*/environ | cut -d/ -f3; }
"""
# Only the command has a pid file. Its parent would not tell it, since gVisor gives its daemons the same one.
_KILL_GROUP = f"""{_MARKED}
for pid in $(marked "$1"); do
    if grep -rqsx --include='*.pid' "$pid" /run/docker/containerd /run/containerd; then
        kill -KILL -- "-$pid" "$pid"
    fi
done
"""
_KILL_ALL = f"""{_MARKED}
for round in 1 2 3; do for pid in $(marked "$1"); do kill -KILL -- "-$pid" "$pid"; done; done
"""
_READ = """
[ ! -d "$1" ] || { echo Is a directory >&2; exit 1; }
[ ! -e "$1" ] || [ -f "$1" ] || { echo Invalid argument >&2; exit 1; }
[ -n "$2" ] || exec "$0" cat "$1"
exec "$0" head -c "$2" "$1"
"""
_WRITE = """
"$0" mkdir -p "${1%/*}/" && exec "$0" tee "$1" >/dev/null
"""
_ERRNOS = {
    "No such file or directory": errno.ENOENT,
    "Permission denied": errno.EACCES,
    "Operation not permitted": errno.EPERM,
    "Is a directory": errno.EISDIR,
    "Not a directory": errno.ENOTDIR,
    "Invalid argument": errno.EINVAL,
    "Read-only file system": errno.EROFS,
    "No space left on device": errno.ENOSPC,
}
_NO_USER = re.compile(
    r"(Error response from daemon: )?unable to find (user|group) .*: no matching entries .*"
)
_NOT_STARTED = "OCI runtime exec failed"
_SHELL = f"[ -x /bin/bash ] && exec /bin/bash -l; exec {BUSYBOX} sh"


class ContainerService(Service):
    container: str

    async def run(self, argv: Sequence[str], **options: Unpack[RunOptions]) -> Result:
        mark, user = f"{_MARK}={secrets.token_hex(8)}", options.get("user")
        flags = [f"--env={mark}", f"--workdir={self._absolute(options.get('cwd'))}"]
        flags += [f"--user={user}"] * bool(user) + ["--interactive"] * (options.get("input") is not None)
        # Values stay out of the command, which the history keeps. Their names must not affect `docker`.
        env = list((options.get("env") or {}).items())
        passed = " ".join(f'{shlex.quote(f"--env={name}=")}"$V{at}"' for at, (name, _) in enumerate(env))
        try:
            with self._while_up():
                process = await self.sandbox.stream(
                    ["/bin/sh", "-c", f'exec docker exec {passed} "$@"', "sh", *flags, self.container, *argv],
                    env={f"V{at}": value for at, (_, value) in enumerate(env)},
                    user="root",
                    timeout=options.get("timeout") or None,
                    stdin=options.get("input") is not None,
                )
                result = await follow(process, options)
        except InvalidRequest as error:
            if not error.details.get("field", "").startswith("command"):
                raise
            return refused(f"cannot run the command: {error.message}")
        except BaseException:
            await self._kill(_KILL_GROUP, mark)
            raise
        if result.status != "exited":
            await self._kill(_KILL_ALL, mark)
        return await self._explained(result) if result.status == "exited" and result.exit_code else result

    async def read(self, path: str, *, user: str | None = None, max_bytes: int = MAX_READ_BYTES) -> bytes:
        result = await self._on_file(
            _READ, path, str(max_bytes + 1), user=user, max_output_bytes=max_bytes + 1
        )
        if len(result.stdout_bytes) > max_bytes:
            raise FileTooLarge(f"{printable(path)} is longer than {max_bytes} bytes")
        if result.truncated:
            raise OSError(errno.EIO, "part of the file was lost on the way", path)
        return result.stdout_bytes

    async def write(self, path: str, data: str | bytes, *, user: str | None = None) -> None:
        await self._on_file(_WRITE, path, user=user, input=data)

    async def upload(self, source: AnyPath, destination: str) -> None:
        async with self._staging() as staged:
            await self.sandbox.files.as_user("root").upload(source, staged)
            if Path(source).is_dir():
                # Without ".", which would give an existing destination the source's mode and owner.
                outside = 'cd "$0" && find . -mindepth 1 -maxdepth 1 -print0 | tar --create --null -T -'
                inside = '"$0" mkdir -p "$1" && "$0" tar -xC "$1"'
            else:
                mode = Path(source).stat().st_mode & 0o777
                outside = 'cat "$0"'
                inside = f'"$0" mkdir -p "${{1%/*}}/" && "$0" cat >"$1" && "$0" chmod {mode:o} "$1"'
            await self._copy(f'{outside} | "$@"', inside, staged, destination)

    async def download(self, source: str, destination: AnyPath, *, exclude: Iterable[str] = ()) -> None:
        mode = int((await self._on_file('"$0" stat -Lc %f "$1"', source, user="0")).stdout, 16)
        async with self._staging() as staged:
            if not stat.S_ISDIR(mode):
                await self._copy(f'"$@" >"$0" && chmod {mode & 0o777:o} "$0"', _READ, staged, source)
            else:
                script = 'mkdir "$0" && "$@" | tar --extract --no-same-owner --directory "$0"'
                await self._copy(script, '"$0" tar -cC "$1" .', staged, source)
            files = self.sandbox.files.as_user("root")
            await files.download(staged, destination, exclude=exclude, outside_links=False)

    async def stop(self) -> None:
        (await self.sandbox.run(["docker", "stop", self.container], user="root")).check()

    def shell_command(self, user: str | None = None) -> list[str]:
        docker = ["docker", "exec", "-it", *([f"--user={user}"] if user else []), self.container]
        return ["space", "exec", "-it", self.sandbox.id, "--", *docker, BUSYBOX, "sh", "-c", _SHELL]

    async def _explained(self, result: Result) -> Result:
        """Tells Docker's own failures from the command's."""
        said = (result.stdout_bytes + result.stderr_bytes)[:2000].decode(errors="replace").strip()
        if _NO_USER.fullmatch(said):
            raise UnknownUser(printable(said))
        if said.startswith(_NOT_STARTED) and result.exit_code in (CANNOT_RUN, CANNOT_RUN + 1):
            code = CANNOT_RUN + bool(re.search(r'exec: ".*": .*(not found|no such file)', said))
            return Result(code, "exited", None, False, b"", f"{said}\n".encode())
        if result.exit_code > 128 or said.startswith(("Error response from daemon", "Cannot connect to the")):
            argv = ["docker", "inspect", "--format={{.State.Running}}", self.container]
            with self._while_up():
                if (await self.sandbox.run(argv, user="root")).stdout.strip() != "true":
                    raise ServiceDown(f"the service {self.name} is not running: its container has ended")
        return result

    async def _kill(self, script: str, mark: str) -> None:
        with suppress(SpaceError):
            await self.sandbox.run(["/bin/bash", "-c", script, "kill", mark], user="root", timeout=60)

    async def _on_file(self, script: str, path: str, *more: str, **options: Unpack[RunOptions]) -> Result:
        argv = [BUSYBOX, "sh", "-c", script, BUSYBOX, self._absolute(path), *more]
        options |= {"cwd": "/", "timeout": _FILE_TIMEOUT_S}
        return _checked(await self.run(argv, **options), path)

    async def _copy(self, outside: str, inside: str, staged: str, path: str) -> None:
        """`outside` gets the staged path as $0, and as "$@" the command that runs `inside` on the other."""
        docker = ["docker", "exec", "--interactive", "--user=0", "--workdir=/", self.container]
        inner = [*docker, BUSYBOX, "sh", "-c", inside, BUSYBOX, self._absolute(path)]
        result = await self.sandbox.run(
            ["/bin/bash", "-o", "pipefail", "-c", outside, staged, *inner], user="root"
        )
        _checked(await self._explained(result) if result.exit_code else result, path)

    @asynccontextmanager
    async def _staging(self) -> AsyncIterator[str]:
        staged = f"/var/tmp/space-copy-{secrets.token_hex(8)}"
        with self._while_up():
            try:
                yield staged
            finally:
                with suppress(SpaceError):
                    await self.sandbox.files.as_user("root").remove(staged, recursive=True)


def _checked(result: Result, path: str) -> Result:
    if result.status == "timed_out":
        raise TimeoutError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT), path)
    if result.exit_code:
        said = result.stderr.strip()
        if number := next((number for text, number in _ERRNOS.items() if said.endswith(text)), None):
            raise OSError(number, os.strerror(number), path)
        raise OSError(errno.EIO, printable(said) or f"exit code {result.exit_code}", path)
    return result
