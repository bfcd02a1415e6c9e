"""Commands that edit and search a sandbox's files, and read them by line."""

import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from space.cli import options, values
from space.cli.file_locations import Exclude, Gitignore, Location, open_location
from space.cli.output import print_json
from space.guest.file_limits import DEFAULT_LINES, DEFAULT_RESULTS, DEFAULT_SEARCH_S
from space.model.limits import MAX_PATH_BYTES
from space.model.text import printable

app = typer.Typer()

Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="For a file that is not UTF-8 and has no byte order mark.")
]
Limit = Annotated[int, typer.Option(metavar="N", help="Stop after this many results.")]
Timeout = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help=f"Stop after this long.  [default: {DEFAULT_SEARCH_S}s]"),
]


@app.command()
def read(
    location: Location,
    start_line: Annotated[int, typer.Option(metavar="N", help="The first line to print.")] = 1,
    limit: Annotated[int, typer.Option(metavar="N", help="How many lines to print.")] = DEFAULT_LINES,
    encoding: Encoding = None,
    user: options.User = None,
    as_json: options.Json = False,
) -> None:
    """Print a range of a text file's lines. For its exact bytes, use `space cp SANDBOX:PATH -`."""
    files, path = open_location(location, user)
    found = files.read_lines(path, start_line, limit, encoding=encoding)
    if as_json:
        print_json(found)
        return
    for line in found.lines:
        print(_shown(line))
    notes = [f"Line {start_line} is too long, and was cut."] * found.is_cut
    if found.next_line:
        notes.append(f"The file goes on at line {found.next_line}.")
    elif not found.lines and start_line > 1:
        notes.append(f"The file has only {found.total_lines} lines.")
    _print_notes(notes)


@app.command()
def edit(
    location: Location,
    old_text: str,
    new_text: str,
    replace_all: Annotated[bool, typer.Option("--all", help="Replace every match.")] = False,
    encoding: Encoding = None,
    user: options.User = None,
    as_json: options.Json = False,
) -> None:
    """Replace exact text in a file. It must occur once, unless you pass `--all`."""
    files, path = open_location(location, user)
    edited = files.edit(path, old_text, new_text, replace_all=replace_all, encoding=encoding)
    if as_json:
        print_json(edited)
    else:
        print(f"Replaced {edited.replacements} in {_path(edited.path)}")


@app.command()
def glob(
    pattern: str,
    location: Location,
    hidden: Annotated[bool, typer.Option("--hidden", help="Match names that start with a dot.")] = False,
    files_only: Annotated[bool, typer.Option("--files-only", help="List only regular files.")] = False,
    exclude: Exclude = None,
    gitignore: Gitignore = False,
    limit: Limit = DEFAULT_RESULTS,
    timeout: Timeout = None,
    user: options.User = None,
    as_json: options.Json = False,
) -> None:
    """List the paths that match a glob, such as `'**/*.py'`. It exits with 1 if there are none."""
    files, path = open_location(location, user)
    found = files.glob(
        pattern,
        path,
        hidden=hidden,
        files_only=files_only,
        exclude=exclude or (),
        gitignore=gitignore,
        limit=limit,
        timeout=values.seconds(timeout),
    )
    if as_json:
        print_json(found)
    else:
        for each in found.paths:
            print(_path(each))
        _print_notes(found.notes)
    raise typer.Exit(_exit_code(bool(found.entries), found.truncated or bool(found.skipped)))


@app.command()
def grep(
    pattern: str,
    location: Location,
    literal: Annotated[bool, typer.Option("--literal", "-F", help="The pattern is plain text.")] = False,
    ignore_case: Annotated[bool, typer.Option("--ignore-case", "-i", help="Match either case.")] = False,
    globs: Annotated[
        list[str] | None, typer.Option("--glob", "-g", metavar="PATTERN", help="Search only such files.")
    ] = None,
    context: Annotated[int, typer.Option("--context", "-C", metavar="N", help="Lines around a match.")] = 0,
    max_per_file: Annotated[int | None, typer.Option(metavar="N", help="Matches in each file.")] = None,
    exclude: Exclude = None,
    gitignore: Gitignore = False,
    limit: Limit = DEFAULT_RESULTS,
    timeout: Timeout = None,
    user: options.User = None,
    as_json: options.Json = False,
) -> None:
    """Print the lines that match a regular expression. It exits with 1 if there are none."""
    files, path = open_location(location, user)
    found = files.grep(
        pattern,
        path,
        literal=literal,
        ignore_case=ignore_case,
        glob=globs or (),
        context=context,
        max_per_file=max_per_file,
        exclude=exclude or (),
        gitignore=gitignore,
        limit=limit,
        timeout=values.seconds(timeout),
    )
    if as_json:
        print_json(found)
    else:
        for line in found.lines:
            print(_shown(str(line)))
        _print_notes(found.notes)
    raise typer.Exit(_exit_code(bool(found.lines), found.truncated or bool(found.skipped)))


def _exit_code(has_results: bool, is_incomplete: bool) -> int:
    """As in grep, 1 says that there is no match, and 2 that the search could not tell."""
    return 0 if has_results else 1 + is_incomplete


def _path(path: str) -> str:
    return printable(path, 2 * MAX_PATH_BYTES)


def _shown(line: str) -> str:
    """Escapes a terminal's controls. Tabs stay, and a pipe gets the text as it is."""
    if not sys.stdout.isatty():
        return line
    return "\t".join(printable(part, len(part)) for part in line.split("\t"))


def _print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"space: {_path(note)}", file=sys.stderr)
