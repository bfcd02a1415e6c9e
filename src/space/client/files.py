"""The SDK's files."""

import builtins
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlencode

from space.client.blocking import Blocking, blocking
from space.client.file_results import EditResult, FileInfo, FileLines, FilePage, GlobResult, GrepResult
from space.client.http import Http, fields_of, once
from space.client.paths import guest_mode, guest_path, local_mode
from space.client.sandboxes import path_of
from space.client.transport import Reply, finish
from space.client.watches import AsyncWatch, Watch
from space.model.errors import Conflict, InvalidRequest, NotFound, ServiceUnavailable
from space.model.limits import DEFAULT_MAX_DOWNLOAD_BYTES, MIB

AnyPath = str | os.PathLike[str]
Data = str | bytes | IO[bytes] | Iterable[bytes]
Patterns = str | Iterable[str]
Progress = Callable[[int, int | None], object]
"""Gets the bytes so far, and their total if that is known."""

MAX_READ_BYTES = 1024 * MIB
"""A guest chooses how large a file is, and must not be able to fill the caller's memory."""

_CHUNK_BYTES = MIB
_MAX_RESUMES = 5
_ENTRY_BYTES = 500  # About what a FileInfo takes, besides its names.


class AsyncFiles:
    def __init__(self, http: Http, sandbox_id: str, user: str | None = None) -> None:
        self._http = http
        self._sandbox_id = sandbox_id
        self._path = f"{path_of(sandbox_id)}/files"
        self._user = user

    def as_user(self, user: str | None) -> "AsyncFiles":
        return AsyncFiles(self._http, self._sandbox_id, user)

    async def stat(self, path: AnyPath) -> FileInfo:
        """Describes a file. A link is described, not followed."""
        return FileInfo.from_json((await self._call("stat", path=guest_path(path)))["entry"])

    async def exists(self, path: AnyPath) -> bool:
        try:
            return bool(await self.stat(path))
        except (NotFound, InvalidRequest) as error:
            if error.details.get("reason") not in ("ENOENT", "ENOTDIR"):
                raise
            return False

    async def list(self, path: AnyPath = ".", *, depth: int = 1) -> builtins.list[FileInfo]:
        """Lists a directory by name, however many pages that takes."""
        entries: builtins.list[FileInfo] = []
        cursor, room = None, MAX_READ_BYTES
        while True:
            page = await self.list_page(path, depth=depth, cursor=cursor)
            entries += page.entries
            if not (cursor := page.next_cursor):
                return entries
            room -= sum(
                _ENTRY_BYTES + len(each.path) + len(each.symlink_target or "") for each in page.entries
            )
            if room < 0:
                raise InvalidRequest(f"the listing exceeds {MAX_READ_BYTES // MIB} MiB; use list_page")

    async def list_page(
        self, path: AnyPath = ".", *, depth: int = 1, cursor: str | None = None, limit: int | None = None
    ) -> FilePage:
        """Lists one page. For the next, pass its `next_cursor` with the same path and depth."""
        page = await self._call("list", path=guest_path(path), depth=depth, cursor=cursor, limit=limit)
        return FilePage([FileInfo.from_json(each) for each in page["entries"]], page.get("next_cursor"))

    async def glob(
        self,
        pattern: str,
        path: AnyPath = ".",
        *,
        hidden: bool = False,
        files_only: bool = False,
        exclude: Patterns = (),
        gitignore: bool = False,
        limit: int | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> GlobResult:
        """Finds paths as a shell does: `*.py` in `path` itself, and `**/*.py` at any depth."""
        found = await self._call(
            "glob",
            pattern=pattern,
            path=guest_path(path),
            hidden=hidden,
            files_only=files_only,
            exclude=_listed(exclude),
            gitignore=gitignore,
            limit=limit,
            timeout_s=timeout,
        )
        return GlobResult.from_json(found)

    async def grep(
        self,
        pattern: str,
        path: AnyPath = ".",
        *,
        literal: bool = False,
        ignore_case: bool = False,
        glob: Patterns = (),
        context: int = 0,
        max_per_file: int | None = None,
        exclude: Patterns = (),
        gitignore: bool = False,
        limit: int | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> GrepResult:
        """Finds the lines that match a regular expression, in a file or below a directory."""
        found = await self._call(
            "grep",
            pattern=pattern,
            path=guest_path(path),
            literal=literal,
            ignore_case=ignore_case,
            glob=_listed(glob),
            context=context,
            max_per_file=max_per_file,
            exclude=_listed(exclude),
            gitignore=gitignore,
            limit=limit,
            timeout_s=timeout,
        )
        return GrepResult.from_json(found)

    async def edit(
        self,
        path: AnyPath,
        old_text: str,
        new_text: str,
        *,
        replace_all: bool = False,
        encoding: str | None = None,
    ) -> EditResult:
        """Replaces exact text, atomically. No match is a Conflict, as are several without `replace_all`."""
        edited = await self._call(
            "edit",
            once(),
            path=guest_path(path),
            old_text=old_text,
            new_text=new_text,
            replace_all=replace_all,
            encoding=encoding,
        )
        return EditResult(**fields_of(EditResult, edited))

    async def mkdir(self, path: AnyPath, *, parents: bool = True) -> None:
        await self._call("mkdir", once(), path=guest_path(path), parents=parents)

    async def move(self, path: AnyPath, new_path: AnyPath, *, replace: bool = True) -> None:
        """With `replace=False`, a `new_path` that exists is a Conflict."""
        await self._call(
            "rename",
            once(),
            old_path=guest_path(path),
            new_path=guest_path(new_path),
            replace=None if replace else False,
        )

    async def remove(self, path: AnyPath, *, recursive: bool = False) -> None:
        await self._call("remove", once(), path=guest_path(path), recursive=recursive)

    async def read(self, path: AnyPath, *, offset: int = 0, length: int | None = None) -> bytes:
        content = BytesIO()  # Unlike a bytearray, it gives bytes without a copy.

        def keep(part: bytes) -> None:
            content.write(part)
            if content.tell() > MAX_READ_BYTES:
                raise InvalidRequest(
                    f"the file exceeds {MAX_READ_BYTES // MIB} MiB; use download or read_into"
                )

        await self.read_into(path, keep, offset=offset, length=length)
        return content.getvalue()

    async def read_text(self, path: AnyPath) -> str:
        """As UTF-8, with U+FFFD for what is not."""
        return (await self.read(path)).decode(errors="replace")

    async def read_lines(
        self,
        path: AnyPath,
        start_line: int = 1,
        limit: int | None = None,
        *,
        max_bytes: int | None = None,
        encoding: str | None = None,
    ) -> FileLines:
        """Reads up to `limit` lines of a text file, by default 2,000. The first line is 1."""
        read = await self._call(
            "read_lines",
            path=guest_path(path),
            start_line=start_line,
            limit=limit,
            max_bytes=max_bytes,
            encoding=encoding,
        )
        return FileLines(**fields_of(FileLines, read))

    async def read_into(
        self, path: AnyPath, take: Callable[[bytes], object], *, offset: int = 0, length: int | None = None
    ) -> None:
        """Hands `take` a file of any size, piece by piece. It goes on after a broken connection."""
        if offset < 0 or (length or 0) < 0:
            raise InvalidRequest("offset and length must not be negative")
        last, version, resumes = "" if length is None else offset + length - 1, None, 0
        while length != 0:
            headers = {"Range": f"bytes={offset}-{last}"} if offset or length else {}
            try:
                reply = await self._http.open("GET", self._url("", path), headers=headers)
            except InvalidRequest as error:
                if "size" in error.details and not version:  # It begins past the end.
                    return
                raise
            try:
                if (version := version or reply.headers["etag"]) != reply.headers["etag"]:
                    raise Conflict("the file changed while it was being read")
                while part := await self._next(reply):
                    take(part)
                    offset += len(part)
                return
            except ServiceUnavailable:
                if (resumes := resumes + 1) > _MAX_RESUMES:
                    raise
            finally:
                await reply.close()

    async def write(
        self,
        path: AnyPath,
        data: Data,
        *,
        mode: int | None = None,
        append: bool = False,
        replace: bool = True,
    ) -> FileInfo:
        """Replaces the file whole, or not at all. `data` may be an open file or an iterator of any length.

        With `replace=False`, a path that exists is a Conflict.
        """
        put = partial(self._put, path, mode=mode, append=append, replace=replace)
        whole = data.encode() if isinstance(data, str) else data
        if isinstance(whole, bytes | bytearray | memoryview):
            return await put(lambda: bytes(whole), retry=replace and not append)
        parts = iter(partial(whole.read, _CHUNK_BYTES), b"") if hasattr(whole, "read") else whole
        return await put(lambda: parts, retry=False)

    async def upload(
        self,
        source: AnyPath,
        destination: AnyPath,
        *,
        exclude: Patterns = (),
        gitignore: bool = False,
        on_progress: Progress | None = None,
    ) -> None:
        """Copies a local file or directory to that very path, with its modes and links.

        Of a directory, it leaves out what `exclude` names and, with `gitignore`, what git's ignore files do.
        """
        from space.client import archives

        local = Path(source)
        if local.is_dir():
            keep = archives.without(local, _listed(exclude), gitignore)
            total = archives.size_of(local, keep) if on_progress else None
            url = self._url("/archive", destination)
            await self._http.send("PUT", url, lambda: counted(archives.pack(local, keep), total, on_progress))
            return
        status = local.stat()
        is_regular = stat.S_ISREG(status.st_mode)
        total, mode = (status.st_size, guest_mode(status.st_mode & 0o777)) if is_regular else (None, None)
        await self._put(
            destination, lambda: counted(parts_of(local), total, on_progress), mode=mode, retry=is_regular
        )

    async def download(
        self,
        source: AnyPath,
        destination: AnyPath,
        *,
        exclude: Patterns = (),
        gitignore: bool = False,
        on_progress: Progress | None = None,
        max_bytes: int | None = DEFAULT_MAX_DOWNLOAD_BYTES,
        outside_links: bool = True,
    ) -> None:
        """Copies a file or directory out. Whatever the guest sends, nothing lands outside `destination`.

        It raises GuestError rather than put more than `max_bytes` of content on disk. None is no limit.
        `exclude` and `gitignore` are as in `upload`. Without `outside_links`, it leaves out the symbolic
        links that could lead out of `destination`, so that a program can safely open what it finds there.
        """
        from space.client.unpacking import too_large

        if max_bytes is not None and max_bytes < 0:
            raise InvalidRequest("max_bytes must not be negative")
        info, local, done = await self.stat(source), Path(destination), 0

        def write_counted(take: Callable[[bytes], object], part: bytes) -> None:
            nonlocal done
            take(part)
            done += len(part)
            if on_progress:
                # A file may have grown, and one under /proc has no size.
                on_progress(
                    done, info.size_bytes if info.type == "file" and done <= info.size_bytes else None
                )

        def require_room(size_bytes: int) -> None:
            if max_bytes is not None and size_bytes > max_bytes:
                raise too_large(max_bytes)

        if info.is_directory:
            await self._download_directory(
                source, local, write_counted, max_bytes, _listed(exclude), gitignore, outside_links
            )
            return
        if local.is_dir():
            raise InvalidRequest(f"{local} is a directory")
        if local.is_char_device() or local.is_fifo():
            with local.open("wb") as stream:  # noqa: ASYNC230
                await self.read_into(source, partial(write_counted, stream.write))
            return
        require_room(info.size_bytes if info.type == "file" else 0)
        local.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so a link that an earlier download left there is replaced and not followed.
        temporary = local.with_name(f".space-{secrets.token_hex(6)}")
        mode = local_mode(info.mode & 0o777) if info.type == "file" else 0o666
        try:
            with _created(temporary, mode) as file:

                def write(part: bytes) -> None:
                    require_room(done + len(part))  # The guest chose both the type and the size it reported.
                    file.write(part)

                await self.read_into(source, partial(write_counted, write))
            temporary.replace(local)
        finally:
            temporary.unlink(missing_ok=True)

    async def watch(self, path: AnyPath, *, recursive: bool = False) -> AsyncWatch:
        body = {"path": guest_path(path), "recursive": recursive, "user": self._user}
        return await AsyncWatch(self._http, self._sandbox_id, body).open()

    async def _download_directory(
        self,
        source: AnyPath,
        local: Path,
        write_counted: Callable[[Callable[[bytes], object], bytes], None],
        max_bytes: int | None,
        exclude: builtins.list[str],
        gitignore: bool,
        outside_links: bool,
    ) -> None:
        from space.client import archives
        from space.client.unpacking import Unpacker

        keep = archives.without(local, exclude, gitignore=False)
        url = self._url("/archive", source, exclude=exclude, gitignore="true" if gitignore else None)
        reply = await self._http.open("GET", url)
        try:
            with Unpacker(local, max_bytes=max_bytes, keep=keep, outside_links=outside_links) as unpacker:
                while part := await self._next(reply):
                    write_counted(unpacker.feed, part)
                unpacker.finish()
        finally:
            await reply.close()

    async def _put(
        self,
        path: AnyPath,
        body: Callable[[], bytes | Iterable[bytes]],
        *,
        mode: int | None,
        append: bool = False,
        replace: bool = True,
        retry: bool,
    ) -> FileInfo:
        url = self._url(
            "",
            path,
            mode=None if mode is None else f"{mode:03o}",
            append="true" if append else None,
            replace=None if replace else "false",
        )
        return FileInfo.from_json((await self._http.send("PUT", url, body, retry=retry))["entry"])

    async def _next(self, reply: Reply) -> bytes:
        try:
            return await reply.read()
        except ServiceUnavailable as error:
            raise ServiceUnavailable(
                "the download was cut short: the sandbox was paused or ended, or a file could not be read"
            ) from error

    async def _call(self, verb: str, headers: dict[str, str] | None = None, /, **body: object) -> Any:
        given = {name: value for name, value in (body | {"user": self._user}).items() if value is not None}
        return await self._http.call("POST", f"{self._path}:{verb}", given, headers)

    def _url(self, route: str, path: AnyPath, **more: str | builtins.list[str] | None) -> str:
        query = {
            name: value
            for name, value in {"path": guest_path(path), "user": self._user, **more}.items()
            if value is not None
        }
        return (
            f"{self._http.address.url}{self._path}{route}?{urlencode(query, True, errors='surrogateescape')}"
        )


class Files(Blocking[AsyncFiles]):
    """A sandbox's files. A relative path starts where its commands do; missing parents are made."""

    stat = blocking(AsyncFiles.stat)
    exists = blocking(AsyncFiles.exists)
    list = blocking(AsyncFiles.list)
    list_page = blocking(AsyncFiles.list_page)
    glob = blocking(AsyncFiles.glob)
    grep = blocking(AsyncFiles.grep)
    edit = blocking(AsyncFiles.edit)
    mkdir = blocking(AsyncFiles.mkdir)
    move = blocking(AsyncFiles.move)
    remove = blocking(AsyncFiles.remove)
    read = blocking(AsyncFiles.read)
    read_text = blocking(AsyncFiles.read_text)
    read_lines = blocking(AsyncFiles.read_lines)
    read_into = blocking(AsyncFiles.read_into)
    write = blocking(AsyncFiles.write)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)

    def as_user(self, user: str | None) -> "Files":
        """The same files, with that user's rights and home."""
        return Files(self._twin.as_user(user))

    def watch(self, path: AnyPath, *, recursive: bool = False) -> Watch:
        """Reports every change from now on."""
        return Watch(finish(self._twin.watch(path, recursive=recursive)))


def _listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _created(path: Path, mode: int) -> IO[bytes]:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def parts_of(path: Path) -> Iterator[bytes]:
    with path.open("rb", 0) as file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


def counted(parts: Iterable[bytes], total: int | None, on_progress: Progress | None) -> Iterator[bytes]:
    done = 0
    for part in parts:
        yield part
        done += len(part)
        if on_progress:
            on_progress(done, total)
