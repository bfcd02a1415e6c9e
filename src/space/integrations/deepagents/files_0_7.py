"""The file tools by the contract of deepagents 0.7."""

from dataclasses import replace

from deepagents.backends import protocol
from deepagents.backends.sandbox import TRUNCATION_MSG
from deepagents.backends.utils import (
    InvalidGlobPatternError,
    _get_backend_read_file_type,  # It has no public name.
    compile_grep_include_glob,
    normalize_read_bounds,
)

from space.guest.file_limits import MAX_RESULTS
from space.integrations.deepagents.files import CommonFiles, Refused, call, file_info


class SandboxFiles(CommonFiles):
    def delete(self, file_path: str) -> protocol.DeleteResult:
        try:
            call(lambda: self._files.remove(self._located(file_path), recursive=True))
        except Refused as refusal:
            return protocol.DeleteResult(error=refusal.about(file_path))
        return protocol.DeleteResult(path=file_path)

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> protocol.GrepResult:
        result, is_truncated = self._grep(pattern, path, glob, max_count)
        return replace(result, truncated=is_truncated)

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        # deepagents looks for a bare name at any depth, also in hidden directories. Its `/` is `path`.
        top, is_bare = self._located(path or "/"), "/" not in pattern
        wanted = f"**/{pattern}" if is_bare else pattern.lstrip("/")
        try:
            is_match = compile_grep_include_glob(pattern)
            found = call(
                lambda: self._files.glob(wanted, top, hidden=is_bare, files_only=True, limit=MAX_RESULTS)
            )
        except InvalidGlobPatternError as error:
            return protocol.GlobResult(error=str(error))
        except Refused as refusal:
            return protocol.GlobResult(error=refusal.about(top))
        return protocol.GlobResult(
            matches=[file_info(each) for each in found.entries if not is_bare or is_match(each.name)],
            truncated=found.truncated or bool(found.skipped_count),
            truncation_reason="budget" if found.truncated else "unreadable" if found.skipped_count else None,
        )

    def _may_be_text(self, file_path: str) -> bool:
        return _get_backend_read_file_type(file_path) == "text"

    def _read_text(self, file_path: str, offset: int, limit: int) -> protocol.ReadResult:
        offset, limit = normalize_read_bounds(offset, limit)
        read = self._read_lines(file_path, offset, limit)
        if not limit or read.total_lines == 0:
            empty = protocol.FileData(content="", encoding="utf-8")
            return protocol.ReadResult(file_data=empty, no_lines_requested=read.total_lines != 0)
        end_line = offset + len(read.lines)
        return protocol.ReadResult(
            file_data={"content": read.text + TRUNCATION_MSG * read.is_cut, "encoding": "utf-8"},
            total_lines=read.total_lines,
            start_line=offset + 1,
            end_line=end_line,
            next_offset=end_line if read.next_line else None,
        )
