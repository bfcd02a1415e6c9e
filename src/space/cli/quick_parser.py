"""Reads the arguments of `run` and `exec` without typer, which takes longer to start than they take to run.

It accepts only what is plainly right. Help, mistakes and rare spellings such as `-ny` are left to typer, and
`commands.py` remains the definition of both commands: a test compares the two.
"""

from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from space.cli.values import PullPolicy


class Option(NamedTuple):
    parameter: str
    convert: Callable[[str], object] | None = str
    """None for a flag. It raises ValueError for a bad value."""
    is_repeatable: bool = False


class CommandLine(NamedTuple):
    """The arguments by parameter name, as typer would pass them."""

    root: dict[str, Any]
    command: dict[str, Any]


def _digits(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError(text)
    return int(text)


def _by_name(options: Mapping[str, Option]) -> dict[str, Option]:
    return {name: option for names, option in options.items() for name in names.split()}


_ROOT = {"--data-dir": Option("data_dir", Path), "--context": Option("context")}
_SHARED = {
    "--env -e": Option("env", is_repeatable=True),
    "--env-file": Option("env_file", Path, is_repeatable=True),
    "--cwd -w": Option("cwd"),
    "--user -u": Option("user"),
    "--timeout": Option("timeout"),
    "--shell -c": Option("shell", None),
    "--tty": Option("tty", None),
    "--interactive -i": Option("interactive", None),
    "--no-stdin -n": Option("no_stdin", None),
}
_EXEC = _SHARED | {"-t": Option("tty", None), "--detach -d": Option("detach", None)}
_RUN = _SHARED | {
    "--template -t": Option("template"),
    "--image": Option("image"),
    "--pull": Option("pull", PullPolicy),
    "--runtime": Option("runtime"),
    "--vcpu": Option("vcpu", _digits),
    "--memory -m": Option("memory"),
    "--disk": Option("disk"),
    "--volume -v": Option("volume", is_repeatable=True),
    "--allow": Option("allow", is_repeatable=True),
    "--deny": Option("deny", is_repeatable=True),
    "--profile": Option("profile", is_repeatable=True),
    "--secret": Option("secret", is_repeatable=True),
    "--policy": Option("policy_file", Path),
    "--yes -y": Option("yes", None),
}
OPTIONS = {"exec": _by_name(_EXEC), "run": _by_name(_RUN)}


def parse(arguments: list[str]) -> CommandLine | None:
    """Returns None if typer must read them."""
    words, found = deque(arguments), CommandLine({}, {})
    try:
        _read_options(words, _ROOT, found.root)
        options = OPTIONS[name := words.popleft()]
        _read_options(words, options, found.command)
        if name == "exec":
            if words[0] == "--":
                return None
            found.command["sandbox"] = words.popleft()
            _read_options(words, options, found.command)
        if words[0] == "--":
            words.popleft()
    except (LookupError, ValueError):
        return None
    found.command["command"] = list(words)
    return found if words else None


def _read_options(words: deque[str], options: Mapping[str, Option], found: dict[str, Any]) -> None:
    """Takes options from `words`, up to an operand or `--`."""
    while words[0].startswith("-") and words[0] != "--":
        word = words.popleft()
        name, has_value, text = word.partition("=") if word.startswith("--") else (word, "", "")
        parameter, convert, is_repeatable = options[name]
        if convert:
            value = convert(text if has_value else words.popleft())
            found[parameter] = [*found.get(parameter, ()), value] if is_repeatable else value
        elif has_value:
            raise ValueError(word)
        else:
            found[parameter] = True
