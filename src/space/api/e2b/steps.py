"""The steps of an E2B template as a plan for Space's builder."""

import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Annotated, Literal

from pydantic import Field

from space.api.e2b.bodies import Body
from space.api.e2b.inside import USER_VARIABLE
from space.api.fields import text_up_to
from space.model import limits
from space.model.dockerfile import Config, Copy, MakeDirectory, Plan, Run, Step, paths
from space.model.errors import InvalidRequest
from space.model.text import printable

Argument = Annotated[str, text_up_to(limits.MAX_ARGUMENT_BYTES // 2)]

_LEAST_ARGUMENTS = {"COPY": 2, "RUN": 1, "ENV": 0, "WORKDIR": 1, "USER": 1}
_USER = "[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}"


class TemplateStep(Body):
    prefix = "steps."

    type: Literal["COPY", "RUN", "ENV", "WORKDIR", "USER"]
    args: list[Argument] = Field([], max_length=2 * limits.MAX_ENV_ENTRIES)
    files_hash: Annotated[str, text_up_to(128)] | None = None
    force: bool = False
    # The client has seen to these.
    force_upload: bool = False
    gzip: bool = True
    resolve_symlinks: bool = False


@dataclass(frozen=True)
class Recipe:
    steps: Sequence[TemplateStep]
    uploads: Mapping[str, str]
    """Digests, by the steps' hashes."""
    is_from_image: bool
    keeps_start: bool
    """Whether the base's start command goes on, and so its user."""

    def plan(self, base: Config) -> Plan:
        planner = self._followed(base)
        user = base.user if self.keeps_start else planner.user
        env = base.env | {USER_VARIABLE: planner.user}
        return Plan(planner.steps, replace(base, user=user, cwd=planner.cwd, env=env), [])

    def command(self, text: str) -> list[str]:
        """For after the last step, with the build's variables. It also checks every step."""
        planner = self._followed(Config())
        return planner.shell(text if planner.cwd else f'[ "$PWD" != / ] || cd; {text}')

    def _followed(self, base: Config) -> "_Planner":
        planner = _Planner(base, self.is_from_image)
        for number, step in enumerate(self.steps, 1):
            try:
                if len(step.args) < _LEAST_ARGUMENTS[step.type]:
                    raise InvalidRequest(f"{step.type} lacks an argument")
                planner.follow(number, step, self.uploads.get(step.files_hash or ""))
            except InvalidRequest as error:
                raise InvalidRequest(f"step {number}: {error.message}") from None
        return planner


class _Planner:
    def __init__(self, base: Config, is_from_image: bool) -> None:
        self.steps: list[Step] = []
        self.cwd = None if is_from_image else base.cwd
        self.user = base.env.get(USER_VARIABLE) or (
            "user" if is_from_image or base.user == "root" else base.user
        )
        self._env = base.env
        self._exports = ""
        self._known_users = {"root"}
        if is_from_image:
            self._script(0, "Adding the tools that E2B's SDKs count on", "tools")
        self._admit(0, self.user)

    def follow(self, line: int, step: TemplateStep, upload: str | None) -> None:
        args = [*step.args, "", "", ""]
        text = f"{step.type} {printable(' '.join(step.args).strip(), 200)}"
        match step.type:
            case "RUN":
                user = args[1] or self.user
                self.steps.append(Run(line, text, self.shell(args[0]), self._env, self.cwd or ".", user))
            case "ENV":
                self._export(step.args)
            case "WORKDIR":
                self.cwd = paths.absolute(args[0], self.cwd or "/")
                self.steps.append(MakeDirectory(line, text, self.cwd, self.user))
            case "USER":
                self._admit(line, args[0])
                self.user = args[0]
            case "COPY":
                if not upload:
                    raise InvalidRequest("the files to copy have not been uploaded")
                self._copy(line, text, upload, *args[:4])

    def shell(self, command: str) -> list[str]:
        if len((script := self._exports + command).encode()) > limits.MAX_ARGUMENT_BYTES:
            raise InvalidRequest(f"with its variables, the command exceeds {limits.MAX_ARGUMENT_BYTES} bytes")
        return ["/bin/bash", "-l", "-c", script]

    def _export(self, pairs: list[str]) -> None:
        """The shell expands `$NAME` in a value, and runs nothing in it."""
        if len(pairs) % 2:
            raise InvalidRequest("ENV needs a value for each name")
        for name, value in zip(pairs[::2], pairs[1::2], strict=True):
            if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
                raise InvalidRequest(f"{printable(name, 60)} is not a variable's name")
            parts = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", value, flags=re.ASCII)
            words = (f'"{part}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts))
            self._exports += f"export {name}={''.join(words)}; "
        self.shell("")

    def _copy(
        self, line: int, text: str, upload: str, source: str, target: str, owner: str, mode: str
    ) -> None:
        if not re.fullmatch("(0?[0-7]{1,4})?", mode):
            raise InvalidRequest(f"a mode is octal, such as 755, not {printable(mode, 60)}")
        # The upload holds only what a pattern matched, so all that is below the pattern's plain part goes.
        if wildcard := re.search(r"[*?\[{]", source):
            source, target = posixpath.dirname(source[: wildcard.start()]) or ".", f"{target}/"
        name = self.user.partition(":")[0]
        home = "/root" if name in ("root", "0") else f"/home/{name}"
        self.steps.append(
            Copy(
                line,
                text,
                sources=[paths.source(source.replace("\\", "\\\\"), in_context=True)],
                destination=paths.destination(re.sub("^~(?=/|$)", home, target), self.cwd or home, 1),
                origin=None,
                owner=owner or self.user,
                mode=int(mode, 8) if mode else None,
                unpack=False,
                context=upload,
            )
        )

    def _admit(self, line: int, user: str) -> None:
        """E2B makes a user that it is told to use, and lets that one use sudo."""
        if not re.fullmatch(f"{_USER}(:{_USER})?", user):
            raise InvalidRequest(f"{printable(user, 60)} is not a user's name")
        if (name := user.partition(":")[0]) not in self._known_users and not name.isdecimal():
            self._known_users.add(name)
            self._script(line, f"USER {name}", "user", name)

    def _script(self, line: int, text: str, name: str, *arguments: str) -> None:
        script = files(__package__).joinpath(f"scripts/{name}.sh").read_text()
        self.steps.append(
            Run(line, text, ["/bin/sh", "-c", script, name, *arguments], self._env, "/", "root")
        )
