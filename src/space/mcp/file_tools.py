"""The tools that edit and search a sandbox's files."""

from collections.abc import Sequence

from mcp import types
from pydantic import Field

from space.guest.file_limits import MAX_CONTEXT_LINES, MAX_RESULTS
from space.mcp.files import PATH_HELP, files_of, line_of
from space.mcp.output import whole_characters
from space.mcp.tool import Arguments, Tool, reply
from space.mcp.workspace import Workspace
from space.model.limits import MAX_PATH_BYTES
from space.model.text import printable


class EditFileArguments(Arguments):
    path: str = Field(min_length=1, description=PATH_HELP)
    old_text: str = Field(min_length=1, description="Exactly as in the file, with its indentation.")
    new_text: str
    replace_all: bool = Field(False, description="Replace every match. Otherwise there must be only one.")
    encoding: str | None = Field(None, description="The file's, such as latin-1, if an error asks for it.")


class SearchArguments(Arguments):
    pattern: str = Field(min_length=1)
    path: str = Field(".", min_length=1, description=PATH_HELP)
    include_ignored: bool = Field(False, description="Also search .git, and what .gitignore names.")
    limit: int = Field(200, ge=1, le=MAX_RESULTS, description="The most results to return.")


class GrepArguments(SearchArguments):
    literal: bool = Field(False, description="Take the pattern as plain text.")
    ignore_case: bool = False
    glob: str | None = Field(None, description="Search only such files, as in *.py or src/**/*.{js,ts}.")
    context: int = Field(0, ge=0, le=MAX_CONTEXT_LINES, description="Lines to show around each match.")
    max_per_file: int | None = Field(None, ge=1, le=MAX_RESULTS, description="1 finds which files match.")


async def _edit(workspace: Workspace, arguments: EditFileArguments) -> types.CallToolResult:
    edited = await (await files_of(workspace, arguments)).edit(
        arguments.path,
        arguments.old_text,
        arguments.new_text,
        replace_all=arguments.replace_all,
        encoding=arguments.encoding,
    )
    return reply(f"Replaced {edited.replacements} in {edited.path}")


async def _glob(workspace: Workspace, arguments: SearchArguments) -> types.CallToolResult:
    found = await (await files_of(workspace, arguments)).glob(
        arguments.pattern,
        arguments.path,
        hidden=True,
        gitignore=not arguments.include_ignored,
        limit=arguments.limit,
    )
    return _results(workspace, arguments, list(map(line_of, found.entries)), found.notes)


async def _grep(workspace: Workspace, arguments: GrepArguments) -> types.CallToolResult:
    found = await (await files_of(workspace, arguments)).grep(
        arguments.pattern,
        arguments.path,
        literal=arguments.literal,
        ignore_case=arguments.ignore_case,
        glob=arguments.glob or (),
        context=arguments.context,
        max_per_file=arguments.max_per_file,
        gitignore=not arguments.include_ignored,
        limit=arguments.limit,
    )
    return _results(workspace, arguments, list(map(str, found.lines)), found.notes)


def _results(
    workspace: Workspace, arguments: SearchArguments, lines: Sequence[str], notes: list[str]
) -> types.CallToolResult:
    room, shown = workspace.config.max_output_bytes, list[str]()
    for line in lines:
        if len(encoded := line.encode()) > room:
            if not shown:
                shown.append(whole_characters(encoded[:room]).decode() + "...")
            break
        shown.append(line)
        room -= len(encoded) + 1
    if len(shown) < len(lines):
        notes = [*notes, f"{len(lines) - len(shown)} more lines do not fit. Narrow the search."]
    if not lines:
        ignored = "" if arguments.include_ignored else " What git ignores was not searched."
        notes = [f"No matches.{ignored}", *notes]
    return reply("\n".join([*shown, *(f"[{printable(note, 2 * MAX_PATH_BYTES)}]" for note in notes)]))


EDIT = Tool(
    "edit_file",
    "Edit a file",
    "Replaces exact text in a file in the sandbox, and keeps everything else, line endings included.",
    EditFileArguments,
    _edit,
    destructive=True,
)
GLOB = Tool(
    "glob",
    "Find files",
    "Finds paths in the sandbox by a glob. *.py matches in the directory itself, and **/*.py at any depth.",
    SearchArguments,
    _glob,
    read_only=True,
)
GREP = Tool(
    "grep",
    "Search files",
    "Finds the lines that match a Python regular expression, in a file or in all text files below a "
    "directory in the sandbox. Each is returned as PATH:LINE:TEXT.",
    GrepArguments,
    _grep,
    read_only=True,
)
