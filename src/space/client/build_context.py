"""The files that a Dockerfile may copy, packed for the server."""

from collections.abc import Iterator
from pathlib import Path

from space.client.archives import Choice, pack
from space.installation import decode_text
from space.model.dockerfile.ignore import MAX_IGNORE_BYTES, Ignore
from space.model.errors import InvalidRequest
from space.model.text import printable


def pack_context(directory: Path, dockerfile: Path | None) -> Iterator[bytes]:
    """Packs what is not ignored. A bad directory or ignore file is refused at once, not on first read."""
    if not directory.is_dir():
        raise InvalidRequest(f"the build context {printable(str(directory))} is not a directory")
    ignore = _read_ignore(directory, dockerfile)

    def keep(name: str, is_directory: bool) -> Choice:
        if not ignore.excludes(name):
            return Choice.KEEP
        return Choice.SEARCH if is_directory and ignore.may_except_within(name) else Choice.SKIP

    return pack(directory, keep)


def _read_ignore(directory: Path, dockerfile: Path | None) -> Ignore:
    own = [Path(f"{dockerfile}.dockerignore")] if dockerfile else []
    for path in [*own, directory / ".dockerignore"]:
        shown = printable(str(path))
        try:
            with path.open("rb") as file:
                raw = file.read(MAX_IGNORE_BYTES + 1)
            if len(raw) > MAX_IGNORE_BYTES:
                raise InvalidRequest(f"{shown} is longer than {MAX_IGNORE_BYTES} bytes")
            return Ignore(decode_text(raw), str(path))
        except FileNotFoundError:
            continue
        except OSError as error:
            raise InvalidRequest(f"cannot read {shown}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InvalidRequest(f"{shown} is not UTF-8 text") from None
    return Ignore("")
