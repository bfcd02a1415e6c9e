"""The variables in scope at one point of a Dockerfile: ARG and ENV."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from space.model import limits
from space.model.dockerfile.syntax import Instruction
from space.model.dockerfile.words import (
    UNKNOWN,
    Budget,
    check_size,
    check_text,
    expand,
    split_first,
    split_words,
)
from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_DECLARATIONS = 1000
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Declaration:
    """An ARG that has a value. It lasts into the stages that are built on its own."""

    name: str
    value: str
    default: str
    escape: str


@dataclass
class Variables:
    given: Mapping[str, str]  # By whoever starts the build.
    outer: Mapping[str, str]  # The ARGs before the first FROM.
    budget: Budget
    args: dict[str, str]
    env: dict[str, str] = field(default_factory=dict)
    base_is_known: bool = True
    declarations: list[Declaration] = field(default_factory=list)
    consumed: set[str] = field(default_factory=set)

    def expand(self, word: str, escape: str) -> str:
        return expand(word, escape, self._lookup, self.budget)

    def for_command(self) -> dict[str, str]:
        return self.args | self.env

    def inherit(self, declarations: list[Declaration]) -> None:
        for old in declarations:
            needs_base = UNKNOWN in old.value and self.base_is_known
            self.args[old.name] = self.expand(old.default, old.escape) if needs_base else old.value
        self.declarations += declarations

    def declare(self, instruction: Instruction) -> None:
        for word in split_words(instruction.rest, instruction.escape):
            written, equals, default = word.partition("=")
            name = self.expand(written, instruction.escape)
            value = self.expand(default, instruction.escape) if equals else self.outer.get(name)
            if name in self.given:
                value = self.given[name]
                check_text(value, f"the build argument {printable(name)}")
                self.consumed.add(name)
            _check_variable(name, value or "")
            if value is not None:
                if len(self.declarations) == MAX_DECLARATIONS:
                    raise InvalidRequest(f"a stage may set at most {MAX_DECLARATIONS} ARGs")
                self.args[name] = value
                self.declarations.append(Declaration(name, value, default, instruction.escape))
        self.check()

    def assign(self, instruction: Instruction) -> None:
        # Every value sees the variables as they were before this instruction.
        assigned = {}
        for written in _assignments(instruction):
            name, value = (self.expand(part, instruction.escape) for part in written)
            _check_variable(name, value)
            assigned[name] = value
        self.env |= assigned
        self.check()

    def check(self) -> None:
        variables = self.for_command()
        if len(variables) > limits.MAX_ENV_ENTRIES:
            raise InvalidRequest(f"there are more than {limits.MAX_ENV_ENTRIES} variables")
        check_size("".join([*variables, *variables.values()]), "the environment", limits.MAX_ENV_BYTES)

    def _lookup(self, name: str) -> str | None:
        value = self.env.get(name, self.args.get(name))
        if value is not None:
            return value
        if not self.base_is_known:
            return UNKNOWN
        return DEFAULT_PATH if name == "PATH" else None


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


def _check_variable(name: str, value: str) -> None:
    if not name or "=" in name:
        raise InvalidRequest("a variable's name must not be empty or hold =")
    check_size(name, "a variable's name", limits.MAX_KEY_BYTES)
    check_size(value, f"the value of {printable(name)}", limits.MAX_ENV_VALUE_BYTES)
