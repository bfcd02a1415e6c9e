"""What the SDK's file calls return."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

from space.client.http import fields_of
from space.model.text import printable

_CAUSES = {
    "limit": "it reached its limit",
    "size": "the results are too large",
    "timeout": "it ran out of time",
    "memory": "it ran out of memory",
    "killed": "it was killed",
}
_NAMED_SKIPS = 5


@dataclass(frozen=True)
class FileInfo:
    path: str
    name: str
    type: Literal["file", "directory", "symlink", "other"]
    size_bytes: int
    mode: int
    modified_at: datetime | None
    uid: int
    gid: int
    symlink_target: str | None
    is_directory: bool
    """True also for a link to a directory."""

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        renamed = {"type": body["file_type"], "is_directory": body["leads_to_directory"]}
        owner = {"uid": body["owner_uid"], "gid": body["owner_gid"]}
        return cls(**fields_of(cls, body | renamed | owner, "modified_at"))


@dataclass(frozen=True)
class FilePage:
    entries: list[FileInfo]
    next_cursor: str | None


@dataclass(frozen=True)
class EditResult:
    path: str
    replacements: int


@dataclass(frozen=True)
class FileLines:
    lines: list[str]
    """Without their line endings."""
    start_line: int
    next_line: int | None
    """Where to go on, or None at the end of the file."""
    total_lines: int | None
    """None if the rest of the file is too long to count."""
    truncated: bool
    """Whether `max_bytes` ended it before `limit` or the file did."""
    is_cut: bool
    """Whether the only line is longer than `max_bytes`, and was cut there."""

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


@dataclass(frozen=True)
class SkippedPath:
    path: str
    reason: str


@dataclass(frozen=True)
class GrepLine:
    path: str
    line_number: int
    text: str
    is_match: bool
    """False for a line of context."""
    is_cut: bool
    """Whether `text` is only part of a long line: that with the first match."""

    def __str__(self) -> str:
        """As grep prints it. The path is escaped, so that it is one line."""
        separator, ending = ":" if self.is_match else "-", " [part of a long line]" * self.is_cut
        path = printable(self.path, len(self.path))
        return f"{path}{separator}{self.line_number}{separator}{self.text}{ending}"


@dataclass(frozen=True)
class SearchResult:
    truncated: bool
    """Whether the search stopped early, so that there may be more."""
    truncated_by: Literal["limit", "size", "timeout", "memory", "killed"] | None
    skipped: list[SkippedPath]
    """The first paths that could not be searched in full."""
    skipped_count: int

    @property
    def notes(self) -> list[str]:
        """Sentences on what the result lacks, for a person or a model."""
        notes = [f"Skipped {each.path}: {each.reason}." for each in self.skipped[:_NAMED_SKIPS]]
        if self.skipped_count > _NAMED_SKIPS:
            notes.append(f"Skipped {self.skipped_count - _NAMED_SKIPS} more.")
        if self.truncated_by:
            notes.append(
                f"The search stopped early, because {_CAUSES[self.truncated_by]}. There may be more."
            )
        return notes


@dataclass(frozen=True)
class GlobResult(SearchResult):
    entries: list[FileInfo]

    @property
    def paths(self) -> list[str]:
        return [entry.path for entry in self.entries]

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        entries = list(map(FileInfo.from_json, body["entries"]))
        return cls(**fields_of(cls, body | {"entries": entries, "skipped": _skipped(body)}))


@dataclass(frozen=True)
class GrepResult(SearchResult):
    lines: list[GrepLine]
    """The matches and their context, in order of path and number."""
    binary_files: int
    """How many files were passed over as binary."""

    @property
    def matches(self) -> list[GrepLine]:
        return [line for line in self.lines if line.is_match]

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        lines = [GrepLine(**fields_of(GrepLine, line)) for line in body["lines"]]
        return cls(**fields_of(cls, body | {"lines": lines, "skipped": _skipped(body)}))


def _skipped(body: dict[str, Any]) -> list[SkippedPath]:
    return [SkippedPath(each["path"], each["reason"]) for each in body["skipped"]]
