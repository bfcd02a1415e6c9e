"""The workspace as a tar, which is the Agents SDK's portable snapshot."""

import asyncio
import copy
import io
import shutil
import tarfile
import tempfile
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast
from urllib.parse import quote

from agents.sandbox.errors import WorkspaceArchiveReadError, WorkspaceArchiveWriteError
from agents.sandbox.session.tar_workspace import shell_tar_exclude_args
from agents.sandbox.util.tar_utils import UnsafeTarMemberError, prepare_tar_for_hydration, validate_tarfile

from space import AsyncSandbox, SpaceError

MAX_ARCHIVE_BYTES = 16 * 1024**3
MAX_ARCHIVE_ENTRIES = 1_000_000
MAX_NAME_CHARS = 256 * 1024**2
"""Of all entries together, which stay in memory."""
_MAX_HEADER_BYTES = 32 * 1024
_TOO_LARGE = f"the workspace has over {MAX_ARCHIVE_BYTES // 1024**3} GiB or {MAX_ARCHIVE_ENTRIES:,} entries"
# GNU tar exits with 1 if a file changed as it was read. BusyBox's does for any error.
_PACK = "tar -cf - {excludes} . || {{ [ $? = 1 ] && tar --version 2>&1 | grep -q GNU; }}"
# A tar from another provider may name owners that do not exist here. Their files go to the template's user.
_UNPACK = """
tar -xpf "$1"; status=$?
rm -f "$1"
[ "$2" = 0:0 ] || find . -xdev -nouser -exec chown -h "$2" {} +
exit $status
"""


async def make_root(sandbox: AsyncSandbox, root: Path) -> None:
    """Creates the workspace for the template's user, even where that user could not."""
    if (await sandbox.run(["mkdir", "-p", "--", root.as_posix()])).exit_code:
        script = 'mkdir -p -- "$1" && chown "$2" "$1"'
        argv = ["sh", "-c", script, "sh", root.as_posix(), await _default_owner(sandbox)]
        (await sandbox.run(argv, user="0")).check()


async def pack(sandbox: AsyncSandbox, root: Path, skipped: Iterable[Path]) -> io.IOBase:
    """Returns a temporary file. It reads as root, so that it has the files of all the manifest's users."""
    script = _PACK.format(excludes=" ".join(shell_tar_exclude_args(skipped)))
    try:
        with tempfile.TemporaryFile() as raw:
            process, complaint = (
                await sandbox.stream(["sh", "-c", script], cwd=root.as_posix(), user="0"),
                b"",
            )
            try:
                async for output in process:
                    if output.stream == "stderr":
                        complaint = (complaint + output.data)[-2000:]
                    elif raw.write(output.data) and raw.tell() > MAX_ARCHIVE_BYTES:
                        await process.kill()
                        raise ValueError(_TOO_LARGE)
                result = await process.wait()
            finally:
                await process.detach()
            if result.exit_code or result.truncated:
                raise ValueError(f"tar failed: {complaint.decode(errors='replace')!r}")
            return await asyncio.to_thread(portable, raw)
    except (SpaceError, OSError, ValueError, tarfile.TarError) as error:
        raise WorkspaceArchiveReadError(path=root, context={"reason": str(error)}, cause=error) from error


def portable(raw: IO[bytes]) -> io.IOBase:
    """Rewrites a guest's tar as the SDK accepts one: hard links become copies, and pipes and devices go."""
    raw.seek(0)
    reader, total_bytes, name_chars = _LimitedReads(raw), 0, 0
    result = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with (
            tarfile.open(fileobj=cast(IO[bytes], reader), mode="r:") as source,
            tarfile.open(fileobj=result, mode="w") as target,
        ):
            files: dict[str, tarfile.TarInfo] = {}
            for count, member in enumerate(source, 1):
                if source.pax_headers or member.issparse():  # Either can take far more memory than bytes.
                    raise ValueError("the tar has a global header or a sparse entry")
                member.pax_headers = {}
                name_chars += sum(map(len, (member.name, member.linkname, member.uname, member.gname)))
                if name_chars > MAX_NAME_CHARS:
                    raise ValueError(f"the workspace's names have over {MAX_NAME_CHARS:,} characters")
                if member.isreg():
                    files[member.name] = member
                content = files.get(member.linkname if member.islnk() else member.name)
                total_bytes += content.size if content else 0
                if count > MAX_ARCHIVE_ENTRIES or total_bytes > MAX_ARCHIVE_BYTES:
                    raise ValueError(_TOO_LARGE)
                if member.isdir() or member.issym():
                    target.addfile(member)
                elif content:
                    plain = copy.copy(member)
                    plain.type, plain.linkname, plain.size = tarfile.REGTYPE, "", content.size
                    reader.room_bytes = content.size
                    target.addfile(plain, source.extractfile(content))
                reader.room_bytes = _MAX_HEADER_BYTES
    except BaseException:
        result.close()
        raise
    result.seek(0)
    return result


async def unpack(sandbox: AsyncSandbox, root: Path, data: io.IOBase) -> None:
    """Checks all of the tar before it changes anything."""
    upload = f"/var/tmp/agents-workspace-{uuid.uuid4().hex}.tar"
    try:
        with await asyncio.to_thread(_checked, data) as archive:
            await sandbox.files.as_user("0").write(upload, cast(IO[bytes], archive), mode=0o600)
        await make_root(sandbox, root)
        argv = ["sh", "-c", _UNPACK, "sh", upload, await _default_owner(sandbox)]
        (await sandbox.run(argv, cwd=root.as_posix(), user="0")).check()
    except (SpaceError, UnsafeTarMemberError, tarfile.TarError) as error:
        message = f"cannot restore the workspace: {error}"
        raise WorkspaceArchiveWriteError(path=root, message=message, cause=error) from error


def _checked(data: io.IOBase) -> io.IOBase:
    with ExitStack() as stack:
        spooled = stack.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(cast(IO[bytes], data), spooled)
        spooled.seek(0)
        with tarfile.open(fileobj=spooled) as tar:
            for member in tar:  # The SDK refuses names with a backslash, which mean nothing to a guest.
                member.name = quote(member.name, errors="surrogateescape")
            validate_tarfile(tar)
        if (prepared := prepare_tar_for_hydration(spooled)) is spooled:
            stack.pop_all()
        return prepared


async def _default_owner(sandbox: AsyncSandbox) -> str:
    return (await sandbox.run(["sh", "-c", 'printf %s:%s "$(id -u)" "$(id -g)"'])).check().stdout


class _LimitedReads:
    """tarfile reads all of an entry's headers into memory, and the guest chooses their number and size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.room_bytes = _MAX_HEADER_BYTES
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.room_bytes:
            raise ValueError(f"the tar has a header of over {_MAX_HEADER_BYTES} bytes")
        self.room_bytes -= size
        return self._file.read(size)
