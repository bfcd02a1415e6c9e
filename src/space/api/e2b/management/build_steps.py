"""Translates the steps of an E2B template to a plan for Space's builder."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Annotated, Literal

from pydantic import Field

from space.api.e2b.envd.auth import IMAGE_WORKDIR_VARIABLE, SHELL, USER_VARIABLE, has_image_workdir, home_of
from space.api.e2b.management.build_variables import BuildVariables, parse_pairs, with_variables
from space.api.e2b.requests import E2bBody
from space.api.schemas.fields import text_up_to
from space.model import limits
from space.model.dockerfile import CopyStep, ImageConfig, MakeDirectoryStep, Plan, RunStep, Step, paths
from space.model.errors import InvalidRequest
from space.model.text import printable

Argument = Annotated[str, text_up_to(limits.MAX_ARGUMENT_BYTES // 2)]

_MIN_ARGUMENTS = {"COPY": 2, "RUN": 1, "ENV": 0, "WORKDIR": 1, "USER": 1}
_USER = "[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}"
_USER_AND_GROUP = f"{_USER}(:{_USER})?"
_DEFAULT_USER = "user"


class TemplateStep(E2bBody):
    prefix = "steps."

    type: Literal["COPY", "RUN", "ENV", "WORKDIR", "USER"]
    args: list[Argument] = Field([], max_length=2 * limits.MAX_ENV_ENTRIES)
    files_hash: Annotated[str, text_up_to(128)] | None = None
    force: bool = False
    # The client has already applied these.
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

    def plan(self, base: ImageConfig) -> Plan:
        planner = self._plan_steps(base)
        # Of the build's variables only PATH lasts. Others may be secrets, and an ARG is sent as an ENV.
        env = base.env | {name: value for name, value in planner.variables.env.items() if name == "PATH"}
        env.pop(IMAGE_WORKDIR_VARIABLE, None)
        env[USER_VARIABLE] = planner.final_user
        if planner.cwd and planner.cwd == base.cwd and has_image_workdir(base.env, base.cwd):
            env[IMAGE_WORKDIR_VARIABLE] = planner.cwd
        user = base.user if self.keeps_start else planner.final_user
        return Plan(planner.steps, replace(base, user=user, cwd=planner.cwd, env=env), planner.notes)

    def check(self) -> None:
        """Validates the steps as far as is possible without their base."""
        self._plan_steps(None)

    def command(self, text: str) -> list[str]:
        """Returns the command line for a start or ready command, with the build's variables."""
        pairs = (pair for step in self.steps if step.type == "ENV" for pair in parse_pairs(step.args))
        has_workdir = any(step.type == "WORKDIR" for step in self.steps)
        argv = _in_shell(text if has_workdir else f'[ "$PWD" != / ] || cd; {text}')
        return with_variables([pair for pair in pairs if pair[0] != "PATH"], argv)

    def _plan_steps(self, base: ImageConfig | None) -> "_Planner":
        planner = _Planner(base, self.is_from_image)
        for number, step in enumerate(self.steps, 1):
            try:
                if len(step.args) < _MIN_ARGUMENTS[step.type]:
                    raise InvalidRequest(f"{step.type} lacks an argument")
                planner.add(number, step, self.uploads.get(step.files_hash or ""))
            except InvalidRequest as error:
                raise InvalidRequest(f"step {number}: {error.message}") from None
        planner.finish()
        return planner


def _in_shell(command: str) -> list[str]:
    return [SHELL, "-l", "-c", command]


def _override_note(instruction: str, own: str, default: str, remedy: str) -> str:
    return f"as on E2B, {default} replaces the image's {instruction} {printable(own, 100)}; {remedy} keeps it"


