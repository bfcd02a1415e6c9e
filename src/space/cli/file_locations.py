"""The arguments with which commands name a sandbox's files."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from space.cli.sandboxes import connected

if TYPE_CHECKING:
    from space.client.files import Files

# Not a path such as ./a:b, nor on Windows one such as C:/a or \\?\C:\a.
_SANDBOX = r"(?![A-Za-z]:)([^/\\:]+)" if sys.platform == "win32" else r"(?![A-Za-z]:\\)([^/:]+)"
REMOTE = re.compile(f"{_SANDBOX}:(.*)", re.DOTALL)

Location = Annotated[str, typer.Argument(metavar="SANDBOX:PATH")]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Leave out what this line of a .gitignore would.")
]
Gitignore = Annotated[bool, typer.Option("--gitignore", help="Leave out what git's ignore files name.")]


def open_location(location: str, user: str | None) -> tuple["Files", str]:
    if not (match := REMOTE.fullmatch(location)):
        raise typer.BadParameter("write it as SANDBOX:PATH")
    return connected(match[1]).files.as_user(user), match[2] or "."
