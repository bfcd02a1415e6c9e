"""Templates: an immutable root filesystem and its configuration, named by digest."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from space.model.digests import digest_of, hex_of
from space.model.errors import InvalidRequest

DEFAULT_TEMPLATE = "base"
INTERPRETER_TEMPLATE = "code-interpreter-v1"
INTERPRETER_PORT = 49999
"""A template has the code interpreter if this is the port that its start command is ready on."""
STOCK_NAMES = ("browser", INTERPRETER_TEMPLATE, "docker", "node", "python", "python-data-science")
"""The stock templates, which are built on first use."""
STOCK_NAMESPACE = "space/"
"""In a FROM, what follows it is a template, and never an image."""
PACKAGES_PROFILE = "packages"
"""The egress profile of the package mirrors, which builds get."""
NO_CONTEXT = "this build has no context to copy from"
"""A client that could not tell that a Dockerfile needs one then sends it."""
START_PROCESS_ID = "proc_00000000-0000-0000-0000-000000000000"
"""The process id of the start command, in every sandbox."""

REFERENCE_PATTERN = (
    r"^([A-Za-z0-9._-]{1,255})(?::([A-Za-z0-9_][A-Za-z0-9_.-]{0,127})|@(sha256:[0-9a-f]{12,64}))?$"
)


@dataclass(frozen=True)
class Reference:
    """`name`, `name:tag` or `name@sha256:prefix`."""

    name: str
    tag: str | None
    digest_prefix: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(REFERENCE_PATTERN, text)
        if not match or match[1] in (".", ".."):
            raise InvalidRequest(
                "template must be NAME, NAME:TAG or NAME@sha256:DIGEST (12 to 64 hex digits)",
                field="template",
            )
        name, tag, digest_prefix = match.groups()
        return cls(name, tag or (None if digest_prefix else "latest"), digest_prefix)


def names_template(text: str, templates: Collection[str]) -> bool:
    """Whether a FROM means one of these, or any template by `space/NAME`. `python` is Docker's."""
    name = re.split("[:@]", text)[0]
    return text.startswith(STOCK_NAMESPACE) or (name in templates and name not in STOCK_NAMES)


def names_image(text: str) -> bool:
    """Whether this name or reference is that of an image which was imported by its use."""
    return "/" in text


def tagged(text: str, field: str = "template") -> str:
    """Normalizes the name for a new template to `NAME:TAG`."""
    if not (reference := Reference.parse(text)).tag:
        raise InvalidRequest(f"{field} must be NAME or NAME:TAG", field=field)
    return f"{reference.name}:{reference.tag}"


def stack_id(stack: Sequence[str]) -> str:
    """Names the files that these layers make. No layer's digest equals the name of several."""
    return hex_of(stack[0]) if len(stack) == 1 else f"stack{hex_of(digest_of(stack))}"


@dataclass(frozen=True)
class StartCommand:
    """What runs before the base snapshot is taken, and so in every new sandbox."""

    command: list[str]
    ready_command: list[str] = field(default_factory=list)
    """Repeated until it succeeds."""
    ready_port: int | None = None
    ready_timeout_s: float = 120


@dataclass(frozen=True)
class Manifest:
    """All that a template is. Its digest, taken over the stored JSON, is the template's."""

    version: Literal[1, 2]
    """1 for a template of one layer."""
    architecture: str
    rootfs: str
    """The digest of the lowest layer's tar."""
    min_disk_mib: int
    user: str = "root"
    cwd: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    network_policy: dict[str, Any] | None = None
    """For sandboxes whose request gives none."""
    warm_up: list[str] = field(default_factory=list)
    """Run before the base snapshot is taken, so that every sandbox starts with warm caches."""
    start: StartCommand | None = None
    resources: dict[str, int] = field(default_factory=dict)
    """For sandboxes whose request does not give them."""
    shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)
    onbuild: list[str] = field(default_factory=list)
    """These four are only for templates that are built on this one."""
    layers: list[str] = field(default_factory=list)
    """The digests of the layers above `rootfs`, lowest first."""

    @property
    def stack(self) -> list[str]:
        return [self.rootfs, *self.layers]

    def with_files_of(self, other: "Manifest") -> Self:
        return replace(
            self,
            version=other.version,
            architecture=other.architecture,
            rootfs=other.rootfs,
            layers=other.layers,
            min_disk_mib=other.min_disk_mib,
        )

    @classmethod
    def decode(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "start": stored.get("start") and StartCommand(**stored["start"])})
