"""The options of a create and of a command, and their form in a request."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, TypedDict

from space.client.paths import guest_path

Argv = str | Sequence[str | PathLike[str]]
"""A string runs under bash, or `sh` if there is none; a sequence runs as it is."""
Duration = float | str | timedelta
"""Seconds, or a duration such as `5m`."""
Metadata = Mapping[str, str | int | bool]
RESOURCES = ("vcpu", "memory_mib", "disk_mib")
_DEFAULT_TEMPLATE = "base"  # As in `model.template`, which is slow to import.
_DURATIONS = ("idle_timeout", "max_lifetime", "queue_timeout")


class SandboxOptions(TypedDict, total=False):
    image: str | None
    """A container image, in place of a template. It is imported at first use, and its CMD is not run."""
    pull: Literal["missing", "always", "never"] | None
    """When to ask the registry for `image`. By default `missing`; `always` follows a tag that has moved."""
    logins: Mapping[str, tuple[str, str]] | None
    """A user and a password for the registry of `image`, by the registry's host."""
    name: str | None
    """Unique in the project. `create_many` numbers several sandboxes: `NAME-1`, `NAME-2` and so on."""
    runtime: str | None
    vcpu: int | None
    memory_mib: int | None
    disk_mib: int | None
    env: Mapping[str, str] | None
    metadata: Metadata | None
    network_policy: Mapping[str, Any] | None
    """From `space.policy`, or as the API has it. By default the template's, or else no network."""
    snapshot: str | None
    """A snapshot's id, to run on from; it decides the template, the runtime and the size."""
    idle_timeout: Duration | None
    """By default 6 hours. If it is given, using a suspended or stopped sandbox also wakes it."""
    idle_action: Literal["pause", "suspend", "stop", "delete"] | None
    auto_lifecycle: Mapping[str, Any] | None
    max_lifetime: Duration | None
    """It is deleted after this long, even if it is busy."""
    queue_timeout: Duration | None
    """How long it may wait for room on a full host; 0 fails at once. By default the server's setting."""
    volumes: Mapping[str, str] | None
    """For each path, a volume's name; with `:ro` after it, to read it only."""
    host_mounts: Mapping[str, str | PathLike[str]] | None
    """For each path, a local directory; with `:ro` after it, to read it only. Live, or synced."""
    mount_user: str | None
    """Who owns the files of `host_mounts` in the sandbox. By default the template's user."""
    on_build_log: Callable[[str], object] | None
    """Gets the log of a stock template's build or an image's import. By default it goes to standard error."""


class CommandOptions(TypedDict, total=False):
    cwd: str | PathLike[str] | None
    cwd_as_root: bool | None
    """Enters `cwd` before it becomes `user`, as Docker does, so that the user needs no access to it."""
    env: Mapping[str, str] | None
    user: str | None
    timeout: float | str | None
    """Seconds, or a duration such as `5m`. When it is up, the command and all its children are killed."""
    stdin: bool | None
    """Whether it reads what `write` sends. Otherwise its input is empty."""
    pty: bool | tuple[int, int] | None
    """Runs it on a terminal of these columns and rows; True for 80 and 24. All its output is `stdout`."""


def to_argv(argv: Argv) -> str | list[str]:
    return argv if isinstance(argv, str) else [guest_path(word) for word in argv]


def given(options: Mapping[str, object], known: frozenset[str]) -> dict[str, Any]:
    """Returns the options that were set. A misspelt one raises TypeError, as a misspelt argument would."""
    if unknown := options.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; there are {', '.join(sorted(known))}")
    return {
        name: dict(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if value is not None
    }


def duration(length: Duration) -> str:
    if isinstance(length, str):
        return length
    return f"{length.total_seconds() if isinstance(length, timedelta) else length:.6f}s"


def logins_of(logins: Mapping[str, tuple[str, str]]) -> list[dict[str, str]]:
    return [{"registry": host, "username": user, "password": key} for host, (user, key) in logins.items()]


def filters_of(metadata: Metadata | None) -> list[tuple[str, str]]:
    return [
        ("metadata", f"{key}={str(value).lower() if isinstance(value, bool) else value}")
        for key, value in (metadata or {}).items()
    ]


def body_of(
    template: str | None, options: SandboxOptions, live_mounts: Sequence[object] = ()
) -> dict[str, Any]:
    body = given(options, SandboxOptions.__optional_keys__)
    if template is None and not body.keys() & {"snapshot", "image"}:
        template = _DEFAULT_TEMPLATE
    if template is not None:
        body["template"] = template
    if logins := body.pop("logins", None):
        body["logins"] = logins_of(logins)
    for name in (
        "on_build_log",
        "host_mounts",
        "mount_user",
    ):  # For `space.client.host_mounts`, the last two.
        body.pop(name, None)
    if live_mounts:
        body["host_mounts"] = list(live_mounts)
    if volumes := body.pop("volumes", None):
        body["volume_mounts"] = [
            {"volume": name, "mount": path, "permissions": how or "rw"}
            for path, (name, _, how) in ((path, text.partition(":")) for path, text in volumes.items())
        ]
    body["resources"] = {name: body.pop(name) for name in RESOURCES if name in body}
    return body | {name: duration(body[name]) for name in _DURATIONS if name in body}
