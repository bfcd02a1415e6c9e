"""What each instruction within a stage does."""

from dataclasses import replace

from space.model import limits
from space.model.dockerfile import paths
from space.model.dockerfile.copies import copy_steps, file_name
from space.model.dockerfile.heredocs import words_with_markers
from space.model.dockerfile.mounts import read_mounts
from space.model.dockerfile.scope import Scope, StageNames
from space.model.dockerfile.steps import (
    BindMount,
    ImageConfig,
    InlineFile,
    MakeDirectoryStep,
    Plan,
    RunStep,
    Step,
)
from space.model.dockerfile.syntax import Instruction, at_line
from space.model.dockerfile.variables import Variables
from space.model.dockerfile.words import check_size, user_name
from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_STEPS = 2000

# For each flag of RUN, the values that are supported.
_RUN_FLAGS = {"network": ("default", "none"), "security": ("sandbox",), "device": ()}


class Planner:
    """Turns one stage's instructions into steps. Use an instance only once."""

    def __init__(self, inherited: ImageConfig, variables: Variables, stages: StageNames) -> None:
        self._config = replace(inherited, onbuild=[])
        self._variables = variables
        self._stages = stages
        self._steps: list[Step] = []
        self._notes: list[str] = []
        self._has_own_cmd = False
        self._ignores_cmd = False

    def plan(self, instructions: list[Instruction]) -> Plan:
        for instruction in instructions:
            with at_line(instruction.line):
                self._apply(Scope(instruction, self._variables, self._stages, self._config.cwd or "/"))
                if len(self._steps) > MAX_STEPS:
                    raise InvalidRequest(f"a stage may have at most {MAX_STEPS} steps, counting each URL")
        cmd = [] if self._ignores_cmd else self._config.cmd
        config = replace(self._config, env=self._variables.env, cmd=cmd)
        return Plan(self._steps, config, self._notes, self._variables.args)

    def _apply(self, scope: Scope) -> None:
        instruction = scope.instruction
        match instruction.keyword:
            case "ARG":
                self._variables.declare(instruction)
            case "ENV":
                self._variables.assign(instruction)
            case "RUN":
                self._run(scope)
            case "COPY" | "ADD":
                self._steps += copy_steps(scope)
            case "WORKDIR":
                path = paths.absolute(scope.expand(instruction.rest) or ".", scope.cwd)
                self._config = replace(self._config, cwd=path)
                self._steps.append(
                    MakeDirectoryStep(instruction.line, instruction.text, path, self._config.user)
                )
            case "USER":
                self._config = replace(self._config, user=user_name(scope.expand(instruction.rest)))
            case "SHELL":
                if not instruction.array:
                    raise InvalidRequest('SHELL needs a JSON array, such as ["/bin/bash", "-c"]')
                self._config = replace(self._config, shell=_program(self._argv(instruction)))
            case "CMD":
                self._config = replace(self._config, cmd=self._argv(instruction))
                self._has_own_cmd = True
            case "ENTRYPOINT":
                self._entrypoint(instruction)
            case "ONBUILD":
                self._config = replace(self._config, onbuild=[*self._config.onbuild, instruction.rest])
            case keyword:
                self._notes.append(f"line {instruction.line}: {keyword} has no effect")

    def _argv(self, instruction: Instruction, script: str | None = None) -> list[str]:
        argv = instruction.array
        if argv is None:
            argv = [*self._config.shell, instruction.rest if script is None else script]
        if len(argv) > limits.MAX_ARGUMENTS:
            raise InvalidRequest(f"a command may have at most {limits.MAX_ARGUMENTS} arguments")
        check_size("".join(argv), "the command", limits.MAX_BUILD_COMMAND_BYTES)
        for argument in argv:
            check_size(argument, "an argument", limits.MAX_ARGUMENT_BYTES)
        return list(argv)

    def _run(self, scope: Scope) -> None:
        instruction = scope.instruction
        for flag, supported in _RUN_FLAGS.items():
            if (value := instruction.flag(flag)) and value not in supported:
                raise InvalidRequest(f"RUN --{flag}={printable(value, 60)} is not supported")
        mounts, notes = read_mounts(scope)
        self._notes += [f"line {instruction.line}: {note}" for note in notes]
        script, file = _script(instruction)
        if file:
            mounts.append(BindMount(script, file, file.name, is_read_only=True))
        self._steps.append(
            RunStep(
                instruction.line,
                instruction.text,
                _program(self._argv(instruction, script)),
                self._variables.for_command(),
                scope.cwd,
                self._config.user,
                mounts,
                has_network=instruction.flag("network") != "none",
                proxy_env=self._variables.proxies(),
            )
        )

    def _entrypoint(self, instruction: Instruction) -> None:
        argv = self._argv(instruction)
        self._ignores_cmd = instruction.array is None
        self._config = replace(
            self._config,
            entrypoint=[] if argv == [""] else argv,  # A common way to clear it.
            cmd=self._config.cmd if self._has_own_cmd else [],
        )


def _script(instruction: Instruction) -> tuple[str, InlineFile | None]:
    """Returns the shell's script. A lone here-document is the script or, with a #!, a file to run."""
    command, heredocs = instruction.rest, instruction.heredocs
    if not heredocs or list(words_with_markers(command)) != [heredocs[0].marker]:
        return "\n".join([command, *(heredoc.text + heredoc.name for heredoc in heredocs)]), None
    if not heredocs[0].text.startswith("#!"):
        return heredocs[0].text, None
    file = InlineFile(file_name(heredocs[0]), heredocs[0].text, 0o755)
    return f"/dev/pipes/{file.name}", file


def _program(argv: list[str]) -> list[str]:
    if not argv or not argv[0]:
        raise InvalidRequest("the program's name must not be empty")
    return argv
