"""How the command line names a sandbox's commands, and tells how they ended."""

import re
from datetime import UTC, datetime

from space.client import history
from space.client.history import CommandInfo
from space.client.http import Http
from space.client.transport import finish
from space.model.errors import InvalidRequest, NotFound
from space.model.ids import IdKind

SHORT_ID_CHARS = 12


def short_id(process_id: str) -> str:
    """Returns the id's end, since its start is a time that many commands share."""
    return process_id[-SHORT_ID_CHARS:]


def process_id_of(http: Http, sandbox_id: str, named: str) -> str:
    """Takes a command's id, or the end of it."""
    text = named.strip().lower()
    if text.startswith(f"{IdKind.SESSION}_"):
        return IdKind.SESSION.parse(text, "the command's id")
    if not re.fullmatch("[0-9a-f-]{4,36}", text):
        raise InvalidRequest(f"{named!r} is not a command's id, or its end; see `space ps -a`")
    ids = [each.id for each in finish(history.list_commands(http, sandbox_id)) if each.id.endswith(text)]
    if not ids:
        raise NotFound(
            f"no command in the sandbox's history has an id that ends in {text}; see `space ps -a`"
        )
    if len(ids) > 1:
        raise InvalidRequest(f"the ids of {len(ids)} commands end in {text}; give more of it")
    return ids[0]


def outcome(command: CommandInfo) -> str:
    if command.state == "running":
        return "frozen" if command.saved_at else "running"
    if command.state == "lost":
        return "lost"
    if command.status == "timed_out":
        return "timed out"
    word = "out of memory" if command.reason else "killed" if command.status == "signaled" else "exited"
    return f"{word} ({command.exit_code})"


def elapsed(command: CommandInfo) -> str:
    if command.state == "lost":
        return ""
    end = command.ended_at or command.saved_at or datetime.now(UTC)
    return length_of_time(max((end - command.started_at).total_seconds(), 0))


def length_of_time(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 10 else 0}f}s"
    minutes, hours = int(seconds // 60 % 60), int(seconds // 3600)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{int(seconds % 60):02}s"
