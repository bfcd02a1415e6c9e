"""The variables that make programs work in a sandbox, and the files that keep them through sudo and su."""

import os
from contextlib import suppress
from pathlib import Path

from space.guest import java, trust
from space.guest.kernels import old_gvisor

_PROFILE = Path("/etc/profile.d/space.sh")
_SUDOERS = Path("/etc/sudoers.d/space-variables")
_JAVA = "JAVA_TOOL_OPTIONS"


def for_commands() -> dict[str, str]:
    needs_options = java.needs_options() and not os.path.exists(java.DEBIANS_SETTINGS)  # noqa: PTH110
    return _fixed() | ({_JAVA: java.OPTIONS} if needs_options else {})


def keep_for_other_users() -> None:
    """sudo and a login start from an empty environment. sudo may be installed only later."""
    lines = [_default(name, value) for name, value in _fixed().items()]
    if java.needs_options():
        lines.append(f"[ -e {java.DEBIANS_SETTINGS} ] || {_default(_JAVA, java.OPTIONS)}")
    _write(_PROFILE, [*lines, old_gvisor.KEEP_TERMINAL], 0o644)
    # Only these values. With one of their own, a user who may run a single command as root could run any.
    kept = _fixed() | {_JAVA: java.OPTIONS}
    _write(_SUDOERS, [f'Defaults env_keep += "{name}={value}"' for name, value in kept.items()], 0o440)


def original_files() -> dict[Path, None]:
    return dict.fromkeys((_PROFILE.resolve(), _SUDOERS.resolve()))


def _fixed() -> dict[str, str]:
    return trust.VARIABLES | old_gvisor.variables()


def _default(name: str, value: str) -> str:
    return f'export {name}="${{{name}-{value}}}"'


def _write(path: Path, lines: list[str], mode: int) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(["# Written by Space. It is left out of templates.", *lines, ""]))
        path.chmod(mode)
