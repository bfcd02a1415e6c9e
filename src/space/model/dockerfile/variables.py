"""The variables in scope at one point of a Dockerfile: ARG and ENV."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from space.model import limits
from space.model.dockerfile.syntax import Instruction
from space.model.dockerfile.words import (
    ExpansionBudget,
    check_size,
    check_text,
    expand,
    split_first,
    split_words,
)
from space.model.errors import InvalidRequest
from space.model.text import printable

PROXY_NAMES = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy")
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Variables:
    """Of an ARG and an ENV of one name, the later holds. Only ENV lasts into the image."""

    given: Mapping[str, str]  # By whoever starts the build.
    outer: Mapping[str, str]  # The ARGs before the first FROM.
    budget: ExpansionBudget
    args: dict[str, str]  # Those that no ENV has overridden.
    env: dict[str, str] = field(default_factory=dict)
    fallback: Callable[[str], str | None] = lambda name: None  # For a name that neither has.

    def expand(self, word: str, escape: str) -> str:
        return expand(word, escape, self._lookup, self.budget)

    def expand_heredoc(self, text: str) -> str:
        return expand(text, "\\", self._lookup, self.budget, has_quotes=False)

    def for_command(self) -> dict[str, str]:
        return self.env | self.args

    def declare(self, instruction: Instruction) -> None:
        for word in split_words(instruction.rest, instruction.escape):
            name, equals, default = word.partition("=")
            if (value := self.given.get(name)) is not None:
                check_text(value, f"the build argument {printable(name)}")
            else:
                value = self.expand(default, instruction.escape) if equals else self.outer.get(name)
            check_variable(name, value or "")
            if value is not None:
                self.args[name] = value
        self._check()

    def assign(self, instruction: Instruction) -> None:
        # Every value sees the variables as they were before this instruction.
        assigned = {}
        for written in _assignments(instruction):
            name, value = (self.expand(part, instruction.escape) for part in written)
            check_variable(name, value)
            assigned[name] = value
        self.env |= assigned
        self.args = {name: value for name, value in self.args.items() if name not in assigned}
        self._check()

    def proxies(self) -> dict[str, str]:
        """Returns the proxy arguments, which reach RUN without an ARG, in upper and lower case."""
        found: dict[str, str] = {}
        for name, value in sorted(self.given.items()):
            if name.lower() in PROXY_NAMES:
                check_text(value, f"the build argument {name}")
                check_variable(name, value)
                found |= {name.lower(): value, name.upper(): value}
        return found

    def _check(self) -> None:
        variables = self.for_command()
        if len(variables) > limits.MAX_ENV_ENTRIES:
            raise InvalidRequest(f"there are more than {limits.MAX_ENV_ENTRIES} variables")
        check_size("".join([*variables, *variables.values()]), "the environment", limits.MAX_ENV_BYTES)

    def _lookup(self, name: str) -> str | None:
        value = self.args.get(name, self.env.get(name))
        return self.fallback(name) if value is None else value


def _assignments(instruction: Instruction) -> list[tuple[str, str]]:
    words = list(split_words(instruction.rest, instruction.escape))
    if "=" not in words[0]:
        name, value = split_first(instruction.rest)
        if not value:
            raise InvalidRequest(f"ENV {printable(name, 60)} needs a value, as in NAME=VALUE")
        return [(name, value)]
    if stray := next((word for word in words if "=" not in word), None):
        raise InvalidRequest(f"'{printable(stray, 60)}' is not NAME=VALUE: quote a value that has spaces")
    return [word.partition("=")[::2] for word in words]


def check_variable(name: str, value: str) -> None:
    if not name or "=" in name:
        raise InvalidRequest("a variable's name must not be empty or hold =")
    check_size(name, "a variable's name", limits.MAX_KEY_BYTES)
    check_size(value, f"the value of {printable(name)}", limits.MAX_ENV_VALUE_BYTES)
