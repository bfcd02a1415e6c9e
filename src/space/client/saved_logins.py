"""The servers that `space admin login` has saved, each as a named context."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from space.installation import decode_text
from space.model.errors import HostError, NotFound
from space.model.text import printable

LOCAL = "local"
"""Stands for the server on this machine, and is never saved."""

_VERSION = 1


@dataclass(frozen=True)
class SavedLogin:
    url: str
    api_key: str = field(repr=False)


@dataclass
class Logins:
    current: str = LOCAL
    contexts: dict[str, SavedLogin] = field(default_factory=dict)

    @classmethod
    def read(cls) -> Self:
        try:
            found = json.loads(decode_text(_path().read_bytes()))
            if found["version"] != _VERSION:
                raise HostError(f"{_path()} was written by a later release", hint="Upgrade Space.")
            saved = found["contexts"].items()
            contexts = {name: SavedLogin(str(each["url"]), str(each["api_key"])) for name, each in saved}
            return cls(str(found["current"]).strip().lower(), contexts)
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except OSError as error:
            raise HostError(f"cannot read {_path()}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise HostError(f"{_path()} is damaged", hint="Remove it, and log in again.") from None

    def get(self, name: str) -> SavedLogin | None:
        """Returns a saved login, or None for the local server."""
        if name != LOCAL and name not in self.contexts:
            known = printable(", ".join([LOCAL, *self.contexts]))
            raise NotFound(f"there is no context {printable(name)}; there are {known}")
        return self.contexts.get(name)

    def write(self) -> None:
        """Saves atomically, in a file that only its owner can read."""
        import tempfile

        _path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=_path().parent, delete=False) as file:
            json.dump({"version": _VERSION, **asdict(self)}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(_path())


def chosen() -> SavedLogin | None:
    """Returns the login that `SPACE_CONTEXT` names, or the current one unless a variable overrides it."""
    if named := os.environ.get("SPACE_CONTEXT", "").strip().lower():
        return Logins.read().get(named)
    if overriding_variable():
        return None
    return (logins := Logins.read()).get(logins.current)


def overriding_variable() -> str | None:
    """Returns the name of a variable that is set and overrides the current context."""
    names = (f"SPACE_{name}" for name in ("API_URL", "API_KEY", "API_TOKEN", "DATA_DIR"))
    return next(filter(os.environ.get, names), None)


def directory() -> Path:
    return _path().parent


def _path() -> Path:
    # Path.home() raises for a user who has none.
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(home, "space", "contexts.json")