class _Planner:
    """An image's USER and WORKDIR hold until a step counts on E2B's defaults: `user` and its home."""

    def __init__(self, known_base: ImageConfig | None, is_from_image: bool) -> None:
        base = known_base or ImageConfig()
        self.steps: list[Step] = []
        self.notes: list[str] = []
        self.variables = BuildVariables(known_base.env if known_base else None)
        self.cwd = base.cwd
        self._has_image_cwd = is_from_image
        self._base_env = base.env
        is_root = base.user.partition(":")[0] in ("root", "0")
        self._user = base.env.get(USER_VARIABLE) or (
            _DEFAULT_USER if is_from_image or base.user == "root" else base.user
        )
        self._image_user = base.user if is_from_image and not is_root else None
        self._known_users = {"root"}
        if is_from_image:
            self._script(0, "Adding the tools that E2B's SDKs count on", "tools")
        self._ensure_user(0, self._user)

    @property
    def final_user(self) -> str:
        return self._image_user or self._user

    def add(self, line: int, step: TemplateStep, upload: str | None) -> None:
        args = [*step.args, "", "", ""]
        text = f"{step.type} {printable(' '.join(step.args).strip(), 200)}"
        match step.type:
            case "RUN":
                user, env = self._user_for_step(args[1]), dict(self.variables.env)
                self.steps.append(RunStep(line, text, _in_shell(args[0]), env, self.cwd or ".", user))
            case "ENV":
                self.variables.assign(step.args, self._implicit_variables())
            case "WORKDIR":
                self.cwd, self._has_image_cwd = paths.absolute(self._expand(args[0]), self.cwd or "/"), False
                self.steps.append(MakeDirectoryStep(line, text, self.cwd, self._user_for_step("")))
            case "USER":
                self._ensure_user(line, user := self._expand(args[0]))
                self._user, self._image_user = user, None
                self._user_for_step(user)
            case "COPY":
                if not upload:
                    raise InvalidRequest("the files to copy have not been uploaded")
                source, target, owner, mode = args[:4]
                self._copy(line, text, upload, source, self._expand(target), self._expand(owner), mode)

    def finish(self) -> None:
        if self._image_user and re.fullmatch(_USER_AND_GROUP, self._image_user):
            self._ensure_user(self.steps[-1].line, self._image_user)
        # `user` could not work in these.
        if self.final_user == _DEFAULT_USER and re.match("/$|/root(/|$)", self.cwd or ""):
            self._leave_image_cwd()

    def _user_for_step(self, named: str) -> str:
        """Returns the user that a step runs as. The step may name one."""
        if not named and self._image_user:
            if self._image_user != self._user:
                self.notes.append(_override_note("USER", self._image_user, self._user, "set_user"))
            self._image_user = None
        if (user := named or self._user) == _DEFAULT_USER:
            self._leave_image_cwd()
        return user

    def _leave_image_cwd(self) -> None:
        if self._has_image_cwd and self.cwd:
            self.notes.append(_override_note("WORKDIR", self.cwd, "the user's home", "set_workdir"))
            self.cwd = None

    def _implicit_variables(self) -> dict[str, str]:
        name = self._user.partition(":")[0]
        home = "/root" if name in ("root", "0") else f"/home/{name}"
        return {"HOME": home, "USER": name, "LOGNAME": name, "PWD": self.cwd or home}

    def _expand(self, text: str) -> str:
        return self.variables.expand(text, self._implicit_variables())

    def _copy(
        self, line: int, text: str, upload: str, source: str, target: str, owner: str, mode: str
    ) -> None:
        if not re.fullmatch("(0?[0-7]{1,4})?", mode):
            raise InvalidRequest(f"a mode is octal, such as 755, not {printable(mode, 60)}")
        # The upload holds only what a pattern matched, so all that is below the pattern's plain part goes.
        if wildcard := re.search(r"[*?\[{]", source):
            source, target = posixpath.dirname(source[: wildcard.start()]) or ".", f"{target}/"
        owner, home = self._user_for_step(owner), self._implicit_variables()["HOME"]
        if re.match("~(/|$)", target):
            target = (home_of(self.variables.env) or home) + target[1:]
        self.steps.append(
            CopyStep(
                line,
                text,
                sources=[paths.source(source.replace("\\", "\\\\"))],
                destination=paths.destination(target, self.cwd or home, 1),
                origin=None,
                owner=owner,
                mode=int(mode, 8) if mode else None,
                unpack=False,
                context=upload,
            )
        )

    def _ensure_user(self, line: int, user: str) -> None:
        """Creates the user and allows it sudo, as E2B does."""
        if not re.fullmatch(_USER_AND_GROUP, user):
            raise InvalidRequest(f"{printable(user, 60)} is not a user's name")
        if (name := user.partition(":")[0]) not in self._known_users and not name.isdecimal():
            self._known_users.add(name)
            self._script(line, f"USER {name}", "user", name)

    def _script(self, line: int, text: str, name: str, *arguments: str) -> None:
        script = files(__package__).joinpath(f"scripts/{name}.sh").read_text()
        self.steps.append(
            RunStep(line, text, ["/bin/sh", "-c", script, name, *arguments], self._base_env, "/", "root")
        )
