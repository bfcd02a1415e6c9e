"""deepagents' file tools, through Space's own, so that the image needs no Python.

This is what deepagents 0.6 and 0.7 agree on. `files_0_6` and `files_0_7` have the rest.
"""

import base64
import posixpath
from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

from deepagents.backends import protocol
from deepagents.backends.sandbox import MAX_BINARY_BYTES, MAX_OUTPUT_BYTES

from space import FileInfo, InvalidRequest, SpaceError
from space.client.file_results import FileLines
from space.client.files import Files
from space.guest.file_limits import MAX_LINES, MAX_RESULTS

T = TypeVar("T")

_CODES = {
    "ENOENT": protocol.FILE_NOT_FOUND,
    "EISDIR": protocol.IS_DIRECTORY,
    **dict.fromkeys(("EACCES", "EPERM", "EROFS"), protocol.PERMISSION_DENIED),
    **dict.fromkeys(("ENOTDIR", "EEXIST", "ENAMETOOLONG", "ELOOP"), protocol.INVALID_PATH),
}
_EDIT_CONFLICTS = {
    "no_match": "String not found in file",
    "multiple_matches": "String appears multiple times",
    "changed": "Not edited",
}


class Refused(Exception):
    """The call failed because of its arguments or the file, so the model should hear of it."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason

    @property
    def code(self) -> str:
        return _CODES.get(self.reason, str(self))

    def about(self, path: str) -> str:
        if self.reason in _CODES:
            return f"Path '{path}': {self.code} ({str(self).rpartition(': ')[2]})"
        return f"Path '{path}': {self}"


def call(work: Callable[[], T]) -> T:
    """Any other error, such as a sandbox that is gone, ends the agent's run."""
    try:
        return work()
    except UnicodeEncodeError as error:
        raise Refused("the text is not valid Unicode") from error
    except SpaceError as error:
        reason = error.details.get("reason", "")
        is_errno = reason.startswith("E") and reason.isupper()
        if is_errno or reason in _EDIT_CONFLICTS or isinstance(error, InvalidRequest):
            raise Refused(error.message, reason) from error
        raise


class CommonFiles(protocol.BackendProtocol):
    def __init__(self, files: Files, cwd: str | None) -> None:
        self._files = files
        self._cwd = cwd

    def ls(self, path: str) -> protocol.LsResult:
        try:
            entries = call(lambda: self._files.list(self._located(path)))
        except Refused as refusal:
            return protocol.LsResult(error=refusal.about(path))
        return protocol.LsResult(entries=[file_info(each) for each in entries])

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        try:
            if self._may_be_text(file_path):
                try:
                    return self._read_text(file_path, offset, limit)
                except Refused as refusal:
                    if refusal.reason != "binary":
                        raise
            return self._read_binary(file_path)
        except Refused as refusal:
            return protocol.ReadResult(error=refusal.about(file_path))

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            call(lambda: self._files.write(self._located(file_path), content))
        except Refused as refusal:
            return protocol.WriteResult(error=refusal.about(file_path))
        return protocol.WriteResult(path=file_path)

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> protocol.EditResult:
        if not old_string:
            return protocol.EditResult(error="old_string cannot be empty")
        path = self._located(file_path)
        try:
            edited = call(lambda: self._files.edit(path, old_string, new_string, replace_all=replace_all))
        except Refused as refusal:
            conflict = _EDIT_CONFLICTS.get(refusal.reason)
            return protocol.EditResult(
                error=f"{conflict}: {refusal}" if conflict else refusal.about(file_path)
            )
        return protocol.EditResult(path=file_path, occurrences=edited.replacements)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> protocol.FileUploadResponse:
        if not posixpath.isabs(path):
            return protocol.FileUploadResponse(path, error=protocol.INVALID_PATH)
        try:
            call(lambda: self._files.write(path, content))
        except Refused as refusal:
            return protocol.FileUploadResponse(path, error=refusal.code)
        return protocol.FileUploadResponse(path)

    def _download(self, path: str) -> protocol.FileDownloadResponse:
        if not posixpath.isabs(path):
            return protocol.FileDownloadResponse(path, error=protocol.INVALID_PATH)
        try:
            return protocol.FileDownloadResponse(path, call(lambda: self._files.read(path)))
        except Refused as refusal:
            return protocol.FileDownloadResponse(path, error=refusal.code)

    @abstractmethod
    def _may_be_text(self, file_path: str) -> bool:
        """The read_file tool takes what it calls media for base64, whatever a backend says."""

    @abstractmethod
    def _read_text(self, file_path: str, offset: int, limit: int) -> protocol.ReadResult: ...

    def _read_lines(self, file_path: str, offset: int, limit: int) -> FileLines:
        """Reads a line even if none is wanted, so that a bad path is still an error."""
        path, count = self._located(file_path), min(max(limit, 1), MAX_LINES)
        read = call(lambda: self._files.read_lines(path, offset + 1, count, max_bytes=MAX_OUTPUT_BYTES))
        if limit and read.total_lines != 0 and not read.lines:
            raise Refused(f"line offset {offset} exceeds the file's length ({read.total_lines} lines)")
        return read

    def _read_binary(self, file_path: str) -> protocol.ReadResult:
        content = call(lambda: self._files.read(self._located(file_path), length=MAX_BINARY_BYTES + 1))
        if len(content) > MAX_BINARY_BYTES:
            problem = f"Binary file exceeds maximum preview size of {MAX_BINARY_BYTES} bytes"
            return protocol.ReadResult(error=f"File '{file_path}': {problem}")
        return protocol.ReadResult(
            file_data={"content": base64.b64encode(content).decode(), "encoding": "base64"}
        )

    def _grep(
        self, pattern: str, path: str | None, glob: str | None, max_count: int | None
    ) -> tuple[protocol.GrepResult, bool]:
        """Also returns whether the search stopped early."""
        top = self._located(path or ".")
        limit = MAX_RESULTS if max_count is None else min(max(max_count, 1), MAX_RESULTS)
        try:
            found = call(
                lambda: self._files.grep(
                    pattern, top, literal=True, glob=glob or (), exclude=".git/", limit=limit
                )
            )
        except Refused as refusal:
            return protocol.GrepResult(error=refusal.about(top)), False
        lines = found.matches[:max_count]
        result = protocol.GrepResult(
            error=as_text(" ".join(["The search is incomplete.", *found.notes])) if found.skipped else None,
            matches=[
                {"path": as_text(each.path), "line": each.line_number, "text": each.text} for each in lines
            ],
        )
        return result, found.truncated or len(lines) < len(found.matches)

    def _located(self, path: str) -> str:
        """An empty path stays so and is refused, or a delete would take it for the working directory."""
        return posixpath.join(self._cwd, path) if self._cwd and path else path


def file_info(entry: FileInfo) -> protocol.FileInfo:
    info = protocol.FileInfo(path=as_text(entry.path), is_dir=entry.is_directory, size=entry.size_bytes)
    if entry.modified_at:
        info["modified_at"] = entry.modified_at.isoformat()
    return info


def as_text(path: str) -> str:
    """A name that is not UTF-8 has surrogates, which no request to a model can hold."""
    return path.encode(errors="replace").decode()
