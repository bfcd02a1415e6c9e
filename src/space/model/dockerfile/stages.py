"""A whole Dockerfile: its stages, and how they refer to each other.

Every stage is planned twice. `parse` does so without the base image, with UNKNOWN for whatever that may
set, so that a bad file fails before anything runs. `Stage.plan` then does so in earnest.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from space.model.dockerfile.plan import Planner
from space.model.dockerfile.steps import Config, Plan
from space.model.dockerfile.syntax import Instruction, at_line, read_instructions
from space.model.dockerfile.variables import Declaration, Variables
from space.model.dockerfile.words import Budget, check_size, check_text, split_words
from space.model.errors import InvalidRequest
from space.model.limits import MAX_ENV_VALUE_BYTES, MAX_NAME_BYTES
from space.model.text import printable

MAX_STAGES = 64
MAX_IMAGE_BYTES = 1024

_SPELLINGS = {"amd64": ("amd64", "amd64/v1", "x86_64"), "arm64": ("arm64", "arm64/v8", "aarch64")}
# These reach RUN without an ARG.
_PROXY_ARGS = [
    name
    for scheme in ("http", "https", "ftp", "no", "all")
    for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
]


@dataclass(frozen=True)
class _Body:
    instructions: list[Instruction]
    origins: dict[int, int | str]
    top: Variables  # As they are at the first FROM.
    declarations: list[Declaration]  # Of the stages that this one is built on.

    def planned(self, inherited: Config, budget: Budget, base_is_known: bool) -> tuple[Plan, Variables]:
        given = self.top.given
        proxies = {name: given[name] for name in _PROXY_ARGS if name in given}
        variables = Variables(given, self.top.args, budget, proxies, dict(inherited.env), base_is_known)
        with at_line(self.instructions[0].line):
            for name, value in proxies.items():
                check_text(value, f"the build argument {name}")
                check_size(value, f"the build argument {name}", MAX_ENV_VALUE_BYTES)
            variables.inherit(self.declarations)
        return Planner(inherited, variables, self.origins).plan(self.instructions[1:]), variables


@dataclass(frozen=True)
class Stage:
    index: int
    name: str | None  # In lower case.
    line: int
    text: str
    base: int | str  # An earlier stage, or an image.
    _body: _Body = field(repr=False, compare=False)

    def plan(self, inherited: Config) -> Plan:
        return self._body.planned(inherited, Budget(), base_is_known=True)[0]


@dataclass(frozen=True)
class Dockerfile:
    stages: list[Stage]
    unused_args: list[str]

    def target(self, name: str | None) -> Stage:
        if name is None:
            return self.stages[-1]
        for stage in self.stages:
            if stage.name == name.lower():
                return stage
        named = ", ".join(stage.name for stage in self.stages if stage.name) or "none has a name"
        raise InvalidRequest(f"no stage is named '{printable(name)}' ({printable(named)})", field="target")


def parse(text: str, args: Mapping[str, str], architecture: str) -> Dockerfile:
    preamble, *groups = _grouped(read_instructions(text))
    automatic = _platform_args(architecture)
    top = Variables(dict(args), {}, Budget(), automatic)
    for instruction in preamble:
        with at_line(instruction.line):
            if instruction.keyword != "ARG":
                raise InvalidRequest(f"{instruction.keyword} comes before the first FROM")
            top.declare(instruction)
    if not groups:
        with at_line(1):
            raise InvalidRequest("the Dockerfile has no FROM")

    names: list[str | None] = []
    for group in groups:
        with at_line(group[0].line):
            names.append(_stage_name(group[0], names))

    stages: list[Stage] = []
    outcomes: list[tuple[Config, Variables]] = []
    for index, group in enumerate(groups):
        start = group[0]
        with at_line(start.line):
            _check_platform(start, top, architecture)
            base = _base(start, top, names[:index])
        if isinstance(base, int):
            config, before = outcomes[base]
            declarations, base_is_known = before.declarations, before.base_is_known
        else:
            config, declarations, base_is_known = Config(), [], base == "scratch"
        body = _Body(group, _origins(group, names, index), top, declarations)
        plan, variables = body.planned(config, top.budget, base_is_known)
        outcomes.append((plan.config, variables))
        stages.append(Stage(index, names[index], start.line, start.text, base, body))

    consumed = top.consumed.union(_PROXY_ARGS, *(variables.consumed for _, variables in outcomes))
    return Dockerfile(stages, sorted(args.keys() - consumed))


def _grouped(instructions: list[Instruction]) -> list[list[Instruction]]:
    """What comes before the first FROM, and then each stage."""
    groups: list[list[Instruction]] = [[]]
    for instruction in instructions:
        if instruction.keyword == "FROM":
            if len(groups) > MAX_STAGES:
                with at_line(instruction.line):
                    raise InvalidRequest(f"a Dockerfile may have at most {MAX_STAGES} stages")
            groups.append([])
        groups[-1].append(instruction)
    return groups


def _platform_args(architecture: str) -> dict[str, str]:
    values = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture, "VARIANT": ""}
    return {side + name: value for side in ("BUILD", "TARGET") for name, value in values.items()}


def _stage_name(start: Instruction, earlier: list[str | None]) -> str | None:
    match list(split_words(start.rest.lower(), start.escape)):
        case [_]:
            return None
        case [_, "as", name]:
            check_size(name, "a stage's name", MAX_NAME_BYTES)
            if not re.fullmatch("[a-z][a-z0-9_.-]*", name):
                raise InvalidRequest(
                    f"'{printable(name)}' cannot name a stage: use a letter, then letters, digits and _ . -"
                )
            if name in earlier:
                raise InvalidRequest(f"an earlier stage is already named {name}")
            return name
    raise InvalidRequest("write FROM IMAGE or FROM IMAGE AS NAME")


def _check_platform(start: Instruction, top: Variables, architecture: str) -> None:
    platform = top.expand(start.flags.get("platform", ""), start.escape)
    if platform.lower().removeprefix("linux/") not in ("", "linux", *_SPELLINGS[architecture]):
        raise InvalidRequest(f"cannot build for {printable(platform, 60)}, only for linux/{architecture}")


def _base(start: Instruction, top: Variables, earlier: list[str | None]) -> int | str:
    written = next(split_words(start.rest, start.escape))
    image = _image(top.expand(written, start.escape), written)
    return earlier.index(image.lower()) if image.lower() in earlier else image


def _origins(group: list[Instruction], names: list[str | None], index: int) -> dict[int, int | str]:
    origins = {}
    for instruction in group:
        if "from" in instruction.flags:
            with at_line(instruction.line):
                origins[instruction.line] = _origin(instruction, names, index)
    return origins


def _origin(instruction: Instruction, names: list[str | None], index: int) -> int | str:
    written = instruction.flags["from"]
    if "$" in written:
        raise InvalidRequest("--from cannot hold a variable: name a stage that starts with FROM $VARIABLE")
    origin = _image(written.strip("\"'"), written)
    if re.fullmatch("-?[0-9]+", origin):
        stage = int(origin)
    elif origin.lower() in names:
        stage = names.index(origin.lower())
    else:
        return origin
    if not 0 <= stage < index:
        raise InvalidRequest(f"--from={printable(origin)} is not an earlier stage")
    return stage


def _image(image: str, written: str) -> str:
    if not image:
        raise InvalidRequest(f"{printable(written)} leaves the image's name empty")
    check_size(image, "an image's name", MAX_IMAGE_BYTES)
    return image
