"""The variables of an E2B build: its base's, under those of its ENV steps."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from space.api.e2b.envd.auth import SHELL
from space.model import limits
from space.model.dockerfile.variables import DEFAULT_PATH
from space.model.dockerfile.words import ExpansionBudget, expand
from space.model.errors import InvalidRequest
from space.model.text import printable

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_PLAIN = r"""[^{}()`'"\\]"""
# The SDKs have removed a Dockerfile's quotes and escapes, so all else is text. A shell runs nothing in these.
_REFERENCE = re.compile(
    rf"(\${_NAME}|\$\{{{_NAME}(?:(?::?[-+]|[#%/])(?:\$\{{{_NAME}\}}|{_PLAIN})*+)?\}})",
)


class BuildVariables:
    def __init__(self, base: Mapping[str, str] | None) -> None:
        """With no base, the steps are only being checked, and any variable may turn out to be set."""
        self.env = dict(base or {})
        self._unset = None if base is not None else "unknown"
        self._budget = ExpansionBudget()

    def assign(self, arguments: Sequence[str], implied: Mapping[str, str]) -> None:
        for name, value in parse_pairs(arguments):
            self.env[name] = self.expand(value, implied)
            if len(f"{name}={self.env[name]}".encode()) > limits.MAX_VARIABLE_BYTES:
                raise InvalidRequest(f"{printable(name, 60)} exceeds {limits.MAX_VARIABLE_BYTES} bytes")
        if len(self.env) > limits.MAX_ENV_ENTRIES:
            raise InvalidRequest(f"there are more than {limits.MAX_ENV_ENTRIES} variables")
        if len("".join([*self.env, *self.env.values()]).encode()) > limits.MAX_ENV_BYTES:
            raise InvalidRequest(f"the variables exceed {limits.MAX_ENV_BYTES} bytes in all")

    def expand(self, text: str, implied: Mapping[str, str]) -> str:
        """`implied` has what a step gets without being given it, such as HOME."""
        defaults = {"PATH": DEFAULT_PATH, **implied}

        def value_of(name: str) -> str | None:
            return self.env.get(name, defaults.get(name, self._unset))

        return _REFERENCE.sub(lambda found: expand(found[0], "\\", value_of, self._budget), text)


def parse_pairs(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    if len(arguments) % 2:
        raise InvalidRequest("ENV needs a value for each name")
    for name, value in zip(arguments[::2], arguments[1::2], strict=True):
        if not name or "=" in name:
            raise InvalidRequest("a variable's name must not be empty or contain =")
        yield name, value


def with_variables(pairs: Sequence[tuple[str, str]], argv: list[str]) -> list[str]:
    """Wraps a command in a shell that expands the variables, since it is fixed before the base is known."""
    if not pairs:
        return argv
    exports, others = [], []
    for name, value in pairs:
        parts = _REFERENCE.split(value)
        words = (f'"{part}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts))
        assignment = shlex.quote(f"{name}=") + "".join(words)
        if re.fullmatch(_NAME, name):
            exports.append(f"export {assignment}; ")
        else:
            others.append(assignment)
    script = f'{"".join(exports)}exec /.space/bin/busybox env -- {" ".join(others)} "$@"'
    if len(script.encode()) > limits.MAX_ARGUMENT_BYTES:
        raise InvalidRequest(f"the start command's variables exceed {limits.MAX_ARGUMENT_BYTES} bytes")
    return [SHELL, "-c", script, SHELL, *argv]
