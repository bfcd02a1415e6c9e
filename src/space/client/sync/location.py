"""Where this machine records its synced directories. Light enough for every `exec` to import."""

import os
import re
from contextlib import suppress
from pathlib import Path


def records_dir() -> Path:
    # Path.home() raises for a user who has none.
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home, "space", "sync")


def record_file(sandbox_id: str) -> Path:
    return records_dir() / f"{re.sub('[^a-z0-9_-]', '-', sandbox_id.lower())}.sqlite"


def is_any_synced() -> bool:
    with suppress(OSError):
        return any(records_dir().iterdir())
    return False


def is_synced(sandbox_id: str) -> bool:
    return os.path.exists(record_file(sandbox_id))  # noqa: PTH110 - Path.exists raises if it may not look.
