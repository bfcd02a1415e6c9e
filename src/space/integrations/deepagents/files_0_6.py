"""The file tools by the contract of deepagents 0.6, whose results have no field that says they were cut."""

import posixpath
from dataclasses import replace

from deepagents.backends import protocol
from deepagents.backends.sandbox import TRUNCATION_MSG
from deepagents.backends.utils import _get_file_type  # It has no public name.

from space.guest.file_limits import MAX_RESULTS
from space.integrations.deepagents.files import CommonFiles, Refused, as_text, call, file_info

_STOPPED_EARLY = "The search stopped early. Use a narrower pattern or path."


class SandboxFiles(CommonFiles):
    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            if call(lambda: self._files.exists(self._located(file_path))):
                raise Refused("the file already exists; edit it, or write to another path")
        except Refused as refusal:
            return protocol.WriteResult(error=refusal.about(file_path))
        return super().write(file_path, content)

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> protocol.GrepResult:
        result, is_truncated = self._grep(pattern, path, glob, max_count)
        return replace(result, error=result.error or _STOPPED_EARLY) if is_truncated else result

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        """As a shell does in `path`, so the matches are relative unless the pattern is absolute."""
        top = self._located(path or "/")
        try:
            top = call(lambda: self._files.stat(top)).path
            found = call(lambda: self._files.glob(pattern, top, limit=MAX_RESULTS))
        except Refused as refusal:
            return protocol.GlobResult(error=refusal.about(top))
        matches = [file_info(each) for each in found.entries]
        if not posixpath.isabs(pattern):
            for match in matches:
                match["path"] = posixpath.relpath(match["path"], as_text(top))
        return protocol.GlobResult(error=_STOPPED_EARLY if found.truncated else None, matches=matches)

    def _may_be_text(self, file_path: str) -> bool:
        return _get_file_type(file_path) == "text"

    def _read_text(self, file_path: str, offset: int, limit: int) -> protocol.ReadResult:
        read = self._read_lines(file_path, max(offset, 0), max(limit, 0))
        content = read.text + TRUNCATION_MSG * read.truncated if limit > 0 else ""
        return protocol.ReadResult(file_data={"content": content, "encoding": "utf-8"})
