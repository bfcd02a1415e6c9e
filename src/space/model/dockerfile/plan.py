"""What each instruction within a stage does."""

import re
from collections.abc import Mapping
from dataclasses import replace

from space.model import limits
from space.model.dockerfile import paths
from space.model.dockerfile.steps import Config, Copy, MakeDirectory, Plan, Run, Step
from space.model.dockerfile.syntax import Instruction, at_line
from space.model.dockerfile.variables import Variables
from space.model.dockerfile.words import UNKNOWN, check_size, split_words
from space.model.errors import InvalidRequest
from space.model.text import printable


class Planner:
    """For one use. `origins` has what each `COPY --from` names, by line."""

    def __init__(self, inherited: Config, variables: Variables, origins: Mapping[int, int | str]) -> None:
        self._config = inherited
        self._variables = variables
        self._origins = origins
        self._steps: list[Step] = []
        self._notes: list[str] = []
        self._has_own_cmd = False
        self._ignores_cmd = False

    def plan(self, instructions: list[Instruction]) -> Plan:
        for instruction in instructions:
            with at_line(instruction.line):
                self._follow(instruction)
        cmd = [] if self._ignores_cmd else self._config.cmd
        return Plan(self._steps, replace(self._config, env=self._variables.env, cmd=cmd), self._notes)

    @property
    def _cwd(self) -> str:
        return self._config.cwd or "/"

    def _follow(self, instruction: Instruction) -> None:
        match instruction.keyword:
            case "ARG":
                self._variables.declare(instruction)
            case "ENV":
                self._variables.assign(instruction)
            case "RUN":
                self._run(instruction)
            case "COPY" | "ADD":
                self._copy(instruction)
            case "WORKDIR":
                self._workdir(instruction)
            case "USER":
                user = self._variables.expand(instruction.rest, instruction.escape)
                self._config = replace(self._config, user=_user(user))
            case "SHELL":
                if not instruction.array:
                    raise InvalidRequest('SHELL needs a JSON array, such as ["/bin/bash", "-c"]')
                self._config = replace(self._config, shell=_program(self._argv(instruction)))
            case "CMD":
                self._config = replace(self._config, cmd=self._argv(instruction))
                self._has_own_cmd = True
            case "ENTRYPOINT":
                self._entrypoint(instruction)
            case keyword:
                self._notes.append(f"line {instruction.line}: {keyword} has no effect")

    def _argv(self, instruction: Instruction) -> list[str]:
        argv = [*self._config.shell, instruction.rest] if instruction.array is None else instruction.array
        if len(argv) > limits.MAX_ARGUMENTS:
            raise InvalidRequest(f"a command may have at most {limits.MAX_ARGUMENTS} arguments")
        check_size("".join(argv), "the command", limits.MAX_COMMAND_BYTES)
        for argument in argv:
            check_size(argument, "an argument", limits.MAX_ARGUMENT_BYTES)
        return list(argv)

    def _run(self, instruction: Instruction) -> None:
        argv, env = _program(self._argv(instruction)), self._variables.for_command()
        self._steps.append(Run(instruction.line, instruction.text, argv, env, self._cwd, self._config.user))

    def _workdir(self, instruction: Instruction) -> None:
        path = paths.absolute(self._variables.expand(instruction.rest, instruction.escape), self._cwd)
        self._config = replace(self._config, cwd=path)
        self._steps.append(MakeDirectory(instruction.line, instruction.text, path, self._config.user))

    def _entrypoint(self, instruction: Instruction) -> None:
        argv = self._argv(instruction)
        self._ignores_cmd = instruction.array is None
        self._config = replace(
            self._config,
            entrypoint=[] if argv == [""] else argv,  # A common way to clear it.
            cmd=self._config.cmd if self._has_own_cmd else [],
        )

    def _copy(self, instruction: Instruction) -> None:
        words = instruction.array
        if words is None:
            words = list(split_words(instruction.rest, instruction.escape))
        if len(words) < 2:
            raise InvalidRequest(f"{instruction.keyword} needs a source and a destination")
        if len(words) > limits.MAX_ARGUMENTS:
            raise InvalidRequest(f"{instruction.keyword} may have at most {limits.MAX_ARGUMENTS} paths")
        *sources, destination, owner, mode = (
            self._variables.expand(word, instruction.escape)
            for word in [*words, instruction.flags.get("chown", ""), instruction.flags.get("chmod", "")]
        )
        origin = self._origins.get(instruction.line)
        self._steps.append(
            Copy(
                instruction.line,
                instruction.text,
                sources=[paths.source(source, in_context=origin is None) for source in sources],
                destination=paths.destination(destination, self._cwd, len(sources)),
                origin=origin,
                owner=_user(owner) if owner else None,
                mode=_mode(mode),
                unpack=instruction.keyword == "ADD",
            )
        )


def _program(argv: list[str]) -> list[str]:
    if not argv or not argv[0]:
        raise InvalidRequest("the program's name must not be empty")
    return argv


def _user(text: str) -> str:
    check_size(text, "the user", limits.MAX_NAME_BYTES)
    if not re.fullmatch(r"[^\s:]+(:[^\s:]*)?", text):
        raise InvalidRequest(f"'{printable(text.replace(UNKNOWN, '...'))}' is not USER or USER:GROUP")
    return text.removesuffix(":")


def _mode(text: str) -> int | None:
    if not text or UNKNOWN in text:
        return None
    if not re.fullmatch("0?[0-7]{1,4}", text):
        raise InvalidRequest(f"--chmod must be octal, such as 755, not {printable(text, 60)}")
    return int(text, 8)
