"""Commands for a sandbox's files."""

import os
import posixpath
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from space.cli import file_tools, options, progress, values
from space.cli.file_locations import REMOTE, Exclude, Gitignore, Location, open_location
from space.cli.output import json_of, local_time, print_json, print_table
from space.model.errors import NotFound
from space.model.limits import DEFAULT_MAX_DOWNLOAD_BYTES, MIB
from space.model.text import printable

if TYPE_CHECKING:
    from space.client.file_results import FileInfo
    from space.client.files import Files

app = typer.Typer()
group = typer.Typer(name="file", help="A sandbox's files, with no need of its tools.", no_args_is_help=True)
app.add_typer(group)
group.add_typer(file_tools.app)

_KINDS = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}


@app.command()
def cp(
    source: Annotated[str, typer.Argument(help="A path, SANDBOX:PATH, or - for standard input.")],
    destination: Annotated[str, typer.Argument(help="A path, SANDBOX:PATH, or - for standard output.")],
    exclude: Exclude = None,
    gitignore: Gitignore = False,
    user: options.User = None,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help=f"The most that a download may write.  [default: {DEFAULT_MAX_DOWNLOAD_BYTES >> 30}G]",
        ),
    ] = None,
) -> None:
    """Copy a file or a directory to or from a sandbox. `DIRECTORY/.` copies what it holds."""
    if bool(REMOTE.fullmatch(source)) == bool(REMOTE.fullmatch(destination)):
        raise typer.BadParameter(
            "one of the two must be SANDBOX:PATH; write a local path with a colon as ./a:b"
        )
    max_mib = values.mebibytes(max_size, "--max-size")
    if max_mib is not None and (destination == "-" or REMOTE.fullmatch(destination)):
        raise typer.BadParameter("it is for a download to a path", param_hint="--max-size")
    if (exclude or gitignore) and "-" in (source, destination):
        raise typer.BadParameter("--exclude and --gitignore are for directories, and - is one file")
    if REMOTE.fullmatch(source):
        max_bytes = DEFAULT_MAX_DOWNLOAD_BYTES if max_mib is None else max_mib * MIB
        _download(*open_location(source, user), destination, max_bytes, exclude or [], gitignore)
    else:
        _upload(source, *open_location(destination, user), exclude or [], gitignore)


@group.command()
def ls(
    location: Location,
    depth: Annotated[int, typer.Option(help="How many levels to list.")] = 1,
    user: options.User = None,
    as_json: options.Json = False,
) -> None:
    """List a directory, or describe a file."""
    files, path = open_location(location, user)
    listed = files.list(path, depth=depth) if (info := files.stat(path)).is_directory else [info]
    if as_json:
        print_json(listed)
    elif listed:
        print_table([_row(info) for info in listed])


@group.command()
def mkdir(location: Location, user: options.User = None) -> None:
    """Make a directory, and its parents."""
    files, path = open_location(location, user)
    files.mkdir(path)


@group.command()
def mv(
    location: Location,
    new_path: str,
    no_clobber: Annotated[bool, typer.Option("--no-clobber", "-n", help="Fail if NEW_PATH exists.")] = False,
    user: options.User = None,
) -> None:
    """Give a file or a directory another path in its sandbox."""
    files, path = open_location(location, user)
    files.move(path, new_path.removeprefix(location.partition(":")[0] + ":"), replace=not no_clobber)


@group.command()
def rm(
    location: Location,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="With all that it holds.")] = False,
    user: options.User = None,
) -> None:
    """Remove a file or a directory."""
    if location.endswith(":"):
        raise typer.BadParameter("give the path to remove")
    files, path = open_location(location, user)
    files.remove(path, recursive=recursive)


@group.command()
def watch(
    location: Location,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="Its subdirectories too.")] = False,
    user: options.User = None,
    as_json: options.JsonLines = False,
) -> None:
    """Print changes as they happen, until interrupted."""
    files, path = open_location(location, user)
    with files.watch(path, recursive=recursive) as events:
        typer.echo("Watching. Press Ctrl-C to stop.", err=True)
        for event in events:
            print(
                json_of(event) if as_json else printable(f"{event.kind} {event.path}", 5000),
                flush=True,
            )


def _upload(source: str, files: "Files", path: str, exclude: list[str], gitignore: bool) -> None:
    if source == "-":
        files.write(path, sys.stdin.buffer)
        return
    is_directory = path.endswith("/")
    with suppress(NotFound):
        is_directory = is_directory or files.stat(path).is_directory
    with progress.bar(printable(source, 40)) as (on_progress, _):
        files.upload(
            source,
            posixpath.join(path, _name(source.replace(os.sep, "/"))) if is_directory else path,
            exclude=exclude,
            gitignore=gitignore,
            on_progress=on_progress,
        )


def _download(
    files: "Files", path: str, destination: str, max_bytes: int, exclude: list[str], gitignore: bool
) -> None:
    if destination == "-":
        files.read_into(path, sys.stdout.buffer.write)
        return
    target = Path(destination)
    name = _name(path) if target.is_dir() or destination.endswith(("/", os.sep)) else ""
    if path.rstrip("/") == "~":  # A local directory of that name would invite `rm -r ~`.
        name = name and "home"
    if sys.platform == "win32":
        from space.client.unpacking import INVALID_ON_WINDOWS  # Here, since that is slow to import.

        if INVALID_ON_WINDOWS.search(name):
            raise typer.BadParameter(f"{printable(name)} cannot be a name on Windows; give the copy another")
    # The user named the directory, and not this. An earlier copy may have left it as a link to anywhere.
    if name and (target := target / name).is_symlink():
        raise typer.BadParameter(f"{target} is a link; to write where it leads, give that as the destination")
    with progress.bar(printable(path, 40)) as (on_progress, _):
        files.download(
            path, target, exclude=exclude, gitignore=gitignore, on_progress=on_progress, max_bytes=max_bytes
        )


def _name(path: str) -> str:
    """Returns the name of a copy inside a directory, or "" where the path stands for its contents."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def _row(info: "FileInfo") -> tuple[str, ...]:
    at = local_time(info.modified_at)
    name = info.path + (f" -> {info.symlink_target}" if info.symlink_target else "")
    mode = stat.filemode(_KINDS.get(info.type, 0) | info.mode)
    return mode, f"{info.uid}:{info.gid}", str(info.size_bytes), at, printable(name, 5000)
