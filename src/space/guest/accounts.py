"""The template's users. Read from its files: the agent's C library cannot load the template's NSS modules."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from space.guest.protocol import CallError


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str


def find_account(user: str, etc: Path = Path("/etc")) -> Account:
    """Looks up a name or a uid, perhaps with `:group`. Root and numbers work in an image that lists none.

    In a comma-separated list, the first user that exists wins.
    """
    *preferred, user = user.split(",")
    for candidate in preferred:
        with suppress(CallError):
            return find_account(candidate, etc)
    user, _, group = user.partition(":")
    account = _find_user(user or "0", etc)
    if not group:
        return account
    named = (number for name, _, number, _ in _rows(etc / "group", columns=4) if name == group)
    number = next(named, "0" if group == "root" else group)
    if not number.isdecimal() or int(number) >= 2**31:
        raise CallError("invalid_request", f"the sandbox has no group {group!r}", field="user")
    return account._replace(gid=int(number), groups=[int(number)])


def expand_home(path: str, home: str, etc: Path = Path("/etc")) -> str:
    """Expands a leading `~` or `~NAME`. As in a shell, it stays if there is no such user."""
    first, slash, rest = path.partition("/")
    if not first.startswith("~"):
        return path
    found = (homes_by_name(etc) | {"": home}).get(first[1:])
    return path if found is None else found.rstrip("/") + slash + rest or "/"


def homes_by_name(etc: Path = Path("/etc")) -> dict[str, str]:
    return {row[0]: row[5] or "/" for row in reversed(_rows(etc / "passwd", columns=7))}


def names_by_id(table: str) -> dict[str, str]:
    """Maps ids to names. The table is `passwd` or `group`."""
    rows = _rows(Path("/etc", table), columns=7 if table == "passwd" else 4)
    return {row[2]: row[0] for row in reversed(rows)}


def _find_user(user: str, etc: Path) -> Account:
    for name, _, uid, gid, _, home, _ in _rows(etc / "passwd", columns=7):
        if user in (name, uid) and _is_id(uid) and _is_id(gid):
            groups = [
                int(number)
                for _, _, number, members in _rows(etc / "group", columns=4)
                if name in members.split(",") and _is_id(number)
            ]
            return Account(name, int(uid), int(gid), [int(gid), *groups], home or "/")
    if user in ("root", "0"):
        return Account("root", 0, 0, [0], "/root")
    if user.isdecimal() and int(user) < 2**31:
        # Group 0, as in Docker, whose images give that group their files.
        return Account(user, int(user), 0, [0], "/")
    raise CallError("invalid_request", f"the sandbox has no user {user!r}", field="user")


def _is_id(text: str) -> bool:
    """To `setresuid`, 2**32 - 1 means no change, which would leave a process with root's id."""
    return text.isdecimal() and len(text) <= 10 and int(text) < 2**32 - 1


def _rows(path: Path, columns: int) -> list[list[str]]:
    try:
        status = path.stat()
        return _read_rows(
            path, columns, (status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns)
        )
    except OSError:
        return []


@lru_cache(maxsize=2)
def _read_rows(path: Path, columns: int, version: object) -> list[list[str]]:
    """Cached, since every command needs the rows and system calls are slow on gVisor."""
    lines = path.read_text(errors="replace").splitlines()
    return [row for line in lines if len(row := line.split(":")) == columns]
