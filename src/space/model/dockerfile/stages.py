"""A whole Dockerfile: its stages, and how they refer to each other.

A stage that the target needs is planned twice. `parse` does so without the base image, with UNKNOWN for
whatever that may set, so that a bad file fails before anything runs. `Stage.plan` then plans it for real.
Of the other stages, only the syntax counts.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from space.model.dockerfile.plan import Planner
from space.model.dockerfile.platforms import automatic_args, check_platform
from space.model.dockerfile.scope import StageNames
from space.model.dockerfile.steps import ImageConfig, Plan
from space.model.dockerfile.syntax import Instruction, at_line, read_instructions
from space.model.dockerfile.variables import DEFAULT_PATH, PROXY_NAMES, Variables
from space.model.dockerfile.words import UNKNOWN, ExpansionBudget, check_size, split_words
from space.model.errors import InvalidRequest
from space.model.limits import MAX_NAME_BYTES
from space.model.text import printable

MAX_STAGES = 128

_KNOWN_BASE = {"PATH": DEFAULT_PATH}.get


@dataclass(frozen=True)
class Stage:
    index: int
    name: str | None  # In lower case.
    line: int
    text: str
    base: int | str  # An earlier stage, or an image.
    _instructions: list[Instruction] = field(repr=False, compare=False)  # From its FROM on.
    _names: StageNames = field(repr=False, compare=False)
    _top: Variables = field(repr=False, compare=False)  # As they are at the first FROM.
    _architecture: str = field(repr=False, compare=False)

    def plan(
        self,
        inherited: ImageConfig,
        args: Mapping[str, str] | None = None,
        *,
        budget: ExpansionBudget | None = None,
        fallback: Callable[[str], str | None] = _KNOWN_BASE,
    ) -> Plan:
        """`args` are those of the plan of the stage that it is built on."""
        (start, *body), top = self._instructions, self._top
        with at_line(self.line):
            check_platform(top.expand(start.flag("platform"), start.escape), self._architecture)
            triggers = self._triggers(inherited)
        own = {name: value for name, value in (args or {}).items() if name not in inherited.env}
        variables = Variables(
            top.given, top.args, budget or ExpansionBudget(), own, dict(inherited.env), fallback
        )
        return Planner(inherited, variables, self._names).plan([*triggers, *body])

    def _triggers(self, inherited: ImageConfig) -> list[Instruction]:
        try:
            triggers = read_instructions("\n".join(inherited.onbuild))
        except InvalidRequest as error:
            raise InvalidRequest(f"the base's ONBUILD: {error.message.partition(': ')[2]}") from None
        if any(trigger.keyword in ("FROM", "ONBUILD") for trigger in triggers):
            raise InvalidRequest("the base's ONBUILD cannot be a FROM or an ONBUILD")
        return [replace(trigger, line=self.line, text=f"ONBUILD {trigger.text}") for trigger in triggers]


@dataclass(frozen=True)
class Dockerfile:
    stages: list[Stage]
    target: Stage
    images: list[str]  # Those that the target needs, as they are written. Some may be templates.
    unused_args: list[str]


def parse(text: str, args: Mapping[str, str], architecture: str, target: str | None = None) -> Dockerfile:
    preamble, *groups = _grouped(instructions := read_instructions(text))
    names = [_stage_name(group[0]) for group in groups]
    automatic = automatic_args(architecture) | {"TARGETSTAGE": target or [None, *names][-1] or "default"}
    automatic |= {name: args[name] for name in automatic.keys() & args.keys()}
    top = Variables(dict(args), {}, ExpansionBudget(), automatic)
    for instruction in preamble:
        with at_line(instruction.line):
            if instruction.keyword != "ARG":
                raise InvalidRequest(f"{instruction.keyword} comes before the first FROM")
            top.declare(instruction)
    if not groups:
        with at_line(1):
            raise InvalidRequest("the Dockerfile has no FROM")

    stages = []
    for index, group in enumerate(groups):
        start, seen = group[0], StageNames(names, index)
        base = _base(start, top, seen)
        stages.append(
            Stage(index, names[index], start.line, start.text, base, group, seen, top, architecture)
        )
    dry_run = _DryRun(stages, top.budget)
    dry_run.check(chosen := _target(stages, target))
    known = {*automatic, *_declared(instructions)}
    unused = sorted(name for name in args if name not in known and name.lower() not in PROXY_NAMES)
    return Dockerfile(stages, chosen, list(dict.fromkeys(dry_run.images)), unused)


class _DryRun:
    """Plans a stage and those that it needs, without their images."""

    def __init__(self, stages: list[Stage], budget: ExpansionBudget) -> None:
        self.images: list[str] = []
        self._stages = stages
        self._budget = budget
        self._plans: dict[int, tuple[Plan, bool]] = {}

    def check(self, stage: Stage) -> tuple[Plan, bool]:
        """Returns the stage's plan, and whether its variables are independent of any image."""
        if stage.index not in self._plans:
            below, is_known = self._visit(stage.base)
            fallback = _KNOWN_BASE if is_known else lambda name: UNKNOWN
            plan = stage.plan(below.config, below.args, budget=self._budget, fallback=fallback)
            self._plans[stage.index] = plan, is_known
            for origin in plan.origins:
                self._visit(origin)
        return self._plans[stage.index]

    def _visit(self, origin: int | str) -> tuple[Plan, bool]:
        if isinstance(origin, int):
            return self.check(self._stages[origin])
        if origin == "scratch":
            return Plan([], ImageConfig(), []), True
        self.images.append(origin)
        return Plan([], ImageConfig(cwd=UNKNOWN), []), False


def _grouped(instructions: list[Instruction]) -> list[list[Instruction]]:
    """Groups instructions: those before the first FROM, and then each stage's."""
    groups: list[list[Instruction]] = [[]]
    for instruction in instructions:
        if instruction.keyword == "FROM":
            if len(groups) > MAX_STAGES:
                with at_line(instruction.line):
                    raise InvalidRequest(f"a Dockerfile may have at most {MAX_STAGES} stages")
            groups.append([])
        groups[-1].append(instruction)
    return groups


def _stage_name(start: Instruction) -> str | None:
    with at_line(start.line):
        match list(split_words(start.rest.lower(), start.escape)):
            case [_]:
                return None
            case [_, "as", name]:
                check_size(name, "a stage's name", MAX_NAME_BYTES)
                if not re.fullmatch("[a-z][a-z0-9_.-]*", name):
                    raise InvalidRequest(
                        f"'{printable(name)}' cannot name a stage: "
                        "use a letter, then letters, digits and _ . -"
                    )
                return name
        raise InvalidRequest("write FROM IMAGE or FROM IMAGE AS NAME")


def _base(start: Instruction, top: Variables, names: StageNames) -> int | str:
    written = next(split_words(start.rest, start.escape))
    with at_line(start.line):
        if not (image := top.expand(written, start.escape)):
            raise InvalidRequest(f"{printable(written)} leaves the image's name empty")
        return names.base(image)


def _target(stages: list[Stage], name: str | None) -> Stage:
    for stage in reversed(stages):
        if not name or stage.name == name.lower():
            return stage
    named = ", ".join(stage.name for stage in stages if stage.name) or "none has a name"
    raise InvalidRequest(f"no stage is named '{printable(str(name))}' ({printable(named)})", field="target")


def _declared(instructions: list[Instruction]) -> set[str]:
    declarations = (each for each in instructions if each.keyword == "ARG")
    return {word.partition("=")[0] for each in declarations for word in split_words(each.rest, each.escape)}
