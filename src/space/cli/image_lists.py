"""`space template import` of a list: reads the names, and shows the progress and the result."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from space.installation import decode_text
from space.model import limits
from space.model.errors import InvalidRequest, OperationFailed
from space.model.text import printable

if TYPE_CHECKING:
    from space.client.image_imports import ImageImport, OnImport

STDIN = "-"


def names_from(arguments: list[str], sources: list[str]) -> list[str]:
    """Returns the names in the arguments and in the files, in order and without repeats."""
    for argument in arguments:
        if Path(argument).suffix and Path(argument).is_file():
            raise InvalidRequest(
                f"{argument} is a file; for a list write --file {argument}, "
                f"and for an archive `space template import NAME {argument}`"
            )
    names = [*arguments, *(name for source in sources for name in _read(source))]
    if not names:
        raise InvalidRequest("the list names no image")
    return list(dict.fromkeys(names))


def parse(text: str) -> list[str]:
    """Takes one name from each line. A spreadsheet may have quoted it, and added empty cells."""
    lines = (line.partition("#")[0].strip("\ufeff \t\xa0\x1a,;\"'") for line in text.splitlines())
    return list(filter(None, lines))


def _read(source: str) -> list[str]:
    what = "standard input" if source == STDIN else source
    try:
        with nullcontext(sys.stdin.buffer) if source == STDIN else Path(source).open("rb") as file:
            raw = file.read(limits.MAX_IMPORT_LIST_BYTES + 1)
        if len(raw) > limits.MAX_IMPORT_LIST_BYTES:
            raise InvalidRequest(f"{what} exceeds {limits.MAX_IMPORT_LIST_BYTES // limits.MIB} MiB")
        if "\0" in (text := decode_text(raw)):
            raise InvalidRequest(f"{what} is not a list of images in UTF-8 text")
        return parse(text)
    except OSError as error:
        raise InvalidRequest(f"cannot read {what}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"line {raw[: error.start].count(10) + 1}: {what} is not UTF-8 text") from None


@contextmanager
def progress(total: int) -> Iterator["OnImport"]:
    """Prints a line for each import that ends. A terminal also shows a bar, and those under way."""
    from rich import progress
    from rich.console import Console

    live = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    whole, rows, ended = live.add_task(f"0 of {total} images", total=total), {}, 0

    def on_change(change: "ImageImport") -> None:
        nonlocal ended
        if change.state == "importing":
            rows[change.image] = live.add_task(f"  {shown(change.image)}", total=None)
            return
        if change.image in rows:
            live.remove_task(rows.pop(change.image))
        ended += 1
        live.update(whole, completed=ended, description=f"{ended} of {total} images")
        why = f": {printable(change.error, 2000)}" if change.error else ""
        print(f"[{ended}/{total}] {change.state} {shown(change.image)}{why}", file=sys.stderr, flush=True)

    with nullcontext() if live.disable else live:
        yield on_change


def summarize(imports: list["ImageImport"]) -> None:
    """Raises an error that names each image that failed, if any did."""
    states = Counter(each.state for each in imports)
    summary = f"{states['imported']} imported, {states['present']} already present, {states['failed']} failed"
    if failed := [f"  {shown(each.image)}" for each in imports if each.error]:
        raise OperationFailed("\n".join([f"{summary}:", *failed]))
    print(summary, file=sys.stderr)


def shown(image: str) -> str:
    """What comes before an @ that starts no digest may be a password."""
    return printable(re.sub(r"^.*@(?!sha256:)", "...@", image[: 2 * 1024], flags=re.DOTALL), 300)
