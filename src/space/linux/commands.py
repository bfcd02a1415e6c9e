"""Runs the host's tools."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from space.model.errors import HostError
from space.model.text import printable

# Not the caller's: sudo and cron leave out sbin, and a user's own tools must not run as root.
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_LOGIN = re.compile(r"(?<=://)\S*@")  # A tool may quote the URL of a proxy or a mirror.

Argv = Sequence[str | Path]


class ToolFailed(HostError):
    """A tool exited with an error. The message has its last lines, and `output` has all of it."""

    output = ""


def find(program: str) -> str | None:
    return shutil.which(program, path=PATH)


def run(
    argv: Argv,
    *,
    stdin: bytes = b"",
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    timeout_s: float = 60,
    name: str | None = None,
) -> bytes:
    """Returns the tool's output. Errors quote its last lines, not its arguments, which may be secret."""
    name = name or Path(argv[0]).name
    try:
        result = subprocess.run(
            argv,
            input=stdin,
            cwd=cwd,
            env={**os.environ, "PATH": PATH, "LC_ALL": "C.UTF-8", **(env or {})},
            timeout=timeout_s,
            capture_output=True,
        )
    except FileNotFoundError:
        raise HostError(f"{argv[0]} is not installed", hint="Run `space setup`.") from None
    except OSError as error:
        raise HostError(f"cannot run {name}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise HostError(f"{name} did not finish within {timeout_s:g} s") from None
    if result.returncode:
        output = _LOGIN.sub("", (result.stderr or result.stdout).decode(errors="replace"))
        tail = "".join(f"\n  {printable(line)}" for line in output.strip().splitlines()[-8:])
        failure = ToolFailed(f"{name} failed with exit code {result.returncode}{tail}")
        failure.output = output
        raise failure
    return result.stdout
