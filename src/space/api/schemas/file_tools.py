"""Request and response bodies for edits, searches and reads by line."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, Field

from space.api.schemas.fields import GuestPath, guest_path, text_up_to
from space.api.schemas.files import Entry, FileRequest, Stat
from space.guest import file_limits

_PATH = "Absolute. A byte that is not UTF-8 shows as a lone surrogate."

EditText = Annotated[str, text_up_to(file_limits.MAX_EDIT_TEXT_BYTES)]
Encoding = Annotated[
    str | None,
    Field(
        pattern="^[A-Za-z0-9_.-]{1,40}$",
        description="A codec of Python's, for a file that has no byte order mark and is not UTF-8.",
    ),
]
Pattern = Annotated[str, AfterValidator(guest_path)]
Patterns = Annotated[list[Pattern], Field(max_length=file_limits.MAX_PATTERNS)]


class Edit(Stat):
    synonyms: ClassVar = Stat.synonyms | {
        "old": "old_text",
        "new": "new_text",
        "old_string": "old_text",
        "new_string": "new_text",
        "all": "replace_all",
    }

    old_text: Annotated[str, Field(min_length=1), text_up_to(file_limits.MAX_EDIT_TEXT_BYTES)] = Field(
        repr=False, examples=["hello"]
    )
    new_text: EditText = Field(repr=False, examples=["goodbye"])
    replace_all: bool = Field(False, description="Without it, `old_text` must occur exactly once.")
    encoding: Encoding = None


class Edited(BaseModel):
    path: str = Field(description=_PATH)
    replacements: int


class ReadLines(Stat):
    synonyms: ClassVar = Stat.synonyms | {"offset": "start_line", "start": "start_line", "length": "limit"}

    start_line: int = Field(1, ge=1, lt=2**53, description="The first line is 1.")
    limit: int = Field(file_limits.DEFAULT_LINES, ge=0, le=file_limits.MAX_LINES)
    max_bytes: int = Field(file_limits.MAX_LINES_BYTES, ge=1, le=file_limits.MAX_LINES_BYTES)
    encoding: Encoding = None


class Lines(BaseModel):
    lines: list[str] = Field(description="Without their line endings.")
    start_line: int
    next_line: int | None = Field(description="Where to go on, or null at the end of the file.")
    total_lines: int | None = Field(description="Null if the rest of the file is too long to count.")
    truncated: bool = Field(description="Whether `max_bytes` ended it before `limit` or the file did.")
    is_cut: bool = Field(description="Whether the only line is longer than `max_bytes`, and was cut there.")


class Search(FileRequest):
    path: GuestPath = "."
    exclude: Patterns = Field([], description="Patterns as in `.gitignore`, relative to `path`.")
    gitignore: bool = Field(False, description="Leave out `.git`, and what git's ignore files name.")
    limit: int = Field(file_limits.DEFAULT_RESULTS, ge=1, le=file_limits.MAX_RESULTS)
    timeout_s: float = Field(file_limits.DEFAULT_SEARCH_S, gt=0, le=file_limits.MAX_SEARCH_S)


class Glob(Search):
    pattern: Pattern = Field(examples=["**/*.py"])
    hidden: bool = Field(False, description="Let wildcards match names that start with a dot.")
    files_only: bool = Field(False, description="Leave out all but regular files.")


class Grep(Search):
    synonyms: ClassVar = Search.synonyms | {"include": "glob", "max_count": "limit", "regex": "literal"}

    pattern: Annotated[str, text_up_to(file_limits.MAX_PATTERN_BYTES)] = Field(
        description="A regular expression of Python's, which is tried on each line.", examples=["TODO"]
    )
    literal: bool = Field(False, description="Take the pattern as plain text.")
    ignore_case: bool = False
    glob: Patterns = Field(
        [], description="Search only such files. Without a slash, one matches at any depth."
    )
    context: int = Field(0, ge=0, le=file_limits.MAX_CONTEXT_LINES, description="Lines around each match.")
    max_per_file: int | None = Field(None, ge=1, le=file_limits.MAX_RESULTS)


class SkippedPath(BaseModel):
    path: str
    reason: str


class Searched(BaseModel):
    truncated: bool = Field(description="Whether the search stopped early, so that there may be more.")
    truncated_by: Literal["limit", "size", "timeout", "memory", "killed"] | None
    skipped: list[SkippedPath] = Field(description="The first paths that could not be searched in full.")
    skipped_count: int


class Globbed(Searched):
    entries: list[Entry]


class FoundLine(BaseModel):
    path: str = Field(description=_PATH)
    line_number: int
    text: str
    is_match: bool = Field(description="False for a line of context.")
    is_cut: bool = Field(description="Whether `text` is only part of a long line: that with the first match.")


class Grepped(Searched):
    lines: list[FoundLine] = Field(description="In order of path and number.")
    binary_files: int = Field(description="How many files were passed over as binary.")
